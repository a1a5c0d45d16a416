"""Short texts of inputs and outputs, for reports."""

import re
from typing import Any

import msgspec

from backends.messages import Item

_LENGTH = 200
_FILE = re.compile(rb'\s*\{\s*"b64"\s*:')


def preview(json: bytes) -> str:
    """The start of a JSON value."""
    if _FILE.match(json[:100]):
        return f"(a file of about {len(json) * 3 // 4:,} bytes)"
    return _cut(json[: 4 * _LENGTH + 4].decode(errors="replace"))


def preview_value(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return _cut(value) if isinstance(value, str) else preview(msgspec.json.encode(value))


def preview_input(item: Item) -> str:
    if item.tensors:
        return _cut(", ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in item.tensors))
    return preview(bytes(item.content)) if item.is_json else f"(a file of {len(item.content):,} bytes)"


def _cut(text: str) -> str:
    return text if len(text) <= _LENGTH else text[: _LENGTH - 3] + "..."
