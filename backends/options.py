"""Check options against a runtime's dataclass, and refuse names that mean nothing."""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import Any

import msgspec

from backends.errors import BundleError
from backends.plugin import Runtime


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    names = sorted(valid)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f'unknown {kind} "{name}"; did you mean "{nearest[0]}"?'
    return f'unknown {kind} "{name}"; ' + (f"choose from: {', '.join(names)}" if names else "there are none")


def checked_options(runtime: Runtime, given: dict[str, Any]) -> dict[str, Any]:
    """The options with their defaults filled in."""
    if runtime.options is None:
        return dict(given)
    valid = [field.name for field in dataclasses.fields(runtime.options)]
    for key in given:
        if key not in valid:
            raise BundleError(unknown(f"{runtime.name} option", key, valid))
    try:
        checked = msgspec.convert(given, runtime.options)
    except msgspec.ValidationError as error:
        raise BundleError(str(error).replace("`$", "`options")) from None
    return {key: msgspec.to_builtins(getattr(checked, key)) for key in valid}
