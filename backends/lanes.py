"""Run a batch's forward passes side by side, on one core each.

A small model's products are too short to keep several cores busy, so under load this is faster.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_IMBALANCE = 1.25
_PASSES_PER_LANE = 4  # A lane that was held up then takes fewer.
_MIN_PASS_TOKENS = 32  # Fewer would not pay for a pass.
_MAX_PASS_TOKENS = 256  # More overflow the processor's cache.


class Lanes:
    """Threads that each run whole passes. The runner owns them, and waits while they work.

    They take turns but for the parts marked `in_parallel`, so tokenizers and models need not be thread-safe.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._threads = ThreadPoolExecutor(count, "lane")
        self._turn = threading.Lock()
        self._own = threading.local()

    @property
    def is_inside(self) -> bool:
        """Whether the calling thread is a lane."""
        return getattr(self._own, "is_lane", False)

    def split(self, lengths: Sequence[int]) -> tuple[list[int], list[list[int]]]:
        """Return the positions of the inputs that would keep other lanes waiting, and passes of the rest."""
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        tokens = sum(lengths)
        too_long = []
        while order and lengths[order[-1]] * self.count > _MAX_IMBALANCE * tokens:
            too_long.append(order.pop())
            tokens -= lengths[too_long[-1]]
        wanted = max(tokens // (self.count * _PASSES_PER_LANE), _MIN_PASS_TOKENS)
        wanted = min(wanted, _MAX_PASS_TOKENS, tokens // self.count)
        passes: list[list[int]] = []
        for position in reversed(order):
            if not passes or sum(lengths[member] for member in passes[-1]) + lengths[position] > wanted:
                passes.append([])
            passes[-1].append(position)
        return too_long, passes

    def map(self, run: Callable[[T], R], passes: Sequence[T]) -> list[R]:
        """Run each pass in the next free lane. All have ended by the time that an error is raised."""

        def in_lane(inputs: T) -> R:
            self._own.is_lane = True
            with self._turn:
                return run(inputs)

        futures = [self._threads.submit(in_lane, inputs) for inputs in passes]
        wait(futures)
        return [future.result() for future in futures]

    @contextmanager
    def in_parallel(self) -> Iterator[None]:
        """For a lane: let the others go on meanwhile."""
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()
