"""Group inputs by length, from what a forward pass was measured to cost.

Padding is wasted work, and each pass has a fixed price. On a CPU the first dominates, on a GPU the second.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from backends.tensors.grouping import positions_by, run_grouped

T = TypeVar("T")


@dataclass(frozen=True)
class Costs:
    seconds_per_pass: float = 0.0
    seconds_per_token: float = 1.0
    padding: float = 1.0
    """What a padding token costs, as a share of a real one."""

    @classmethod
    def measure(cls, run: Callable[[int, int], int], padding: float = 1.0) -> Self:
        """`run(rows, words)` makes one pass, and gives the number of tokens in it."""

        def best(rows: int, words: int) -> tuple[float, int]:
            timings = []
            for _ in range(3):
                started, tokens = time.perf_counter(), run(rows, words)
                timings.append((time.perf_counter() - started, tokens))
            return min(timings)

        (short, few), (long, many) = best(1, 1), best(4, 48)
        per_token = max((long - short) / max(many - few, 1), 1e-9)
        return cls(max(short - few * per_token, 0.0), per_token, padding)

    @property
    def batch_seconds(self) -> float:
        """Long enough to make the fixed price small, and short enough that a newcomer hardly waits."""
        return max(0.25, 20 * self.seconds_per_pass)


def plan(lengths: Sequence[int], costs: Costs) -> list[list[int]]:
    """The cheapest split into passes, as positions. Sorted by length, each pass is a run of neighbours."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    cheapest = [(0.0, 0)]  # For each prefix: its cost, and where its last pass starts.
    for end, last in enumerate(order, start=1):
        row = costs.padding * costs.seconds_per_token * lengths[last]  # The rest is the same in any plan.
        options = ((cheapest[start][0] + row * (end - start), start) for start in range(end))
        cost, start = min(options)
        cheapest.append((cost + costs.seconds_per_pass, start))
    passes, end = [], len(order)
    while end:
        start = cheapest[end][1]
        passes.append(order[start:end])
        end = start
    return passes


@dataclass(frozen=True)
class Planned:
    value: Any
    length: int
    kind: Hashable = None
    """Only values of one kind can share a pass."""


def run_planned(
    items: Sequence[Planned], costs: Costs, run: Callable[[list[Any], Any], Sequence[T]]
) -> list[T]:
    passes = (
        [alike[member] for member in members]
        for alike in positions_by(item.kind for item in items)
        for members in plan([items[position].length for position in alike], costs)
    )
    return run_grouped(items, passes, lambda some: run([each.value for each in some], some[0].kind))
