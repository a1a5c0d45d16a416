"""The requests that wait for one pool. There is no batch timer: a free worker takes what is there."""

import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import get_args

from backends.messages import Outcome
from serving.errors import ModelbayError
from serving.pool.request import DOES_NOT_FIT, Piece, Purpose, Task, Ticket

_MOST_BATCH_BYTES = 256 << 20
_FIRST_BATCH = 8


def fair_share(waiting: int, workers: int, limit: int) -> int:
    return min(limit, math.ceil(waiting / workers))


def affordable(seconds_per_item: float | None, seconds: float) -> int:
    """How many items a worker gets through in this time. Until it has been timed, only a few."""
    if seconds_per_item is None:
        return _FIRST_BATCH
    return max(1, int(seconds / max(seconds_per_item, 1e-9)))


class Queue:
    def __init__(self) -> None:
        self._lock = lock = threading.Lock()
        self._work = threading.Condition(lock)
        self._emptied = threading.Condition(lock)
        self._lanes: dict[Purpose, OrderedDict[Ticket, None]] = {
            each: OrderedDict() for each in get_args(Purpose)
        }
        self._counts = dict.fromkeys(self._lanes, 0)
        self._suspects: deque[Task] = deque()
        self._unfinished: set[Ticket] = set()
        self.refusal: ModelbayError | None = None
        self._idle = 0
        self._hurry: tuple[ModelbayError, threading.Event] | None = None
        self.opened_at = 0.0
        self._last_ended = 0.0
        self.closed = False

    @property
    def waiting(self) -> int:
        """Clients' items."""
        return self._counts["client"]

    @property
    def idle_seconds(self) -> float:
        with self._lock:
            return 0 if self._unfinished else time.monotonic() - max(self.opened_at, self._last_ended)

    def next_wait(self) -> float:
        """Of the client whose turn is next. Waiting for the load does not count."""
        with self._lock:
            ticket = next(iter(self._lanes["client"]), None)
        return time.monotonic() - max(ticket.request.arrived, self.opened_at) if ticket else 0

    def open(self) -> None:
        """Let the workers at it. Until now, only copies are run."""
        with self._lock:
            self.opened_at = self.opened_at or time.monotonic()
            self._work.notify_all()

    def close(self, patience: float, error: ModelbayError | None) -> None:
        """Take no more, and give the rest some time. Those left end with `error`; None sends them on."""
        with self._lock:
            if not self.closed:
                self.closed, self.refusal = True, error
            for ticket in list(self._unfinished):
                if ticket.request.purpose == "copy" or (
                    ticket.request.purpose == "job" and not ticket.started
                ):
                    self._end(ticket, None if ticket.request.purpose == "copy" else self.refusal)
            self._emptied.wait_for(lambda: not self._unfinished, patience)
            for ticket in list(self._unfinished):
                if self.refusal or not ticket.begun:
                    self._end(ticket, self.refusal)
            # Open streams cannot move, so they finish here.
            self._emptied.wait_for(lambda: not self._unfinished or self._cut_short())
            for ticket in list(self._unfinished):
                self._end(ticket, self._cut_short())

    def drop_copies(self) -> None:
        with self._lock:
            for ticket in [each for each in self._unfinished if each.request.purpose == "copy"]:
                self._end(ticket, None)

    def hurry(self, error: ModelbayError, until: threading.Event) -> None:
        """If this queue drains before `until` is set, its streams get no more time than other requests."""
        with self._lock:
            self._hurry = (error, until)
            self._emptied.notify_all()

    def put(self, ticket: Ticket, limit: int) -> None:
        with self._lock:
            if self.closed:
                return self._end(ticket, self.refusal)
            request = ticket.request
            if not request.admitted and self._counts["client"] + len(ticket.waiting) > limit:
                raise ModelbayError("queue_full", f"the queue is full (max_queue is {limit}); try again soon")
            request.admitted = True
            self._unfinished.add(ticket)
            self._lanes[request.purpose][ticket] = None
            self._counts[request.purpose] += len(ticket.waiting)
            return self._work.notify() if self._idle else None

    def take(
        self, size: Callable[[int], int], wanted: Callable[[], bool], spare: int | None = None
    ) -> list[Task]:
        """Wait for a batch of up to `size(waiting)` items. Empty once `wanted` turns false; see `wake`.

        `spare` is the most for a batch that a client might come to wait behind.
        """
        with self._lock:
            self._idle += 1
            while (is_wanted := wanted()) and not self._has_work():
                self._work.wait()
            self._idle -= 1
            tasks = self._batch(size, spare) if is_wanted else []
            if self._idle and self._has_work():
                self._work.notify()
            return tasks

    def top_up(self, size: Callable[[int], int]) -> list[Task]:
        """Items to join a running batch, without waiting. Idle workers and suspects go first."""
        with self._lock:
            return [] if self._idle or self._suspects else self._batch(size)

    def wake(self) -> None:
        with self._lock:
            self._work.notify_all()

    def finish(self, results: Iterable[tuple[Task, Outcome]]) -> None:
        with self._lock:
            for (ticket, index), outcome in results:
                if ticket.ended:
                    continue
                if outcome.out_of_memory:  # The library's own words go to the log: they list other processes.
                    self._end(ticket, ticket.request.error("out_of_memory", DOES_NOT_FIT, index))
                    continue
                if outcome.error is not None:
                    self._end(ticket, ticket.request.failure(outcome, index))
                    continue
                if outcome.partial:
                    ticket.begun = True
                    ticket.pieces.put(Piece(ticket.version, index, outcome))
                    continue
                ticket.outcomes[index] = outcome
                if ticket.answered:
                    self._end(ticket, None)

    def fail(self, ticket: Ticket, error: ModelbayError) -> None:
        with self._lock:
            self._end(ticket, error)

    def run_again(self, task: Task) -> None:
        """Put an item back, ahead of the others."""
        ticket, index = task
        with self._lock:
            if not ticket.ended:
                ticket.waiting.appendleft(index)
                turns = self._lanes[ticket.request.purpose]
                turns[ticket] = None
                turns.move_to_end(ticket, last=False)
                self._counts[ticket.request.purpose] += 1
                self._work.notify()

    def run_alone(self, task: Task) -> None:
        """Run an item again, next, and without batch mates that it could take down with it."""
        with self._lock:
            if not task[0].ended:
                self._suspects.append(task)
                self._work.notify()

    def _cut_short(self) -> ModelbayError | None:
        """The error to end open streams with, while a `hurry` holds."""
        if not self._hurry:
            return None
        error, until = self._hurry
        return None if until.is_set() else error

    def _has_work(self) -> bool:
        return bool(self._suspects or self._next_lane())

    def _next_lane(self) -> Purpose | None:
        for purpose, turns in self._lanes.items():
            if turns and (self.opened_at or purpose == "copy"):
                return purpose
        return None

    def _batch(self, size: Callable[[int], int], spare: int | None = None) -> list[Task]:
        """One item from each request in turn, so that a long list does not hold up the others."""
        if self._suspects:
            return [self._suspects.popleft()]
        if not (purpose := self._next_lane()):
            return []
        tasks: list[Task] = []
        turns, most = self._lanes[purpose], size(self._counts[purpose])
        if spare and purpose != "client" and self.opened_at:
            most = min(most, spare)
        room, now = _MOST_BATCH_BYTES, time.monotonic()
        while turns and len(tasks) < most and room > 0:
            ticket = next(iter(turns))
            if tasks and ticket.version.disthash != tasks[0][0].version.disthash:
                break
            index = ticket.waiting.popleft()
            tasks.append((ticket, index))
            room -= len(ticket.request.items[index].content) + len(ticket.request.parameters)
            ticket.started = ticket.started or now
            if ticket.waiting:
                turns.move_to_end(ticket)
            else:
                del turns[ticket]
        self._counts[purpose] -= len(tasks)
        return tasks

    def _end(self, ticket: Ticket, error: ModelbayError | None) -> None:
        if ticket.ended:
            return
        if ticket in (turns := self._lanes[ticket.request.purpose]):
            del turns[ticket]
            self._counts[ticket.request.purpose] -= len(ticket.waiting)
        if ticket.deaths:
            self._suspects = deque(task for task in self._suspects if task[0] is not ticket)
        self._unfinished.discard(ticket)
        ticket.finished = self._last_ended = time.monotonic()
        ticket.error = error
        ticket.ended = True
        ticket.pieces.put(None)
        if self.closed:
            self._emptied.notify_all()
