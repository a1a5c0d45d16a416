"""Time two versions fairly enough to refuse one: warm, on the same input, alone in a batch, and in turn."""

import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from serving.pool.pool import Pool
from serving.pool.request import Answer, Request
from serving.pool.submit import submit_copies
from serving.schemas import PairedTiming

T = TypeVar("T")

Pair = tuple[float, float]
"""The seconds that the old version's worker took for an input, and the new one's."""

_MAX_INPUTS = 12
_MAX_QUICK_INPUTS = 3
_MIN_INPUTS = 2
_RUNS_PER_INPUT = 3  # The first warms up.
_SECONDS = 5.0
_MIN_PAUSE = 0.02
# About what the server adds to any request. Without it, 20 microseconds against 10 would be twice as slow.
_OVERHEAD = 0.00025


def ratio(pair: Pair) -> float:
    old, new = pair
    return (new + _OVERHEAD) / (old + _OVERHEAD)


def summary(pairs: Sequence[Pair]) -> PairedTiming | None:
    if not pairs:
        return None
    old_ms, new_ms = (round(1000 * statistics.median(side), 3) for side in zip(*pairs, strict=True))
    return PairedTiming(len(pairs), old_ms, new_ms, round(statistics.median(map(ratio, pairs)), 3))


class Stopwatch:
    """Times requests on two pools that are both loaded. One task on the event loop uses it."""

    def __init__(self, old: Pool, new: Pool) -> None:
        self._old = old
        self._new = new
        self._is_new_first = False
        self._usual_seconds = 0.0

    async def time_all(self, requests: Sequence[Request], max_deaths: int, *, is_quick: bool) -> list[Pair]:
        """A quick timing is enough for a warning, but not for a verdict."""
        max_inputs = _MAX_QUICK_INPUTS if is_quick else _MAX_INPUTS
        pairs = await _measure_all(self.time, [self._old, self._new], requests, max_inputs, max_deaths)
        return [pair for pair in pairs if pair]

    async def time(self, request: Request) -> Pair | None:
        """None if either version fails it."""
        order = [(self._old, self._new), (self._new, self._old)]
        if self._is_new_first:
            order.reverse()
        self._is_new_first = not self._is_new_first
        seconds = {}
        for timed, other in order:
            # Clients wait for this pause, so a slow version does not get all of its time undisturbed.
            async with other.one_worker_paused(max(_MIN_PAUSE, 2 * self._usual_seconds)):
                seconds[timed] = await _seconds_for(timed, request)
        old, new = seconds[self._old], seconds[self._new]
        if old is None or new is None:
            return None
        self._usual_seconds = min(old, new)
        return old, new


async def time_alone(pool: Pool, requests: Sequence[Request], max_deaths: int) -> list[float | None]:
    """For versions that are never loaded together. Both get the same inputs, in the same order."""
    return await _measure_all(partial(_seconds_for, pool), [pool], requests, _MAX_INPUTS, max_deaths)


async def _measure_all(
    measure: Callable[[Request], Awaitable[T | None]],
    pools: Sequence[Pool],
    requests: Sequence[Request],
    max_inputs: int,
    max_deaths: int,
) -> list[T | None]:
    """The result of each run but the warm-ups. A request that has killed a worker is not run again."""
    results: list[T | None] = []
    deaths_by_input: dict[int, int] = {}
    deadline = time.monotonic() + _SECONDS
    for number, (index, request) in zip(range(max_inputs), itertools.cycle(enumerate(requests))):
        if number >= _MIN_INPUTS and time.monotonic() > deadline:
            break
        if sum(deaths_by_input.values()) >= max_deaths:
            break
        for run in range(_RUNS_PER_INPUT):
            deaths_before = _total_deaths(pools)
            result = None if index in deaths_by_input else await measure(request)
            if result is None and (deaths := _total_deaths(pools) - deaths_before):
                deaths_by_input[index] = deaths
            if run > 0:
                results.append(result)
    return results


def _total_deaths(pools: Sequence[Pool]) -> int:
    return sum(pool.deaths.total for pool in pools)


async def _seconds_for(pool: Pool, request: Request) -> float | None:
    """For its first item alone, as a busy pool would batch a list otherwise than an idle one."""
    single = replace(request, items=request.items[:1]).copy("copy")
    [result] = [result async for result in submit_copies(pool, [single])]
    return result.worker_seconds if isinstance(result, Answer) else None
