"""Judge a candidate's answers to a set against the active version's, and the limits on its score."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from backends.plugins.metric import Metric
from serving.evaluation.answers import Answered, read_answers
from serving.evaluation.scoreboard import Scoreboard, TooManyCounts, extremes_of
from serving.evaluation.sets import LabelledSet
from serving.previews import preview_value
from serving.schemas import Evaluation
from settings.policy import Policy


def evaluate(labelled: LabelledSet, active: Path | None, candidate: Path, policy: Policy) -> Evaluation:
    """Score files of answers. This blocks."""
    metric = labelled.metric
    extremes = None if metric.uses_labels else extremes_of(read_answers(candidate))
    board = Scoreboard(metric, labelled.stored.labels, extremes)
    baseline: Iterable[Answered | None] = read_answers(active) if active else itertools.repeat(None)
    try:
        for old, new in zip(baseline, read_answers(candidate), strict=bool(active)):
            board.add(old, new)
    except TooManyCounts:
        reason = f"there are too many different answers for {metric.name}; use the metric accuracy"
        return Evaluation("refused", metric.name, labelled.stored.rows, reason=reason)

    report = judge(board, metric, policy)
    if mismatch := _mismatch(board, metric, next(read_answers(candidate))):
        return replace(report, status="refused", reason=mismatch)
    return report


def judge(board: Scoreboard, metric: Metric, policy: Policy) -> Evaluation:
    new = board.candidate.score()
    report = Evaluation(
        "passed",
        metric.name,
        board.rows,
        candidate=_rounded(new),
        higher_is_better=metric.higher_is_better,
        failed=board.candidate.failed,
        labels=board.by_label(),
    )
    if board.candidate.failed:
        report.warnings.append(
            f"it failed {board.candidate.failed:,} of the set's rows, which count as wrong; "
            f"the first is {board.candidate.first_error}"
        )
    sign = 1 if metric.higher_is_better else -1
    if policy.min_score is not None and sign * (new - policy.min_score) < -board.noise:
        reason = f"its {metric.name} is {new:.4g}, worse than min_score ({policy.min_score:g})"
        report = replace(report, status="refused", reason=reason)
    return _with_comparison(report, board, metric, policy) if board.has_active else report


def _with_comparison(report: Evaluation, board: Scoreboard, metric: Metric, policy: Policy) -> Evaluation:
    old, new = board.active.score(), board.candidate.score()
    low, high = board.interval()
    if metric.higher_is_better:
        limit, allowed = -policy.max_score_drop, f"{policy.max_score_drop:g}"
        is_worse = new - old < limit - board.noise
    else:
        limit, allowed = policy.max_score_drop * old, f"{100 * policy.max_score_drop:g}%"
        is_worse = new - old > limit + board.noise

    if board.active.failed:
        report.warnings.append(
            f"the active version failed {board.active.failed:,} of the set's rows; "
            f"the first is {board.active.first_error}"
        )
    is_conclusive = not low < limit < high
    if not is_conclusive:
        report.warnings.append(
            f"the set is too small to tell: with {board.rows:,} rows the change in {metric.name} may be "
            f"anywhere from {low:+.3g} to {high:+.3g}, and the limit is {limit:+.3g}"
        )
    if is_worse:
        reason = (
            f"its {metric.name} on {board.rows:,} rows is {new:.4g}, against the active version's {old:.4g}, "
            f"and max_score_drop is {allowed}"
        )
        report = replace(report, status="refused", reason=reason)
    return replace(
        report,
        active=_rounded(old),
        difference=_rounded(new - old),
        interval=(_rounded(low), _rounded(high)),
        conclusive=is_conclusive,
        regressed=board.regressions.count,
        regressions=board.regressions.rows(),
        improved=board.improvements.count,
        improvements=board.improvements.rows(),
    )


def _mismatch(board: Scoreboard, metric: Metric, first: Answered) -> str | None:
    """Two versions that get nothing right have equal scores, which must not pass for no drop."""

    def is_useless(failed: int, score: float) -> bool:
        return failed == board.rows or (metric.uses_labels and metric.higher_is_better and not score)

    if not is_useless(board.candidate.failed, board.candidate.score()):
        return None
    if board.has_active and not is_useless(board.active.failed, board.active.score()):
        return None
    result = f"fails: {first.error}" if first.error else f"gets {preview_value(first.answer)}"
    return (
        f"it has no row right, so the set may not suit this model or the metric {metric.name}: "
        f"{first.row} expects {preview_value(first.expected)}, and {result}"
    )


def _rounded(score: float) -> float:
    return float(f"{score:.10g}")
