"""Everything that a loaded candidate must pass before any traffic moves: replay, timing and evaluation."""

import time
from collections.abc import Sequence

from backends.messages import Description
from serving import schemas
from serving.errors import ModelbayError
from serving.evaluation.evaluator import Evaluator
from serving.evaluation.sets import LabelledSet
from serving.load_warnings import load_warnings
from serving.pool.pool import Pool
from serving.pool.request import Request
from serving.rollout import timing, verdicts
from serving.rollout.replay import Replay
from serving.rollout.replay_buffer import ReplayBuffer
from serving.rollout.rules import Rules

_ROWS_TO_TIME = 12
_DIFFERENCES_SHOWN = 50
_WAY_OUT = 'To switch anyway, use --force ("force": true)'


class Checks:
    """Those of one operation, which owns them. The controller runs them, in a task that may be cancelled.

    They stop at the first refusal, except in a dry run. A promotion has no `sample`: its trial has stood in
    for the replay and the timing.
    """

    def __init__(
        self,
        rules: Rules,
        labelled: LabelledSet | None,
        sample: ReplayBuffer | None,
        *,
        is_dry_run: bool = False,
    ) -> None:
        self.force = rules.guards.force
        self.evaluation: schemas.Evaluation | None = None
        self._rules = rules
        self._is_dry_run = is_dry_run
        self._replay = Replay(sample, _DIFFERENCES_SHOWN if is_dry_run else 0) if sample else None
        self._evaluator = Evaluator(labelled, rules.limits) if labelled else None
        self._old: Pool | None = None
        self._old_seconds: list[float | None] | None = None
        """Set if the old version is unloaded before the candidate loads."""
        self._found: verdicts.Findings | None = None
        self._timing: schemas.PairedTiming | None = None
        self._refusal: str | None = None
        """Other than the evaluation's."""
        self._warnings = list(rules.warnings)
        self._load_warnings: list[str] = []
        """The candidate's own, which even a forced switch reports."""

    @property
    def needs_active(self) -> bool:
        """Whether an active version that is not loaded should be, to compare with."""
        has_limits = self._has_limits_on_requests
        has_kept_sample = self._replay and self._replay.has_unanswered_requests
        return not self.force and bool(self._evaluator or self._is_dry_run or has_limits or has_kept_sample)

    @property
    def progress(self) -> schemas.Progress | None:
        return self._evaluator.progress if self._evaluator else None

    @property
    def has_passed_set(self) -> bool:
        """Whether the set has shown the candidate to be no worse, so that it may disagree."""
        evaluation = self.evaluation
        return evaluation is not None and evaluation.status == "passed" and evaluation.active is not None

    @property
    def replay(self) -> schemas.Replay | None:
        if not (self._replay and (found := self._found)):
            return None
        if self.force:
            return schemas.Replay("skipped", "force was given", warnings=self._load_warnings)
        reason = self._refusal or self._replay.why_skipped
        status = "skipped" if reason else "passed"
        return schemas.Replay(
            status="refused" if self._refusal else status,
            reason=reason,
            requests=found.requests,
            agreement=found.agreement,
            latency_ratio=self._timing.ratio if self._timing else found.latency_ratio,
            warnings=[*self._load_warnings, *self._warnings],
            timing=self._timing,
            differences=self._replay.differences,
        )

    @property
    def summary(self) -> str:
        """Clauses to add to the event's reason."""
        clauses = [""]
        if replay := self.replay:
            if replay.status == "skipped":
                clauses.append(f"replay was skipped, as {replay.reason}")
            else:
                clauses.append(f"replay passed on {replay.requests} request(s)")
            clauses += replay.warnings
        if (evaluation := self.evaluation) and evaluation.status == "passed":
            clauses.append(f"evaluation passed with {evaluation.metric} {evaluation.candidate:.4g}")
        return "; ".join(clauses)

    async def prepare(self, old: Pool, old_model: Description | None, *, unloads_old: bool) -> None:
        """Call before the candidate loads. Gets from the old version what it cannot give later."""
        self._old = old
        if self.force:
            return
        if self._replay:
            await self._replay.prepare(old, old_model)
        if unloads_old and old.serving:
            if self._rules.limits.max_latency_ratio:
                self._old_seconds = await timing.time_alone(
                    old, await self._requests_to_time(), self._max_deaths
                )
            if self._evaluator:
                await self._evaluator.score_active(old)
                self._refuse_long_outage(self._evaluator, old)

    async def run(self, candidate: Pool) -> None:
        """Raises `replay_refused` or `evaluation_refused`."""
        self._load_warnings = load_warnings(candidate.description.facts) if candidate.description else []
        if self.force:
            self._found = verdicts.Findings()
            if self._evaluator:
                self.evaluation = self._evaluator.without_scores("skipped", "force was given")
            return
        if self._evaluator:
            self.evaluation = self._evaluator.refusal_of_labels(candidate)
        if self._replay and self._goes_on:
            await self._check_replay(self._replay, candidate)
        if self._replay and self._goes_on:
            await self._check_latency(candidate)
        if self._evaluator and self._goes_on and not self.evaluation:
            await self._check_score(self._evaluator, candidate)
        if self._found and self._goes_on:
            self._check_evidence(self._found)

        if self.evaluation and self.evaluation.status == "refused":
            raise ModelbayError(
                "evaluation_refused", f"{str(self.evaluation.reason).rstrip('.')}. {_WAY_OUT}"
            )
        if self._refusal:
            raise ModelbayError("replay_refused", f"{self._refusal.rstrip('.')}. {_WAY_OUT}")

    @property
    def _has_limits_on_requests(self) -> bool:
        limits = self._rules.limits
        return bool(limits.max_latency_ratio or limits.min_agreement or limits.require_evidence)

    @property
    def _max_deaths(self) -> int:
        return self._rules.limits.max_failures

    @property
    def _goes_on(self) -> bool:
        is_refused = self._refusal or (self.evaluation and self.evaluation.status == "refused")
        return self._is_dry_run or not is_refused

    def _refuse_long_outage(self, evaluator: Evaluator, old: Pool) -> None:
        """With the old version unloaded, requests wait while the new one is scored, and could time out."""
        seconds = evaluator.baseline.worker_seconds / old.size if evaluator.baseline else 0
        timeout, last_client_at = old.settings.timeout, old.queue.last_client_at
        has_clients = last_client_at and time.monotonic() - last_client_at < timeout
        if has_clients and seconds > timeout / 2:
            reason = (
                f"under the replace strategy, clients would wait about {seconds:.0f} s while it is scored, "
                f"and their timeout is {timeout:g} s; use overlap, a smaller set or a longer timeout"
            )
            self.evaluation = evaluator.without_scores("refused", reason)
            raise ModelbayError("evaluation_refused", f"{reason}. {_WAY_OUT}")

    async def _check_replay(self, replay: Replay, candidate: Pool) -> None:
        self._found = found = await replay.run(candidate, is_required=self._has_limits_on_requests)
        self._warnings += verdicts.replay_warnings(found)
        self._refuse(verdicts.replay_refusal(found, self._rules.guards.min_agreement))

    async def _check_latency(self, candidate: Pool) -> None:
        assert self._old
        assert self._found
        limit, rough = self._rules.limits.max_latency_ratio, self._found.latency_ratio
        is_wanted = bool(limit or self._is_dry_run)
        may_be_slow = rough is None or self._found.seems_slow
        pairs = []
        if self._old_seconds is not None:
            new_seconds = await timing.time_alone(candidate, await self._requests_to_time(), self._max_deaths)
            both = zip(self._old_seconds, new_seconds, strict=False)
            pairs = [(old, new) for old, new in both if old is not None and new is not None]
        elif (is_wanted or may_be_slow) and self._old.serving and self._old is not candidate:
            stopwatch = timing.Stopwatch(self._old, candidate)
            pairs = await stopwatch.time_all(
                await self._requests_to_time(), self._max_deaths, is_quick=not is_wanted
            )
        self._timing = timing.summary(pairs)

        if not self._timing:
            if self._found.seems_slow:
                self._warnings.append(f"it seems to take {rough:.3g} times as long as the old version")
            if limit and self._old is not candidate:
                reason = "there was no request that both versions could be timed on"
                if self._evaluator and self._evaluator.why_no_baseline:
                    reason += f", and {self._evaluator.why_no_baseline}"
                self._cannot_check("max_latency_ratio", reason)
        elif limit and self._timing.ratio > limit:
            self._refuse(f"{verdicts.slowdown(self._timing)}, and max_latency_ratio is {limit:g}")
        elif self._timing.ratio > verdicts.LARGE_SLOWDOWN:
            self._warnings.append(verdicts.slowdown(self._timing))

    async def _check_score(self, evaluator: Evaluator, candidate: Pool) -> None:
        assert self._old
        await evaluator.score_active(self._old)
        self.evaluation = await evaluator.judge(
            candidate, needs_baseline=self._rules.must_check("max_score_drop")
        )

    def _check_evidence(self, found: verdicts.Findings) -> None:
        """The policy's rules that depend on what the other checks had to go by."""
        limits = self._rules.limits
        if limits.require_evidence and not (self._evaluator or found.requests):
            self._refuse(
                "the policy has require_evidence, and there is no evaluation set and no recent request"
            )
        if limits.min_score is not None and not self._evaluator:
            self._cannot_check("min_score", "the backend has no evaluation set")
        if not limits.min_agreement:
            return
        if found.agreement is None:
            if not self.has_passed_set:
                self._cannot_check("min_agreement", "there were no requests to compare")
        elif shortfall := verdicts.agreement_shortfall(found, limits.min_agreement):
            if self.has_passed_set:
                self._warnings.append(f"{shortfall}, which the passed evaluation allows")
            else:
                self._refuse(shortfall)

    async def _requests_to_time(self) -> Sequence[Request]:
        assert self._replay
        assert self._old
        if self._evaluator and not self._replay.has_recent_requests:
            from_set = await self._evaluator.requests_without_faults(self._old, _ROWS_TO_TIME)
            return from_set or self._replay.requests()
        return self._replay.requests()

    def _cannot_check(self, key: str, reason: str) -> None:
        if self._rules.must_check(key):
            self._refuse(f"{key} cannot be checked: {reason}")
        else:
            self._warnings.append(f"{key} was not checked: {reason}")

    def _refuse(self, reason: str | None) -> None:
        """The first reason stands. A dry run shows the others as warnings."""
        if reason and self._refusal:
            self._warnings.append(reason)
        self._refusal = self._refusal or reason
