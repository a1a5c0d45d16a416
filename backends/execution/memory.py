"""Trim a device's memory cache, and check the device's health, while a worker serves."""

import gc
import time

from backends.errors import is_out_of_memory
from backends.plugins.base import Device

_CACHE_HEADROOM = 256 << 20
"""How many bytes the cache may hold above its baseline before it is emptied."""

_TRIM_INTERVAL_SECONDS = 3.0


class DeviceLost(Exception):
    """An error has left the device unusable for this process."""


class MemoryManager:
    """Frees the device memory that a burst of requests left in the allocator's cache.

    The worker's `Pipeline` owns it, and only the worker's main thread uses it.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._baseline_bytes = 0
        self._next_trim = 0.0

    def record_baseline(self) -> None:
        """Take the cache's current size as its normal size. Call after preheat."""
        self._baseline_bytes = self.device.cached_bytes()

    def trim_when_idle(self) -> None:
        """Empty the cache if it is well above the baseline. Call when no request has come for a while."""
        if self.device.cached_bytes() > self._baseline_bytes + _CACHE_HEADROOM:
            self.release()

    def trim_between_batches(self) -> None:
        """Empty the cache if it is far larger than recent batches needed. Checks every few seconds at most.

        A worker may never go idle: a burst is also over when the requests have become small.
        """
        if time.monotonic() > self._next_trim:
            self._next_trim = time.monotonic() + _TRIM_INTERVAL_SECONDS
            # Allow twice the peak, as a cache in steady use is well above what is allocated at any moment.
            if (
                self.device.cached_bytes()
                > max(self._baseline_bytes, 2 * self.device.peak_bytes()) + _CACHE_HEADROOM
            ):
                self.device.empty_cache()

    def release(self) -> None:
        """Collect garbage, then empty the cache.

        An exception and its traceback's frames form a reference cycle, which keeps their tensors alive.
        """
        gc.collect()
        self.device.empty_cache()

    def check_device(self) -> None:
        """Raise `DeviceLost` if the device is unusable. Call after a failure, before blaming a request."""
        try:
            self.device.check()
        except Exception as error:
            if not is_out_of_memory(error):
                raise DeviceLost(str(error).strip().partition("\n")[0]) from error
