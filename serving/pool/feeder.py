"""Feed one loaded worker from its pool's queue, and deal with what it held if it dies."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from backends.messages import Description, Outcome, Tuning
from serving.pool.queue import affordable, fair_share
from serving.pool.request import DOES_NOT_FIT, Task
from serving.worker.protocol import Batch, Channel, Outcomes, ProtocolError

if TYPE_CHECKING:
    from serving.pool.pool import Pool

Loss = Literal["crashed", "stalled", "over_limit", "stranded"]
"""Items are stranded by a worker that was lost with its node, or before it had read them."""

_SPARE_SECONDS = 0.2
_MOST_STRANDINGS = 8  # After that, the request may be the cause after all.
_REGROWTH = 0.01  # Items per batch. Each try at a size that is too large costs a load.

log = logging.getLogger("modelbay")


class Feeder:
    """Outlives its slot's workers, and so does what it has learnt of their batches."""

    def __init__(self, pool: Pool) -> None:
        self.held: dict[int, Task] = {}
        self.batch_sizes: Counter[int] = Counter()
        self._pool = pool
        self._seconds_per_item: float | None = None
        self._fit_in_memory = math.inf
        self._disthash: str | None = None
        self._ids = itertools.count()

    def feed(
        self, channel: Channel, model: Description, wanted: Callable[[], bool], on_batch: Callable[[], None]
    ) -> None:
        self._model, self._disthash, self._wanted = model, None, wanted
        run = self._run_in_steps if model.streams else self._run_batch
        while tasks := self._pool.queue.take(self._batch_size, wanted, self._spare_size()):
            run(channel, tasks)
            on_batch()
            del tasks  # An idle worker must not keep the last requests' bodies alive.

    def run_again(self, cause: str, loss: Loss) -> bool:
        """Deal with the items that a dead worker held. False if it held none."""
        held, self.held, queue = [*self.held.values()], {}, self._pool.queue
        if not held:
            return False
        if loss == "over_limit" and len(held) > 1:
            self._fit_in_memory = len(held) // 2
        for ticket in {ticket for ticket, _ in held} if loss == "stranded" else ():
            ticket.strandings += 1
        for task in reversed(held) if self._model.streams else held:
            ticket, index = task
            if loss != "stranded" or ticket.begun or ticket.strandings > _MOST_STRANDINGS:
                ticket.deaths[index] = ticket.deaths.get(index, 0) + 1
                if verdict := self._verdict(task, cause, loss, alone=len(held) == 1):
                    queue.fail(ticket, ticket.request.error(*verdict, index))
                    continue
            (queue.run_alone if self._is_suspect(task) else queue.run_again)(task)
        ids = ", ".join(sorted({ticket.request.id for ticket, _ in held}))
        log.warning("a worker was lost holding %s", ids, extra={"backend": self._pool.backend})
        return True

    def _verdict(self, task: Task, cause: str, loss: Loss, *, alone: bool) -> tuple[str, str] | None:
        """The code and the message for an item that gets no further try."""
        ticket, _ = task
        spent = self._is_suspect(task, but_for=1)
        no_time = ticket.deadline - time.monotonic() < self._pool.settings.stall_limit
        if ticket.begun:
            return "worker_crashed", f"the stream cannot go on: {cause}"
        if loss == "stalled" and (spent or (alone and no_time)):
            return "deadline_exceeded", f"the model hung: {cause}"
        if loss == "over_limit" and spent:
            return "out_of_memory", DOES_NOT_FIT
        return ("worker_crashed", f"this input was run again, and {cause}") if spent else None

    def _is_suspect(self, task: Task, but_for: int = 0) -> bool:
        """Generations, one at a time, would use up everyone's timeout. So they get one more try together."""
        ticket, index = task
        return ticket.deaths.get(index, 0) - but_for > int(self._model.streams)

    def _run_batch(self, channel: Channel, tasks: list[Task]) -> None:
        started = time.monotonic()
        self._send(channel, tasks)
        while self.held:
            self._receive(channel)
        self._seconds_per_item = (time.monotonic() - started) / len(tasks)

    def _run_in_steps(self, channel: Channel, tasks: list[Task]) -> None:
        """Between steps, new items join and abandoned ones leave. A suspect gets no company."""
        alone = self._is_suspect(tasks[0])
        while tasks or self.held:
            self._send(channel, tasks, [number for number, (each, _) in self.held.items() if each.ended])
            self._receive(channel)
            tasks = [] if alone or not self._wanted() else self._pool.queue.top_up(self._batch_size)

    def _send(self, channel: Channel, tasks: list[Task], cancelled: Sequence[int] = ()) -> None:
        joining = {number: task for task, number in zip(tasks, self._ids, strict=False)}
        for number in cancelled:
            del self.held[number]
        self.held |= joining
        calls = [ticket.request.call(number, index) for number, (ticket, index) in joining.items()]
        tuning = None
        if tasks and (version := tasks[0][0].version).disthash != self._disthash:
            self._disthash = version.disthash
            tuning = Tuning(version.distro.threshold, version.distro.mapping)
        self._fit_in_memory += _REGROWTH * bool(tasks)
        channel.limit_wait(self._pool.settings.stall_limit)
        channel.send_batch(Batch(calls, tuning, list(cancelled)))
        if self.held:
            self._pool.meter.batch(len(self.held))
            self.batch_sizes[len(self.held)] += 1

    def _receive(self, channel: Channel) -> None:
        results: list[tuple[Task, Outcome]] = []
        try:
            for outcome in channel.receive(Outcomes).outcomes:
                if outcome.id not in self.held:
                    raise ProtocolError(f"an outcome for the call {outcome.id}, which it does not hold")
                task = self.held[outcome.id] if outcome.partial else self.held.pop(outcome.id)
                results.append((task, outcome))
        finally:  # What has left `held` would not be run again.
            self._pool.queue.finish(results)

    def _spare_size(self) -> int:
        return affordable(self._seconds_per_item, _SPARE_SECONDS) if self._seconds_per_item else 1

    def _batch_size(self, waiting: int) -> int:
        settings, model = self._pool.settings, self._model
        most = min(settings.max_batch_size, model.most_at_once or math.inf, self._fit_in_memory)
        limit = int(most) if model.batchable else 1
        if not model.streams:  # A batch must not look like a hang.
            seconds = min(settings.stall_limit / 2, model.batch_seconds or math.inf)
            limit = min(limit, affordable(self._seconds_per_item, seconds))
        return fair_share(waiting, self._pool.size, limit - len(self.held))
