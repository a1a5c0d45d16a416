"""The evaluation of one switch."""

from dataclasses import dataclass
from pathlib import Path

from serving import schemas
from serving.concurrency import run_blocking
from serving.evaluation import report
from serving.evaluation.answers import CannotAnswer, EvaluationRun, read_answers, request_for
from serving.evaluation.sets import LabelledSet, unknown_labels
from serving.pool.pool import Pool
from serving.pool.request import Request
from settings.policy import Policy

_MAX_ACTIVE_DEATHS = 20  # Its clients wait for each new worker.
_DEATHS_PER_FATAL_ROW = 2


@dataclass
class Baseline:
    """The active version's answers, and what it took to get them."""

    answers: Path
    worker_seconds: float = 0
    fatal_rows: int = 0
    transient_faults: int = 0


class Evaluator:
    """Scores the active version, then the candidate. Owned by a switch's checks, on the event loop."""

    def __init__(self, labelled: LabelledSet, policy: Policy) -> None:
        self.labelled = labelled
        self.progress: schemas.Progress | None = None
        self.baseline: Baseline | None = None
        self.why_no_baseline: str | None = None
        self._policy = policy
        self._active_answers: Path | None = None
        """The active version's answers, even if too many failed for a baseline."""
        self._is_active_broken = False
        """Whether there is no baseline because the active version does not work, set or no set."""

    def without_scores(self, status: str, reason: str) -> schemas.Evaluation:
        stored = self.labelled.stored
        return schemas.Evaluation(
            status, stored.metric, stored.rows, reason=reason, higher_is_better=stored.higher_is_better
        )

    def refusal_of_labels(self, candidate: Pool) -> schemas.Evaluation | None:
        version, model = candidate.version, candidate.description
        fault = version and unknown_labels(self.labelled.stored, version, model.task if model else None)
        return self.without_scores("refused", fault) if fault else None

    async def score_active(self, active: Pool) -> None:
        """Only the first call does anything."""
        if self.baseline or self.why_no_baseline:
            return
        try:
            answers, _ = await self._answers(active, _MAX_ACTIVE_DEATHS, is_active=True)
            baseline = await run_blocking(_read_baseline, answers)
        except CannotAnswer as error:
            self.why_no_baseline = f"{active.revision.model} could not be scored, as {error}"
            self._is_active_broken = not active.serving
            return
        self._active_answers = answers
        if 2 * baseline.transient_faults > self.labelled.stored.rows:
            self.why_no_baseline = (
                f"{active.revision.model} fails {baseline.transient_faults:,} of the set's rows"
            )
            self._is_active_broken = True
        else:
            self.baseline = baseline

    async def requests_without_faults(self, active: Pool, max_rows: int) -> list[Request]:
        """Score the active version, and return those of the set's first rows that it ran without a fault."""
        await self.score_active(active)
        if not self._active_answers:
            return []
        return await run_blocking(_requests_without_faults, self.labelled, self._active_answers, max_rows)

    async def judge(self, candidate: Pool, *, needs_baseline: bool) -> schemas.Evaluation:
        """Unless it `needs_baseline`, a broken active version does not keep another from taking its place."""
        baseline = self.baseline
        if not baseline and (needs_baseline or not self._is_active_broken):
            return self.without_scores("refused", f"max_score_drop cannot be checked: {self.why_no_baseline}")
        shared_deaths = _DEATHS_PER_FATAL_ROW * baseline.fatal_rows if baseline else 0
        try:
            answers, deaths = await self._answers(candidate, shared_deaths + self._policy.max_failures)
        except CannotAnswer as error:
            return self.without_scores("refused", str(error))

        old = baseline.answers if baseline else None
        evaluation = await run_blocking(report.evaluate, self.labelled, old, answers, self._policy)
        if deaths:
            evaluation.warnings.append(
                f"its workers died {deaths} time(s); the last: {candidate.deaths.last_cause}"
            )
        if not baseline:
            evaluation.warnings.append(f"max_score_drop was not checked: {self.why_no_baseline}")
        return evaluation

    async def _answers(self, pool: Pool, max_deaths: int, *, is_active: bool = False) -> tuple[Path, int]:
        """Also returns how many workers died meanwhile."""
        if not pool.version:
            raise CannotAnswer("it is not in the registry")
        run = EvaluationRun(self.labelled, pool, pool.version)
        if cached := await run.cached():
            return cached, 0
        if is_active and not pool.serving:
            if cached := await run.cached(is_partial=True):
                return cached, 0
            raise CannotAnswer("it is not running")

        def show(done: int) -> None:
            self.progress = schemas.Progress(pool.revision.model, done, self.labelled.stored.rows)

        try:
            return await run.run(max_deaths, show), run.deaths
        finally:
            self.progress = None


def _requests_without_faults(labelled: LabelledSet, answers: Path, max_rows: int) -> list[Request]:
    rows = zip(labelled.first_rows(max_rows), read_answers(answers), strict=False)
    return [request_for(row) for row, answered in rows if not answered.fault]


def _read_baseline(answers: Path) -> Baseline:
    baseline = Baseline(answers)
    for row in read_answers(answers):
        baseline.worker_seconds += row.seconds
        baseline.fatal_rows += row.fault == "fatal"
        baseline.transient_faults += row.fault == "transient"
    return baseline
