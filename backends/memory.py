"""Look after a device's memory and health while a worker serves."""

import gc
import re
import time

from backends.plugin import Device

SLACK = 256 << 20
"""How far the cache may stay above its level after preheat."""

_LOOK_SECONDS = 3.0
_ERRORS = ("MemoryError", "OutOfMemoryError", "ResourceExhaustedError")
_WORDS = re.compile(
    r"out of memory|OutOfMemory|ALLOC(ATION)?[_ ]?FAILED|(failed to|can't|cannot) allocate|bad_alloc"
    r"|cudaErrorMemoryAllocation|rocblas_status_memory_error|available memory of \d+ is smaller",
    re.IGNORECASE,
)


class DeviceLost(Exception):
    """An error has left the device unusable for this process."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only the libraries' errors count by their words, as others may quote a request."""
    for each in filter(None, (error, error.__cause__)):
        is_native = isinstance(each, RuntimeError) or type(each).__module__.startswith("onnxruntime")
        if any(kind.__name__ in _ERRORS for kind in type(each).__mro__) or (
            is_native and _WORDS.search(str(each))
        ):
            return True
    return False


class Steward:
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
