"""Fit the number of a pool's workers to how long its requests wait."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from settings.backend import BackendSettings

TICK = 0.1
"""Seconds between readings."""

_TICKS_TO_GROW = 10  # A burst that is over within a second is not worth a load.
_MAX_UTILIZATION = 0.7  # How busy the workers that stay may become.


class Reading(NamedTuple):
    wait: float
    """How long the next request has waited."""
    busy: int
    """How many workers hold something."""


def wanted_size(size: int, running: int, readings: Sequence[Reading], settings: BackendSettings) -> int:
    """The number of workers to have. The readings are one a tick since the last change, oldest first."""
    limits = settings.worker_range
    recent = readings[-_TICKS_TO_GROW:]
    if len(recent) == _TICKS_TO_GROW and _is_waiting(recent, settings):
        # By half, as a load takes long; and not again before the last ones run.
        return min(limits.maximum, size + math.ceil(size / 2)) if running >= size else size

    window = readings[-_ticks_to_shrink(settings) :]
    if len(window) < _ticks_to_shrink(settings) or _is_waiting(window, settings):
        return size
    needed = math.ceil(fmean(reading.busy for reading in window) / _MAX_UTILIZATION)
    return max(limits.minimum, min(size, needed), math.ceil(size / 2))


def _is_waiting(readings: Sequence[Reading], settings: BackendSettings) -> bool:
    return fmean(reading.wait for reading in readings) > settings.scale_up_wait


def _ticks_to_shrink(settings: BackendSettings) -> int:
    return math.ceil(settings.scale_down_after / TICK)


class Autoscaler:
    """Keeps the readings that `wanted_size` needs. Owned by a pool, on the event loop."""

    def __init__(self) -> None:
        self._readings: deque[Reading] = deque()
        self._workers = (0, 0)

    def advise(self, size: int, running: int, reading: Reading, settings: BackendSettings) -> int:
        """Add this tick's reading, and return the number of workers to have."""
        if (size, running) != self._workers and running == size:
            self._readings.clear()  # What came before says nothing about these workers.
        self._workers = (size, running)
        self._readings.append(reading)
        while len(self._readings) > max(_TICKS_TO_GROW, _ticks_to_shrink(settings)):
            self._readings.popleft()
        return wanted_size(size, running, list(self._readings), settings)
