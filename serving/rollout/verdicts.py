"""Whether a new version may stay. Plain functions of what was seen: no clock, thread or socket."""

import hashlib
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from serving.revisions import Plan
from serving.rollout.agreement import MIN_COSINE
from serving.schemas import PairedTiming

WINDOW = 100
"""How many of the new version's last requests are judged."""

LARGE_SLOWDOWN = 2.0

_LOW_AGREEMENT = 0.9
_MIN_VOTES = 5
_MIN_RATIOS_AT_END = 3
_MIN_RATIOS = 8
_Z_SCORE = 3.5  # High, as a trial is judged again after every request, and each look may err.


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
    deaths: int = 0
    """How often its workers have died where the old version's have not."""
    last_death: str = ""
    votes: Sequence[bool] = ()
    """Whether its last outputs agreed with the old version's."""
    ratios: Sequence[float] = ()
    """Its time over the old version's, for the last requests that both were timed on."""


@dataclass(frozen=True)
class Limits:
    """Those of the policy and the switch that hold in a trial."""

    min_agreement: float | None = None
    max_latency_ratio: float | None = None


_NO_LIMITS = Limits()


def judge_trial(plan: Plan, new: str, evidence: Evidence, limits: Limits = _NO_LIMITS) -> Verdict | None:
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
    if evidence.deaths >= plan.max_failures:
        summary = f"the workers of {new} died {evidence.deaths} times, where the old version's did not"
        return Verdict("rollback", f"{summary}; the last: {evidence.last_death}")
    if breach := limit_breach(new, evidence, limits, is_final=is_over):
        return Verdict("rollback", breach)
    if is_over:
        return Verdict(
            "promote",
            f"{new} passed {plan.probation:g} s of probation{'' if count else ', with no requests'}",
        )
    return None


def limit_breach(new: str, evidence: Evidence, limits: Limits, *, is_final: bool) -> str | None:
    """While a trial can go on, only a breach that chance cannot explain counts. At its end, any does."""
    votes, ratios = evidence.votes, evidence.ratios
    if limits.min_agreement and len(votes) >= _MIN_VOTES:
        share = sum(votes) / len(votes)
        if (share if is_final else _upper_bound(share, len(votes))) < limits.min_agreement:
            figure = f"{new} agreed with the old version on {share:.0%} of {len(votes)} outputs"
            return f"{figure}, and min_agreement is {limits.min_agreement:g}"
    if limits.max_latency_ratio and len(ratios) >= (_MIN_RATIOS_AT_END if is_final else _MIN_RATIOS):
        lower_quartile, median, _ = statistics.quantiles(ratios)
        if (median if is_final else lower_quartile) > limits.max_latency_ratio:
            figure = f"{new} took {median:.3g} times as long as the old version, on {len(ratios)} requests"
            return f"{figure}, and max_latency_ratio is {limits.max_latency_ratio:g}"
    return None


def _upper_bound(share: float, count: int) -> float:
    """Wilson's, for the true share."""
    spread = _Z_SCORE * math.sqrt(share * (1 - share) / count + _Z_SCORE**2 / (4 * count**2))
    return (share + _Z_SCORE**2 / (2 * count) + spread) / (1 + _Z_SCORE**2 / count)


def trial_warnings(agreement: float | None, timing: PairedTiming | None, deaths: int) -> list[str]:
    warnings = agreement_warnings(agreement)
    if timing and timing.requests >= _MIN_RATIOS_AT_END and timing.ratio > LARGE_SLOWDOWN:
        warnings.append(slowdown(timing))
    if deaths:
        warnings.append(f"its workers died {deaths} time(s), where the old version's did not")
    return warnings


def agreement_warnings(agreement: float | None) -> list[str]:
    if agreement is not None and agreement < _LOW_AGREEMENT:
        return [f"its agreement with the old version is only {agreement:.0%}"]
    return []


def slowdown(timing: PairedTiming) -> str:
    times = f"{timing.candidate_ms:,.4g} ms against {timing.active_ms:,.4g} ms"
    return f"it takes {timing.ratio:.3g} times as long as the old version ({times})"


@dataclass(frozen=True)
class Findings:
    """What a replay showed."""

    requests: int = 0
    fault: str | None = None
    agreement: float | None = None
    dimensions: tuple[int, int] | None = None
    """Of embeddings: the active version's, and the candidate's."""
    cosine: float | None = None
    latency_ratio: float | None = None
    """A rough one: the old version's times are from when it answered, under whatever load."""
    seems_slow: bool = False
    warnings: list[str] = field(default_factory=list)


def replay_refusal(found: Findings, min_agreement: float | None) -> str | None:
    if found.dimensions and len({*found.dimensions}) > 1:
        old, new = found.dimensions
        return f"its embeddings have {new} dimensions, not {old}, so stored vectors would no longer match"
    if found.fault:
        return found.fault
    if min_agreement and found.agreement is None:
        return "min_agreement was asked for, and there were no requests to compare"
    return agreement_shortfall(found, min_agreement)


def agreement_shortfall(found: Findings, min_agreement: float | None) -> str | None:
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
        return [f"{figures}; stored vectors may no longer match", *found.warnings]
    return [*agreement_warnings(found.agreement), *found.warnings]


def in_canary(key: str, candidate: str, percent: float) -> bool:
    """Raising the share keeps the keys that were in. Each candidate gets other keys."""
    place = int.from_bytes(hashlib.sha256(f"{candidate} {key}".encode(errors="replace")).digest()[:4])
    return place < percent / 100 * (1 << 32)
