"""Move batches from a queue to one worker, and its outcomes back."""

import asyncio
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from backends.messages import Description, Distro, Outcome
from serving.metrics import Meter
from serving.pool import retries
from serving.pool.channel import Channel, ProtocolError
from serving.pool.queue import Queue
from serving.pool.request import Purpose
from serving.pool.retries import Loss
from serving.pool.ticket import Entry, Ticket
from serving.worker.protocol import Batch, Outcomes, frame_batch
from serving.worker.shared_buffer import Lease, SharedBuffer
from settings.backend import BackendSettings

_FIRST_BATCH_SIZE = 8
_BACKGROUND_BATCH_SECONDS = 0.2  # A client may come to wait behind a batch of jobs or copies.
_COPY_BATCH_SECONDS = 0.025  # Shorter while there is traffic, as a client is then sure to wait.
_JOB_SHARE_OF_STREAMS = 0.75
_RECENT_CLIENT_SECONDS = 5.0
_BATCHES_TIMED = 8
_REGROWTH = 0.01  # Items per batch. Each try at a size that does not fit in memory costs a load.


def fair_share(waiting: int, workers: int, limit: int) -> int:
    return min(limit, math.ceil(waiting / workers))


class Batcher:
    """Tracks the items that one worker holds. Lives on the event loop.

    Its replica's task receives, in `run`. The pool sends, from wherever work or room turns up.
    It outlives the replica's workers, and so does what it has learnt about their batches.
    """

    def __init__(
        self,
        queue: Queue,
        settings: Callable[[], BackendSettings],
        meter: Meter,
        shared_buffer: SharedBuffer | None,
    ) -> None:
        self.held: dict[int, Entry] = {}
        """By call id."""
        self.batch_sizes: Counter[int] = Counter()
        self.last_progress = 0.0
        """When the worker last got work while idle, or sent something."""
        self._longest_wait = 0.0
        self._queue = queue
        self._settings = settings
        self._meter = meter
        self._shared_buffer = shared_buffer
        self._call_ids = itertools.count()
        self._seconds_per_item: float | None = None
        self._recent_batches: deque[tuple[int, float]] = deque(maxlen=_BATCHES_TIMED)
        """The size and the seconds of each."""
        self._max_items_in_memory = math.inf
        self._paused: asyncio.Event | None = None

        # About the present worker.
        self.has_answered = False
        """Whether it has finished a batch."""
        self._channel: Channel | None = None
        self._model: Description
        self._disthash: str | None = None
        self._batch_started_at = 0.0
        self._batch_size = 0
        self._holds_suspect = False
        self._holds_copies = False
        self._unacknowledged: Batch | None = None
        self._leases: list[Lease] = []
        """The ranges that the worker may still read. Dropping one sooner would give it another's input."""

    @property
    def can_start_batch(self) -> bool:
        return self._channel is not None and not (self.held or self._unacknowledged or self._paused)

    @property
    def can_join_batch(self) -> bool:
        """A model that streams takes new items between its steps."""
        is_running = self._channel is not None and bool(self.held)
        return is_running and self._model.streams and not (self._unacknowledged or self._holds_suspect)

    @property
    def stalled_for(self) -> float:
        """How long the worker has been silent, if that is far longer than it has ever needed. Else 0."""
        silence = time.monotonic() - self.last_progress
        usual = min(2 * self._longest_wait, self._settings().stall_limit * 3 / 4)
        return silence if self.held and silence > usual else 0

    @property
    def items_per_second(self) -> float | None:
        """Over its last batches, with the present one as if it ended now. None if it has had none."""
        batches = list(self._recent_batches)
        if self.held:
            batches.append((len(self.held), time.monotonic() - self._batch_started_at))
        if not batches:
            return None
        return sum(size for size, _ in batches) / max(sum(seconds for _, seconds in batches), 1e-9)

    def pause(self) -> asyncio.Event:
        """Start no batch until `resume`. The event is set once the worker is idle."""
        self._paused = asyncio.Event()
        if not self.held:
            self._paused.set()
        return self._paused

    def resume(self) -> None:
        self._paused = None

    async def run(self, channel: Channel, model: Description, on_progress: Callable[[], None]) -> None:
        """Receive a loaded worker's outcomes, until the channel raises."""
        self._channel = channel
        self._model = model
        self._disthash = None
        self.has_answered = False
        self._holds_copies = False
        channel.pause_timeout()
        try:
            while True:
                on_progress()
                if model.streams and self.held and not self._unacknowledged:
                    self._send([])  # Cancels what has ended, if anything has.
                await self._receive(channel)
        finally:
            self._channel = None

    def send_work(self, workers: int) -> None:
        """Give the worker its share of what waits. `workers` is how many share the queue."""
        if self._queue.has_suspects:
            self._holds_suspect = True
            ticket, index = self._queue.take_suspect()
            self._note_purpose(ticket.request.purpose)
            self._send([(ticket, index)])
        elif purpose := self._queue.next_purpose():
            size = self._queue.items_waiting(purpose)
            if size > 1 or self.held:
                size = fair_share(size, workers, self._free_capacity(purpose))
            self._holds_suspect = False
            self._note_purpose(purpose)
            self._send(self._queue.take(purpose, size))

    def _note_purpose(self, purpose: Purpose) -> None:
        if purpose == "copy":
            self._queue.charge_copies(_BACKGROUND_BATCH_SECONDS)  # A guess, until the batch has been timed.
            self._holds_copies = True

    def send_alone(self, ticket: Ticket) -> None:
        """Give the idle worker a ticket's only item, which has not been queued."""
        self._holds_suspect = False
        self._send([(ticket, ticket.take_item(time.monotonic()))])

    def recover(self, loss: Loss) -> list[Entry]:
        """Retry or fail the items of a worker that is gone. Returns them."""
        held, self.held = self.held, {}
        unacknowledged, self._unacknowledged = self._unacknowledged, None
        self._leases.clear()
        if not held:
            return []
        if loss.kind == "over_limit" and len(held) > 1:
            self._max_items_in_memory = len(held) // 2

        if loss.kind == "unread":
            unread = {call.id for call in unacknowledged.calls} if unacknowledged else set(held)
            self._retry([held[id] for id in held if id in unread], loss._replace(kind="stranded"))
            self._retry([held[id] for id in held if id not in unread], loss._replace(kind="crashed"))
        else:
            self._retry(list(held.values()), loss)
        self._queue.deadlines.add_lost_time(time.monotonic() - self.last_progress)
        return list(held.values())

    def _retry(self, entries: list[Entry], loss: Loss) -> None:
        stall_limit = self._settings().stall_limit
        retries.retry_or_fail(self._queue, entries, loss, stall_limit, streams=self._model.streams)

    def _free_capacity(self, purpose: Purpose) -> int:
        """How many more items the worker may take."""
        settings, model = self._settings(), self._model
        if not model.batchable:
            return 1 - len(self.held)
        limit = int(min(settings.max_batch_size, model.most_at_once or math.inf, self._max_items_in_memory))
        if not model.streams:  # A batch must not look like a hang.
            seconds = min(settings.stall_limit / 2, model.batch_seconds or math.inf)
            limit = min(limit, self._items_within(seconds) or _FIRST_BATCH_SIZE)
        if purpose != "client" and model.takes_turns:  # More would gain nothing, and take clients' turns.
            holds_one = any(ticket.request.purpose != "client" for ticket, _ in self.held.values())
            return 0 if holds_one else min(1, limit - len(self.held))
        if purpose == "job" and model.streams:  # A client should not wait for a whole generation to end.
            limit = max(1, int(limit * _JOB_SHARE_OF_STREAMS))
        if purpose != "client" and self._queue.opened_at and not self.held:
            has_clients = time.monotonic() - self._queue.last_client_at < _RECENT_CLIENT_SECONDS
            seconds = _COPY_BATCH_SECONDS if purpose == "copy" and has_clients else _BACKGROUND_BATCH_SECONDS
            limit = min(limit, self._items_within(seconds) or 1)
        return limit - len(self.held)

    def _items_within(self, seconds: float) -> int | None:
        """How many items the worker gets through in this time. None until it has been timed."""
        if self._seconds_per_item is None:
            return None
        return max(1, int(seconds / max(self._seconds_per_item, 1e-9)))

    def _send(self, entries: list[Entry]) -> None:
        assert self._channel
        was_idle = not self.held
        cancelled = []
        if not was_idle:
            cancelled = [id for id, (ticket, _) in self.held.items() if ticket.ended]
            if not (entries or cancelled):
                return

        batch = Batch([], None, cancelled)
        for entry in entries:
            ticket, index = entry
            call_id = next(self._call_ids)
            self.held[call_id] = entry
            batch.calls.append(ticket.request.call(call_id, index))
        if entries:
            first_ticket, _ = entries[0]
            version = first_ticket.version
            if version.disthash != self._disthash:
                self._disthash = version.disthash
                batch.distro = Distro(version.distro.threshold, version.distro.mapping)
        # A model that streams may never run empty, and would keep every lease.
        shared_buffer = None if self._model.streams else self._shared_buffer
        self._channel.send(frame_batch(batch, shared_buffer, self._leases))

        # The rest is done while the worker runs.
        if entries:
            self._max_items_in_memory += _REGROWTH
        if was_idle:
            self.last_progress = self._batch_started_at = time.monotonic()
            self._batch_size = len(entries)
            self._channel.set_timeout(self._settings().stall_limit)
        if self._model.streams:
            self._unacknowledged = batch
        else:
            self._count_batch(len(entries))

    async def _receive(self, channel: Channel) -> None:
        message = await channel.receive(Outcomes)
        if message.progressed is not None:
            self._note_progress(message.progressed)
            if message.outcomes:
                await self._receive_piece(channel, message)
            return
        if self._model.streams:
            self._count_step(message)
            if message.first_outputs and self._model.task == "text-generation":
                self._time_first_tokens(message.first_outputs)

        for position, outcome in enumerate(message.outcomes):
            if outcome.id not in self.held:
                raise ProtocolError(f"an outcome for the call {outcome.id}, which it does not hold")
            ticket, index = self.held[outcome.id]
            if position in message.attached:
                await self._receive_attachment(channel, ticket, outcome, message.attached[position])
            else:
                self._queue.reserve_output(ticket, len(outcome.output))
            if not outcome.partial:
                del self.held[outcome.id]
            self._queue.deliver(ticket, index, outcome)

        if message.acknowledges:
            self._unacknowledged = None
        now = time.monotonic()
        if now - self.last_progress > self._longest_wait:
            self._longest_wait = now - self.last_progress
        self.last_progress = now
        if not self.held and not self._unacknowledged:
            channel.pause_timeout()
            self._end_batch(now - self._batch_started_at)

    async def _receive_attachment(
        self, channel: Channel, ticket: Ticket, outcome: Outcome, size: int
    ) -> None:
        if not self._queue.reserve_output(ticket, size):
            await channel.skip_attachment(size)
            return
        try:
            output: Any = await channel.receive_attachment(size)
        except Exception:  # The item will run again, and be charged again.
            ticket.refund(size)
            raise
        outcome.output = output

    async def _receive_piece(self, channel: Channel, message: Outcomes) -> None:
        """A piece from amid a batch. A model's own thread may send one after its call has ended."""
        piece, attached_size = message.outcomes[0], message.attached.get(0)
        if piece.id not in self.held:
            await channel.skip_attachment(attached_size or 0)
            return
        ticket, index = self.held[piece.id]
        if attached_size:
            await self._receive_attachment(channel, ticket, piece, attached_size)
        else:
            self._queue.reserve_output(ticket, len(piece.output))
        self._queue.deliver(ticket, index, piece)

    def _note_progress(self, call_id: int) -> None:
        """A report counts only if someone waits for the call, or the worker can drop it after this step."""
        now = time.monotonic()
        ticket, _ = self.held.get(call_id, (None, 0))
        if ticket and (self._model.streams or not ticket.ended):
            self.last_progress = now
            ticket.note_progress()
        elif self.held and now - self.last_progress > self._settings().stall_limit:
            raise TimeoutError  # As the channel would, had the worker been silent.

    def _end_batch(self, seconds: float) -> None:
        self._leases.clear()
        self.has_answered = True
        if self._batch_size and not self._model.streams:
            self._seconds_per_item = seconds / self._batch_size
            self._recent_batches.append((self._batch_size, seconds))
            if self._holds_copies:
                self._queue.charge_copies(seconds)
        self._holds_copies = False
        if self._paused:
            self._paused.set()

    def _count_step(self, message: Outcomes) -> None:
        """Forget the calls that the worker has dropped, and count those that took part in its step."""
        running = len(self.held)
        if self._unacknowledged and message.acknowledges:
            for call_id in self._unacknowledged.cancelled:
                self.held.pop(call_id, None)  # It may have finished first.
            running = len(self.held)
        elif self._unacknowledged:
            running -= len(self._unacknowledged.calls)
        if running:
            self._count_batch(running)

    def _time_first_tokens(self, call_ids: tuple[int, ...]) -> None:
        """Once for each request, by its earliest item. Jobs and copies wait by design, and are left out."""
        for call_id in call_ids:
            ticket, _ = self.held.get(call_id, (None, 0))
            if ticket and not (ticket.first_token_at or ticket.ended):
                ticket.note_first_token()
                request = ticket.request
                if request.purpose == "client" and not (request.is_copy or request.has_first_token):
                    request.has_first_token = True
                    self._meter.first_token(ticket.first_token_at - request.arrived)

    def _count_batch(self, size: int) -> None:
        self._meter.batch(size)
        self.batch_sizes[size] += 1
