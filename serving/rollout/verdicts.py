"""Whether a new version may stay. Plain functions of what was seen: no clock, thread or socket."""

import hashlib
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from backends.execution.comparing import difference
from backends.messages import Outcome
from backends.tensors import datatypes
from serving.revisions import Plan

WINDOW = 100
"""How many of the new version's last requests are judged."""

_SAME_DIRECTION = 0.99
_TOLERANCE = 0.01
_LOW_AGREEMENT = 0.9
_MOST_COMPARED = 256 << 10  # Bytes of an output. Comparing holds the server's GIL.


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
        return f"{figure} (the share of cosines above {_SAME_DIRECTION}; their median is {found.cosine:.4f})"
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


def as_json(outcome: Outcome) -> bytes:
    """Tensors as flat lists: by name, if there are several. Null if they are too large to look into."""
    if not outcome.tensors:
        return outcome.output
    if len(outcome.output) > _MOST_COMPARED:
        return b"null"
    parts = datatypes.split(outcome.tensors, outcome.output)
    lists = {tensor.name: datatypes.read(tensor, content) for tensor, content in parts}
    return msgspec.json.encode(lists if len(lists) > 1 else lists.popitem()[1])


def outcomes_agree(old: Outcome, new: Outcome, task: str | None) -> bool | None:
    if _layout(old) != _layout(new):
        return False
    if old.tensors and max(len(old.output), len(new.output)) > _MOST_COMPARED:
        return old.output == new.output or None
    if task == "classification" and len(old.tensors) == 1 and math.prod(old.tensors[0].shape[-1:]) > 1:
        return _top_classes(old) == _top_classes(new)
    return agree(as_json(old), as_json(new), task)


def _layout(outcome: Outcome) -> dict[str, Any]:
    return {each.name: (each.datatype, each.shape) for each in outcome.tensors}


def _top_classes(outcome: Outcome) -> list[int]:
    [tensor] = outcome.tensors
    scores, width = datatypes.read(tensor, outcome.output), tensor.shape[-1]
    return [
        max(range(start, start + width), key=scores.__getitem__) for start in range(0, len(scores), width)
    ]


def agree(old: bytes, new: bytes, task: str | None) -> bool | None:
    """Whether two JSON outputs say the same. None if they differ, and are too large to look into."""
    if old == new:
        return True
    if max(len(old), len(new)) > _MOST_COMPARED:
        return None
    first, second = msgspec.json.decode(old), msgspec.json.decode(new)
    if task == "embedding" and is_vector(first) and is_vector(second):
        return len(first) == len(second) and cosine(first, second) > _SAME_DIRECTION
    if _is_labelled(first) and _is_labelled(second):
        labels = [[str(each["label"]) for each in answer] for answer in (first, second)]
        is_detection = "box" in (first or second)[0] if first or second else False
        return sorted(labels[0]) == sorted(labels[1]) if is_detection else labels[0][:1] == labels[1][:1]
    return difference(second, first, _TOLERANCE) is None


def cosine(first: Sequence[float], second: Sequence[float]) -> float:
    lengths = math.hypot(*first) * math.hypot(*second)
    return float(sum(map(operator.mul, first, second)) / lengths) if lengths else 0.0


def is_vector(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) in (int, float) for each in value)


def _is_labelled(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and "label" in each for each in value)
