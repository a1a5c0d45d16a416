"""The workers that run one revision, and their queue."""

import asyncio
import itertools
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import msgspec

from backends.errors import BundleError
from backends.messages import Assignment, Description, Item, MediaLimits
from backends.plugins import placing
from backends.plugins.catalog import Catalog
from serving.concurrency import run_blocking, spawn, wait_for_event
from serving.environments import Environments
from serving.errors import ModelbayError
from serving.examples import own_examples
from serving.launchers.base import Launcher, Process, WorkerSpec
from serving.launchers.cores import usable_cores
from serving.metrics import Metrics
from serving.pool import autoscale
from serving.pool.batcher import Batcher
from serving.pool.deaths import Deaths
from serving.pool.queue import Queue
from serving.pool.replica import Replica, ReplicaContext
from serving.pool.request import Request
from serving.pool.ticket import Ticket
from serving.pool.worker_log import WorkerLog
from serving.revisions import Revision, same_setting
from serving.schemas import Startup
from serving.worker import shared_buffer
from serving.worker.shared_buffer import Lease, SharedBuffer
from settings.backend import WORKER_KEYS, BackendSettings
from storage.blobs import Stamp
from storage.bundle import StagedBundle
from storage.records import Manifest, Version
from storage.registry import Registry

_CRASH_LOOP_FAILURES = 4
_MIN_STALL_SECONDS = 2.0
_MAX_SECONDS_TO_PAUSE = 1.0

log = logging.getLogger("modelbay")


@dataclass(frozen=True)
class Dependencies:
    """What all the pools of one server share."""

    registry: Registry
    catalog: Catalog
    launcher: Launcher
    environments: Environments
    metrics: Metrics
    runtime_settings: Mapping[str, Mapping[str, Any]]
    media_limits: MediaLimits


class PoolState(Enum):
    """Until a pool serves, its queue holds requests. From CRASHED or DRAINING on, it takes none."""

    PENDING = auto()
    LOADING = auto()
    LOAD_FAILED = auto()
    LOADED = auto()
    """It runs copies, for a replay, but no clients' requests yet."""
    SERVING = auto()
    CRASHED = auto()
    """Its workers kept failing."""
    DRAINING = auto()
    CLOSED = auto()


