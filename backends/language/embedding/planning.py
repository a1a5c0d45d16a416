"""Group inputs by length, from what a forward pass was measured to cost.

Padding is wasted work, and each pass has a fixed cost. On a CPU the first dominates, on a GPU the second.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from backends.engines.lanes import Lanes
from backends.tensors.grouping import positions_by, ungroup

T = TypeVar("T")


@dataclass(frozen=True)
class Costs:
    """A linear model of a forward pass's time, measured when the model is loaded."""

    seconds_per_pass: float = 0.0
    seconds_per_token: float = 1.0
    padding: float = 1.0
    """What a padding token costs, as a share of a real one."""

    @classmethod
    def measure(cls, run: Callable[[int, int], int], padding: float = 1.0) -> Self:
        """Fit the costs to a short and a long pass.

        `run(rows, words)` makes one pass, and returns the number of tokens in it.
        """

        def best(rows: int, words: int) -> tuple[float, int]:
            timings = []
            for _ in range(3):
                started = time.perf_counter()
                tokens = run(rows, words)
                timings.append((time.perf_counter() - started, tokens))
            return min(timings)

        short_seconds, short_tokens = best(1, 1)
        long_seconds, long_tokens = best(4, 48)
        per_token = max((long_seconds - short_seconds) / max(long_tokens - short_tokens, 1), 1e-9)
        return cls(max(short_seconds - short_tokens * per_token, 0.0), per_token, padding)

    @property
    def batch_seconds(self) -> float:
        """The target time for a batch: long enough to amortise the fixed cost, yet a short wait."""
        return max(0.25, 20 * self.seconds_per_pass)


def plan(lengths: Sequence[int], costs: Costs) -> list[list[int]]:
    """Split inputs into the cheapest set of passes, and return each pass's positions in `lengths`.

    With the inputs sorted by length, each pass is a contiguous run, which dynamic programming finds.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    best_by_prefix = [(0.0, 0)]  # For each prefix: its cost, and where its last pass starts.
    for end, last in enumerate(order, start=1):
        # Only the cost of padding is counted, as the rest is the same in any plan.
        row_cost = costs.padding * costs.seconds_per_token * lengths[last]
        candidates = ((best_by_prefix[start][0] + row_cost * (end - start), start) for start in range(end))
        cost, start = min(candidates)
        best_by_prefix.append((cost + costs.seconds_per_pass, start))
    passes = []
    end = len(order)
    while end:
        start = best_by_prefix[end][1]
        passes.append(order[start:end])
        end = start
    return passes


@dataclass(frozen=True)
class Planned:
    """A prepared input, with its length in tokens."""

    value: Any
    length: int
    kind: Hashable = None
    """Only values of one kind can share a pass."""


def run_planned(
    items: Sequence[Planned],
    costs: Costs,
    run: Callable[[list[Any], Any], Sequence[T]],
    lanes: Lanes | None = None,
) -> list[T]:
    """Run the items in the cheapest passes, and return the results in the items' order."""
    sequential: list[list[int]] = []
    parallel: list[list[int]] = []
    for positions in positions_by(item.kind for item in items):
        if lanes:
            too_long, passes = lanes.split([items[position].length for position in positions])
            parallel += ([positions[member] for member in members] for members in passes)
            positions = [positions[member] for member in too_long]
        passes = plan([items[position].length for position in positions], costs)
        sequential += ([positions[member] for member in members] for members in passes)

    def run_pass(positions: list[int]) -> Sequence[T]:
        return run([items[position].value for position in positions], items[positions[0]].kind)

    results = [*map(run_pass, sequential)]
    if lanes:
        results += lanes.map(run_pass, parallel)
    return ungroup(sequential + parallel, results, len(items))
