"""Word pydantic's complaints about a /v1 request in the caller's own keys."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from settings.checking import SettingsError

_Path = tuple[str | int, ...]


def first_fault(error: ValidationError, body: Any) -> SettingsError:
    """The message gives the whole path. The key is the body's own, or one of its `stream_options`."""
    faults = [(_path(fault, body), fault) for fault in error.errors()]
    first_path, first = faults[0]
    if not first_path:  # A check of the whole body, which names the key itself.
        return SettingsError(_reason(first), getattr(first.get("ctx", {}).get("error"), "key", None))

    # Where a value may have several forms, each complains. The one that got furthest was meant.
    path = max((path for path, _ in faults if path[: len(first_path)] == first_path), key=len)
    reasons = dict.fromkeys(_reason(fault) for place, fault in faults if place == path)
    written = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:200]}" for step in path)[1:]
    key = written if path[0] == "stream_options" else str(path[0])
    return SettingsError(f"{written}: {', or '.join(reasons)}", key)


def _reason(fault: Mapping[str, Any]) -> str:
    return str(fault.get("ctx", {}).get("error") or fault["msg"])


def _path(fault: Mapping[str, Any], value: Any) -> _Path:
    """The fault's location, without the names that pydantic puts in for the members of a union."""
    path = []
    for step in fault["loc"]:
        is_key = isinstance(value, dict) and step in value
        is_index = isinstance(value, list) and isinstance(step, int)
        if is_key or is_index:
            path.append(step)
            value = value[step]
    if fault["type"] == "missing":
        path.append(fault["loc"][-1])
    return tuple(path)
