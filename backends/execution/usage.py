"""Check the counts that a handler or a runner left in `context.usage`."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

from backends.errors import BundleError

_MAX_COUNT = (1 << 63) - 1


def checked_usage(usage: Any) -> dict[str, int]:
    """The counts as plain integers under plain names, which is all that the server's channel takes."""
    if usage is None or (type(usage) is dict and not usage):
        return {}
    if not isinstance(usage, Mapping):
        raise BundleError(f"context.usage must be a dict of counts, not {type(usage).__name__}")
    counts = {}
    for key, value in usage.items():
        name = str(key).encode(errors="replace").decode()
        counts[name] = _count(name, value)
    return counts


def _count(name: str, value: Any) -> int:
    with suppress(ValueError, ArithmeticError, RuntimeError):
        number = value.item() if hasattr(value, "item") else value  # A NumPy or torch number.
        if isinstance(number, Real | Decimal):
            count = int(number)  # type: ignore[arg-type]
            if abs(count) > _MAX_COUNT:
                raise BundleError(
                    f'context.usage["{name}"] is too large; a count may be up to {_MAX_COUNT:,}'
                )
            if count == number:
                return count
    raise BundleError(
        f'context.usage["{name}"] is {reprlib.repr(value)}; give a whole number, in a smaller unit if need be'
    )
