"""Parse JSON as people's tools write it, and measure it without parsing it."""

import codecs
import re
from typing import TypeVar

import msgspec

from serving.errors import ModelbayError

T = TypeVar("T")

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
    """Measures nesting without parsing: strip all but brackets, then peel off one level at a time."""
    if len(json) <= limit or json.count(b"[") + json.count(b"{") <= limit:
        return False
    brackets = _structure(json, without=b",")
    if b"[" * (limit + 1) in brackets:
        return True
    for _ in range(limit):
        if b"[]" not in brackets:
            break
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets


def longer_than(json_list: bytes, limit: int) -> bool:
    """Counts a valid list's items without making an object of each."""
    if json_list.count(b",") < limit:
        return False
    inside = _structure(json_list)[1:-1]
    while b"[" in inside:
        inside = re.sub(rb"\[,*+\]", b"", inside)
    return len(inside) >= limit


def marks_in(json: bytes) -> int:
    """Its brackets and commas, which bound the objects that parsing it would make."""
    return len(_structure(json))


def _structure(json: bytes, without: bytes = b"") -> bytes:
    """The brackets and commas outside strings, with braces as brackets."""
    marks = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_BRACKETS, _NOT_STRUCTURE + without)
    return b"".join(marks.replace(b'""', b"").split(b'"')[::2])
