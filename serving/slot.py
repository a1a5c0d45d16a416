"""One place in a pool: a thread that keeps a worker loaded, feeds it, and replaces it when it dies."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from typing import TYPE_CHECKING

from backends.messages import Assignment, Call, Description, Tuning
from serving.faults import translate
from serving.launcher import Process
from serving.queue import affordable, fair_share
from serving.tickets import Task
from serving.wire import Batch, Outcomes, Report, WorkerState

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
        self._pool = pool
        self._index = index
        self._held: dict[int, Task] = {}
        self._seconds_per_item: float | None = None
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
            self.state = report.state
            process.channel.limit_wait(deadline - time.monotonic())
            report = process.channel.receive(Report)
            if report.state == "Error":
                raise _LoadError(report.reason)
        self.description, self.state = report.description, report.state
        self._pool.notice(self)

    def _serve(self, process: Process) -> None:
        queue, channel, disthash = self._pool.queue, process.channel, None
        while tasks := queue.take(self._batch_size, lambda: process.alive and not self._closed.is_set()):
            self._held = {next(self._ids): task for task in tasks}
            calls = [
                Call(number, ticket.request.id, ticket.request.items[index], ticket.request.parameters)
                for number, (ticket, index) in self._held.items()
            ]
            version = tasks[0][0].version
            tuning = Tuning(version.distro.threshold, version.distro.mapping)
            channel.limit_wait(self._pool.settings.stall_limit)
            channel.send(Batch(calls, None if version.disthash == disthash else tuning))
            disthash = version.disthash
            self._pool.meter.batch_size.observe(len(calls))
            started, count = time.monotonic(), len(calls)
            del tasks, calls  # An idle worker must not keep the last requests' bodies alive.
            while self._held:
                queue.finish([(self._held.pop(each.id), each) for each in channel.receive(Outcomes).outcomes])
            self.failures, self._seconds_per_item = 0, (time.monotonic() - started) / count

    def _batch_size(self, waiting: int) -> int:
        settings = self._pool.settings
        batchable = self.description and self.description.batchable
        limit = min(settings.max_batch_size, affordable(self._seconds_per_item, settings.stall_limit))
        return fair_share(waiting, settings.workers, limit if batchable else 1)

    def _run_again(self, cause: str, *, stalled: bool) -> bool:
        """Deal with the items that a dead worker held. False if it held none."""
        held, self._held = self._held, {}
        for ticket, index in held.values():
            ticket.deaths[index] += 1
            no_time = ticket.deadline - time.monotonic() < self._pool.settings.stall_limit
            if stalled and (ticket.deaths[index] > 1 or (len(held) == 1 and no_time)):
                error = ticket.request.error("deadline_exceeded", f"the model hung: {cause}", index)
            elif ticket.deaths[index] > 1:
                error = ticket.request.error(
                    "worker_crashed", f"this input was run twice, and {cause}", index
                )
            else:
                self._pool.queue.run_alone((ticket, index))
                continue
            self._pool.queue.fail(ticket, error)
        if held:
            ids = ", ".join(sorted({ticket.request.id for ticket, _ in held.values()}))
            log.warning("a worker was lost holding %s", ids, extra={"backend": self._pool.backend})
        return bool(held)

    def _note_failure(self, fault: str, *, counts: bool) -> None:
        self.state, self.fault = "Error", fault
        self.failures += counts
        self._pool.notice(self)
