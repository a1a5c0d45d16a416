"""The Open Inference Protocol's datatypes, and a tensor's elements as a flat list. It needs no NumPy."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from backends.errors import InputError
from backends.messages import Tensor

DATATYPES = {
    "BOOL": ("bool", "?"),
    "UINT8": ("uint8", "B"),
    "UINT16": ("uint16", "H"),
    "UINT32": ("uint32", "I"),
    "UINT64": ("uint64", "Q"),
    "INT8": ("int8", "b"),
    "INT16": ("int16", "h"),
    "INT32": ("int32", "i"),
    "INT64": ("int64", "q"),
    "FP16": ("float16", "e"),
    "FP32": ("float32", "f"),
    "FP64": ("float64", "d"),
    "BF16": ("bfloat16", "H"),
    "BYTES": ("bytes", ""),
}
"""For each datatype, its name in a `TensorSpec` and its `struct` code."""
DATATYPE_OF = {dtype: datatype for datatype, (dtype, _) in DATATYPES.items()}
DATATYPE_OF |= {"string": "BYTES", "json": "BYTES"}

INPUT, OUTPUT = "input", "output"
"""The names of an item and of an answer that are one tensor."""


def triton_config_type(datatype: str) -> str:
    """As config.pbtxt spells it: TYPE_FP32 for FP32, and TYPE_STRING for BYTES."""
    return "TYPE_" + datatype.replace("BYTES", "STRING")


def split(tensors: Iterable[Tensor], content: bytes | memoryview) -> Iterator[tuple[Tensor, memoryview]]:
    """Pair each tensor's header with its slice of the content."""
    rest = memoryview(content)
    for tensor in tensors:
        yield tensor, rest[: tensor.size]
        rest = rest[tensor.size :]


def read(tensor: Tensor, content: bytes | memoryview) -> list[Any]:
    """Decode a tensor's elements into a flat list, and check their count against its shape.

    BYTES elements are `bytes`. Numbers that came as JSON are not checked against the datatype.
    """
    if tensor.is_json:
        values = _from_json(tensor, content)
    elif tensor.datatype == "BYTES":
        values = [*_unpacked(tensor, content)]
    else:
        check_size(tensor)
        values = [*struct.unpack(f"<{math.prod(tensor.shape)}{DATATYPES[tensor.datatype][1]}", content)]
        if tensor.datatype == "BF16":  # The upper half of a float32.
            values = [struct.unpack("<f", (bits << 16).to_bytes(4, "little"))[0] for bits in values]
    if len(values) != math.prod(tensor.shape):
        raise _shape_mismatch(tensor, f"{math.prod(tensor.shape)} elements, but its data has {len(values)}")
    return values


def width(datatype: str) -> int:
    """The size of one element in bytes. 0 for BYTES, whose elements vary."""
    return struct.calcsize(f"<{DATATYPES[datatype][1]}")


def check_size(tensor: Tensor) -> None:
    needed = math.prod(tensor.shape) * width(tensor.datatype)
    if tensor.size != needed:
        raise _shape_mismatch(tensor, f"{needed} bytes of {tensor.datatype}, but its data has {tensor.size}")


def packed(values: Sequence[bytes]) -> bytes:
    """Encode a BYTES tensor's data: each element as a 4-byte length, then its bytes."""
    return b"".join(part for value in values for part in (len(value).to_bytes(4, "little"), value))


def _unpacked(tensor: Tensor, content: bytes | memoryview) -> Iterator[bytes]:
    remaining = math.prod(tensor.shape)
    end = 0
    while end < len(content):
        remaining -= 1
        start = end + 4
        end = start + int.from_bytes(content[end:start], "little")
        if end > len(content):
            raise InputError(
                f'input "{tensor.name}" is cut short: each element is a 4-byte length and its bytes'
            )
        if remaining < 0:
            raise _shape_mismatch(tensor, f"{math.prod(tensor.shape)} elements, but its data has more")
        yield bytes(content[start:end])


def _from_json(tensor: Tensor, content: bytes | memoryview) -> list[Any]:
    try:
        values: list[Any] = msgspec.json.decode(content, type=list)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f'the data of input "{tensor.name}" must be a JSON list: {error}') from None
    while values and all(isinstance(row, list) and len(row) == len(values[0]) for row in values):
        values = [value for row in values for value in row]
    kinds = {*map(type, values)}
    if list in kinds:
        raise InputError(f'input "{tensor.name}" is ragged: its rows differ in length')
    if tensor.datatype != "BYTES":
        return values
    if kinds - {str}:
        raise InputError(f'input "{tensor.name}" is BYTES, so its data must be strings')
    return [value.encode() for value in values]


def _shape_mismatch(tensor: Tensor, problem: str) -> InputError:
    return InputError(f'input "{tensor.name}" has shape {list(tensor.shape)}, which is {problem}')
