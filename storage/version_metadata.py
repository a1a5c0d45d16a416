"""A version's `metadata`: a small JSON object about where it came from, outside its hashes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from storage import yaml_values
from storage.errors import InvalidValue

MAX_BYTES = 4096
_MAX_DEPTH = 8
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,14}")  # JavaScript would round a longer one.
_FRACTION = re.compile(r"-?(0?\.[0-9]+|[1-9][0-9]*\.(0|[0-9]*[1-9])|[0-9](\.[0-9]+)?[eE][-+][0-9]{1,2})")


def merged(current: Mapping[str, Any], changes: Any) -> dict[str, Any]:
    """Return `current` with the keys of `changes` replaced. Null removes a key."""
    if not isinstance(changes, Mapping):
        raise InvalidValue('"metadata" must be a table of keys and values, such as {"run": "a7"}')
    if "" in changes:
        raise InvalidValue('"metadata" has an empty key; name it')
    result = {key: value for key, value in {**current, **changes}.items() if value is not None}
    _check_depth(result, _MAX_DEPTH)
    try:
        size = len(json.dumps(result, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        raise InvalidValue('"metadata" takes only finite numbers and valid Unicode; correct it') from None
    if size > MAX_BYTES:
        raise InvalidValue(
            f'"metadata" would be {size:,} bytes of JSON, and the limit is {MAX_BYTES:,}; '
            "put the rest in a file of the bundle"
        )
    return result


def from_json(text: str) -> dict[str, Any]:
    """Parse and check changes that are written as JSON. Its nulls stay."""
    try:
        changes: dict[str, Any] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f'"metadata" is not valid JSON ({error}); write {{"key": "value"}}') from None
    merged({}, changes)
    return changes


def as_value(typed: str) -> Any:
    """Read an unquoted value. What a number would spoil stays text: 1234e56, 0123456 and 1.10."""
    if _WHOLE_NUMBER.fullmatch(typed):
        return int(typed)
    if _FRACTION.fullmatch(typed):
        return float(typed)
    if typed.lower() in ("true", "false"):
        return typed.lower() == "true"
    return yaml_values.as_text(typed)


def with_commit_as_text(typed: Mapping[str, Any]) -> dict[str, Any]:
    """One short hash in 27 has only digits, and is no more a number than the others."""
    if type(typed.get("commit")) is int:
        return {**typed, "commit": str(typed["commit"])}
    return dict(typed)


def _check_depth(value: Any, levels_left: int) -> None:
    if not isinstance(value, dict | list):
        return
    if not levels_left:
        raise InvalidValue(f'"metadata" is nested more than {_MAX_DEPTH} deep; flatten it')
    for inner in value.values() if isinstance(value, dict) else value:
        _check_depth(inner, levels_left - 1)
