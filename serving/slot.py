"""One place in a pool: a thread that keeps a worker loaded, feeds it, and replaces it when it dies."""

from __future__ import annotations

import itertools
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from backends.messages import Assignment, Description, Tuning
from serving.faults import translate
from serving.launcher import Process
from serving.queue import affordable, fair_share
from serving.tickets import Task
from serving.wire import Batch, Channel, Outcomes, Report, WorkerState

if TYPE_CHECKING:
    from serving.pool import Pool

_STEADY_AFTER = 30.0  # A worker that dies idle sooner than this counts towards a crash loop.
_GRACE = 2.0

log = logging.getLogger("modelbay")


class _LoadError(Exception):
    pass


class Slot:
    def __init__(self, pool: Pool, index: int) -> None:
        self.state: WorkerState = "Loading"
        self.process: Process | None = None
        self.description: Description | None = None
        self.failures = 0
        """How many workers in a row failed without a request to blame."""
        self.fault = ""
        self.batch_sizes: Counter[int] = Counter()
        self.seconds_in: dict[WorkerState, float] = {}
        self._pool = pool
        self._index = index
        self._held: dict[int, Task] = {}
        self._seconds_per_item: float | None = None
        self._disthash: str | None = None
        self._ids = itertools.count()
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._keep, name=f"{pool.backend}-{index}", daemon=True)

    def close(self) -> None:
        self._closed.set()
        if process := self.process:
            process.channel.interrupt()
        self._pool.queue.wake()

    def _keep(self) -> None:
        for attempt in itertools.count():
            try:
                self._use_one_worker(self._pool.assignment(self._index, verify=attempt > 0))
            except Exception as error:  # Damaged files, or no process to be had.
                self._note_failure(translate(error).message, counts=True)
            if self._closed.wait(min(0.25 * (2 ** min(self.failures, 8) - 1), 30)):
                break
        self.state = "Exited"

    def _use_one_worker(self, assignment: Assignment) -> None:
        pool = self._pool
        self.process = process = pool.launch(assignment)
        loaded_at, fault, stalled = 0.0, "", False
        try:
            self._load(process, assignment)
            loaded_at = time.monotonic()
            self._serve(process)
        except _LoadError as error:
            fault = str(error)
        except TimeoutError:
            process.log_stack()
            stalled = True
            fault = (
                f"a worker made no progress for {pool.settings.stall_limit:g} s (worker_timeout)"
                if loaded_at
                else f"loading took longer than {pool.settings.load_timeout:g} s (load_timeout)"
            )
        except EOFError:
            pass
        except Exception as error:
            fault = translate(error).message
        finally:
            abandoned = self._closed.is_set() and (self._held or not loaded_at)
            cause = process.end(grace=0 if abandoned else 0.2 if stalled else _GRACE)
            self.process = None
        if self._closed.is_set():
            return
        steady = loaded_at and time.monotonic() - loaded_at > _STEADY_AFTER
        self.failures = 0 if steady else self.failures
        blamed = self._run_again(fault or f"its worker {cause}", stalled=stalled)
        self._note_failure(
            fault or f"a worker {cause}{pool.output.last_words(process.pid)}", counts=not blamed
        )

    def _load(self, process: Process, assignment: Assignment) -> None:
        deadline = time.monotonic() + self._pool.settings.load_timeout
        if self._closed.is_set():
            raise EOFError
        process.channel.limit_wait(self._pool.settings.load_timeout)
        process.channel.send(assignment)
        report = Report("Loading")
        while report.state != "Running":
            self.state, since = report.state, time.monotonic()
            process.channel.limit_wait(deadline - time.monotonic())
            report = process.channel.receive(Report)
            self.seconds_in[self.state] = round(time.monotonic() - since, 3)
            if report.state == "Error":
                raise _LoadError(report.reason)
        self.description, self.state = report.description, report.state
        self._pool.notice(self)

    def _serve(self, process: Process) -> None:
        assert self.description
        queue, self._disthash = self._pool.queue, None
        run = self._run_in_steps if self.description.streams else self._run_batch
        while tasks := queue.take(self._batch_size, lambda: process.alive and not self._closed.is_set()):
            run(process.channel, tasks)
            self.failures = 0
            del tasks  # An idle worker must not keep the last requests' bodies alive.

    def _run_batch(self, channel: Channel, tasks: list[Task]) -> None:
        started = time.monotonic()
        self._send(channel, tasks)
        while self._held:
            self._receive(channel)
        self._seconds_per_item = (time.monotonic() - started) / len(tasks)

    def _run_in_steps(self, channel: Channel, tasks: list[Task]) -> None:
        """Between steps, new items join and abandoned ones leave. A suspect gets no company."""
        ticket, index = tasks[0]
        alone = ticket.deaths[index] > 1
        while tasks or self._held:
            self._send(
                channel, tasks, [number for number, (each, _) in self._held.items() if each.ended.is_set()]
            )
            self._receive(channel)
            tasks = [] if alone else self._pool.queue.top_up(self._batch_size)

    def _send(self, channel: Channel, tasks: list[Task], cancelled: Sequence[int] = ()) -> None:
        joining = {next(self._ids): task for task in tasks}
        self._held = {
            number: task for number, task in self._held.items() if number not in cancelled
        } | joining
        calls = [ticket.request.call(number, index) for number, (ticket, index) in joining.items()]
        tuning = None
        if tasks and (version := tasks[0][0].version).disthash != self._disthash:
            self._disthash, tuning = (
                version.disthash,
                Tuning(version.distro.threshold, version.distro.mapping),
            )
        channel.limit_wait(self._pool.settings.stall_limit)
        channel.send(Batch(calls, tuning, list(cancelled)))
        if self._held:
            self._pool.meter.batch_size.observe(len(self._held))
            self.batch_sizes[len(self._held)] += 1

    def _receive(self, channel: Channel) -> None:
        outcomes, held = channel.receive(Outcomes).outcomes, self._held
        self._pool.queue.finish(
            [(held[each.id] if each.partial else held.pop(each.id), each) for each in outcomes]
        )

    def _batch_size(self, waiting: int) -> int:
        assert self.description
        settings, model = self._pool.settings, self.description
        limit = (
            min(settings.max_batch_size, model.most_at_once or settings.max_batch_size)
            if model.batchable
            else 1
        )
        if not model.streams:  # A batch must not look like a hang.
            seconds = min(settings.stall_limit / 2, model.batch_seconds or math.inf)
            limit = min(limit, affordable(self._seconds_per_item, seconds))
        return fair_share(waiting, settings.workers, limit - len(self._held))

    def _run_again(self, cause: str, *, stalled: bool) -> bool:
        """Deal with the items that a dead worker held. False if it held none."""
        held, self._held, queue = self._held, {}, self._pool.queue
        # Long generations, one at a time, would use up everyone's timeout. So they get one more try together.
        shared_tries = int(bool(self.description and self.description.streams))
        for task in reversed(held.values()) if shared_tries else held.values():
            ticket, index = task
            ticket.deaths[index] += 1
            no_time = ticket.deadline - time.monotonic() < self._pool.settings.stall_limit
            spent = ticket.deaths[index] > 1 + shared_tries
            if ticket.begun:
                queue.fail(
                    ticket, ticket.request.error("worker_crashed", f"the stream cannot go on: {cause}", index)
                )
            elif stalled and (spent or (len(held) == 1 and no_time)):
                queue.fail(
                    ticket, ticket.request.error("deadline_exceeded", f"the model hung: {cause}", index)
                )
            elif spent:
                queue.fail(
                    ticket,
                    ticket.request.error("worker_crashed", f"this input was run again, and {cause}", index),
                )
            else:
                (queue.run_alone if ticket.deaths[index] > shared_tries else queue.run_again)(task)
        if held:
            ids = ", ".join(sorted({ticket.request.id for ticket, _ in held.values()}))
            log.warning("a worker was lost holding %s", ids, extra={"backend": self._pool.backend})
        return bool(held)

    def _note_failure(self, fault: str, *, counts: bool) -> None:
        self.state, self.fault = "Error", fault
        self.failures += counts
        self._pool.notice(self)
