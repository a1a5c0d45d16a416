"""Compare two outputs, as JSON values."""

import json
import sys
from typing import Any


def difference(got: Any, expected: Any, tolerance: float, place: str = "output") -> str | None:
    """Describe where two JSON values first differ, or return None if they match.

    Floats may be off by `tolerance` times the larger of 1 and the expected value. Integers must be equal.
    """
    if isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        parts = (difference(got[key], expected[key], tolerance, f"{place}.{key}") for key in expected)
        return next(filter(None, parts), None)
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        parts = (difference(got[i], expected[i], tolerance, f"{place}[{i}]") for i in range(len(got)))
        return next(filter(None, parts), None)
    kinds = {type(got), type(expected)}
    if kinds in ({float}, {int, float}):
        in_float_range = max(abs(got), abs(expected)) <= sys.float_info.max
        same = in_float_range and abs(got - expected) <= tolerance * max(1, abs(expected))
    else:
        same = len(kinds) == 1 and got == expected
    if same:
        return None
    return f"{place} is {json.dumps(got)[:200]}, expected {json.dumps(expected)[:200]}"
