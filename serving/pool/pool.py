"""The workers that run one revision, and their queue."""

import itertools
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from backends.errors import BundleError
from backends.messages import Assignment, Description, MediaLimits
from backends.plugins import placing
from backends.plugins.catalog import Catalog
from serving.errors import ModelbayError
from serving.launchers.base import Launcher, Process, WorkerSpec
from serving.launchers.cores import usable_cores
from serving.metrics import Metrics
from serving.pool.autoscale import keep_fitting
from serving.pool.queue import Queue
from serving.pool.replica import Slot
from serving.pool.worker_log import WorkerOutput
from serving.revisions import Revision
from serving.schemas import Startup
from serving.worker.protocol import WorkerState
from settings.backend import BackendSettings
from storage.blobs import Stamp
from storage.bundle import StagedBundle
from storage.records import Version
from storage.registry import Registry

_CRASH_LOOP = 4
_STARTUP: tuple[WorkerState, ...] = ("Loading", "Preheating")

log = logging.getLogger("modelbay")


@dataclass(frozen=True)
class Site:
    """What all the pools of one server share."""

    registry: Registry
    catalog: Catalog
    launcher: Launcher
    metrics: Metrics
    runtime_settings: Mapping[str, Mapping[str, Any]]
    media_limits: MediaLimits


