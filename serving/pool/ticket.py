"""One request's progress through one pool."""

import asyncio
import time
from typing import Any

from backends.messages import Outcome
from serving.errors import ModelbayError
from serving.pool.request import Answer, Piece, Request
from storage.records import Version


class Ticket:
    """Lives on the event loop. The queue moves it along, and the task that asked waits for it.

    If its pool is retired first, it ends with neither an answer nor an error, and the request starts again in
    the next pool. So all the outputs of an answer come from one version and one distro.
    """

    # Defaults that most tickets never change.
    error: ModelbayError | None = None
    ended = False
    started_at = 0.0
    ended_at = 0.0
    strandings = 0
    """How often a worker was lost with its items, through no fault of theirs."""
    _next_index = 0
    _charged_bytes = 0
    _waiter: asyncio.Future[None] | None = None

    def __init__(self, request: Request, version: Version, timeout: float, lost_time: float) -> None:
        self.request = request
        self.version = version
        self.timeout = timeout
        self.deadline = request.arrived + timeout
        self.lost_time_at_start = lost_time
        """See `Deadlines`."""
        self.waiting = self._missing = len(request.items)
        """How many of its items are in the queue."""
        self.crashes: dict[int, int] = {}
        """How many workers have died or hung holding each item, by its index."""
        self._outcomes: list[Any] = [None] * self.waiting
        self._put_back: list[int] = []
        self._pieces: list[Piece] = []
        request.admitted = True
        request.started = False

    def take_item(self, now: float) -> int:
        """The index of the next item to run."""
        self.waiting -= 1
        if self._put_back:
            return self._put_back.pop()
        if not self.started_at:
            self.started_at = now
            self.request.started = True
        self._next_index += 1
        return self._next_index - 1

    def put_back(self, index: int) -> None:
        self.waiting += 1
        self._put_back.append(index)

    def count_crash(self, index: int) -> None:
        self.crashes[index] = self.crashes.get(index, 0) + 1

    def count_stranding(self) -> None:
        self.strandings += 1

    def charge(self, size: int) -> None:
        """Reserve memory for an output. Raises ModelbayError if the request's budget has none."""
        self.request.budget.charge(size)
        self._charged_bytes += size

    def add_outcome(self, index: int, outcome: Outcome) -> bool:
        """Returns whether it was the last one missing."""
        self._outcomes[index] = outcome
        self._missing -= 1
        return not self._missing

    def add_piece(self, index: int, outcome: Outcome) -> None:
        """Raises if it does not suit the route. Each piece starts the timeout again."""
        if self.request.output_type:
            self.request.check_outputs([outcome])
        self.request.streaming = True
        self.deadline = time.monotonic() + self.timeout
        self._pieces.append(Piece(self.version, index, outcome))
        self._wake()

    def take_pieces(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def refund(self, size: int) -> None:
        """Give back the memory of pieces that the caller has taken."""
        self.request.budget.refund(size)
        self._charged_bytes -= size

    def end(self, error: ModelbayError | None, now: float) -> None:
        self.ended = True
        self.ended_at = now
        self.error = error
        self._wake()

    def changed(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """Resolves at the next piece, or at the end."""
        self._waiter = loop.create_future()
        return self._waiter

    def answer(self, opened_at: float) -> Answer | None:
        """The result of a ticket that has ended. `opened_at` is when its pool began to serve."""
        if self.error or self._missing:
            self._outcomes.clear()
            self.refund(self._charged_bytes)
            if self.error:
                raise ModelbayError(*self.error.args)  # A copy, as several requests may share one error.
            return None

        arrived, outcomes = self.request.arrived, self._outcomes
        loading = opened_at - arrived if opened_at > arrived else 0.0
        queued = self.started_at - arrived - loading
        running = self.ended_at - self.started_at
        if len(outcomes) == 1:
            inference = outcomes[0].inference
        else:  # Batch mates report the same time, and items that run side by side overlap.
            inference = min(sum({outcome.inference for outcome in outcomes}), running)
        return Answer(self.version, outcomes, self._charged_bytes, queued, running, loading, inference)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


Entry = tuple[Ticket, int]
"""One item of a ticket, by its index. This is the unit that workers take."""
