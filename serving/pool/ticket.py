"""One request's progress through one pool."""

import asyncio
import time

from msgspec import Struct

from backends.messages import Outcome
from serving.errors import ModelbayError
from serving.pool.request import Answer, Piece, Request, Result
from storage.records import Version


class Ticket(Struct, eq=False):
    """Lives on the event loop. The queue moves it along, and the task that asked waits for it.

    If its pool is retired first, it ends with neither an answer nor an error, and the request starts again in
    the next pool. So all the outputs of an answer come from one version and one distro.
    """

    request: Request
    version: Version
    timeout: float
    deadline: float
    lost_time_at_start: float
    """See `Deadlines`."""
    waiting: int
    """How many of its items are in the queue."""
    changed: asyncio.Future[None]
    """Resolves at the next piece, or at the end."""
    error: ModelbayError | None = None
    ended: bool = False
    started_at: float = 0.0
    first_token_at: float = 0.0
    ended_at: float = 0.0
    crashes: dict[int, int] = {}
    """How many workers have died or hung holding each item, by its index."""
    strandings: int = 0
    """How often a worker was lost with its items, through no fault of theirs."""
    item_errors: dict[int, ModelbayError] | None = None
    """Of the items that have failed alone, by index."""
    _next_index: int = 0
    _put_back: list[int] = []
    _outcomes: dict[int, Outcome] = {}
    _pieces: list[Piece] = []
    _charged_bytes: int = 0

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
        return len(self._outcomes) == len(self.request.items)

    def add_error(self, index: int, error: ModelbayError) -> bool:
        """Fail one item alone. Returns whether it was the last one missing."""
        if self.item_errors is None:
            self.item_errors = {}
        self.item_errors[index] = error
        return self.add_outcome(index, Outcome(index))

    def note_progress(self) -> None:
        """Start the timeout again. Unlike after a piece, the request can still run again from its start."""
        self.request.progressed_at = time.monotonic()
        self.deadline = self.request.progressed_at + self.timeout

    def note_first_token(self) -> None:
        self.first_token_at = time.monotonic()

    def add_piece(self, index: int, outcome: Outcome) -> None:
        """Raises if it does not suit the route. Each piece starts the timeout again."""
        if self.request.output_type:
            self.request.check_outputs([outcome])
        self.request.streaming = True
        self.deadline = time.monotonic() + self.timeout
        self._pieces.append(Piece(self.version, index, outcome))
        if not self.changed.done():
            self.changed.set_result(None)

    def take_pieces(self) -> list[Piece]:
        """The pieces since the last call. `changed` then waits for the next."""
        if self.changed.done() and not self.ended:
            self.changed = self.changed.get_loop().create_future()
        pieces, self._pieces = self._pieces, []
        return pieces

    def refund(self, size: int) -> None:
        """Give back memory, such as that of pieces which the caller has taken."""
        size = min(size, self._charged_bytes)  # A ticket that has failed has given back everything.
        self.request.budget.refund(size)
        self._charged_bytes -= size

    def refund_all(self) -> None:
        self.refund(self._charged_bytes)

    def end(self, error: ModelbayError | None, now: float) -> None:
        self.ended = True
        self.ended_at = now
        self.error = error
        if not self.changed.done():
            self.changed.set_result(None)

    def result(self, opened_at: float) -> Result:
        """Call once it has ended. `opened_at` is when its pool began to serve."""
        count = len(self._outcomes)
        if self.error or count < len(self.request.items):
            self._outcomes.clear()
            self.refund_all()
            return self.error

        arrived = self.request.arrived
        loading = opened_at - arrived if opened_at > arrived else 0.0
        queued = self.started_at - arrived - loading
        running = self.ended_at - self.started_at
        if count == 1:
            outcomes = [self._outcomes[0]]
            inference = outcomes[0].inference
        else:
            outcomes = [self._outcomes[index] for index in range(count)]
            # Batch mates report the same time, and items that run side by side overlap.
            inference = min(sum({outcome.inference for outcome in outcomes}), running)
        return Answer(
            self.version, outcomes, self._charged_bytes, queued, running, loading, inference, self.item_errors
        )


Entry = tuple[Ticket, int]
"""One item of a ticket, by its index. This is the unit that workers take."""
