"""One place in a pool: it keeps a worker loaded, and replaces it when it dies."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from backends.messages import Assignment, Description, Lock, Placed
from serving.concurrency import run_blocking, spawn, wait_for_event
from serving.launchers.base import Process
from serving.launchers.memory import MemoryUse
from serving.metrics import Meter
from serving.pool.batcher import Batcher
from serving.pool.channel import Channel, ProtocolError, UnreadError
from serving.pool.deaths import Deaths
from serving.pool.queue import Queue
from serving.pool.retries import Loss, LossKind
from serving.pool.worker_log import WorkerLog
from serving.translation import translate
from serving.worker.protocol import HELLO, Hello, Report, WorkerState, frame
from serving.worker.shared_buffer import SharedBuffer
from settings.backend import BackendSettings

_STABLE_AFTER = 30.0  # A worker that dies idle sooner than this counts towards a crash loop.
_EXIT_GRACE = 2.0
_OUTPUT_GRACE = 0.2  # For a worker that is not about to exit: time for its last output to arrive.
_MAX_BACKOFF = 30.0

log = logging.getLogger("modelbay")


@dataclass(frozen=True)
class ReplicaContext:
    """What a pool gives each of its replicas."""

    backend_id: str
    queue: Queue
    meter: Meter
    deaths: Deaths
    worker_log: WorkerLog
    shared_buffer: SharedBuffer | None
    settings: Callable[[], BackendSettings]
    launch: Callable[[int], Awaitable[tuple[Process, Assignment]]]
    """Starts a worker for the replica with this index."""
    record_lock: Callable[[Lock], Awaitable[None]]
    """Stores which packages the bundle's environment has, for the version's later workers."""
    on_capacity: Callable[[], None]
    """The worker may have room for more items."""
    on_state: Callable[["Replica"], None]
    """The worker is now running, or has failed."""


class _LoadError(Exception):
    """The worker cannot load. The message says why."""


class _NoHandshake(EOFError):
    """A worker in another environment has exited before it said hello. The message is the likely cause."""


class Replica:
    """Owned by a pool, on the event loop. Its task starts one worker after another, until it is closed."""

    def __init__(self, index: int, context: ReplicaContext) -> None:
        self.index = index
        self.state: WorkerState = "Loading"
        self.process: Process | None = None
        self.placed: Placed | None = None
        self.description: Description | None = None
        self.seconds_in: dict[WorkerState, float] = {}
        self.failures = 0
        """How many workers in a row have failed without a request to blame."""
        self.fault = ""
        """Why the last one failed."""
        self.has_died = False
        """Whether the last one exited without reporting an error, as when it is killed."""
        self.leaving = False
        self.batcher = Batcher(context.queue, context.settings, context.meter, context.shared_buffer)
        self._context = context
        self._channel: Channel | None = None
        self._closed = asyncio.Event()
        self.task = spawn(self._supervise())

    def memory(self) -> MemoryUse | None:
        return self.process.memory() if self.process else None

    def close(self) -> None:
        """End the worker now."""
        self._closed.set()
        if self._channel:
            self._channel.hang_up()

    def leave(self) -> None:
        """End the worker once it has finished what it holds."""
        self.leaving = True
        if not self.batcher.held:
            self.close()

    async def _supervise(self) -> None:
        while not self._closed.is_set():
            try:
                await self._run_worker()
            except Exception as error:  # Damaged files, or no process to be had.
                self._fail(translate(error).message, counts=True)
            if self.leaving:
                break
            backoff = 0.25 * (2 ** min(self.failures, 8) - 1)
            await wait_for_event(self._closed, min(backoff, _MAX_BACKOFF))
        self.state = "Exited"

    async def _run_worker(self) -> None:
        """Start one worker, serve with it until it ends, and deal with its end."""
        self.state = "Loading"
        self.placed = None
        process, assignment = await self._context.launch(self.index)
        self.process = process
        loaded_at = None
        try:
            self._channel = channel = Channel(process.socket)
            model = await self._load(process, channel, assignment)
            loaded_at = time.monotonic()
            await self.batcher.run(channel, model, self._on_progress)
        except Exception as error:
            if self._channel:
                self._channel.detach()
            self._channel = None
            await self._end_worker(process, error, loaded_at)

    async def _load(self, process: Process, channel: Channel, assignment: Assignment) -> Description:
        if self._closed.is_set():
            raise EOFError
        load_timeout = self._context.settings().load_timeout
        state_began = time.monotonic()
        deadline = state_began + load_timeout
        channel.set_timeout(load_timeout)
        is_named = bool(self._context.settings().environment) and not assignment.environment
        await self._shake_hands(process, channel, self._environment_advice() if is_named else None)
        assignment = replace(assignment, path=process.folder)
        channel.send([frame(assignment)])
        own_facts = {}

        while True:
            channel.set_timeout(deadline - time.monotonic())
            report = await channel.receive(Report)
            if report.state == "Error":
                raise _LoadError(report.reason)
            if lock := report.restarts_in:
                await self._shake_hands(process, channel, "no worker can start with the bundle's packages")
                await self._context.record_lock(lock)
                channel.send([frame(replace(assignment, environment=None))])
                own_facts["packages"] = list(lock.pins)
            self.placed = report.placed or self.placed
            if self.placed and self.placed.resident_limit:
                await run_blocking(process.limit_memory, self.placed.resident_limit)
            if process.over_limit:
                raise EOFError
            if report.state != self.state:
                self.seconds_in[self.state] = round(time.monotonic() - state_began, 3)
                self.state = report.state
                state_began = time.monotonic()
            if report.description:
                self.description = replace(report.description, facts=report.description.facts | own_facts)
                self._context.on_state(self)
                return self.description

    async def _shake_hands(self, process: Process, channel: Channel, suspect: str | None) -> None:
        """Check that both sides speak one protocol. `suspect` says why another environment may not."""
        channel.send([frame(HELLO)])
        try:
            if await channel.receive(Hello) == HELLO:
                return
        except ProtocolError:
            pass
        except EOFError:
            if suspect and process.pid:
                raise _NoHandshake(suspect) from None
            raise

        if suspect:
            raise _LoadError(suspect)
        if process.node:
            raise _LoadError(f"the node {process.node} needs the same release of modelbay as the server")
        raise _LoadError("modelbay has been upgraded; restart the server")

    def _environment_advice(self) -> str:
        environment = self._context.settings().environment
        return f'the environment "{environment}" needs the same release of modelbay as the server'

    def _on_progress(self) -> None:
        if self.leaving and not self.batcher.held:
            self.close()
        else:
            self._context.on_capacity()

    async def _end_worker(self, process: Process, error: Exception, loaded_at: float | None) -> None:
        """Make sure that the process is gone, retry what it held, and report the failure."""
        grace = _OUTPUT_GRACE if isinstance(error, TimeoutError | ProtocolError) else _EXIT_GRACE
        if self._closed.is_set() and (self.batcher.held or not loaded_at):
            grace = 0
        try:
            if isinstance(error, TimeoutError):
                await run_blocking(process.log_stack)
            exit_cause = await run_blocking(process.end, grace)
        except Exception as failure:  # What it held must run again all the same.
            exit_cause = f"could not be ended: {translate(failure)}"
        self.process = None
        if self._closed.is_set() and not self.batcher.held:
            return

        if loaded_at and (self.batcher.has_answered or time.monotonic() - loaded_at > _STABLE_AFTER):
            self.failures = 0
        fault = self._fault_from(error, is_loaded=bool(loaded_at))
        lost = self.batcher.recover(Loss(_kind_of_loss(process, error), fault or f"the worker {exit_cause}"))
        if self._closed.is_set():
            return
        if lost:
            ids = ", ".join(sorted({ticket.request.id for ticket, _ in lost}))
            log.warning("a worker was lost holding %s", ids, extra={"backend": self._context.backend_id})
        if loaded_at and not process.stranded:
            self._context.deaths.record(fault or f"a worker {exit_cause}", (ticket for ticket, _ in lost))
        self.has_died = not fault
        if not fault:
            fault = f"a worker {exit_cause}{self._context.worker_log.last_lines(process.pid)}"
        if isinstance(error, _NoHandshake):
            fault = f"{error}: {fault}"
        self._fail(fault, counts=not lost)

    def _fault_from(self, error: Exception, *, is_loaded: bool) -> str | None:
        """None if the worker has simply gone, so that its exit status has to tell."""
        settings = self._context.settings()
        match error:
            case EOFError():
                return None
            case _LoadError():
                return str(error)
            case TimeoutError() if is_loaded:
                return f"a worker made no progress for {settings.stall_limit:g} s (worker_timeout)"
            case TimeoutError():
                return f"loading took longer than {settings.load_timeout:g} s (load_timeout)"
            case ProtocolError():
                return f"a worker was ended for a protocol error: it sent {error}"
        return translate(error).message

    def _fail(self, fault: str, *, counts: bool) -> None:
        self.state = "Error"
        self.fault = fault
        if counts:
            self.failures += 1
        self._context.on_state(self)


def _kind_of_loss(process: Process, error: Exception) -> LossKind:
    if process.stranded:
        return "stranded"
    if process.over_limit:
        return "over_limit"
    if isinstance(error, UnreadError):
        return "unread"
    return "stalled" if isinstance(error, TimeoutError) else "crashed"
