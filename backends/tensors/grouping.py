"""Run a batch in groups, and give the results in the batch's order."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def positions_by(keys: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return [*groups.values()]


def run_grouped(
    items: Sequence[T], groups: Iterable[list[int]], run: Callable[[list[T]], Sequence[R]]
) -> list[R]:
    results: dict[int, R] = {}
    for positions in groups:
        results.update(zip(positions, run([items[each] for each in positions]), strict=True))
    return [results[position] for position in range(len(items))]
