"""What one pool counts for in the budget."""

import time

from serving.lifecycle.memory.footprints import Footprint
from serving.pool.pool import Pool, PoolState


class Reservation:
    """Lasts from before a pool's load until the pool has closed. Owned by the budget, on the event loop."""

    def __init__(self, pool: Pool, workers: int, size: int) -> None:
        self.pool = pool
        self.made_at = time.monotonic()
        self.workers = workers
        """How many it may start with."""
        self.size = size
        """The bytes that it counts for, as of the last `update`."""
        self.footprint: Footprint | None = None
        """What its workers have measured, once they have loaded."""
        self.is_accepted = False
        """Whether it has loaded, and was found to fit."""
        self._estimate = size // workers

    def update(self) -> None:
        """Read the workers' memory. One that is loading, or being replaced, keeps its place meanwhile."""
        pool = self.pool
        if not pool.replicas and pool.state in (PoolState.PENDING, PoolState.LOADING):
            return
        self.size = 0
        for replica in pool.replicas:
            use = replica.memory()
            if replica.state == "Exited":
                expected = 0
            elif not self.footprint or pool.queue.has_early_requests:  # Mapped weights are read on first use.
                expected = self._estimate
            elif use and replica.state == "Running":
                expected = 0
            else:
                expected = self.footprint.loaded
            self.size += max(expected, use.resident if use else 0)
            if use and self.footprint and use.peak > self.footprint.peak:
                self.footprint = Footprint(self.footprint.loaded, use.peak)

    def measure(self) -> int:
        """Call once the pool has loaded. Returns the bytes that its workers have."""
        uses = [use for replica in self.pool.running() if (use := replica.memory())]
        if uses:
            self.footprint = Footprint(max(use.resident for use in uses), max(use.peak for use in uses))
        else:  # They have died already, and their replacements keep their places.
            self.footprint = Footprint(self._estimate, self._estimate)
        return sum(use.resident for use in uses)
