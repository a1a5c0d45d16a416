"""Arrays from and to the tensors of the Open Inference Protocol."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import BundleError, InputError
from backends.messages import Item, Tensor
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec
from backends.tensors import datatypes
from backends.tensors.conversion import Outputs, cast, from_bfloat16, to_bfloat16, to_numpy
from backends.tensors.datatypes import DATATYPE_OF, DATATYPES, INPUT, OUTPUT

_PLAIN_DATATYPES = {
    np.dtype(f"<{code}"): name for name, (_, code) in DATATYPES.items() if name not in ("BF16", "BYTES")
}
"""Most outputs are found here, which is far quicker than asking NumPy for a dtype's name."""


def unpack(item: Item) -> Any:
    """Decode an item's tensors into arrays by name. A lone tensor called `input` is returned bare.

    The arrays are copies, so a model may write to them.
    """
    arrays = {
        tensor.name: _array(tensor, content)
        for tensor, content in datatypes.split(item.tensors, item.content)
    }
    return arrays[INPUT] if [*arrays] == [INPUT] else arrays


def _array(tensor: Tensor, content: memoryview) -> NDArray[Any]:
    dtype, code = DATATYPES[tensor.datatype]
    if tensor.datatype == "BYTES":
        flat = np.array(datatypes.read(tensor, content), object)
    elif tensor.is_json:
        flat = cast(datatypes.read(tensor, content), TensorSpec(tensor.name, dtype))
    else:
        datatypes.check_size(tensor)
        sent = np.frombuffer(content, "u1" if dtype == "bool" else f"<{code}")
        flat = from_bfloat16(sent) if dtype == "bfloat16" else sent.astype(dtype)
    return flat.reshape(tensor.shape)


def chosen(answer: Any, wanted: Sequence[str], to_json: Callable[[Any], bytes]) -> dict[str, Any]:
    """Select the wanted outputs, or all if none is named. A value that is not an array becomes a text scalar.

    The result is empty for an answer without arrays, which is sent as JSON.
    """
    named = answer if isinstance(answer, Mapping) else {OUTPUT: answer}
    has_arrays = any(map(_is_array, named.values())) or isinstance(answer, bytes)
    if isinstance(answer, Outputs) and answer.tensors is not None:
        named, has_arrays = answer.tensors, True
    named = {str(name): value for name, value in named.items()} if has_arrays else {OUTPUT: None}
    for name in wanted:
        if name not in named:
            raise InputError(unknown("output", name, named))
    if not has_arrays:
        return {}
    return {name: _as_array(named[name], to_json) for name in wanted or named}


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or hasattr(value, "detach")


def _as_array(value: Any, to_json: Callable[[Any], bytes]) -> Any:
    if _is_array(value):
        return value
    return np.array(value if isinstance(value, str | bytes) else to_json(value), object)


def pack(arrays: Mapping[str, Any], declared: Sequence[TensorSpec]) -> tuple[tuple[Tensor, ...], bytes]:
    """Encode arrays as tensor headers and their data. `declared` says which float32 arrays stand for BF16."""
    bfloat16_names = {spec.name for spec in declared if spec.dtype == "bfloat16"}
    tensors, parts = [], []
    for name, value in arrays.items():
        array = np.asarray(to_numpy(value))
        if array.dtype.kind in "OSUT":
            datatype = "BYTES"
            content = datatypes.packed([_as_bytes(name, element) for element in array.flat])
        elif array is value and name not in bfloat16_names and array.dtype in _PLAIN_DATATYPES:
            datatype = _PLAIN_DATATYPES[array.dtype]
            content = array.tobytes()
        elif name in bfloat16_names or "bfloat16" in str(value.dtype):
            datatype = "BF16"
            content = to_bfloat16(array).tobytes()
        elif datatype := DATATYPE_OF.get(array.dtype.name, ""):
            content = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        else:
            raise BundleError(f'the output "{name}" is {array.dtype}, which the protocol has no datatype for')
        tensors.append(Tensor(name, datatype, array.shape, len(content)))
        parts.append(content)
    return tuple(tensors), b"".join(parts)


def _as_bytes(name: str, element: Any) -> bytes:
    if not isinstance(element, str | bytes):
        raise BundleError(f'the output "{name}" holds {type(element).__name__} objects, not text or bytes')
    return element.encode() if isinstance(element, str) else bytes(element)
