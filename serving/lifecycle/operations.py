"""One change to a backend, from when it is asked for until it is done."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, Literal

from serving.access.audit import Change, outcome_of
from serving.errors import ModelbayError
from serving.metrics import RolloutOutcome
from serving.revisions import History, Plan, Revision, Strategy
from serving.rollout.checks import Checks
from serving.schemas import Report, Rollout, now
from serving.translation import translate

Kind = Literal["start", "restore", "switch", "compare", "promote", "rollback", "change", "restart", "stop"]

ROLLOUT_KINDS: tuple[Kind, ...] = ("switch", "promote", "rollback", "change")
"""Those that the status reports as `rollout`."""


@dataclass(eq=False)
class Operation:
    """Says what should be true afterwards, not how to get there. Owned by a controller, on the loop."""

    kind: Kind
    history: History
    plan: Plan | None
    """What the history and the trial will be once this commits."""
    strategy: Strategy = "overlap"
    checks: Checks | None = None
    cause: str = ""
    """Why nobody had to ask for it, or why the backend stops."""
    committed: bool = False
    """Once its history and plan are in force, it can no longer be cancelled."""
    applied: bool = False
    """Whether requests go where it wanted them to."""
    cancelled: bool = False
    error: ModelbayError | None = None
    earlier: Report = field(default_factory=Report)
    """For one that ends a trial: what the switch and the trial found."""
    trial_is_optional: bool = False
    """Whether only the policy wants its probation, which must not stop a broken version's replacement."""
    started: str = field(default_factory=now)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    _change: Change | None = None
    _checking: asyncio.Task[None] | None = None

    @property
    def begins_trial(self) -> bool:
        """Whether it puts a version on trial, which needs the old one running."""
        is_guarded = self.kind == "switch" or (self.kind == "change" and self.checks is not None)
        return is_guarded and self.plan is not None

    @property
    def needs_active(self) -> bool:
        """Whether the active revision should be running before its target is loaded."""
        return self.begins_trial or bool(self.checks and self.checks.needs_active)

    @property
    def adds_candidate(self) -> bool:
        """Whether it begins or changes a canary or a shadow, and leaves the active revision alone."""
        return self.kind == "switch" and self.plan is not None and self.plan.candidate is not None

    @property
    def target(self) -> Revision:
        """The revision that it needs workers for."""
        return self.plan.other if self.plan and self.adds_candidate else self.history[-1]

    @property
    def event_kind(self) -> str:
        return self.plan.mode if self.plan and self.adds_candidate else self.kind

    @property
    def summary(self) -> str:
        """Such as "name:2 (switch, canary at 5%)"."""
        trial = f", {self.plan}" if self.plan and self.kind in ROLLOUT_KINDS else ""
        cause = f": {self.cause}" if self.cause else ""
        return f"{self.target.model} ({self.kind}{trial}){cause}"

    @property
    def rollout_outcome(self) -> RolloutOutcome | None:
        """Once it is done: how a rollout has ended by it, if one has. A trial's start is not an end."""
        is_rollout = self.kind in ROLLOUT_KINDS and (self.kind != "change" or self.checks is not None)
        if not is_rollout or self.cancelled:
            return None
        if self.error:
            return "refused" if self.error.code in ("replay_refused", "evaluation_refused") else "failed"
        if self.kind == "rollback":
            return "rolled_back"
        return None if self.plan else "succeeded"

    def report(self) -> Report:
        checks, earlier = self.checks, self.earlier
        if not checks:
            return earlier
        return Report(checks.replay or earlier.replay, checks.evaluation or earlier.evaluation, earlier.trial)

    def rollout(self) -> Rollout:
        """How it reads in the status once it is done, or in the answer to a dry run."""
        if self.kind == "compare":
            status = "refused" if self.error else "passed"
        elif self.error:
            status = "rolled_back" if self.cancelled else "failed"
        else:
            status = "rolled_back" if self.kind == "rollback" else "succeeded"
        report = self.report()
        reason = str(self.error or self.summary)
        return Rollout(
            status, reason, report.replay, kind=self.kind, evaluation=report.evaluation, started=self.started
        )

    def report_to(self, change: Change | None) -> None:
        """Have this entry of the audit trail tell of it. Call before it runs."""
        if change:
            self._change = change
            change.has_operation = True
            change.describe(model=self.target.model, digest=self.target.digest)
            change.begin()

    def end_audit_entry(self, report: Report | None) -> None:
        if self._change and self.error:
            self._change.end(
                "cancelled" if self.cancelled else outcome_of(self.error), str(self.error), report
            )
        elif self._change:
            self._change.end("succeeded", self.summary, report)

    async def unless_cancelled(self, check: Coroutine[Any, Any, None]) -> None:
        """Run a part of its checks, in a task of its own, so that `cancel` can end it at once."""
        self._checking = asyncio.create_task(check)
        if self.cancelled:
            self._checking.cancel()
        await asyncio.wait([self._checking])
        self.raise_if_cancelled()
        self._checking.result()

    def fail(self, exception: Exception) -> None:
        """Take this as its error, unless it was cancelled, which is then the cause."""
        if not self.cancelled:
            cause = translate(exception)
            verb = "did not load"
            if cause.code in ("replay_refused", "evaluation_refused"):
                verb = "would be refused" if self.kind == "compare" else "was refused"
            code = "load_failed" if cause.code == "model_not_found" else cause.code
            self.error = ModelbayError(code, f"{self.target.model} {verb}: {cause}", cause.param)

    def cancel(self, reason: str) -> None:
        if not (self.committed or self.error):
            self.cancelled = True
            outcome = "was not compared" if self.kind == "compare" else "did not load"
            self.error = ModelbayError("load_failed", f"{self.target.model} {outcome}: {reason}")
            if self._checking:
                self._checking.cancel()

    def raise_if_cancelled(self) -> None:
        if self.cancelled and self.error:
            raise self.error

    async def wait(self) -> None:
        """Return once it is done, or raise its error."""
        await self.done.wait()
        if self.error:
            raise self.error
