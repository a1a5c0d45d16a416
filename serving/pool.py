"""The workers that run one revision, and their queue."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import msgspec

from backends import placing
from backends.catalog import Catalog
from backends.errors import BundleError
from backends.messages import Assignment, Description, Tuning
from serving.cores import usable_cores
from serving.errors import ModelbayError
from serving.launcher import Launcher, Process
from serving.metrics import Metrics
from serving.output import WorkerOutput
from serving.queue import Queue
from serving.revisions import Revision
from serving.slot import Slot
from serving.views import Startup
from serving.wire import WorkerState
from settings.backend import BackendSettings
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
        self._holding = ExitStack()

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

    def batch_sizes(self) -> dict[int, int]:
        total = sum((slot.feeder.batch_sizes.copy() for slot in self.slots), Counter[int]())
        return dict(sorted(total.items()))

    def startup(self) -> Startup | None:
        if not self.description:
            return None
        return Startup(*(max(slot.seconds_in[state] for slot in self.slots) for state in _STARTUP))

    def suits(self, revision: Revision) -> bool:
        """Whether these workers can carry on as that revision."""
        same_workers = self.settings.same_workers(BackendSettings.parse(revision.settings))
        return (self.serving or self.asleep) and revision.model == self.revision.model and same_workers

    def adopt(self, revision: Revision) -> None:
        self.revision, self.settings = revision, BackendSettings.parse(revision.settings)

    def check_settings(self) -> None:
        """What can be known without starting a worker."""
        settings, catalog = self.settings, self._site.catalog
        self._site.launcher.check(settings.environment)
        try:
            runtime = catalog.runtime(self._version().manifest.declared.impl)
            placing.check(
                catalog, runtime, settings.device.partition(":")[0], installed_here=not settings.environment
            )
        except BundleError as error:
            raise ModelbayError("load_failed", str(error)) from None

    def verify(self) -> None:
        self._site.launcher.check(self.settings.environment)
        if not self._contents:
            self._site.registry.verify(manifest := self._version().manifest)
            self._contents = self._holding.enter_context(self._site.registry.contents(manifest))

    def load(self) -> None:
        """Return once every worker has loaded and passed its examples."""
        self.verify()
        with self._changed:
            if not self.fault:
                self.slots = [Slot(self, index) for index in range(self.settings.workers)]
                for slot in self.slots:
                    slot.thread.start()
            self._changed.wait_for(lambda: self.fault or all(slot.state == "Running" for slot in self.slots))
            if self.fault:
                raise ModelbayError("load_failed", self.fault)
            self.description = self.slots[0].description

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

    def assignment(self, worker: int, *, verify: bool) -> Assignment:
        assert self._contents
        version, bundle, declared = self._version(), self._contents, self._contents.declared
        if verify:
            self._site.registry.verify(version.manifest)
        return Assignment(
            path=str(bundle.tree),
            files=tuple(file.path for file in bundle.files),
            impl=declared.impl,
            task=declared.task,
            labels=declared.labels,
            requires=declared.requires,
            options=msgspec.json.encode(declared.options | self.settings.options),
            examples=msgspec.json.encode(declared.examples),
            tolerance=declared.tolerance,
            examples_tuning=Tuning(bundle.examples_distro.threshold, bundle.examples_distro.mapping),
            tuning=Tuning(version.distro.threshold, version.distro.mapping),
            device=self.settings.device,
            threads=self.settings.threads or max(1, usable_cores() // self.settings.workers),
            worker=worker,
            backend_options=msgspec.json.encode(self.settings.options),
            runtime_settings=msgspec.json.encode(
                self._site.runtime_settings.get(declared.impl.partition(".")[0], {})
            ),
            memory_limit=self.settings.memory_limit and int(self.settings.memory_limit),
            strict_math=self.settings.strict_math,
            legacy=bool(declared.legacy_implhash),
            sealed=bundle.sealed,
        )

    def launch(self, assignment: Assignment) -> Process:
        return self._site.launcher.launch(
            assignment, self.settings.environment, self.output.add, self.queue.wake
        )

    def notice(self, slot: Slot) -> None:
        """A slot's worker is running, or has failed."""
        with self._changed:
            self._changed.notify_all()
            if slot.state != "Error" or self.fault:
                return
            if not self.description:
                self.fault = slot.fault
                slot.close()
                return
            log.warning("replacing a worker: %s", slot.fault, extra={"backend": self.backend})
            self.meter.restarted()
            if any(each.failures < _CRASH_LOOP or each.state == "Running" for each in self.slots):
                return
            self.fault = f"the workers keep failing: {slot.fault}"
        self._close(0, unavailable(self.backend))
        self._on_collapse()

    def _close(self, patience: float, error: ModelbayError | None) -> None:
        self.queue.close(patience, error)
        for slot in self.slots:
            slot.close()

    def _version(self) -> Version:
        return self._site.registry.resolve(self.revision.model)


def unavailable(backend: str) -> ModelbayError:
    """Predict callers are not told the cause: it may hold a traceback, or another caller's data."""
    message = f'the backend "{backend}" is in the Error state; `modelbay status {backend}` shows the cause'
    return ModelbayError("not_ready", message)
