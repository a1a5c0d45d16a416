"""ONNX's types, as ONNX Runtime writes them: tensor(float), seq(map(int64,tensor(float))), and so on."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from backends.errors import BundleError
from backends.plugins.runner import TensorSpec
from backends.tensors import containers
from backends.tensors.datatypes import DATATYPE_OF

Side = Literal["input", "output"]

_DTYPES = {"float": "float32", "double": "float64"}


def spec_of(node: Any, side: Side, scalars: Collection[str]) -> TensorSpec:
    if not is_supported(node.type, side):
        raise _unsupported(node, side, "")
    kind, inner = _split(node.type)
    required = kind != "optional"
    if not required:
        kind, inner = _split(inner)
    if kind != "tensor":
        return TensorSpec(node.name, containers.JSON, None, required)
    shape = tuple("any" if size is None else size for size in node.shape)
    is_known = shape or node.name in scalars
    return TensorSpec(node.name, _DTYPES.get(inner, inner), shape if is_known else None, required)


def is_supported(type_name: str, side: Side, nested: bool = False) -> bool:
    """Whether ONNX Runtime's Python API can convert the type. As inputs, it takes only maps of floats."""
    kind, inner = _split(type_name)
    if kind == "tensor":
        return _DTYPES.get(inner, inner) in DATATYPE_OF and not (nested and inner == "bfloat16")
    if kind == "map":
        values = inner.partition(",")[2]
        return values.startswith("tensor(") if side == "output" else values == "tensor(float)" and not nested
    if kind == "seq" and not inner.startswith(("tensor(", "map(")):
        return False
    return kind in ("seq", "optional") and is_supported(inner, side, nested=True)


def reader_of(type_name: str) -> containers.Reader:
    read = _reader_of(type_name)
    return lambda value, name: read(containers.from_json_text(value, name), name)


def refuse_beside_bfloat16(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Raise for types that a model with bfloat16 cannot have.

    The only ONNX Runtime call that takes bfloat16 takes only tensors of numbers.
    """
    for node in inputs:
        if "string" in node.type or "seq(" in node.type or "map(" in node.type:
            raise _unsupported(node, "input", " in a model with bfloat16")
    for node in outputs:
        if not node.type.startswith("tensor("):
            raise _unsupported(node, "output", " in a model with bfloat16")


def _reader_of(type_name: str) -> containers.Reader:
    kind, inner = _split(type_name)
    if kind == "optional":
        return containers.optional(_reader_of(inner))
    if kind == "seq":
        return containers.list_of(_reader_of(inner))
    if kind == "map":
        key = inner.partition(",")[0]
        read_key = containers.scalar(key) if key == "string" else containers.number_key(key)
        return containers.map_of(read_key, containers.scalar("float32"))
    return containers.tensor(TensorSpec("", _DTYPES.get(inner, inner)))


def _split(type_name: str) -> tuple[str, str]:
    kind, _, rest = type_name.partition("(")
    return kind, rest[:-1]


def _unsupported(node: Any, side: Side, where: str) -> BundleError:
    return BundleError(
        f'the {side} "{node.name}" has the type {node.type}, which cannot be served{where}; export the model '
        "with a tensor of a usual type in its place"
    )
