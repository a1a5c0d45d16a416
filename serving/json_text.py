"""Parse JSON as people's tools write it, and measure it without parsing it."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec

from serving.errors import ModelbayError

T = TypeVar("T")

_SLICE = 64 << 10
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}",'))


def as_utf8(content: bytes) -> bytes:
    """Windows tools save JSON as UTF-16, or with a byte order mark."""
    try:
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return content.decode("utf-16").encode()
    except UnicodeError:
        return content
    return content.removeprefix(codecs.BOM_UTF8)


def parse_json(content: bytes, kind: type[T], max_depth: int, what: str = "the body") -> T:
    content = as_utf8(content)
    if deeper_than(content, max_depth):
        raise ModelbayError("invalid_input", f"{what} is nested deeper than max_json_depth ({max_depth})")
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.ValidationError as error:
        raise ModelbayError("invalid_input", f"{what} has the wrong form: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        hint = "; JSON has no NaN or Infinity" if b"NaN" in content or b"Infinity" in content else ""
        raise ModelbayError("invalid_input", f"{what} is not valid UTF-8 JSON: {cause}{hint}") from None


def deeper_than(json: bytes, limit: int) -> bool:
    """Measure nesting without parsing: strip all but brackets, then peel off one level at a time."""
    if len(json) <= limit or (len(json) <= _SLICE and json.count(b"[") + json.count(b"{") <= limit):
        return False
    for brackets in _balanced(_structure(json, without=b",")):
        if b"[" * (limit + 1) in brackets:
            return True
        for _ in range(limit):
            if b"[]" not in brackets:
                break
            brackets = brackets.replace(b"[]", b"")
        if b"[]" in brackets:
            return True
    return False


def longer_than(json_list: bytes, limit: int) -> bool:
    """Count a valid list's items without making an object of each."""
    if len(json_list) < 2 * limit:
        return False
    commas = 0
    for marks in _balanced(_structure(json_list[1:-1])):
        while b"[" in marks:
            marks = re.sub(rb"\[,*+\]", b"", marks)
        commas += len(marks)
        if commas >= limit:
            return True
    return False


def count_values(json: bytes) -> int:
    """An upper bound for the values that parsing would make: the number of brackets and commas."""
    return sum(map(len, _structure(json)))


def _structure(json: bytes, without: bytes = b"") -> Iterator[bytes]:
    """The brackets and commas outside strings, with braces as brackets.

    It works a slice at a time, because each step holds the GIL, and with it the event loop.
    """
    in_string = False
    escape = b""
    for start in range(0, len(json), _SLICE):
        text = (escape + json[start : start + _SLICE]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        marks = text.replace(b'\\"', b"").translate(_BRACKETS, _NOT_STRUCTURE + without)
        parts = marks.replace(b'""', b"").split(b'"')
        yield b"".join(parts[1::2] if in_string else parts[::2])
        if len(parts) % 2 == 0:
            in_string = not in_string


def _balanced(slices: Iterable[bytes]) -> Iterator[bytes]:
    """Each slice with the brackets that are open at its start, and those that close it."""
    depth = 0
    for marks in slices:
        depth_after = max(0, depth + marks.count(b"[") - marks.count(b"]"))
        yield b"[" * depth + marks + b"]" * depth_after
        depth = depth_after
