"""A named serving slot: what can be asked of it, and what it shows."""

import time
from collections.abc import Callable, Generator, Mapping
from typing import Any

import msgspec

from serving import revisions, views
from serving.errors import ModelbayError
from serving.journal import Journal
from serving.machine import Machine
from serving.operations import UNASKED, Kind, Operation
from serving.pool import Site
from serving.revisions import History, Revision, Strategy
from serving.tickets import Answer, Piece, Request
from settings.backend import BackendSettings
from storage.records import Manifest


class Backend:
    def __init__(self, id: str, history: History, site: Site, journal: Journal) -> None:
        self.id = id
        self.journal = journal
        self.machine = Machine(id, history, site, journal)
        self._registry = site.registry

    @property
    def active(self) -> Revision:
        return self.machine.history[-1]

    @property
    def settings(self) -> BackendSettings:
        return self.machine.pool.settings

    @property
    def task(self) -> str | None:
        return self.machine.description.task if self.machine.description else None

    def learn_task(self) -> str | None:
        """The task, for which a lazy backend that has never loaded does so now."""
        if not self.task and self.machine.ready:
            self.machine.pool_for_request()
            deadline = time.monotonic() + self.settings.timeout
            while not self.task and (operation := self.machine.operation):
                if not operation.done.wait(deadline - time.monotonic()):
                    raise ModelbayError("deadline_exceeded", f'"{self.id}" was still loading at its timeout')
        return self.task

    def predict(self, request: Request) -> Answer:
        [answer] = self._events(request)
        assert isinstance(answer, Answer)
        return answer

    def stream(self, request: Request) -> Generator[Piece | Answer, None, None]:
        """Pieces as they are made, then the whole answer. Closing it cancels the request."""
        request.streamed = True
        return self._events(request)

    def _events(self, request: Request) -> Generator[Piece | Answer, None, None]:
        answer = None
        while answer is None:
            pool = self.machine.pool_for_request()
            try:
                answer = yield from pool.answer(request)
            except ModelbayError as error:
                pool.meter.count(error.code)
                raise
        pool.meter.count("ok")
        pool.meter.time(time.monotonic() - request.arrived, answer.queued, answer.inference)
        yield answer

    def names(self) -> set[str]:
        """What it answers to, or will once its operation commits."""
        operation = self.machine.operation
        revisions = (self.active, *(operation.history[-1:] if operation else ()))
        return {self.id, *(alias for each in revisions for alias in each.settings.get("aliases", ()))}

    def restore(self) -> Operation:
        """Load what the backend was running when the server last stopped."""
        with self.machine.lock:
            return self._begin("restore", self.active)

    def switch(
        self, manifest: Manifest, changes: Mapping[str, Any], strategy: Strategy, kind: Kind = "switch"
    ) -> Operation:
        with self.machine.lock:
            return self._begin(
                kind, Revision(manifest.ref, manifest.digest, self._settings(changes), strategy)
            )

    def change(self, changes: Mapping[str, Any], strategy: Strategy | None) -> Operation:
        with self.machine.lock:
            changed = msgspec.structs.replace(self.active, settings=self._settings(changes))
            return self._begin("change", changed, strategy)

    def restart(self, strategy: Strategy | None) -> Operation:
        with self.machine.lock:
            return self._begin("restart", self.active, strategy)

    def rollback(
        self, if_current: str | None, strategy: Strategy | None, check: Callable[[Revision], None]
    ) -> Operation:
        """Drop what is loading, or else step back one revision.

        With `if_current`, leave that version altogether, so that a second try finds it no longer current.
        """
        with self.machine.lock:
            self._refuse_if_busy(but=("switch", "change", "restart", "restore", "start"))
            loading, history = self._loading(), self.machine.history
            current = loading.history[-1].model if loading else self.active.model
            if if_current not in (None, current):
                message = f'"{self.id}" is on {current}, not {if_current}, so nothing was rolled back'
                raise ModelbayError("version_conflict", message, "if_current")
            if not loading or not self.active.ran:
                history = revisions.stepped_back(history, self._exists)
            while history and history[-1].model == if_current:
                history = revisions.stepped_back(history, self._exists)
            if not history:
                message = f'"{self.id}" has no earlier revision to go back to; switch or stop it'
                raise ModelbayError("version_conflict", message)
            check(history[-1])
            return self.machine.begin("rollback", history, strategy or self.active.strategy)

    def stop(self, reason: str, *, for_good: bool) -> Operation:
        with self.machine.lock:
            if for_good:  # First, so that a crash while draining does not bring the backend back.
                self._refuse_if_stopping()
                self.journal.forget()
            return self.machine.stop(reason)

    def use_of(self, manifest: Manifest) -> str | None:
        """Why this version may not be deleted, if it may not."""
        with self.machine.lock:
            previous = self._previous()
            if manifest.ref == self.active.model:
                return f'active on the backend "{self.id}"'
            if previous and manifest.ref == previous.model:
                return f'the rollback target of the backend "{self.id}"'
            if any(pool.revision.model == manifest.ref for pool in self.machine.pools()):
                return f'loading or draining on the backend "{self.id}"'
            return None

    def status(self) -> views.Backend:
        machine = self.machine
        with machine.lock:
            pool, loading = machine.pool, self._loading()
            described = machine.description
            places = [placed for slot in pool.slots if (placed := slot.placed) and pool.serving]
            return views.Backend(
                id=self.id,
                state=machine.state.value,
                ready=machine.ready,
                model=self._view(self.active),
                candidate=self._view(loading.history[-1]) if loading and self.active.ran else None,
                previous=self._view(self._previous()),
                rollout=machine.rollout,
                device=", ".join(dict.fromkeys(each.device for each in places)) or None,
                device_reason="; ".join(dict.fromkeys(each.reason for each in places)) or None,
                workers=[
                    views.Worker(process.pid, slot.state, each.revision.model, slot.device)
                    for each in machine.pools()
                    for slot in each.slots
                    if (process := slot.process) and process.alive
                ],
                last_error=machine.last_error,
                settings=BackendSettings.parse(self.active.settings).model_dump(),
                task=described.task if described else None,
                inputs=described.inputs if described else [],
                outputs=described.outputs if described else [],
                queue=sum(each.queue.waiting for each in machine.pools()),
                facts=described.facts if described else {},
                batch_sizes=pool.batch_sizes(),
                startup=pool.startup(),
            )

    def _begin(self, kind: Kind, revision: Revision, strategy: Strategy | None = None) -> Operation:
        self._refuse_if_busy()
        if not revision.model:
            raise ModelbayError("model_not_found", f'"{self.id}" has no model yet; switch it to one')
        revision = msgspec.structs.replace(revision, strategy=strategy or revision.strategy, ran=True)
        return self.machine.begin(kind, revisions.extended(self.machine.history, revision))

    def _refuse_if_busy(self, but: tuple[Kind, ...] = ()) -> None:
        self._refuse_if_stopping()
        operation = self.machine.operation
        if operation and operation.kind not in (*UNASKED, *but):
            way_out = (
                "stop the backend" if operation.kind in ("rollback", "start", "restore") else "roll it back"
            )
            message = f'"{self.id}" is busy with a {operation.kind}; wait for it, or {way_out}'
            raise ModelbayError("operation_in_progress", message)

    def _refuse_if_stopping(self) -> None:
        if self.machine.stopping:
            raise ModelbayError("operation_in_progress", f'"{self.id}" is being stopped; wait for that')

    def _loading(self) -> Operation | None:
        """The operation that someone asked for, while it can still be dropped."""
        operation = self.machine.operation
        droppable = operation and not operation.committed and operation.kind not in ("restore", *UNASKED)
        return operation if droppable else None

    def _settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return BackendSettings.parse(self.active.settings).changed(changes).given()

    def _previous(self) -> Revision | None:
        history = revisions.stepped_back(self.machine.history, self._exists)
        return history[-1] if history else None

    def _exists(self, revision: Revision) -> bool:
        version = self._registry.get(revision.model)
        return version is not None and version.manifest.digest == revision.digest

    def _view(self, revision: Revision | None) -> views.Version | None:
        version = revision and self._registry.get(revision.model)
        return views.Version.of(version) if version else None