class Pool:
    """Takes requests from the moment it exists. They wait until it is loaded and its queue is opened."""

    def __init__(
        self,
        backend: str,
        revision: Revision,
        site: Site,
        output: WorkerOutput,
        on_collapse: Callable[[], None],
    ) -> None:
        self.backend = backend
        self.revision = revision
        self.settings = BackendSettings.parse(revision.settings)
        self.output = output
        self.queue = Queue()
        self.meter = site.metrics.meter(backend, revision.model)
        self.slots: list[Slot] = []
        """Replaced, never edited, so that readers need no lock."""
        self.size = self.settings.worker_range.initial
        """How many workers it should have."""
        self.may_shrink = True
        self.description: Description | None = None
        self.fault = ""
        """Why the pool could not load, or collapsed."""
        self.asleep = False
        """True for a pool that will never load. It holds requests until its backend has woken."""
        self.wanted = False
        """Whether a request has come."""
        self._site = site
        self._on_collapse = on_collapse
        self._changed = threading.Condition()
        self._contents: StagedBundle | None = None
        self._verified: dict[str, Stamp] = {}
        self._holding = ExitStack()
        self._earlier_batches: Counter[int] = Counter()
        self._startup: Startup | None = None

    @property
    def serving(self) -> bool:
        return bool(self.queue.opened_at) and not self.queue.closed

    @property
    def ready(self) -> bool:
        return self.serving and any(slot.state == "Running" for slot in self.slots)

    @property
    def gone(self) -> bool:
        return self.queue.closed and not any(slot.thread.is_alive() for slot in self.slots)

    @property
    def version(self) -> Version | None:
        """With its distro as it is now. None once it has been deleted."""
        return self._site.registry.get(self.revision.model)

    def running(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.state == "Running" and not slot.leaving]

    def batch_sizes(self) -> dict[int, int]:
        total = sum((slot.feeder.batch_sizes.copy() for slot in self.slots), self._earlier_batches)
        return dict(sorted(total.items()))

    def startup(self) -> Startup | None:
        return self._startup

    def fitting(self, size_before: int) -> int:
        """A pool that scales takes over with as many workers as the traffic has needed."""
        _, first, most = self.settings.worker_range
        return min(most, max(first, size_before))

    def resize(self, size: int) -> None:
        """Workers that leave finish what they hold. Those that are not running go first, then the idle."""
        with self._changed:
            if self.queue.closed:
                return
            for slot in self.slots:
                if slot.state == "Exited":
                    self._earlier_batches = self._earlier_batches + slot.feeder.batch_sizes
                    self.slots = [each for each in self.slots if each is not slot]
            staying = [slot for slot in self.slots if not slot.leaving]
            for slot in sorted(
                staying, key=lambda each: (each.state != "Running", not each.feeder.held, each.index)
            )[size:]:
                slot.leave()
            self._add_slots(size - len(staying))
            self.size = size

    def _add_slots(self, count: int) -> None:
        """The lowest free indexes, as they spread the workers over the GPUs."""
        taken = {slot.index for slot in self.slots if not slot.leaving}
        free = (index for index in itertools.count() if index not in taken)
        added = [Slot(self, index) for index in itertools.islice(free, max(0, count))]
        for slot in added:
            slot.thread.start()
        self.slots = [*self.slots, *added]

    def suits(self, revision: Revision) -> bool:
        """Whether these workers can carry on as that revision."""
        same_workers = self.settings.same_workers(BackendSettings.parse(revision.settings))
        return (self.serving or self.asleep) and revision.model == self.revision.model and same_workers

    def adopt(self, revision: Revision) -> None:
        self.revision, self.settings = revision, BackendSettings.parse(revision.settings)

    def check_settings(self) -> None:
        """What can be known without starting a worker."""
        settings, catalog, launcher = self.settings, self._site.catalog, self._site.launcher
        launcher.check(settings, sealed=self._version().manifest.sealed)
        is_here = launcher.is_local and not settings.environment
        try:
            runtime = catalog.runtime(self._version().manifest.declared.impl)
            placing.check(catalog, runtime, settings.device.partition(":")[0], installed_here=is_here)
        except BundleError as error:
            raise ModelbayError("load_failed", str(error)) from None

    def verify(self) -> None:
        manifest = self._version().manifest
        self._site.launcher.check(self.settings, sealed=manifest.sealed)
        if not self._contents:
            self._site.registry.verify(manifest, self._verified)
            self._contents = self._holding.enter_context(self._site.registry.contents(manifest))

    def load(self) -> None:
        """Return once every worker has loaded and passed its examples."""
        self.verify()
        with self._changed:
            if not self.fault:
                self._add_slots(self.size)
            self._changed.wait_for(lambda: self.fault or len(self.running()) == self.size)
            if self.fault:
                raise ModelbayError("load_failed", self.fault)
            loaded = self.running()
            self.description = loaded[0].description
            self._startup = Startup(*(max(slot.seconds_in[state] for slot in loaded) for state in _STARTUP))
        if self.settings.worker_range.minimum < self.settings.worker_range.maximum:
            threading.Thread(
                target=keep_fitting, args=(self,), name=f"{self.backend}-size", daemon=True
            ).start()

    def cancel_load(self, reason: str) -> None:
        with self._changed:
            if not self.description:
                self.fault = self.fault or reason
                self._changed.notify_all()
        self.queue.drop_copies()  # A replay is part of the load.

    def retire(self, error: ModelbayError | None = None) -> None:
        """Drain, then end the workers. Requests still left get `error`, or else move to the next pool."""
        self._close(self.settings.drain_timeout if self.serving else 0, error)
        for slot in self.slots:
            slot.thread.join()
        self._holding.close()

    def would_give(self, version: Version, options: dict[str, Any]) -> bool:
        """Whether an answer from that version and distro, under those options, is this pool's answer too."""
        return version is self.version and options == self.settings.options

    def launch(self, worker: int, *, verify: bool) -> tuple[Process, Assignment]:
        assert self._contents
        site, version = self._site, self._version()
        if verify:
            site.registry.verify(version.manifest, self._verified)
        spec = WorkerSpec(self._contents, self.settings, self._threads(), site.media_limits)
        assignment = spec.assignment(worker, version.distro, site.runtime_settings)
        return site.launcher.launch(spec, self.output.add, self.queue.wake), assignment

    def notice(self, slot: Slot) -> None:
        """A slot's worker is running, or has failed."""
        with self._changed:
            self._changed.notify_all()
            if slot.state != "Error" or self.fault:
                return
            if not self.description:
                slot.leave()
                if (
                    self.size > self.settings.worker_range.initial
                ):  # One that was only taken over may be done without.
                    log.warning("going on without a worker: %s", slot.fault, extra={"backend": self.backend})
                    self.size -= 1
                else:
                    self.fault = slot.fault
                return
            log.warning("replacing a worker: %s", slot.fault, extra={"backend": self.backend})
            self.meter.restarted()
            if any(
                each.failures < _CRASH_LOOP or each.state == "Running"
                for each in self.slots
                if not each.leaving
            ):
                return
            self.fault = f"the workers keep failing: {slot.fault}"
        self._close(0, unavailable(self.backend))
        self._on_collapse()

    def _close(self, patience: float, error: ModelbayError | None) -> None:
        self.queue.close(patience, error)
        with self._changed:  # A resize that has begun ends first.
            for slot in self.slots:
                slot.close()

    def _threads(self) -> int:
        if self._site.launcher.is_local:
            return self.settings.threads or max(1, usable_cores() // self.settings.worker_range.maximum)
        return self.settings.threads or math.ceil(self.settings.cpus or 1)

    def _version(self) -> Version:
        return self._site.registry.resolve(self.revision.model)


def unavailable(backend: str) -> ModelbayError:
    """Predict callers are not told the cause: it may hold a traceback, or another caller's data."""
    message = f'the backend "{backend}" is in the Error state; `modelbay status {backend}` shows the cause'
    return ModelbayError("not_ready", message)
