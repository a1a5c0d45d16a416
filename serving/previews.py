"""Short texts of inputs and outputs, for reports."""

import re
from typing import Any

import msgspec

from backends.messages import Item

_LENGTH = 200
_FILE = re.compile(rb'\s*\{\s*"b64"\s*:')


class _Score(msgspec.Struct, forbid_unknown_fields=True):
    label: str
    score: float


def preview(json: bytes) -> str:
    """The start of a JSON value."""
    if _FILE.match(json[:100]):
        return f"(a file of about {len(json) * 3 // 4:,} bytes)"
    return truncate(json[: 4 * _LENGTH + 4].decode(errors="replace"))


def preview_value(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return truncate(value) if isinstance(value, str) else preview(msgspec.json.encode(value))


def preview_output(json: bytes) -> str:
    """A classifier's answer as its best labels, so that two fit side by side. Any other as JSON."""
    try:
        scores = msgspec.json.decode(json, type=list[_Score])
    except msgspec.DecodeError:
        return preview(json)
    return truncate(", ".join(f"{score.label} {score.score:.3f}" for score in scores[:3])) or "[]"


def preview_input(item: Item) -> str:
    if item.tensors:
        return truncate(", ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in item.tensors))
    return preview(bytes(item.content)) if item.is_json else f"(a file of {len(item.content):,} bytes)"


def truncate(text: str, length: int = _LENGTH) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
