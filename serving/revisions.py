"""A backend's history: the revisions that it has run, the active one last. Stored as JSON in state.db."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import astuple

Strategy = Literal["overlap", "replace"]

_KEPT = 20


def same_setting(key: str, first: Any, second: Any) -> bool:
    """Options are compared as JSON: Python takes true, 1 and 1.0 for the same, but a model may not.

    Every other setting has a type, so a timeout of 9 is one of 9.0.
    """
    if key == "options":
        return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
    return bool(first == second)


def same_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(same_setting(key, first[key], second[key]) for key in first)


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

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Revision):
            return NotImplemented
        return astuple(self) == astuple(other) and same_settings(self.settings, other.settings)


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
    repeats = active.model == revision.model and same_settings(active.settings, revision.settings)
    earlier = history[:-1] if repeats or not active.ran else history
    return (*earlier, revision)[-_KEPT:]


def stepped_back(history: History, exists: Callable[[Revision], bool]) -> History:
    """The history after a rollback, which skips deleted versions. Empty if there is nowhere to go."""
    return tuple(filter(exists, history[:-1]))
