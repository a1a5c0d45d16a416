"""A token bucket."""

import time


class RateLimit:
    """Lets `rate` events a second pass, and saves up for at most `burst`. Used on the event loop."""

    __slots__ = ("_allowance", "_burst", "_updated", "rate")

    def __init__(self, rate: float, burst: float) -> None:
        self.rate = rate
        self._allowance = self._burst = burst
        self._updated = time.monotonic()

    def take(self) -> bool:
        """Whether one more may pass now. If so, it is counted."""
        now = time.monotonic()
        self._allowance = min(self._burst, self._allowance + (now - self._updated) * self.rate)
        self._updated = now
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True

    @property
    def seconds_to_wait(self) -> float:
        """After `take` has refused: until one more may pass."""
        return (1 - self._allowance) / self.rate
