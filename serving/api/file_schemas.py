"""The schemas of files, for a route's `described`."""

from typing import Any

FILE = {"type": "string", "format": "binary"}


def form(json_part: str) -> dict[str, Any]:
    """A multipart body with a file, and one optional part that holds JSON."""
    return {
        "type": "object",
        "properties": {"file": FILE, json_part: {"type": "string"}},
        "required": ["file"],
    }
