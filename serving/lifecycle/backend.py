"""A named serving slot, and what can be asked of it."""

import time
from collections.abc import Callable, Generator, Mapping
from typing import Any

from msgspec.structs import replace

from backends.messages import Description
from serving import revisions
from serving.errors import ModelbayError
from serving.lifecycle import router
from serving.lifecycle.controller import Machine
from serving.lifecycle.journal import Journal, Stored
from serving.lifecycle.operations import UNASKED, Kind, Operation
from serving.pool.pool import Site
from serving.pool.request import Answer, Piece, Request
from serving.revisions import Plan, Revision, Strategy
from serving.rollout.replay import Replay
from settings.backend import WORKER_KEYS, BackendSettings
from settings.guards import Guards
from storage.records import Manifest


class Backend:
    def __init__(self, id: str, stored: Stored, site: Site, journal: Journal) -> None:
        self.id = id
        self.journal = journal
        self.machine = Machine(id, stored, site, journal)
        self.registry = site.registry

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

    def learn_description(self) -> Description:
        self.learn_task()
        if not (description := self.machine.description):
            raise ModelbayError("not_ready", f'the backend "{self.id}" ({self.machine.state}) has not loaded')
        return description

    def predict(self, request: Request, version: str | None = None) -> Answer:
        machine = self.machine
        [answer] = (
            router.events(machine, request) if version is None else router.pinned(machine, version, request)
        )
        assert isinstance(answer, Answer)
        return answer

    def stream(self, request: Request) -> Generator[Piece | Answer, None, None]:
        """Pieces as they are made, then the whole answer. Closing it cancels the request."""
        request.streamed = True
        return router.events(self.machine, request)

    def names(self) -> set[str]:
        """What it answers to, or will once its operation commits."""
        operation, plan = self.machine.operation, self.machine.plan
        revisions = [
            self.active,
            *([operation.pool.revision] if operation else ()),
            *([plan.other] if plan else ()),
        ]
        return {self.id, *(alias for each in revisions for alias in each.settings.get("aliases", ()))}

    def restore(self) -> Operation:
        """Load what the backend was running when the server last stopped."""
        with self.machine.lock:
            return self._begin("restore", self.active)

    def switch(
        self, manifest: Manifest, changes: Mapping[str, Any], strategy: Strategy, guards: Guards | None
    ) -> Operation:
        """Without `guards`, it is a start."""
        with self.machine.lock:
            revision = Revision(manifest.ref, manifest.digest, self._settings(changes), strategy)
            if not guards:
                return self._begin("start", revision)
            self._refuse_if_busy()
            history, plan = self.machine.history, self.machine.plan
            replay = Replay(guards.min_agreement, force=guards.force)
            terms = (guards.canary or 0, guards.probation or 0, guards.max_failures)
            is_probation = plan and not plan.candidate
            if guards.canary or guards.shadow:
                if is_probation:
                    message = (
                        f'"{self.id}" is on probation, and has room for one trial; promote or roll back first'
                    )
                    raise ModelbayError("operation_in_progress", message)
                plan = Plan("shadow" if guards.shadow else "canary", revision, *terms)
                return self.machine.begin("switch", history, plan, strategy, replay)
            if not (is_probation and revision.model == self.active.model):  # A repeat leaves it running.
                # A version that has not passed its probation is nothing to go back to.
                history = revisions.without_trial(history, plan) if plan else history
                plan = _probation(history[-1], revision, *terms[1:])
            return self.machine.begin("switch", revisions.extended(history, revision), plan, strategy, replay)

    def promote(self, probation: float | None, *, force: bool = False) -> Operation:
        """Make the candidate active. In probation, end it early, or change its length."""
        with self.machine.lock:
            self._refuse_if_busy()
            history, plan, trial = self.machine.history, self.machine.plan, self.machine.trial
            if not plan:
                last = self.machine.rollout
                since = f"; its last rollout is {last.status}: {last.reason}" if last.reason else ""
                raise ModelbayError(
                    "version_conflict", f'"{self.id}" has no canary, shadow or probation{since}'
                )
            if not plan.candidate:
                return self.machine.begin(
                    "promote", history, replace(plan, probation=probation) if probation else None
                )
            if trial and not force and (objection := trial.objection()):
                raise ModelbayError("replay_refused", f"{objection}. To promote it anyway, use --force")
            seconds = plan.probation if probation is None else probation
            following = _probation(self.active, plan.other, seconds, plan.max_failures)
            return self.machine.begin(
                "promote", revisions.extended(history, plan.other), following, "overlap"
            )

    def change(self, changes: Mapping[str, Any], strategy: Strategy | None) -> Operation:
        """The other version of a trial changes too, or its end would undo this."""
        with self.machine.lock:
            changed = replace(self.active, settings=self._settings(changes))
            if not (plan := self.machine.plan):
                return self._begin("change", changed, strategy)
            self._refuse_if_busy()
            # In probation, the old version keeps its workers, and the settings that they were proven under.
            shared = {
                key: value for key, value in changes.items() if plan.candidate or key not in WORKER_KEYS
            }
            other = replace(plan.other, settings=self._settings(shared, plan.other))
            history = self.machine.history
            if not plan.candidate:
                history = (*revisions.without_trial(history, plan)[:-1], other)
            return self.machine.begin(
                "change", revisions.extended(history, changed), replace(plan, other=other), strategy
            )

    def restart(self, strategy: Strategy | None) -> Operation:
        with self.machine.lock:
            return self._begin("restart", self.active, strategy)

    def rollback(
        self, if_current: str | None, strategy: Strategy | None, check: Callable[[Revision], None]
    ) -> Operation:
        """Drop what is loading, or else the version on trial, or else step back one revision.

        With `if_current`, leave that version altogether, so that a second try finds it no longer current.
        """
        with self.machine.lock:
            self._refuse_if_busy(but=("switch", "promote", "change", "restart", "restore", "start"))
            loading, history, plan = self._loading(), self.machine.history, self.machine.plan
            current = (self.candidate() or self.active).model
            if if_current not in (None, current):
                message = f'"{self.id}" is on {current}, not {if_current}, so nothing was rolled back'
                raise ModelbayError("version_conflict", message, "if_current")
            is_switching = loading is not None and loading.kind == "switch"
            if plan and (not is_switching or if_current == (plan.candidate or self.active).model):
                history, plan = revisions.without_trial(history, plan), None
            elif not plan:
                if not loading or not self.active.ran:
                    history = revisions.stepped_back(history, self._exists)
                while history and history[-1].model == if_current:
                    history = revisions.stepped_back(history, self._exists)
            if not history:
                message = f'"{self.id}" has no earlier revision to go back to; switch or stop it'
                raise ModelbayError("version_conflict", message)
            check(history[-1])
            return self.machine.begin("rollback", history, plan, strategy or self.active.strategy)

    def stop(self, reason: str, *, for_good: bool) -> Operation:
        with self.machine.lock:
            if for_good:  # First, so that a crash while draining does not bring the backend back.
                self._refuse_if_stopping()
                self.journal.forget()
            return self.machine.stop(reason)

    def use_of(self, manifest: Manifest) -> str | None:
        """Why this version may not be deleted, if it may not."""
        with self.machine.lock:
            previous = self.previous()
            if manifest.ref == self.active.model:
                return f'active on the backend "{self.id}"'
            if previous and manifest.ref == previous.model:
                return f'the rollback target of the backend "{self.id}"'
            if self.machine.plan and manifest.ref == self.machine.plan.other.model:
                return f'the candidate of the backend "{self.id}"'
            if any(pool.revision.model == manifest.ref for pool in self.machine.pools()):
                return f'loading or draining on the backend "{self.id}"'
            return None

    def candidate(self) -> Revision | None:
        """The revision that is loading, or in a canary or a shadow."""
        loading, plan = self._loading(), self.machine.plan
        return loading.pool.revision if loading else plan.candidate if plan else None

    def previous(self) -> Revision | None:
        """The revision that was active before."""
        if (plan := self.machine.plan) and not plan.candidate:
            return plan.other
        history = revisions.stepped_back(self.machine.history, self._exists)
        return history[-1] if history else None

    def _begin(self, kind: Kind, revision: Revision, strategy: Strategy | None = None) -> Operation:
        self._refuse_if_busy()
        if not revision.model:
            raise ModelbayError("model_not_found", f'"{self.id}" has no model yet; switch it to one')
        revision = replace(revision, strategy=strategy or revision.strategy, ran=True)
        return self.machine.begin(kind, revisions.extended(self.machine.history, revision), self.machine.plan)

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
        if not operation or operation.committed or operation.stored:  # A trial's verdict is stored at once.
            return None
        return None if operation.kind in ("restore", *UNASKED) else operation

    def _settings(self, changes: Mapping[str, Any], base: Revision | None = None) -> dict[str, Any]:
        return BackendSettings.parse((base or self.active).settings).changed(changes).given()

    def _exists(self, revision: Revision) -> bool:
        version = self.registry.get(revision.model)
        return version is not None and version.manifest.digest == revision.digest


def _probation(old: Revision, new: Revision, seconds: float, max_failures: int) -> Plan | None:
    """A revision that keeps the same workers has nothing to fall back on, nor any need."""
    same_workers = BackendSettings.parse(old.settings).same_workers(BackendSettings.parse(new.settings))
    is_other = new.model != old.model or not same_workers
    return Plan("probation", old, 0, seconds, max_failures) if seconds and is_other else None
