"""A model served under an id, and what can be asked of it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec.structs import replace

from backends.messages import Description, ProtocolHints
from serving import revisions, schemas
from serving.errors import ModelbayError
from serving.evaluation.sets import LabelledSet, unknown_labels
from serving.lifecycle import router
from serving.lifecycle.controller import Controller
from serving.lifecycle.journal import Journal, Stored
from serving.lifecycle.memory.budget import MemoryBudget
from serving.lifecycle.memory.refusals import cannot_wake
from serving.lifecycle.operations import Kind, Operation
from serving.lifecycle.safeguards import Safeguards
from serving.lifecycle.status import status_of, workers_of
from serving.pool.pool import Dependencies, same_workers
from serving.pool.request import Answer, Request
from serving.revisions import History, Plan, Revision, Strategy
from serving.rollout.checks import Checks
from serving.rollout.rules import Rules
from serving.worker.shared_buffer import Lease
from settings.backend import WORKER_KEYS, BackendSettings
from settings.guards import Guards
from settings.policy import PolicyChanges
from storage.database import Event
from storage.evaluations import StoredSet
from storage.records import Manifest, Version


class Backend:
    """All that routes may touch of one backend. Owned by the service, on the event loop.

    A command works out the history and the plan that should hold afterwards, and gives them to the controller
    as an operation. It raises at once if it is refused; later failures are the operation's.
    """

    def __init__(
        self,
        id: str,
        stored: Stored,
        dependencies: Dependencies,
        journal: Journal,
        safeguards: Safeguards,
        budget: MemoryBudget | None,
    ) -> None:
        self.id = id
        self.safeguards = safeguards
        self._journal = journal
        self._registry = dependencies.registry
        self._environments = dependencies.environments
        self._controller = Controller(id, stored, dependencies, journal, safeguards, budget)

    # What it is

    @property
    def revision(self) -> Revision:
        """The active one."""
        return self._controller.history[-1]

    @property
    def settings(self) -> BackendSettings:
        return self._controller.active.settings

    @property
    def state(self) -> schemas.State:
        return self._controller.state

    @property
    def ready(self) -> bool:
        """Whether it can answer now, or will load for the next request."""
        return self._controller.ready

    @property
    def stopping(self) -> bool:
        return self._controller.stopping

    @property
    def worker_count(self) -> int:
        return self._controller.active.size

    @property
    def evictions(self) -> int:
        """How often the memory budget has put it to sleep."""
        return self._controller.evictions

    @property
    def task(self) -> str | None:
        return self._controller.description.task if self._controller.description else None

    @property
    def is_decoupled(self) -> bool:
        """Whether it is known to be a Triton model that gives any number of responses."""
        description = self._controller.description
        return description is not None and description.protocol_hints.is_decoupled

    def hints_of(self, version: Version) -> ProtocolHints:
        """Those of a version that has just answered, which in a trial may not be the active one."""
        pool, ref = self._controller.active, version.manifest.ref
        if pool.revision.model != ref:
            pool = next((other for other in self._controller.pools() if other.revision.model == ref), pool)
        return pool.description.protocol_hints if pool.description else ProtocolHints()

    def candidate(self) -> Revision | None:
        """The revision that is loading, or in a canary or a shadow."""
        if operation := self._uncommitted():
            return operation.target
        return self._controller.plan.candidate if self._controller.plan else None

    def previous(self) -> Revision | None:
        """The revision that was active before."""
        plan = self._controller.plan
        if plan and not plan.candidate:
            return plan.other
        history = revisions.stepped_back(self._controller.history, self._exists)
        return history[-1] if history else None

    def names(self) -> set[str]:
        """Its id and aliases, with those that it will have once its operation or its trial is through."""
        in_use = [self.revision]
        if operation := self._controller.operation:
            in_use.append(operation.target)
        if plan := self._controller.plan:
            in_use.append(plan.other)
        return {self.id, *(alias for revision in in_use for alias in revision.settings.get("aliases", ()))}

    def use_of(self, manifest: Manifest) -> str | None:
        """Why this version may not be deleted, if it may not."""
        controller, previous = self._controller, self.previous()
        if manifest.ref == self.revision.model:
            return f'active on the backend "{self.id}"'
        if previous and manifest.ref == previous.model:
            return f'the rollback target of the backend "{self.id}"'
        if controller.plan and manifest.ref == controller.plan.other.model:
            return f'the candidate of the backend "{self.id}"'
        in_transit = [pool.revision for pool in controller.pools()]
        if controller.operation:
            in_transit.append(controller.operation.target)
        if any(revision.model == manifest.ref for revision in in_transit):
            return f'loading or draining on the backend "{self.id}"'
        return None

    def status(self) -> schemas.Backend:
        candidate = self.candidate() if self.revision.ran else None
        return status_of(self.id, self._controller, self._registry, candidate, self.previous())

    def workers(self) -> list[schemas.Worker]:
        return workers_of(self._controller)

    def problem(self) -> str | None:
        """Why it is not answering as it should, if it is not."""
        if self.state is schemas.State.ERROR:
            return "it is in the Error state"
        return self._controller.active.problem()

    def logs(self, after: int) -> list[schemas.LogLine]:
        return self._controller.worker_log.after(after)

    async def events(self, *, with_reports: bool = True) -> list[Event]:
        return await self._journal.events(with_reports=with_reports)

    async def learn_task(self) -> str | None:
        """The task. A lazy backend that has never loaded does so now, to find out."""
        if not self.task and self.ready:
            self._controller.pool_for_request()
            try:
                await asyncio.wait_for(self._controller.settled(), self.settings.timeout)
            except TimeoutError:
                message = f'"{self.id}" was still loading at its timeout'
                raise ModelbayError("deadline_exceeded", message) from None
        return self.task

    async def learn_description(self) -> Description:
        await self.learn_task()
        if not self._controller.description:
            if self._controller.was_refused_wake:
                raise cannot_wake(self.id)
            raise ModelbayError("not_ready", f'the backend "{self.id}" ({self.state}) has not loaded')
        return self._controller.description

    # Requests

    def predict(self, request: Request, version: str | None = None) -> Awaitable[Answer]:
        """Run a request. Cancelling the task that awaits this drops its work, or stops its generation."""
        if version is None:
            return router.route(self._controller, request)
        return router.route_to_version(self._controller, version, request)

    def predict_batch(self, request: Request) -> Awaitable[Answer]:
        """Run a batch's rows on the active version, apart from any trial."""
        return router.route_batch(self._controller, request)

    def lease_for_body(self, size: int) -> Lease | None:
        """Memory for a request's tensors that the active version's workers can read, if there is room."""
        return self._controller.active.lease_for_body(size)

    def check_version(self, version: str) -> None:
        """Raise unless this is the label of the active version, or its alias."""
        router.check_version(self._controller.active, version)

    # Commands

    def start(self, manifest: Manifest, changes: Mapping[str, Any]) -> Operation:
        return self._load("start", self._revision_of(manifest, changes))

    def restore(self) -> Operation:
        """Load what the backend was running when the server last stopped."""
        return self._load("restore", self.revision)

    def restart(self, strategy: Strategy | None) -> Operation:
        return self._load("restart", self.revision, strategy)

    def switch(
        self, manifest: Manifest, changes: Mapping[str, Any], strategy: Strategy, guards: Guards
    ) -> Operation:
        """Load a version, try it as the policy and the guards say, and move traffic to it."""
        revision = self._revision_of(manifest, changes, strategy)
        rules = self.safeguards.rules(guards)
        if "max_failures" in guards.model_fields_set and not (guards.needs_both or rules.limits.probation):
            raise ModelbayError(
                "invalid_input", "max_failures is for a canary, a shadow or a probation", "max_failures"
            )
        self._refuse_if_busy()
        if not (guards.canary or guards.shadow):
            return self._replace_active("switch", revision, rules)

        history, plan = self._controller.history, self._controller.plan
        if plan and not plan.candidate:
            message = f'"{self.id}" is on probation, and has room for one trial; promote or roll back first'
            raise ModelbayError("operation_in_progress", message)
        plan = replace(
            _probation(revision, rules),
            mode="shadow" if guards.shadow else "canary",
            percent=guards.canary or 0,
        )
        return self._submit("switch", history, plan, strategy, self.safeguards.checks(rules))

    def compare(self, manifest: Manifest, changes: Mapping[str, Any], guards: Guards) -> Operation:
        """Load a version and check it as a switch would, but move no traffic."""
        revision = self._revision_of(manifest, changes)
        checks = self.safeguards.checks(self.safeguards.rules(guards), is_dry_run=True)
        self._refuse_if_busy()
        return self._submit(
            "compare", revisions.extended(self._controller.history, revision), None, checks=checks
        )

    def promote(self, probation: float | None, *, force: bool = False) -> Operation:
        """Make the candidate active. In probation, end it early, or change its length."""
        self._refuse_if_busy()
        history, plan, trial = self._controller.history, self._controller.plan, self._controller.trial
        if not plan:
            last = self._controller.rollout
            since = f"; its last rollout is {last.status}: {last.reason}" if last.reason else ""
            raise ModelbayError("version_conflict", f'"{self.id}" has no canary, shadow or probation{since}')
        plan = replace(plan, forced=plan.forced or force)
        required = 0 if plan.forced else self.safeguards.policy.probation
        refusal = trial.promotion_refusal() if trial and (plan.candidate or not probation) else None
        if not plan.candidate and (probation or 0) < min(required, plan.probation):
            refusal = refusal or f"the policy asks for {required:g} s of probation"
        if refusal and not force:
            raise ModelbayError("replay_refused", f"{refusal}. To promote it anyway, use --force")
        if not plan.candidate:
            return self._submit("promote", history, replace(plan, probation=probation) if probation else None)

        seconds = max(required, plan.probation if probation is None else probation)
        following = None
        if seconds and not same_workers(self.revision, plan.other):
            following = replace(plan, mode="probation", other=self.revision, percent=0, probation=seconds)
        checks = None
        if self.safeguards.labelled and not plan.forced:  # The set or the policy may be newer than the trial.
            checks = Checks(self.safeguards.rules(Guards()), self.safeguards.labelled, sample=None)
        return self._submit("promote", revisions.extended(history, plan.other), following, "overlap", checks)

    def change(
        self, changes: Mapping[str, Any], strategy: Strategy | None, *, force: bool = False
    ) -> Operation:
        """Change settings. The other version of a trial changes too, or the trial's end would undo this.

        Other options can make another model of it, so a policy or a set binds them as it does a switch.
        """
        changed = replace(self.revision, settings=self._changed_settings(changes))
        history, plan = self._controller.history, self._controller.plan
        options = [revision.settings.get("options", {}) for revision in (changed, self.revision)]
        has_new_options = not revisions.same_setting("options", *options)
        if has_new_options and self.safeguards.are_set and self.revision.ran and not force:
            self._refuse_if_busy()
            if plan:
                message = f"new options cannot be checked in a {plan.mode}; promote or roll back first"
                raise ModelbayError("operation_in_progress", message, "options")
            changed = replace(changed, strategy=strategy or changed.strategy)
            return self._replace_active("change", changed, self.safeguards.rules(Guards()))
        if not plan:
            return self._load("change", changed, strategy)

        self._refuse_if_busy()
        if plan.candidate:
            other = replace(plan.other, settings=self._changed_settings(changes, plan.other))
        else:  # The old version keeps its workers, and the settings that they were proven under.
            shared = {key: value for key, value in changes.items() if key not in WORKER_KEYS}
            other = replace(plan.other, settings=self._changed_settings(shared, plan.other))
            history = (*revisions.without_trial(history, plan)[:-1], other)
        return self._submit(
            "change", revisions.extended(history, changed), replace(plan, other=other), strategy
        )

    async def rollback(
        self, if_current: str | None, strategy: Strategy | None, check_target: Callable[[Revision], None]
    ) -> Operation:
        """Drop what is loading, or else the version on trial, or else step back one revision.

        With `if_current`, leave that version altogether, so that a second try finds it no longer current.
        """
        async with self._controller.commit_lock:
            self._refuse_if_busy(unless_cancellable=True)
            current = (self.candidate() or self.revision).model
            if if_current not in (None, current):
                message = f'"{self.id}" is on {current}, not {if_current}, so nothing was rolled back'
                raise ModelbayError("version_conflict", message, "if_current")
            history, plan = self._after_rollback(if_current)
            if not history:
                message = f'"{self.id}" has no earlier revision to go back to; switch or stop it'
                raise ModelbayError("version_conflict", message)
            check_target(history[-1])
            return self._submit("rollback", history, plan, strategy or self.revision.strategy)

    async def cancel(self) -> Operation:
        """Call off the operation that is loading or checking a version, and never step back."""
        async with self._controller.commit_lock:
            operation = self._controller.operation
            if not operation or operation.committed or operation.kind in ("start", "restore", "rollback"):
                message = f'"{self.id}" has no switch, comparison or change that can still be cancelled'
                raise ModelbayError("version_conflict", message)
            self._controller.cancel(operation, "cancelled on request")
            return operation

    async def change_set(self, stored: StoredSet | None, instead_of: LabelledSet | None = None) -> None:
        """Judge later switches by this evaluation set, or by none."""
        self._refuse_unless_stored()
        version = self._registry.get(self.revision.model)
        if stored and version and (fault := unknown_labels(stored, version, self.task)):
            raise ModelbayError("invalid_input", fault)
        await self.safeguards.change_set(stored, instead_of, until_unused=self.settled)

    async def change_policy(self, changes: PolicyChanges, *, replaces: bool) -> None:
        self._refuse_unless_stored()
        await self.safeguards.change_policy(changes, replaces=replaces)

    async def stop(self, reason: str, *, forget: bool) -> Operation:
        """Drain, and end the workers. Unless it is forgotten, it comes back at the server's next start."""
        async with self._controller.commit_lock:
            self._refuse_if_stopping()
            if forget:  # First, so that a crash while draining does not bring the backend back.
                await self._journal.forget()
            history, plan = self._controller.history, self._controller.plan
            return self._controller.submit(Operation("stop", history, plan, cause=reason, committed=True))

    async def store(self) -> None:
        """Store it as it is, though it may not have loaded yet."""
        await self._controller.store()

    async def settled(self) -> None:
        """Return once no operation or load is under way."""
        await self._controller.settled()

    def expect_declaration(self, declaration: Any) -> None:
        """Note that the next change applies, or overrules, this declaration from the settings."""
        self._journal.expect_declaration(declaration)

    def give_up(self, reason: str) -> None:
        """Put a new backend that has nothing to load into Error."""
        self._controller.give_up(reason)

    def _after_rollback(self, if_current: str | None) -> tuple[History, Plan | None]:
        loading, history, plan = self._uncommitted(), self._controller.history, self._controller.plan
        if plan:
            is_switching = loading is not None and loading.kind == "switch"
            if is_switching and if_current != (plan.candidate or self.revision).model:
                return history, plan  # The trial that the switch would have replaced goes on.
            return revisions.without_trial(history, plan), None

        if not loading or not self.revision.ran:
            history = revisions.stepped_back(history, self._exists)
        while history and history[-1].model == if_current:
            history = revisions.stepped_back(history, self._exists)
        return history, None

    def _replace_active(self, kind: Kind, revision: Revision, rules: Rules) -> Operation:
        """Make a revision the active one once it has passed its checks, on probation if the rules say so."""
        history, plan = self._controller.history, self._controller.plan
        is_repeat = plan is not None and not plan.candidate and revision.model == self.revision.model
        if not is_repeat:  # A repeat leaves the probation running.
            if plan:  # A version that has not passed its probation is nothing to go back to.
                history = revisions.without_trial(history, plan)
            has_probation = rules.limits.probation and not same_workers(history[-1], revision)
            plan = _probation(history[-1], rules) if has_probation else None
            if plan and revision.strategy == "replace":
                message = (
                    "the policy's probation runs both versions at once, so it needs the overlap strategy; "
                    "use that, or set probation=0, or use --force"
                )
                raise ModelbayError("invalid_input", message, "strategy")
        history = revisions.extended(history, revision)
        operation = self._submit(kind, history, plan, revision.strategy, self.safeguards.checks(rules))
        operation.trial_is_optional = not (is_repeat or rules.guards.probation)
        return operation

    def _load(self, kind: Kind, revision: Revision, strategy: Strategy | None = None) -> Operation:
        """Make a revision the active one, with no guards."""
        self._refuse_if_busy()
        if not revision.model:
            raise ModelbayError("model_not_found", f'"{self.id}" has no model yet; switch it to one')
        revision = replace(revision, strategy=strategy or revision.strategy, ran=True)
        return self._submit(
            kind, revisions.extended(self._controller.history, revision), self._controller.plan
        )

    def _submit(
        self,
        kind: Kind,
        history: History,
        plan: Plan | None,
        strategy: Strategy | None = None,
        checks: Checks | None = None,
    ) -> Operation:
        operation = Operation(kind, history, plan, strategy or history[-1].strategy, checks)
        if kind in ("promote", "rollback") and self._controller.plan:
            operation.earlier = self._controller.trial_report()
        return self._controller.submit(operation)

    def _refuse_if_busy(self, *, unless_cancellable: bool = False) -> None:
        self._refuse_if_stopping()
        operation = self._controller.operation
        if not operation or (unless_cancellable and operation.kind != "rollback"):
            return
        way_out = "stop the backend" if operation.kind in ("rollback", "start", "restore") else "roll it back"
        if operation.kind == "compare":
            way_out = "cancel it"
        message = f'"{self.id}" is busy with a {operation.kind}; wait for it, or {way_out}'
        raise ModelbayError("operation_in_progress", message)

    def _refuse_unless_stored(self) -> None:
        """What is set for a backend that is not stored itself would be lost at a restart."""
        self._refuse_if_stopping()
        if not self.revision.ran:
            raise ModelbayError(
                "operation_in_progress", f'"{self.id}" has not started yet; try again once it runs'
            )

    def _refuse_if_stopping(self) -> None:
        if self.stopping:
            raise ModelbayError("operation_in_progress", f'"{self.id}" is being stopped; wait for that')

    def _uncommitted(self) -> Operation | None:
        """The operation that someone asked for, while a rollback can still drop it."""
        operation = self._controller.operation
        if operation and not operation.committed and operation.kind not in ("restore", "compare"):
            return operation
        return None

    def _revision_of(
        self, manifest: Manifest, changes: Mapping[str, Any], strategy: Strategy = "overlap"
    ) -> Revision:
        settings, defaults = self._changed_settings(changes), self._environments.usable_defaults(manifest)
        return Revision(manifest.ref, manifest.digest, settings, strategy, defaults=defaults)

    def _changed_settings(self, changes: Mapping[str, Any], base: Revision | None = None) -> dict[str, Any]:
        return BackendSettings.parse((base or self.revision).settings).changed(changes).given()

    def _exists(self, revision: Revision) -> bool:
        version = self._registry.get(revision.model)
        return version is not None and version.manifest.digest == revision.digest


def _probation(other: Revision, rules: Rules) -> Plan:
    return Plan(
        "probation",
        other,
        probation=rules.limits.probation,
        max_failures=rules.limits.max_failures,
        max_latency_ratio=rules.guards.max_latency_ratio,
        forced=rules.guards.force,
    )
