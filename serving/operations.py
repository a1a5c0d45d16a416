"""One change to a backend, from when it is asked for until it is done."""

import threading
from dataclasses import dataclass, field
from typing import Literal

from serving.errors import ModelbayError
from serving.pool import Pool
from serving.revisions import History, Strategy

Kind = Literal[
    "start",
    "switch",
    "rollback",
    "change",
    "restart",
    "restore",
    "stop",
    "retry",
    "collapse",
    "sleep",
    "wake",
]

ROLLOUTS: tuple[Kind, ...] = ("switch", "rollback", "change")
UNASKED: tuple[Kind, ...] = ("retry", "collapse", "sleep", "wake")
"""What the machine does of its own accord. These always give way."""


@dataclass(eq=False)
class Operation:
    kind: Kind
    history: History
    """What the history will be once this commits."""
    pool: Pool
    strategy: Strategy = "overlap"
    cancelled: str | None = None
    committed: bool = False
    error: ModelbayError | None = None
    done: threading.Event = field(default_factory=threading.Event)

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
