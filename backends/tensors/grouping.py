"""Run a batch in groups, and give the results in the batch's order."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def positions_by(keys: Iterable[Hashable]) -> list[list[int]]:
    """Group the positions of equal keys, in the order of their first appearance."""
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return [*groups.values()]


def run_grouped(
    items: Sequence[T], groups: Iterable[list[int]], run: Callable[[list[T]], Sequence[R]]
) -> list[R]:
    """Call `run` once per group of positions, and return the results in the order of `items`."""
    groups = [*groups]
    results = (run([items[position] for position in positions]) for positions in groups)
    return ungroup(groups, results, len(items))


def ungroup(groups: Iterable[list[int]], results: Iterable[Sequence[R]], count: int) -> list[R]:
    """Put each group's results back at its positions, in a list of `count`."""
    by_position: dict[int, R] = {}
    for positions, group_results in zip(groups, results, strict=True):
        by_position.update(zip(positions, group_results, strict=True))
    return [by_position[position] for position in range(count)]


def halves(items: Sequence[T]) -> list[Sequence[T]]:
    """Split a batch that has failed, to retry each part. A lone item is its own only part."""
    middle = len(items) // 2
    return [half for half in (items[:middle], items[middle:]) if half]
