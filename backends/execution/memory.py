"""Look after a device's memory and health while a worker serves."""

import gc
import time

from backends.errors import is_out_of_memory
from backends.plugins.base import Device

SLACK = 256 << 20
"""How far the cache may stay above its level after preheat."""

_LOOK_SECONDS = 3.0


class DeviceLost(Exception):
    """An error has left the device unusable for this process."""


class MemoryManager:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._level = 0
        self._next_look = 0.0

    def note_level(self) -> None:
        """Call after preheat."""
        self._level = self.device.cached_bytes()

    def rest(self) -> None:
        """Call when no request has come for a while."""
        if self.device.cached_bytes() > self._level + SLACK:
            self.release()

    def look(self) -> None:
        """Call between batches: a burst is also over when the requests have become small."""
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            # Twice, as a cache in steady use is well above what is in use at any moment.
            if self.device.cached_bytes() > max(self._level, 2 * self.device.peak_bytes()) + SLACK:
                self.device.empty_cache()

    def release(self) -> None:
        """An exception and the frames that it passed hold each other, and with them the tensors."""
        gc.collect()
        self.device.empty_cache()

    def check(self) -> None:
        """Call after a failure, before anyone is blamed for it."""
        try:
            self.device.check()
        except Exception as error:
            if not is_out_of_memory(error):
                raise DeviceLost(str(error).strip().partition("\n")[0]) from error
