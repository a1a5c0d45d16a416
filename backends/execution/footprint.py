"""Estimate how much memory a prepared item holds in pictures, sounds and other arrays."""

import dataclasses
import itertools
import sys
from collections.abc import Mapping
from typing import Any

_MAX_DEPTH = 5
_SAMPLE_SIZE = 16
_PIXEL_BYTES = 4  # As Pillow stores RGB.
_SMALL_TYPES = {str, bytes, int, float, bool, type(None)}


def footprint(value: Any, depth: int = _MAX_DEPTH) -> int:
    """Estimate the bytes in a value's arrays and pictures.

    This runs for every request, so a long collection is judged by its first elements.
    """
    if type(value) in _SMALL_TYPES or not depth:
        return 0
    if type(value) is list and _SMALL_TYPES.issuperset(map(type, value[:_SAMPLE_SIZE])):
        return 0
    if isinstance(value, dict | list | tuple | Mapping):
        parts = value.values() if isinstance(value, Mapping) else value
        # A tensor that came as JSON is lists within lists, and need not be walked.
        is_nested_list = isinstance(value, list) and bool(value) and type(value[0]) is list
        sample = itertools.islice(parts, 1 if is_nested_list else _SAMPLE_SIZE)
        sizes = [footprint(part, depth - 1) for part in sample]
        return sum(sizes) * len(value) // len(sizes) if sizes else 0
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return int(_PIXEL_BYTES * value.width * value.height)
    if dataclasses.is_dataclass(value):
        return sum(
            footprint(getattr(value, field.name, None), depth - 1) for field in dataclasses.fields(value)
        )
    if hasattr(type(value), "nbytes"):  # NumPy and torch.
        try:
            return int(value.nbytes)
        except Exception:  # A sparse tensor's `nbytes` raises.
            return 0
    return 0
