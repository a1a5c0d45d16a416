"""Turn the ways of writing a threshold or a mapping into one entry per label."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from storage.errors import InvalidValue
from storage.names import nearest, refuse_unknown_keys
from storage.records import Distro

T = TypeVar("T")


def edited(distro: Distro, changes: Any, labels: Sequence[str]) -> Distro:
    """Return `distro` with `changes` applied. Null clears a key; a table changes only the labels it names."""
    if not isinstance(changes, Mapping):
        raise InvalidValue('a distro is an object with "threshold" and "mapping"')
    refuse_unknown_keys(changes, ("threshold", "mapping"))
    threshold, mapping = distro.threshold, distro.mapping
    if "threshold" in changes:
        threshold = _threshold(changes["threshold"], threshold, labels)
    if "mapping" in changes:
        mapping = _per_label("mapping", changes["mapping"], mapping or labels, labels, _parse_name)
    return Distro(threshold, mapping)


def _threshold(
    given: Any, current: tuple[float, ...] | float | None, labels: Sequence[str]
) -> tuple[float, ...] | float | None:
    if isinstance(given, str | int | float):
        number = _parse_number(given)
        return (number,) * len(labels) if labels else number
    base = current if isinstance(current, tuple) else (0.0,) * len(labels)
    return _per_label("threshold", given, base, labels, _parse_number)


def _per_label(
    key: str, given: Any, base: Sequence[T], labels: Sequence[str], convert: Callable[[Any], T]
) -> tuple[T, ...] | None:
    """Turn a list, or a table by label, into one value per label. `base` fills in what a table omits."""
    if given is None or given in ([], {}):
        return None
    if not labels:
        raise InvalidValue(f'"{key}" has an entry per label, but the model has no "labels"')
    if isinstance(given, Mapping):
        for label in given:
            if label not in labels:
                raise InvalidValue(f'"{key}" names the unknown label "{label}"; {nearest(label, labels)}')
        pairs = zip(labels, base, strict=True)
        return tuple(convert(given[label]) if label in given else old for label, old in pairs)
    if not isinstance(given, list):
        raise InvalidValue(f'"{key}" must be a list, or a table by label')
    if len(given) != len(labels):
        raise InvalidValue(
            f'"{key}" has {len(given)} entries but "labels" has {len(labels)}; give one per label'
        )
    return tuple(map(convert, given))


def _parse_number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidValue(f'"threshold" takes numbers such as 0.5, not {value!r}')


def _parse_name(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InvalidValue(f'"mapping" takes names, not {value!r}')
    return str(value)
