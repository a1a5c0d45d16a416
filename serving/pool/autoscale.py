"""Fit the number of a pool's workers to how long its requests wait."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from settings.backend import BackendSettings

if TYPE_CHECKING:
    from serving.pool.pool import Pool

TICK = 0.1

_TICKS_TO_GROW = 10  # A burst that is over within a second is not worth a load.
_FULLEST = 0.7  # How busy the workers that stay may become.

log = logging.getLogger("modelbay")


class Reading(NamedTuple):
    wait: float
    busy: int
    """Workers that hold something."""


def wanted_size(size: int, running: int, readings: Sequence[Reading], settings: BackendSettings) -> int:
    """The readings are one a tick since the last change, oldest first."""
    fewest, _, most = settings.worker_range
    recent, patience = readings[-_TICKS_TO_GROW:], _ticks_to_shrink(settings)
    if len(recent) == _TICKS_TO_GROW and _is_waiting(recent, settings):
        # By half, as a load takes long; and not again before the last ones run.
        return min(most, size + math.ceil(size / 2)) if running >= size else size
    if len(readings) < patience or _is_waiting(readings[-patience:], settings):
        return size
    busy = fmean(each.busy for each in readings[-patience:])
    return max(fewest, min(size, math.ceil(busy / _FULLEST)), math.ceil(size / 2))


def _is_waiting(readings: Sequence[Reading], settings: BackendSettings) -> bool:
    return fmean(each.wait for each in readings) > settings.scale_up_wait


def _ticks_to_shrink(settings: BackendSettings) -> int:
    return math.ceil(settings.scale_down_after / TICK)


def keep_fitting(pool: Pool) -> None:
    """Until the pool is retired."""
    readings: deque[Reading] = deque()
    was_loading = False
    while not pool.queue.closed:
        time.sleep(TICK)
        running = len(pool.running())
        if was_loading and running == pool.size:  # What came before says nothing of these workers.
            readings.clear()
        was_loading = running < pool.size
        if pool.serving:
            readings.append(Reading(pool.queue.next_wait(), sum(bool(s.feeder.held) for s in pool.slots)))
        while len(readings) > max(_TICKS_TO_GROW, _ticks_to_shrink(pool.settings)):
            readings.popleft()
        size = wanted_size(pool.size, running, [*readings], pool.settings)
        if size > pool.size or (size < pool.size and pool.may_shrink):
            why = "requests are waiting" if size > pool.size else "fewer will do"
            log.info(
                "going from %d to %d workers, as %s", pool.size, size, why, extra={"backend": pool.backend}
            )
            readings.clear()
            pool.resize(size)