class Pool:
    """Loads, feeds and retires one revision's workers. Owned by a controller, on the event loop.

    It accepts requests from the moment that it exists.
    """

    def __init__(
        self,
        backend_id: str,
        revision: Revision,
        dependencies: Dependencies,
        worker_log: WorkerLog,
        on_crash: Callable[[], None],
        spare_workers: Callable[["Pool"], int] | None = None,
    ) -> None:
        """`spare_workers` says how many more workers there is memory for, if that is limited."""
        self.backend_id = backend_id
        self.revision = revision
        self.settings = settings_of(revision)
        self.state = PoolState.PENDING
        self.fault = ""
        """Why it could not load, or has crashed."""
        self.died_loading = False
        """Whether its load failed because a worker died, and not by an error or a timeout."""
        self.queue = Queue(self._schedule_dispatch, self._stalled_for)
        self.meter = dependencies.metrics.meter(backend_id, revision.model)
        self.deaths = Deaths()
        self.replicas: list[Replica] = []
        self.size = self.settings.worker_range.initial
        """How many workers it should have."""
        self.description: Description | None = None
        self.startup: Startup | None = None

        self._loop = asyncio.get_running_loop()
        self._dependencies = dependencies
        self._worker_log = worker_log
        self._on_crash = on_crash
        self._spare_workers = spare_workers
        self._may_shrink = True
        self._dispatch_is_scheduled = False
        self._requests_come_singly = False
        self._load_ended = asyncio.Event()
        self._shared_buffer: SharedBuffer | None = None
        self._bundle: StagedBundle | None = None
        self._open_bundle = ExitStack()
        self._verified_files: dict[str, Stamp] = {}
        self._past_batch_sizes: Counter[int] = Counter()

    @property
    def serving(self) -> bool:
        return self.state is PoolState.SERVING

    @property
    def ready(self) -> bool:
        return self.serving and any(replica.state == "Running" for replica in self.replicas)

    @property
    def version(self) -> Version | None:
        """With its distro as it is now. None once it has been deleted."""
        return self._dependencies.registry.get(self.revision.model)

    def running(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "Running" and not replica.leaving]

    def batch_sizes(self) -> dict[int, int]:
        total = sum((replica.batcher.batch_sizes for replica in self.replicas), self._past_batch_sizes)
        return dict(sorted(total.items()))

    def items_per_second(self) -> float | None:
        """How fast its running workers have been getting through their work. None if that is not known."""
        rates = [replica.batcher.items_per_second for replica in self.running()]
        known = [rate for rate in rates if rate is not None]
        if not rates:
            return 0.0
        return len(rates) * sum(known) / len(known) if known else None

    def problem(self) -> str | None:
        """Why a pool that should be serving is not getting through its requests, if it is not."""
        if not self.serving:
            return None
        batchers = [replica.batcher for replica in self.running()]
        if not batchers:
            return "no worker is running"
        silence = min(batcher.stalled_for for batcher in batchers)
        if not self.queue.waiting or silence < _MIN_STALL_SECONDS:
            return None
        return f"no worker has answered for {silence:.0f} s, and {self.queue.waiting} item(s) are waiting"

    def _stalled_for(self) -> float:
        return max((replica.batcher.stalled_for for replica in self.replicas), default=0)

    def would_answer_alike(self, version: Version, options: dict[str, Any]) -> bool:
        """Whether an answer from that version and distro, under those options, is this pool's answer too."""
        return version is self.version and same_setting("options", options, self.settings.options)

    async def examples(self) -> list[Request]:
        """The bundle's examples as requests. Empty if it is sealed, to keep its content out of reports."""
        version = self.version
        if not version or version.manifest.sealed:
            return []
        try:
            examples = await run_blocking(own_examples, self._dependencies.registry, version.manifest)
        except OSError:  # A version with damaged files is one to switch away from.
            return []
        return [
            Request(
                f"example {number}",
                [Item(msgspec.json.encode(example.input), is_json=True)],
                msgspec.json.encode(example.parameters),
                purpose="copy",
            )
            for number, example in enumerate(examples, 1)
        ]

    # Loading

    async def check_settings(self) -> None:
        """Raise for what can be known without starting a worker."""
        await run_blocking(self._check_device)

    async def verify(self) -> None:
        """Raise if the version's files are damaged, or no worker could be started."""
        if not self._bundle:
            self._bundle = await run_blocking(self._verify_and_open)

    def starting_size(self, workers_before: int) -> int:
        """A pool that scales starts with as many workers as the traffic has needed, within its range."""
        limits = self.settings.worker_range
        return min(limits.maximum, max(limits.initial, workers_before))

    async def load(self, size: int) -> None:
        """Return once this many workers have loaded and passed their examples."""
        self.size = size
        if self.state is PoolState.PENDING:
            self.state = PoolState.LOADING
            try:
                await self.verify()
                if self._dependencies.launcher.is_local and shared_buffer.EXISTS_HERE:
                    self._shared_buffer = SharedBuffer()
            except Exception as error:
                self._fail_load(str(error))
                raise
        if self.state is PoolState.LOADING:
            self._add_replicas(self.size)
            await self._load_ended.wait()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self.fault:
            raise ModelbayError("load_failed", self.fault)

    def cancel_load(self, reason: str) -> None:
        if self.state in (PoolState.PENDING, PoolState.LOADING):
            self._fail_load(reason)

    def _fail_load(self, fault: str) -> None:
        self.state = PoolState.LOAD_FAILED
        self.fault = self.fault or fault
        self._load_ended.set()

    def _finish_load(self) -> None:
        running = self.running()
        self.state = PoolState.LOADED
        self.description = running[0].description
        self.startup = Startup(
            load_seconds=max(replica.seconds_in["Loading"] for replica in running),
            examples_seconds=max(replica.seconds_in["Preheating"] for replica in running),
        )
        self._load_ended.set()

    # Serving

    def serve(self) -> None:
        """Let the workers of a loaded pool take clients' requests."""
        if self.state is not PoolState.LOADED:
            return
        self.state = PoolState.SERVING
        self.queue.open()
        if self.settings.worker_range.minimum < self.settings.worker_range.maximum:
            spawn(self._autoscale())

    def put(self, request: Request, timeout: float, version: Version | None = None) -> Ticket | None:
        """Queue a request, or raise why not. None means that it should ask the next pool.

        `version` gives it another distro than the stored one.
        """
        version = version or self._dependencies.registry.get(self.revision.model)
        if not version:
            if self.queue.closed and not self.queue.refusal:  # It was deleted once this pool had retired.
                return None
            raise unavailable(self.backend_id)

        # No batch mates are to be expected, unless it is one of many that move here from another pool.
        is_alone = self._requests_come_singly and not request.admitted and not self.queue.request_count
        ticket = self.queue.admit(request, version, timeout, self.settings.max_queue)
        if ticket.ended:
            return ticket
        if is_alone and ticket.waiting == 1 and (batcher := self._idle_batcher()):
            batcher.send_alone(ticket)  # Queueing takes longer than a small model.
        else:
            self.queue.enqueue(ticket)
        return ticket

    def lease_for_body(self, size: int) -> Lease | None:
        """Memory that the workers can read a request's tensors from, if there is room."""
        return self._shared_buffer.lease_for_body(size) if self._shared_buffer else None

    @asynccontextmanager
    async def one_worker_paused(self, max_seconds: float) -> AsyncIterator[None]:
        """Leave one worker's cores free, so that another pool's worker can be timed on equal terms."""
        running = self.running()
        if not running or (self.description and self.description.streams):  # It might never run empty.
            yield
            return
        batcher = running[0].batcher

        def resume() -> None:
            batcher.resume()
            self._schedule_dispatch()

        timer = None
        try:
            await wait_for_event(batcher.pause(), _MAX_SECONDS_TO_PAUSE)
            timer = self._loop.call_later(max_seconds, resume)
            yield
        finally:
            if timer:
                timer.cancel()
            resume()

    def change_revision(self, revision: Revision) -> None:
        """Carry on as a revision that needs the same workers."""
        self.revision = revision
        self.settings = settings_of(revision)

    def allow_shrinking(self, allowed: bool) -> None:
        self._may_shrink = allowed

    def resize(self, size: int) -> None:
        """Workers that leave finish what they hold. Those that are not running go first, then the idle."""
        for replica in self.replicas:
            if replica.state == "Exited":
                self._past_batch_sizes = self._past_batch_sizes + replica.batcher.batch_sizes
        self.replicas = [replica for replica in self.replicas if replica.state != "Exited"]

        staying = [replica for replica in self.replicas if not replica.leaving]
        staying.sort(
            key=lambda replica: (replica.state != "Running", not replica.batcher.held, replica.index)
        )
        for replica in staying[size:]:
            replica.leave()
        self._add_replicas(max(0, size - len(staying)))
        self.size = size

    async def _autoscale(self) -> None:
        autoscaler = autoscale.Autoscaler()
        while self.serving:
            busy = sum(bool(replica.batcher.held) for replica in self.replicas)
            reading = autoscale.Reading(self.queue.oldest_wait(), busy)
            size = autoscaler.advise(self.size, len(self.running()), reading, self.settings)
            if size > self.size and self._spare_workers:
                size = min(size, self.size + self._spare_workers(self))
            if size > self.size or (size < self.size and self._may_shrink):
                why = "requests are waiting" if size > self.size else "fewer will do"
                self._log(logging.INFO, f"going from {self.size} to {size} workers, as {why}")
                self.resize(size)
            await asyncio.sleep(autoscale.TICK)

    def _idle_batcher(self) -> Batcher | None:
        if self.state is PoolState.SERVING:
            for replica in self._longest_idle_first():
                if replica.batcher.can_start_batch and not replica.leaving:
                    return replica.batcher
        return None

    def _schedule_dispatch(self) -> None:
        """Dispatch at the end of the loop's turn, so that requests which came together share a batch."""
        if not self._dispatch_is_scheduled:
            self._dispatch_is_scheduled = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """Give waiting items to the idle workers, and the rest to those that stream."""
        self._dispatch_is_scheduled = False
        if not self.queue.has_work:
            return
        self._requests_come_singly = self.queue.request_count == 1
        replicas = self._longest_idle_first()
        for replica in replicas:
            if replica.batcher.can_start_batch and not replica.leaving:
                replica.batcher.send_work(self.size)
        # A suspect needs a worker to itself, so let one run empty.
        if self.description and self.description.streams and not self.queue.has_suspects:
            for replica in replicas:
                if replica.batcher.can_join_batch and not replica.leaving:
                    replica.batcher.send_work(self.size)

    def _longest_idle_first(self) -> list[Replica]:
        if len(self.replicas) == 1:
            return self.replicas
        return sorted(self.replicas, key=lambda replica: replica.batcher.last_progress)

    # Replicas

    def _add_replicas(self, count: int) -> None:
        """They get the lowest free indexes, which spread the workers over the GPUs."""
        context = ReplicaContext(
            backend_id=self.backend_id,
            queue=self.queue,
            meter=self.meter,
            deaths=self.deaths,
            worker_log=self._worker_log,
            shared_buffer=self._shared_buffer,
            settings=lambda: self.settings,
            launch=lambda index: run_blocking(self._launch, index),
            record_lock=lambda lock: run_blocking(
                self._dependencies.environments.record, self.revision.digest, lock
            ),
            on_capacity=self._dispatch,
            on_state=self._on_replica_state,
        )
        taken = {replica.index for replica in self.replicas if not replica.leaving}
        free = (index for index in itertools.count() if index not in taken)
        self.replicas += [Replica(index, context) for index in itertools.islice(free, count)]

    def _on_replica_state(self, replica: Replica) -> None:
        if self.state in (PoolState.LOADING, PoolState.LOAD_FAILED):
            self._on_load_progress(replica)
        elif self.state is not PoolState.CRASHED:
            self.queue.deadlines.set_outage(not self.running())
            if replica.state == "Error":
                self._on_worker_lost(replica)

    def _on_load_progress(self, replica: Replica) -> None:
        if replica.state == "Error":
            replica.leave()
        if self.state is not PoolState.LOADING:
            return
        if replica.state == "Error":
            if self.size <= self.settings.worker_range.initial:
                self.died_loading = replica.has_died
                self._fail_load(replica.fault)
                return
            # This one was only wanted because the pool before had grown.
            self._log(logging.WARNING, f"going on without a worker: {replica.fault}")
            self.size -= 1
        if len(self.running()) == self.size:
            self._finish_load()

    def _on_worker_lost(self, replica: Replica) -> None:
        self._log(logging.WARNING, f"replacing a worker: {replica.fault}")
        self.meter.restarted()
        staying = [other for other in self.replicas if not other.leaving]
        if any(other.state == "Running" or other.failures < _CRASH_LOOP_FAILURES for other in staying):
            return

        self.fault = f"the workers keep failing: {replica.fault}"
        if self.state is not PoolState.DRAINING:
            self.state = PoolState.CRASHED
        self.queue.close(unavailable(self.backend_id))
        self.queue.end_remaining()
        for failed in self.replicas:
            failed.close()
        self._on_crash()

    # Retiring

    async def retire(self, error: ModelbayError | None = None, *, drains_fully: bool = False) -> None:
        """Drain, then end the workers. Requests still left get `error`, or else move on to the next pool.

        With `drains_fully`, `drain_timeout` counts only from a call of `limit_drain`.
        """
        timeout: float | None = 0
        if self.serving:
            timeout = None if drains_fully else self.settings.drain_timeout
        self.state = PoolState.DRAINING
        self.queue.close(error)
        await self.queue.drain(timeout)
        for replica in self.replicas:
            replica.close()
        for replica in self.replicas:
            await replica.task
        if self._shared_buffer:
            self._shared_buffer.close()
        if self._bundle:
            try:
                await run_blocking(self._open_bundle.close)
            except OSError as error:
                self._log(logging.ERROR, f"a sealed bundle's files were not removed: {error}")
        self.state = PoolState.CLOSED

    def limit_drain(self) -> None:
        self._loop.call_later(self.settings.drain_timeout, self.queue.end_remaining)

    # These block, so they run in a thread. They change nothing that the loop reads.

    def _check_device(self) -> None:
        settings, manifest = self.settings, self._resolve().manifest
        catalog, launcher = self._dependencies.catalog, self._dependencies.launcher
        self._check_launch(manifest)
        is_here = launcher.is_local and not settings.environment
        try:
            runtime = catalog.runtime(manifest.declared.impl)
            placing.check(catalog, runtime, settings.device.partition(":")[0], installed_here=is_here)
        except BundleError as error:
            raise ModelbayError("load_failed", str(error)) from None

    def _check_launch(self, manifest: Manifest) -> None:
        self._dependencies.launcher.check(self.settings, sealed=manifest.sealed)
        self._dependencies.environments.check(self.settings, manifest)

    def _verify_and_open(self) -> StagedBundle:
        registry, manifest = self._dependencies.registry, self._resolve().manifest
        self._check_launch(manifest)
        registry.verify(manifest, self._verified_files)
        return self._open_bundle.enter_context(registry.contents(manifest))

    def _launch(self, index: int) -> tuple[Process, Assignment]:
        assert self._bundle
        dependencies, version = self._dependencies, self._resolve()
        if self.description:  # The pool has loaded before, so its files may have changed since.
            dependencies.registry.verify(version.manifest, self._verified_files)
        descriptor = self._shared_buffer.descriptor if self._shared_buffer else None
        environment = dependencies.environments.wanted_by(self.settings, self.revision.digest)
        spec = WorkerSpec(
            version.manifest.name,
            self._bundle,
            self.settings,
            self._threads(),
            dependencies.media_limits,
            descriptor,
            environment,
        )
        assignment = spec.assignment(index, version.distro, dependencies.runtime_settings)
        return dependencies.launcher.launch(spec, self._worker_log.add), assignment

    def _threads(self) -> int:
        if self.settings.threads:
            return self.settings.threads
        if self._dependencies.launcher.is_local:
            return max(1, usable_cores() // self.settings.worker_range.maximum)
        return math.ceil(self.settings.cpus or 1)

    def _resolve(self) -> Version:
        return self._dependencies.registry.resolve(self.revision.model)

    def _log(self, level: int, message: str) -> None:
        log.log(level, "%s", message, extra={"backend": self.backend_id})


def unavailable(backend_id: str) -> ModelbayError:
    """The error for predict callers. It leaves out the cause, which may hold another caller's data."""
    message = (
        f'the backend "{backend_id}" is in the Error state; `modelbay status {backend_id}` shows the cause'
    )
    return ModelbayError("not_ready", message)


def settings_of(revision: Revision) -> BackendSettings:
    return BackendSettings.over_defaults(revision.settings, revision.defaults)


def same_workers(first: Revision, second: Revision) -> bool:
    """Whether workers started for one revision can carry on as the other."""
    if first.model != second.model:
        return False
    old, new = settings_of(first), settings_of(second)
    return all(same_setting(key, getattr(old, key), getattr(new, key)) for key in WORKER_KEYS)
