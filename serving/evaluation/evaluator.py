"""The evaluation of one switch."""

from pathlib import Path

from serving import schemas
from serving.concurrency import run_blocking
from serving.evaluation import report
from serving.evaluation.answers import Answering, CannotAnswer
from serving.evaluation.sets import LabelledSet, unknown_labels
from serving.pool.pool import Pool
from settings.policy import Policy

_MAX_ACTIVE_DEATHS = 20  # Its clients wait for each new worker.


class Evaluator:
    """Scores the active version, then the candidate. Owned by a switch's checks, on the event loop."""

    def __init__(self, labelled: LabelledSet, policy: Policy) -> None:
        self.labelled = labelled
        self.progress: schemas.Progress | None = None
        self.why_no_baseline: str | None = None
        self._policy = policy
        self._baseline: Path | None = None
        self._active_deaths = 0

    def without_scores(self, status: str, reason: str) -> schemas.Evaluation:
        stored = self.labelled.stored
        return schemas.Evaluation(status, stored.metric, stored.rows, reason=reason)

    def refusal_of_labels(self, candidate: Pool) -> schemas.Evaluation | None:
        fault = unknown_labels(self.labelled.stored, candidate.version) if candidate.version else None
        return self.without_scores("refused", fault) if fault else None

    async def score_active(self, active: Pool) -> None:
        """Only the first call does anything."""
        if self._baseline or self.why_no_baseline:
            return
        try:
            self._baseline = await self._answers(active, is_active=True)
        except CannotAnswer as error:
            self.why_no_baseline = f"{active.revision.model} could not be scored, as {error}"

    async def judge(self, candidate: Pool) -> schemas.Evaluation:
        try:
            answers = await self._answers(candidate, is_active=False)
        except CannotAnswer as error:
            return self.without_scores("refused", str(error))
        return await run_blocking(report.evaluate, self.labelled, self._baseline, answers, self._policy)

    async def _answers(self, pool: Pool, *, is_active: bool) -> Path:
        if not pool.version:
            raise CannotAnswer("it is not in the registry")
        answering = Answering(self.labelled, pool, pool.version)
        if cached := await answering.cached(with_failures=is_active):
            return cached
        if is_active and not pool.serving:
            raise CannotAnswer("it is not running")

        def show(done: int) -> None:
            self.progress = schemas.Progress(pool.revision.model, done, self.labelled.stored.rows)

        max_deaths = _MAX_ACTIVE_DEATHS if is_active else self._active_deaths + self._policy.max_failures
        try:
            return await answering.run(max_deaths, show)
        finally:
            if is_active:
                self._active_deaths = answering.deaths
            self.progress = None
