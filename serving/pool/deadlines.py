"""Time requests out, without counting the time that they lost to a fault."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from serving.pool.ticket import Ticket

_MAX_EXTENSION = 2  # In timeouts. A backend that hangs on everything must still let its clients go.
_MIN_CHECK_INTERVAL = 0.02


class Deadlines:
    """One timer for all of a queue's tickets. Owned by the queue, on the event loop.

    It keeps a running total of lost time: batches that hung or crashed, and spells without any worker. A
    ticket's deadline moves by as much as that total has grown since the ticket was made. A batch that seems
    to hang counts too, for as long as it does.
    """

    def __init__(
        self, tickets: Iterable[Ticket], on_expiry: Callable[[Ticket], None], stalled_for: Callable[[], float]
    ) -> None:
        self._tickets = tickets
        self._on_expiry = on_expiry
        self._stalled_for = stalled_for
        self._lost_time = 0.0
        self._outage_began: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.next_check = math.inf

    @property
    def lost_time(self) -> float:
        if self._outage_began is None:
            return self._lost_time
        return self._lost_time + time.monotonic() - self._outage_began

    def add_lost_time(self, seconds: float) -> None:
        self._lost_time += seconds

    def set_outage(self, is_out: bool) -> None:
        """Say whether the pool is without a running worker."""
        self._lost_time = self.lost_time
        self._outage_began = time.monotonic() if is_out else None

    def lost_by(self, ticket: Ticket) -> float:
        return self.lost_time - ticket.lost_time_at_start

    def deadline_of(self, ticket: Ticket, stalled_for: float = 0) -> float:
        extension = self.lost_by(ticket) + stalled_for
        return ticket.deadline + min(extension, _MAX_EXTENSION * ticket.timeout)

    def check_at(self, moment: float) -> None:
        """Make sure that the tickets are checked no later than this."""
        if moment < self.next_check:
            self.stop()
            self.next_check = moment
            delay = max(moment - time.monotonic(), _MIN_CHECK_INTERVAL)
            self._timer = asyncio.get_running_loop().call_later(delay, self._check)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self.next_check = math.inf

    def _check(self) -> None:
        self.stop()
        now = time.monotonic()
        earliest = math.inf
        stalled_for = self._stalled_for()
        for ticket in list(self._tickets):
            deadline = ticket.deadline if ticket.deadline > now else self.deadline_of(ticket, stalled_for)
            if deadline <= now:
                self._on_expiry(ticket)
            else:
                earliest = min(earliest, deadline)
        self.check_at(earliest)
