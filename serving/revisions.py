"""A backend's history: the revisions that it has run, the active one last. Stored as JSON in state.db."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec

Strategy = Literal["overlap", "replace"]

_KEPT = 20


class Revision(msgspec.Struct, frozen=True):
    model: str
    """name:version."""
    digest: str
    settings: dict[str, Any]
    """Only those that were spelt out."""
    strategy: Strategy = "overlap"
    """How it was brought in. If two copies did not fit then, they will not fit in a rollback either."""
    ran: bool = True
    """False for a first revision that has not loaded yet. It is nothing to fall back on."""
    defaults: dict[str, Any] = {}
    """The settings that the version's own files suggest."""


History = tuple[Revision, ...]


class Plan(msgspec.Struct, frozen=True):
    """A trial: a second revision that runs beside the active one."""

    mode: Literal["canary", "shadow", "probation"]
    other: Revision
    """The candidate; in probation, the old revision."""
    percent: float = 0
    probation: float = 0
    """Seconds. For a canary or a shadow, of the probation that follows its promotion."""
    max_failures: int = 5
    max_latency_ratio: float | None = None
    """The switch's own limit. The policy's holds as well."""
    forced: bool = False
    """Whether the switch overrode the policy, which then has no say in the trial either."""
    evaluated: bool = False
    """Whether the new version has passed the backend's evaluation set."""

    @property
    def candidate(self) -> Revision | None:
        return None if self.mode == "probation" else self.other

    def __str__(self) -> str:
        amounts = {"canary": f" at {self.percent:g}%", "probation": f" of {self.probation:g} s"}
        return self.mode + amounts.get(self.mode, "")


def without_trial(history: History, plan: Plan) -> History:
    """The history once a trial is rolled back."""
    if plan.candidate:
        return history
    while history and history[-1] != plan.other:
        history = history[:-1]
    return history or (plan.other,)


def extended(history: History, revision: Revision) -> History:
    """Asking for what is already active adds nothing, so a repeated switch does not cost the way back."""
    active = history[-1]
    repeats = (active.model, active.settings) == (revision.model, revision.settings)
    earlier = history[:-1] if repeats or not active.ran else history
    return (*earlier, revision)[-_KEPT:]


def stepped_back(history: History, exists: Callable[[Revision], bool]) -> History:
    """The history after a rollback, which skips deleted versions. Empty if there is nowhere to go."""
    return tuple(filter(exists, history[:-1]))
