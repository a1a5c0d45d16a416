"""The requests that wait for one pool. There is no batch timer: a free worker takes what is there."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import get_args

from backends.messages import Outcome
from serving.concurrency import wait_for_event
from serving.errors import ModelbayError
from serving.pool.deadlines import Deadlines
from serving.pool.request import Overloaded, Purpose, Request, too_many_inputs
from serving.pool.ticket import Entry, Ticket
from storage.records import Version

_MAX_BATCH_BYTES = 256 << 20
_COPY_SHARE = 0.1


class Queue:
    """Holds each ticket from `admit` until it ends. Owned by a pool, on the event loop.

    There is a lane for each purpose, served in strict order. Within a lane, requests take turns item by item.
    Suspects, the items that may have killed a worker, go first, one at a time. Copies get a tenth
    of one worker's time even when the others never let up, or a busy backend could not be judged.
    """

    def __init__(self, on_work: Callable[[], None], stalled_for: Callable[[], float] = lambda: 0) -> None:
        self.opened_at = 0.0
        """When the pool began to serve. Until then only copies are run."""
        self.closed = False
        self.refusal: ModelbayError | None = None
        """What requests get once it is closed. With None, they move on to the next pool."""
        self.last_client_at = 0.0
        """When the latest client's request arrived."""
        self._copies_due_at = 0.0
        self._on_work = on_work
        self._new_future = asyncio.get_running_loop().create_future
        self._lanes: dict[Purpose, OrderedDict[Ticket, None]] = {
            purpose: OrderedDict() for purpose in get_args(Purpose)
        }
        self._item_counts = dict.fromkeys(self._lanes, 0)
        self._suspects: deque[Entry] = deque()
        self._unfinished: dict[Ticket, None] = {}
        self.deadlines = Deadlines(self._unfinished, self._time_out, stalled_for)
        self._last_ended_at = 0.0
        self._drained = asyncio.Event()
        self._stream_error: ModelbayError | None = None
        self._only_streams_left = False

    @property
    def waiting(self) -> int:
        """How many of the clients' items no worker has taken yet."""
        return self._item_counts["client"]

    @property
    def request_count(self) -> int:
        """How many requests wait or run."""
        return len(self._unfinished)

    @property
    def has_suspects(self) -> bool:
        """Whether one should run now. A copy waits for its lane's turn, or it could keep killing workers."""
        if not self._suspects:
            return False
        if self.next_purpose() in (None, "copy") or time.monotonic() >= self._copies_due_at:
            return True
        return any(ticket.request.purpose != "copy" for ticket, _ in self._suspects)

    @property
    def has_work(self) -> bool:
        """Whether any item waits, though perhaps for the pool to open."""
        return bool(self._suspects) or any(self._lanes.values())

    @property
    def idle_seconds(self) -> float:
        if self._unfinished:
            return 0
        return time.monotonic() - max(self.opened_at, self._last_ended_at)

    @property
    def last_used_at(self) -> float:
        return max(self.opened_at, self.last_client_at, self._last_ended_at)

    @property
    def has_early_requests(self) -> bool:
        """Whether a request that came before the pool began to serve is still unanswered."""
        oldest = next(iter(self._unfinished), None)
        return oldest is not None and oldest.request.arrived <= self.opened_at

    def oldest_age(self) -> float:
        """How long the oldest request has waited or run. Waiting for the load does not count."""
        oldest = next(iter(self._unfinished), None)
        if not (oldest and self.opened_at):
            return 0
        return time.monotonic() - max(oldest.request.arrived, self.opened_at)

    def oldest_wait(self) -> float:
        """How long the client whose turn is next has waited. Waiting for the load does not count."""
        ticket = next(iter(self._lanes["client"]), None)
        return time.monotonic() - max(ticket.request.arrived, self.opened_at) if ticket else 0

    def next_purpose(self) -> Purpose | None:
        """The lane that the next batch comes from, if any has work."""
        if self._lanes["copy"] and time.monotonic() >= self._copies_due_at:
            return "copy"
        for purpose, lane in self._lanes.items():
            if lane and (self.opened_at or purpose == "copy"):
                return purpose
        return None

    def charge_copies(self, seconds: float) -> None:
        """Copies have had a worker for this long. They go last until the others have had their share."""
        self._copies_due_at = time.monotonic() + seconds * (1 - _COPY_SHARE) / _COPY_SHARE

    def items_waiting(self, purpose: Purpose) -> int:
        return self._item_counts[purpose]

    def open(self) -> None:
        self.opened_at = self.opened_at or time.monotonic()
        self._on_work()

    def admit(self, request: Request, version: Version, timeout: float, max_queue: int) -> Ticket:
        """Raises if it is full. If it is closed, the ticket has ended already.

        Any other ticket must go to `enqueue`, or to a worker, before the next `await`.
        """
        count = len(request.items)
        if not request.admitted and self._item_counts["client"] + count > max_queue:
            if count > max_queue:
                raise too_many_inputs(max_queue)
            if not self.closed:
                message = f"the queue is full (max_queue is {max_queue}); try again soon"
                raise Overloaded("queue_full", message)

        if request.purpose == "client":
            self.last_client_at = request.arrived
        request.admitted = True
        request.started = False
        deadlines = self.deadlines
        deadline = max(request.arrived, request.progressed_at) + timeout
        ticket = Ticket(
            request,
            version,
            timeout,
            deadline,
            deadlines.lost_time - request.lost_time,
            count,
            self._new_future(),
        )
        if self.closed:
            ticket.end(self.refusal, time.monotonic())
            return ticket
        self._unfinished[ticket] = None
        if deadline < deadlines.next_check:
            deadlines.check_at(deadline)
        return ticket

    def enqueue(self, ticket: Ticket) -> None:
        """Put a new ticket at the back of its lane."""
        purpose = ticket.request.purpose
        self._lanes[purpose][ticket] = None
        self._item_counts[purpose] += ticket.waiting
        self._on_work()

    def take_suspect(self) -> Entry:
        """The oldest, but a copy only after all others."""
        suspect = min(self._suspects, key=lambda entry: entry[0].request.purpose == "copy")
        self._suspects.remove(suspect)
        return suspect

    def take(self, purpose: Purpose, max_items: int) -> list[Entry]:
        """A batch for one distro. It takes one item from each request in turn, so no list holds others up."""
        batch: list[Entry] = []
        lane = self._lanes[purpose]
        disthash = None
        bytes_left = _MAX_BATCH_BYTES
        now = time.monotonic()
        while lane and len(batch) < max_items and bytes_left > 0:
            ticket = next(iter(lane))
            if batch and ticket.version.disthash != disthash:
                break
            disthash = ticket.version.disthash
            index = ticket.take_item(now)
            batch.append((ticket, index))
            bytes_left -= len(ticket.request.items[index].content) + len(ticket.request.parameters)
            if ticket.waiting:
                lane.move_to_end(ticket)
            else:
                del lane[ticket]
        self._item_counts[purpose] -= len(batch)
        return batch

    def reserve_output(self, ticket: Ticket, size: int) -> bool:
        """Whether an output of this size is wanted, and has room. If it has none, the request fails."""
        if ticket.ended:
            return False
        try:
            ticket.charge(size)
        except ModelbayError as error:
            self.end(ticket, error.with_traceback(None))
            return False
        return True

    def deliver(self, ticket: Ticket, index: int, outcome: Outcome) -> None:
        """Pass on what a worker has sent for one item."""
        if ticket.ended:
            return
        if outcome.error is not None or outcome.out_of_memory:
            self.fail(ticket, index, ticket.request.failure(outcome, index))
        elif outcome.partial:
            try:
                ticket.add_piece(index, outcome)
            except ModelbayError as error:
                self.end(ticket, error.with_traceback(None))
        elif ticket.add_outcome(index, outcome):
            self.end(ticket, None)

    def fail(self, ticket: Ticket, index: int, error: ModelbayError) -> None:
        """An item has failed, and with it the request, unless its items fail alone."""
        if not ticket.request.items_fail_alone:
            self.end(ticket, error)
        elif ticket.add_error(index, error):
            self.end(ticket, None)

    def retry(self, ticket: Ticket, index: int) -> None:
        """Put an item back, ahead of the others."""
        if ticket.ended:
            return
        ticket.put_back(index)
        lane = self._lanes[ticket.request.purpose]
        lane[ticket] = None
        lane.move_to_end(ticket, last=False)
        self._item_counts[ticket.request.purpose] += 1
        self._on_work()

    def retry_alone(self, ticket: Ticket, index: int) -> None:
        """Run an item again, next, and without batch mates that it could take down with it."""
        if not ticket.ended:
            self._suspects.append((ticket, index))
            self._on_work()

    def end(self, ticket: Ticket, error: ModelbayError | None) -> None:
        """Take a ticket out, with whatever items it still has waiting."""
        if ticket.ended:
            return
        if ticket.waiting:
            del self._lanes[ticket.request.purpose][ticket]
            self._item_counts[ticket.request.purpose] -= ticket.waiting
        if ticket.crashes:
            self._suspects = deque(entry for entry in self._suspects if entry[0] is not ticket)
        del self._unfinished[ticket]
        self._last_ended_at = time.monotonic()
        ticket.end(error, self._last_ended_at)
        if self.closed and not self._unfinished:
            self._drained.set()

    def close(self, refusal: ModelbayError | None) -> None:
        """Take no more requests, and let go of those that no client waits for."""
        if not self.closed:
            self.closed = True
            self.refusal = refusal
        self._end_all(None, lambda ticket: ticket.request.purpose == "copy")
        self._end_all(self.refusal, lambda ticket: ticket.request.purpose == "job" and not ticket.started_at)

    def end_remaining(self) -> None:
        """After `close`: refuse or move on what is left. An open stream cannot move, so it may stay."""
        for ticket in self._unfinished:
            ticket.request.lost_time = self.deadlines.lost_by(ticket)
        self._end_all(self.refusal, lambda ticket: bool(self.refusal) or not ticket.request.streaming)
        self._only_streams_left = True
        if self._stream_error:
            self._end_all(self._stream_error, lambda _: True)

    async def drain(self, timeout: float | None) -> None:
        """After `close`: give the requests this long to finish, then wait for the streams that stay."""
        if self._unfinished and timeout != 0:
            await wait_for_event(self._drained, timeout)
        self.end_remaining()
        if self._unfinished:
            await self._drained.wait()
        self.deadlines.stop()

    def cut_streams_short(self, error: ModelbayError) -> None:
        """In a drain, give open streams no more time than other requests, and then this error."""
        self._stream_error = error
        if self._only_streams_left:
            self.end_remaining()

    def _end_all(self, error: ModelbayError | None, is_chosen: Callable[[Ticket], bool]) -> None:
        for ticket in list(filter(is_chosen, self._unfinished)):
            self.end(ticket, error)

    def _time_out(self, ticket: Ticket) -> None:
        stage = "running" if ticket.started_at else "waiting"
        message = f"the request was still {stage} after {ticket.timeout:g} s, the backend's timeout"
        has_waited = not ticket.started_at or ticket.started_at - ticket.request.arrived > ticket.timeout / 10
        kind = Overloaded if has_waited else ModelbayError
        self.end(ticket, kind("deadline_exceeded", message))
