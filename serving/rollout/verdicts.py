"""Whether a new version may stay. Plain functions of what was seen: no clock, thread or socket."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from serving.revisions import Plan
from serving.rollout.agreement import MIN_COSINE

WINDOW = 100
"""How many of the new version's last requests are judged."""

_LOW_AGREEMENT = 0.9


@dataclass(frozen=True)
class Verdict:
    action: Literal["promote", "rollback"]
    reason: str


@dataclass(frozen=True)
class Evidence:
    recent: Sequence[str | None]
    """For each of the last requests, what went wrong on the new version and not on the old."""
    seconds: float
    new_fault: str | None = None
    """Why the new version has no workers, if it has none."""


def judge_trial(plan: Plan, new: str, evidence: Evidence) -> Verdict | None:
    """None means that the trial goes on."""
    if evidence.new_fault:
        return Verdict("rollback", f"{new} cannot run: {evidence.new_fault}")
    if plan.mode == "shadow":
        return None
    faults, count = [*filter(None, evidence.recent)], len(evidence.recent)
    is_over = plan.mode == "probation" and evidence.seconds >= plan.probation
    # With few requests, the count is never reached. So at the end, the same share fails it too.
    if faults and len(faults) * WINDOW >= plan.max_failures * (count if is_over else WINDOW):
        summary = f"{new} failed {len(faults)} of its last {count} requests, which the old version answered"
        return Verdict("rollback", f"{summary}; the last: {faults[-1]}")
    if is_over:
        return Verdict(
            "promote",
            f"{new} passed {plan.probation:g} s of probation{'' if count else ', with no requests'}",
        )
    return None


@dataclass(frozen=True)
class Findings:
    """What a replay showed."""

    requests: int = 0
    fault: str | None = None
    agreement: float | None = None
    dimensions: tuple[int, int] | None = None
    """Of embeddings: the active version's, and the candidate's."""
    cosine: float | None = None


def replay_refusal(found: Findings, min_agreement: float | None) -> str | None:
    if found.dimensions and len({*found.dimensions}) > 1:
        old, new = found.dimensions
        return f"its embeddings have {new} dimensions, not {old}, so stored vectors would no longer match"
    if found.fault:
        return found.fault
    if min_agreement and found.agreement is None:
        return "min_agreement was asked for, and there were no requests to compare"
    if min_agreement and found.agreement is not None and found.agreement < min_agreement:
        figure = (
            f"its agreement on {found.requests} requests is {found.agreement:.3g}, below {min_agreement:g}"
        )
        if found.cosine is None:
            return figure
        return f"{figure} (the share of cosines above {MIN_COSINE}; their median is {found.cosine:.4f})"
    return None


def replay_warnings(found: Findings) -> list[str]:
    if found.cosine is not None and found.agreement is not None and found.agreement < _LOW_AGREEMENT:
        figures = f"only {found.agreement:.0%} of the embeddings agree (median cosine {found.cosine:.3f})"
        return [f"{figures}; stored vectors may no longer match"]
    return []


def in_canary(key: str, candidate: str, percent: float) -> bool:
    """Raising the share keeps the keys that were in. Each candidate gets other keys."""
    place = int.from_bytes(hashlib.sha256(f"{candidate} {key}".encode(errors="replace")).digest()[:4])
    return place < percent / 100 * (1 << 32)
