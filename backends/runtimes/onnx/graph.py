"""Learn what an ONNX file needs by walking its protobuf fields, seeking past the weights.

The `onnx` package would load the whole model, and the server imports no ML library.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from backends.errors import BundleError

# From onnx.proto: the fields of each message that lead to nodes or tensors, by number.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_OPERATOR = ("node", 4)
_EXTERNAL_DATA = ("tensor", 13)
# Protobuf wire types.
_VARINT = 0
_LENGTH_PREFIXED = 2
_FIXED_SIZES = {1: 8, 5: 4}


@dataclass
class Graph:
    """What `scan` found in an ONNX file."""

    operators: set[str] = field(default_factory=set)
    external_data: dict[str, int] = field(default_factory=dict)
    """Each file that holds weights, relative to the model, and the size that it must reach."""
    found: bool = False


def scan(path: Path) -> Graph:
    graph = Graph()
    try:
        with path.open("rb") as file:
            _walk(file, "model", path.stat().st_size, graph)
    except (ValueError, RecursionError):
        graph.found = False
    if not graph.found:
        raise BundleError(f'"{path.name}" is cut short, or is not an ONNX model')
    return graph


def _walk(file: BinaryIO, message: str, end: int, graph: Graph) -> None:
    graph.found |= message == "graph"
    external: dict[str, str] = {}
    for number, stop in _fields(file, end):
        if (message, number) == _OPERATOR:
            graph.operators.add(_text(file, stop))
        elif (message, number) == _EXTERNAL_DATA:
            pair = {side: _text(file, side_end) for side, side_end in _fields(file, stop)}
            external[pair.get(1, "")] = pair.get(2, "")
        elif child := _CHILDREN[message].get(number):
            _walk(file, child, stop, graph)
    if location := external.get("location"):
        min_size = int(external.get("offset", 0)) + int(external.get("length", 0))
        graph.external_data[location] = max(min_size, graph.external_data.get(location, 0))


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Yield each length-prefixed field's number and end offset, with the file positioned at its start."""
    while file.tell() < end:
        number, wire_type = divmod(_varint(file), 8)
        if wire_type not in (_VARINT, _LENGTH_PREFIXED, *_FIXED_SIZES) or number == 0:
            raise ValueError
        value = _FIXED_SIZES.get(wire_type) or _varint(file)
        stop = file.tell() + (0 if wire_type == _VARINT else value)
        if stop > end:
            raise ValueError
        if wire_type == _LENGTH_PREFIXED:
            yield number, stop
        file.seek(stop)


def _text(file: BinaryIO, stop: int) -> str:
    return file.read(min(stop - file.tell(), 4096)).decode()


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError


def external_files(file: Path) -> list[str]:
    """The files below its folder in which an ONNX file keeps data. Empty for a file of any other kind."""
    try:
        wanted = scan(file).external_data if file.suffix.lower() == ".onnx" else {}
    except BundleError:  # The import says what is wrong with it.
        return []
    return [name for name in wanted if not Path(name).is_absolute() and ".." not in Path(name).parts]
