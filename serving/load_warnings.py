"""Read the warnings that a model gave when it loaded."""

from collections.abc import Mapping
from typing import Any


def load_warnings(facts: Mapping[str, Any]) -> list[str]:
    """Each warning in a backend's `facts`, once. A plugin may have put any JSON there."""
    given = facts.get("warnings") or []
    listed = given if isinstance(given, list) else [given]
    return list(dict.fromkeys(map(str, listed)))
