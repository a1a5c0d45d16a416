"""Run a batch's forward passes side by side, on one core each.

A small model's products are too short to keep several cores busy, so under load this is faster.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_IMBALANCE = 1.25
_MAX_PASS_TOKENS = 512  # Each pass reads all the weights, but beyond this, larger ones are no faster.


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
    def in_lane(self) -> bool:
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
        rounds = math.ceil(tokens / (self.count * _MAX_PASS_TOKENS))
        return too_long, _equal_passes(order[::-1], lengths, rounds * self.count)

    def map(self, run: Callable[[T], R], passes: Sequence[T]) -> list[R]:
        """Run each pass in the next free lane. All have ended by the time that an error is raised."""

        def run_in_lane(inputs: T) -> R:
            self._own.is_lane = True
            with self._turn:
                return run(inputs)

        futures = [self._threads.submit(run_in_lane, inputs) for inputs in passes]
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


def _equal_passes(longest_first: list[int], lengths: Sequence[int], count: int) -> list[list[int]]:
    """Divide positions into passes of about equal tokens. Like lengths stay together, for less padding."""
    passes: list[list[int]] = []
    waiting = longest_first
    max_tokens = _MAX_IMBALANCE * sum(lengths[position] for position in waiting) / max(count, 1)
    while waiting:
        share = sum(lengths[position] for position in waiting) / max(count - len(passes), 1)
        free_tokens = min(share, max_tokens) - lengths[waiting[0]]
        taken = waiting[:1]
        left = []
        for position in waiting[1:]:
            if lengths[position] <= free_tokens:
                taken.append(position)
                free_tokens -= lengths[position]
            else:
                left.append(position)
        passes.append(taken)
        waiting = left
    return passes
