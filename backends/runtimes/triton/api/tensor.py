"""A named tensor, and its exchange with other libraries through DLPack."""

import importlib.util
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from backends.runtimes.triton.api.errors import TritonModelException
from backends.tensors.conversion import to_numpy
from backends.tensors.datatypes import DATATYPE_OF

TYPE_NUMBERS = {
    **{"BOOL": 1, "UINT8": 2, "UINT16": 3, "UINT32": 4, "UINT64": 5, "INT8": 6, "INT16": 7, "INT32": 8},
    **{"INT64": 9, "FP16": 10, "FP32": 11, "FP64": 12, "BYTES": 13, "BF16": 14},
}
"""The numbers that Triton's C API gives the datatypes."""

_DATATYPES = {
    np.dtype(name): datatype for name, datatype in DATATYPE_OF.items() if datatype not in ("BF16", "BYTES")
}
_DLPACK_CPU = (1, 0)


class Tensor:
    """An input or an output. It shares its memory with the array that it was made from.

    What NumPy cannot hold is a torch tensor: anything on a GPU, and BF16 once it has been through DLPack. A
    BF16 input is float32 until then, so that a model which only passes it on needs no torch.
    """

    __slots__ = ("_data", "_datatype", "_name")

    def __init__(self, name: str, array: NDArray[Any]) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f'the tensor "{name}" needs a NumPy array, not {type(array).__name__}')
        self._name = _checked_name(name)
        self._data: Any = array
        self._datatype = _DATATYPES.get(array.dtype) or _other_datatype(name, array.dtype)

    @classmethod
    def _of(cls, name: str, data: Any, datatype: str) -> Self:
        tensor = object.__new__(cls)
        tensor._name = name
        tensor._data = data
        tensor._datatype = datatype
        return tensor

    @classmethod
    def from_dlpack(cls, name: str, source: Any) -> Self:
        """Wrap a DLPack capsule, or any library's tensor that has `__dlpack__`."""
        if not hasattr(source, "__dlpack__") and type(source).__name__ != "PyCapsule":
            raise TritonModelException(
                f'the tensor "{name}" needs a DLPack capsule or an object with __dlpack__, '
                f"not {type(source).__name__}"
            )
        try:
            return cls(name, np.from_dlpack(source if hasattr(source, "__dlpack__") else _Capsule(source)))
        except (BufferError, RuntimeError):  # NumPy refuses BF16 and GPUs, and leaves the capsule unused.
            data = _torch(name).from_dlpack(source)
        dtype = str(data.dtype).removeprefix("torch.")
        if dtype not in DATATYPE_OF:
            raise TritonModelException(f'the tensor "{name}" is {dtype}, which Triton has no datatype for')
        return cls._of(_checked_name(name), data, DATATYPE_OF[dtype])

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return [*self._data.shape]

    def triton_dtype(self) -> int:
        return TYPE_NUMBERS[self._datatype]

    def is_cpu(self) -> bool:
        return isinstance(self._data, np.ndarray) or self._data.device.type == "cpu"

    def as_numpy(self) -> NDArray[Any]:
        if self._datatype == "BF16":
            raise TritonModelException(f'the tensor "{self._name}" is BF16, which NumPy lacks; use to_dlpack')
        if isinstance(self._data, np.ndarray):
            return self._data
        if not self.is_cpu():
            raise TritonModelException(f'the tensor "{self._name}" is on a GPU; use to_dlpack')
        return self._on_host()

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        if self._datatype == "BYTES":
            raise TritonModelException(f'the tensor "{self._name}" holds strings, which DLPack cannot')
        if isinstance(self._data, np.ndarray):
            # NumPy exports no read-only array, and torch takes no negative strides.
            self._data = np.require(self._data, requirements=["C", "W"])
            if self._datatype == "BF16":
                self._data = _torch(self._name).from_numpy(self._data).bfloat16()
        return self._data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU if self.is_cpu() else tuple(self._data.__dlpack_device__())

    def _on_host(self) -> NDArray[Any]:
        """The elements as an array. BF16 becomes float32."""
        array: NDArray[Any] = to_numpy(self._data)
        return array


class _Capsule:
    """A bare capsule, as NumPy takes only objects that make one."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def element_bytes(element: object) -> bytes:
    """An element of a BYTES tensor as it is sent. Triton puts any other object through `str`."""
    return bytes(element) if isinstance(element, bytes) else str(element).encode()


def _checked_name(name: str | bytes) -> str:
    if not name:
        raise TritonModelException("a tensor's name cannot be empty")
    return name.decode() if isinstance(name, bytes) else name


def _other_datatype(name: str, dtype: np.dtype[Any]) -> str:
    if dtype.kind in "OS":
        return "BYTES"
    advice = "; text goes in an array with dtype=object" if dtype.kind in "UT" else ""
    raise TritonModelException(f'the tensor "{name}" is {dtype}, which Triton has no datatype for{advice}')


def _torch(name: str) -> Any:
    if importlib.util.find_spec("torch") is None:
        raise TritonModelException(
            f'the tensor "{name}" is BF16 or on a GPU, and DLPack needs torch for those: pip install torch'
        )
    return importlib.import_module("torch")
