"""One place in a pool: a thread that keeps a worker loaded and fed, and replaces it when it dies."""

from __future__ import annotations

import itertools
import threading
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from backends.messages import Assignment, Description, Placed
from serving.launchers.base import Process
from serving.pool.feeder import Feeder, Loss
from serving.translation import translate
from serving.worker.protocol import HELLO, Hello, ProtocolError, Report, Unheard, WorkerState

if TYPE_CHECKING:
    from serving.pool.pool import Pool

_STEADY_AFTER = 30.0  # A worker that dies idle sooner than this counts towards a crash loop.
_GRACE = 2.0
_SHORT_GRACE = 0.2  # For a worker that is not about to exit: time for its last output to arrive.


class _LoadError(Exception):
    pass


class Slot:
    def __init__(self, pool: Pool, index: int) -> None:
        self.state: WorkerState = "Loading"
        self.process: Process | None = None
        self.placed: Placed | None = None
        self.description: Description | None = None
        self.failures = 0
        """How many workers in a row failed without a request to blame."""
        self.fault = ""
        self.feeder = Feeder(pool)
        self.seconds_in: dict[WorkerState, float] = {}
        self._pool = pool
        self.index, self.leaving = index, False
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._keep, name=f"{pool.backend}-{index}", daemon=True)

    @property
    def device(self) -> str | None:
        return placed.device if (placed := self.placed) else None

    def close(self) -> None:
        self._closed.set()
        if process := self.process:
            process.channel.interrupt()
        self._pool.queue.wake()

    def leave(self) -> None:
        """End once the worker has finished what it holds."""
        self.leaving = True
        if self.state == "Running":
            self._pool.queue.wake()
        else:
            self.close()

    def _keep(self) -> None:
        for attempt in itertools.count():
            try:
                self._use_one_worker(verify=attempt > 0)
            except Exception as error:  # Damaged files, or no process to be had.
                self._note_failure(translate(error).message, counts=True)
            if self.leaving or self._closed.wait(min(0.25 * (2 ** min(self.failures, 8) - 1), 30)):
                break
        self.state = "Exited"

    def _use_one_worker(self, *, verify: bool) -> None:
        pool, self.state, self.placed = self._pool, "Loading", None
        process, assignment = pool.launch(self.index, verify=verify)
        self.process = process
        loaded_at, fault = 0.0, ""
        loss: Loss = "crashed"
        grace = _GRACE
        try:
            model = self._load(process, assignment)
            loaded_at = time.monotonic()
            self.feeder.feed(
                process.channel,
                model,
                lambda: process.alive and not (self.leaving or self._closed.is_set()),
                self._note_success,
            )
            process.channel.interrupt()
        except _LoadError as error:
            fault = str(error)
        except TimeoutError:
            process.log_stack()
            loss = "stalled"
            grace = _SHORT_GRACE
            fault = (
                f"a worker made no progress for {pool.settings.stall_limit:g} s (worker_timeout)"
                if loaded_at
                else f"loading took longer than {pool.settings.load_timeout:g} s (load_timeout)"
            )
        except ProtocolError as error:
            fault = f"a worker was ended for a protocol error: it sent {error}"
            grace = _SHORT_GRACE
        except Unheard:
            loss = "stranded"
        except EOFError:
            pass
        except Exception as error:
            fault = translate(error).message
        finally:
            abandoned = self._closed.is_set() and (self.feeder.held or not loaded_at)
            cause = process.end(grace=0 if abandoned else grace)
            self.process = None
        if self._closed.is_set() or (self.leaving and not self.feeder.held):
            return
        if loaded_at and time.monotonic() - loaded_at > _STEADY_AFTER:
            self._note_success()
        loss = "stranded" if process.stranded else "over_limit" if process.over_limit else loss
        blamed = self.feeder.run_again(fault or f"its worker {cause}", loss)
        self._note_failure(
            fault or f"a worker {cause}{pool.output.last_words(process.pid)}", counts=not blamed
        )

    def _load(self, process: Process, assignment: Assignment) -> Description:
        deadline = time.monotonic() + self._pool.settings.load_timeout
        if self._closed.is_set():
            raise EOFError
        process.channel.limit_wait(self._pool.settings.load_timeout)
        since = time.monotonic()
        self._greet(process)
        process.channel.send(replace(assignment, path=process.folder))
        while True:
            process.channel.limit_wait(deadline - time.monotonic())
            report = process.channel.receive(Report)
            if report.state == "Error":
                raise _LoadError(report.reason)
            self.placed = report.placed or self.placed
            if self.placed and self.placed.resident_limit:
                process.limit_memory(self.placed.resident_limit)
            if process.over_limit:
                raise EOFError
            if report.state != self.state:
                self.seconds_in[self.state] = round(time.monotonic() - since, 3)
                self.description = report.description or self.description
                self.state, since = report.state, time.monotonic()
            if report.description:
                self._pool.notice(self)
                return report.description

    def _greet(self, process: Process) -> None:
        """Another environment has a modelbay of its own, or none."""
        environment = self._pool.settings.environment
        advice = f'the environment "{environment}" needs the same release of modelbay as the server'
        try:
            process.channel.send(HELLO)
            theirs = process.channel.receive(Hello)
        except ProtocolError:
            theirs = None
        except EOFError:
            if not (environment and process.pid):
                raise
            cause = process.end(_GRACE)
            raise _LoadError(
                f"{advice}: a worker {cause}{self._pool.output.last_words(process.pid)}"
            ) from None
        if theirs != HELLO:
            if process.node and not environment:
                raise _LoadError(f"the node {process.node} needs the same release of modelbay as the server")
            raise _LoadError(advice if environment else "modelbay has been upgraded; restart the server")

    def _note_success(self) -> None:
        self.failures = 0

    def _note_failure(self, fault: str, *, counts: bool) -> None:
        self.state, self.fault = "Error", fault
        self.failures += counts
        self._pool.notice(self)
