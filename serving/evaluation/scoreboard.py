"""Two versions' scores on the same rows, and how sure their difference is. No clock, thread or socket."""

import heapq
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from backends.metrics.outputs import flattened, is_number
from backends.plugins.metric import Metric
from serving.evaluation.answers import Answered
from serving.previews import preview_value
from serving.schemas import ChangedRow, LabelScore

_GROUPS = 101  # A prime, so that a set whose labels take turns does not fill a group with one label.
_REGRESSIONS_KEPT = 50
_IMPROVEMENTS_KEPT = 10
_LABELS_KEPT = 100
_NOISE = 1e-6  # Batching changes a float's last digits.
_MAX_COUNTS = 100_000

_Totals = defaultdict[str, float]
Extremes = tuple[float, float]


class TooManyCounts(Exception):
    """A metric keeps a count for each label, and the set has too many to be labels."""


def extremes_of(rows: Iterable[Answered]) -> Extremes | None:
    """The lowest and the highest number that the set expects. None unless it expects only numbers."""
    low, high = math.inf, -math.inf
    for row in rows:
        numbers = flattened(row.expected)
        if not all(map(is_number, numbers)):
            return None
        low, high = min([low, *numbers]), max([high, *numbers])
    return (low, high) if low < high else (low - 1, high + 1)


class _Side:
    """One version's counts, in groups of rows that can each be left out."""

    def __init__(self, metric: Metric) -> None:
        self.failed = 0
        self.first_error: str | None = None
        self.by_label: _Totals = defaultdict(float)
        """The sum of the rows' own scores."""
        self._metric = metric
        self._totals: _Totals = defaultdict(float)
        self._groups: defaultdict[int, _Totals] = defaultdict(lambda: defaultdict(float))

    def add(self, group: int, counts: Mapping[str, float]) -> None:
        for key, count in counts.items():
            self._totals[key] += count
            self._groups[group][key] += count
        if len(self._totals) > _MAX_COUNTS:
            raise TooManyCounts

    def score(self, without_group: int | None = None) -> float:
        if without_group is None:
            return float(self._metric.score(self._totals))
        left_out = self._groups[without_group]
        return float(self._metric.score({key: n - left_out.get(key, 0) for key, n in self._totals.items()}))


class _Largest:
    """Counts the rows that changed one way, and keeps those that changed most, the earlier first."""

    def __init__(self, limit: int) -> None:
        self.count = 0
        self._limit = limit
        self._heap: list[tuple[float, int, Answered | None, Answered]] = []

    def add(self, amount: float, active: Answered | None, candidate: Answered) -> None:
        self.count += 1
        heapq.heappush(self._heap, (amount, -self.count, active, candidate))
        if len(self._heap) > self._limit:
            heapq.heappop(self._heap)

    def rows(self) -> list[ChangedRow]:
        return [
            ChangedRow(
                new.row, new.input, _shown(new.expected), _answer_of(old) if old else None, _answer_of(new)
            )
            for _, _, old, new in sorted(self._heap, reverse=True)
        ]


class Scoreboard:
    """Takes a set's rows one by one, in memory that grows only with its labels. One thread uses it."""

    def __init__(self, metric: Metric, labels: Iterable[str], extremes: Extremes | None) -> None:
        self.rows = 0
        self.active = _Side(metric)
        self.candidate = _Side(metric)
        self.regressions = _Largest(_REGRESSIONS_KEPT)
        self.improvements = _Largest(_IMPROVEMENTS_KEPT)
        self.has_active = False
        self.noise = _NOISE * (max(map(abs, extremes)) if extremes else 1)
        """A change of score that is no change."""
        self._metric = metric
        self._labels = frozenset(labels)
        self._extremes = extremes
        self._label_rows: Counter[str] = Counter()

    def add(self, active: Answered | None, candidate: Answered) -> None:
        label = candidate.expected if isinstance(candidate.expected, str) else None
        if label in self._labels:
            self._label_rows[label] += 1
        new_score = self._count(self.candidate, candidate)
        if active:
            self.has_active = True
            old_score = self._count(self.active, active)
            gain = new_score - old_score if self._metric.higher_is_better else old_score - new_score
            if abs(gain) > self.noise:
                (self.improvements if gain > 0 else self.regressions).add(abs(gain), active, candidate)
        self.rows += 1

    def interval(self) -> tuple[float, float]:
        """Where the difference of the scores lies, with 95% confidence, by a jackknife over groups of rows.

        It is at least as wide as three rows count for: rows that all agree prove no more than that.
        """
        old, groups = self.active.score(), min(self.rows, _GROUPS)
        margin = 3 / self.rows * (1 if self._metric.higher_is_better else old)
        if groups > 1:
            differences = [self.candidate.score(group) - self.active.score(group) for group in range(groups)]
            standard_error = math.sqrt((groups - 1) * statistics.pvariance(differences))
            students_t = 1.96 + 2.4 / (groups - 1) + 8.3 / (groups - 1) ** 2.5
            margin = max(margin, students_t * standard_error)
        difference = self.candidate.score() - old
        if self._metric.uses_labels and self._metric.higher_is_better and abs(difference) <= 1:  # Shares.
            return max(-1, difference - margin), min(1, difference + margin)
        return difference - margin, difference + margin

    def by_label(self) -> list[LabelScore]:
        """Those that have dropped most come first. Exact answers that never repeat are no labels."""
        if 2 * len(self._label_rows) > self.rows and len(self._label_rows) > 10:
            return []
        scores = [
            LabelScore(
                label,
                rows,
                round(self.active.by_label[label] / rows, 4) if self.has_active else None,
                round(self.candidate.by_label[label] / rows, 4),
            )
            for label, rows in self._label_rows.items()
        ]
        scores.sort(key=lambda score: (score.candidate - (score.active or 0), score.label))
        return scores[:_LABELS_KEPT]

    def _count(self, side: _Side, row: Answered) -> float:
        """Returns the score of this row alone."""
        answer = row.answer
        if row.error is not None:
            side.failed += 1
            side.first_error = side.first_error or f"{row.row}: {row.error}"
            answer = _farthest(row.expected, self._extremes) if self._extremes else None
        counts = self._metric.count(row.expected, answer)
        side.add(self.rows % _GROUPS, counts)
        score = float(self._metric.score(counts))
        if isinstance(row.expected, str) and row.expected in self._labels:
            side.by_label[row.expected] += score
        return score


def _farthest(expected: Any, extremes: Extremes) -> Any:
    if isinstance(expected, list):
        return [_farthest(number, extremes) for number in expected]
    return max(extremes, key=lambda extreme: abs(extreme - expected))


def _answer_of(row: Answered) -> str:
    return _shown(row.answer) if row.error is None else preview_value(f"failed: {row.error}")


def _shown(value: Any) -> str:
    if isinstance(value, list) and value and all(map(is_number, value)):
        return preview_value(", ".join(f"{number:.6g}" for number in value[:100]))
    return preview_value(value)
