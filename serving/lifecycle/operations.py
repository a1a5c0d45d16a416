"""One change to a backend, from when it is asked for until it is done."""

import threading
from dataclasses import dataclass, field
from typing import Literal

from serving.errors import ModelbayError
from serving.pool.pool import Pool
from serving.revisions import History, Plan, Strategy
from serving.rollout.replay import Replay
from serving.schemas import Rollout

Kind = Literal[
    "start", "switch", "promote", "rollback", "change", "restart", "restore", "stop",
    "retry", "collapse", "sleep", "wake", "resume",
]  # fmt: skip

ROLLOUTS: tuple[Kind, ...] = ("switch", "promote", "rollback", "change")
UNASKED: tuple[Kind, ...] = ("retry", "collapse", "sleep", "wake", "resume")
"""What the machine does of its own accord. These always give way."""


@dataclass(eq=False)
class Operation:
    kind: Kind
    history: History
    plan: Plan | None
    """What the history and the trial will be once this commits."""
    pool: Pool
    """The one that it loads, unless it finds workers that suit."""
    strategy: Strategy = "overlap"
    replay: Replay | None = None
    cause: str = ""
    stored: bool = False
    """Whether the journal has it already."""
    cancelled: str | None = None
    committed: bool = False
    error: ModelbayError | None = None
    done: threading.Event = field(default_factory=threading.Event)

    @property
    def summary(self) -> str:
        trial = f", {self.plan}" if self.plan and self.kind in ROLLOUTS else ""
        return f"{self.pool.revision.model} ({self.kind}{trial}){f': {self.cause}' if self.cause else ''}"

    def rollout(self, status: str | None = None, reason: str | None = None) -> Rollout:
        """By default, how it reads once it has succeeded."""
        status = status or ("rolled_back" if self.kind == "rollback" else "succeeded")
        return Rollout(status, reason or self.summary, self.replay.report if self.replay else None)

    def outcome(self) -> Rollout:
        if not self.error:
            return self.rollout()
        return self.rollout("rolled_back" if self.cancelled else "failed", str(self.error))

    def can_follow(self, earlier: "Operation") -> bool:
        """New settings are no reason to give up workers that a request is waiting for."""
        return (earlier.kind, self.kind) == ("wake", "change") and earlier.pool.settings.same_workers(
            self.pool.settings
        )

    def cancel(self, reason: str) -> None:
        self.cancelled = self.cancelled or reason
        self.pool.cancel_load(reason)

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise ModelbayError("load_failed", self.cancelled)

    def wait(self) -> None:
        self.done.wait()
        if self.error:
            raise self.error
