"""One change to a backend, from when it is asked for until it is done."""

import asyncio
from dataclasses import dataclass, field
from typing import Literal

from serving.errors import ModelbayError
from serving.revisions import History, Plan, Revision, Strategy
from serving.rollout.replay import Replay
from serving.schemas import Rollout

Kind = Literal["start", "restore", "switch", "promote", "rollback", "change", "restart", "stop"]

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
    replay: Replay | None = None
    cause: str = ""
    """Why nobody had to ask for it, or why the backend stops."""
    committed: bool = False
    """Once its history and plan are in force, it can no longer be cancelled."""
    applied: bool = False
    """Whether requests go where it wanted them to."""
    cancelled: bool = False
    error: ModelbayError | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)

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

    def rollout(self) -> Rollout:
        """How it reads in the status once it is done."""
        report = self.replay.report if self.replay else None
        if self.error:
            status = "rolled_back" if self.cancelled else "failed"
            return Rollout(status, str(self.error), report, kind=self.kind)
        status = "rolled_back" if self.kind == "rollback" else "succeeded"
        return Rollout(status, self.summary, report, kind=self.kind)

    def cancel(self, reason: str) -> None:
        if not (self.committed or self.error):
            self.cancelled = True
            self.error = ModelbayError("load_failed", f"{self.target.model} did not load: {reason}")
            if self.replay:
                self.replay.cancel()

    def raise_if_cancelled(self) -> None:
        if self.cancelled and self.error:
            raise self.error

    async def wait(self) -> None:
        """Return once it is done, or raise its error."""
        await self.done.wait()
        if self.error:
            raise self.error
