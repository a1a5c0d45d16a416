"""Two pools side by side, in a canary, a shadow or a probation: who gets a request, and what is seen."""

import random
import statistics
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from serving import schemas
from serving.errors import ModelbayError
from serving.pool.pool import Pool, PoolState
from serving.pool.request import Answer, Overloaded, Request, Result
from serving.revisions import Plan
from serving.rollout import agreement, timing, verdicts
from serving.rollout.copies import Copies
from serving.rollout.verdicts import Evidence, Limits, Verdict
from settings.policy import Policy

_LATENCIES_KEPT = 1000
_MAX_PROBE_BYTES = 8 << 20
# How much slower a version must be for its overload to be its own fault: in latency, or in throughput.
_MAX_LATENCY_RATIO = 1.5
_MAX_THROUGHPUT_RATIO = 3.0


class _Tally:
    """The requests that one version has had in the trial."""

    def __init__(self) -> None:
        self._requests = 0
        self._errors = 0
        self._latencies: deque[float] = deque(maxlen=_LATENCIES_KEPT)

    def add(self, result: Answer | ModelbayError) -> None:
        self._requests += 1
        if isinstance(result, Answer):
            self._latencies.append(result.queued + result.running)
        else:
            self._errors += 1

    def status(self, model: str) -> schemas.Tally:
        if not self._latencies:
            return schemas.Tally(model, self._requests, self._errors, None, None)
        ordered = sorted(self._latencies)
        median_ms = round(1000 * statistics.median(ordered), 3)
        p95_ms = round(1000 * ordered[int(0.95 * len(ordered))], 3)
        return schemas.Tally(model, self._requests, self._errors, median_ms, p95_ms)


class Trial:
    """Routes requests between two pools, and keeps score. Owned by a controller, on the event loop.

    `other` is the candidate, or in probation the old version. Until it has loaded it gets no share of the
    requests, and those that need it wait there.
    """

    def __init__(
        self,
        plan: Plan,
        active: Pool,
        other: Pool,
        policy: Callable[[], Policy],
        on_verdict: Callable[[], None],
    ) -> None:
        self.plan = plan
        self.active = active
        self.other = other
        self.old, self.new = (other, active) if plan.mode == "probation" else (active, other)
        self._policy = policy
        self._on_verdict = on_verdict
        self._created_at = time.monotonic()
        self._tallies = {self.old: _Tally(), self.new: _Tally()}
        self._recent_faults: deque[str | None] = deque(maxlen=verdicts.WINDOW)
        self._rollback: Verdict | None = None
        self._open_requests: dict[int, float] = {}
        self._probes: set[int] = set()
        self._last_success_at = 0.0
        target = self.new if plan.mode == "shadow" else self.old
        self._copies = Copies(self.old, self.new, target, self._record_copy, self._act_on_evidence)
        self._failures = 0
        self._overloaded = 0
        self._deaths = 0
        self._old_deaths_excused = self.old.deaths.unexplained
        self.old.deaths.on_unexplained = None
        self.new.deaths.on_unexplained = self._record_death

    @property
    def seconds_left(self) -> float | None:
        if self.plan.mode != "probation":
            return None
        return max(0.0, self.plan.probation - self._seconds_at(time.monotonic()))

    def change_terms(self, plan: Plan) -> None:
        """Go on with the same pools and evidence, but perhaps another share, length or failure limit."""
        self.plan = plan

    def verdict(self) -> Verdict | None:
        """None while the trial goes on. A verdict against the new version stands, whatever it does later."""
        if self._rollback:
            return self._rollback
        # A request that hangs has not failed yet, so time counts only up to the oldest that is open.
        seconds = self._seconds_at(min(self._open_requests.values(), default=time.monotonic()))
        return verdicts.judge_trial(
            self.plan, self.new.revision.model, self._evidence(seconds), self._limits()
        )

    def promotion_refusal(self) -> str | None:
        """Why not to promote it now: a canary like it would be rolled back, or it breaks a limit."""
        model, evidence = self.new.revision.model, self._evidence(0)
        verdict = verdicts.judge_trial(replace(self.plan, mode="canary"), model, evidence)
        if verdict and self.plan.candidate and not evidence.new_fault:
            return verdict.reason
        return self.limit_breach()

    def limit_breach(self) -> str | None:
        """Which of the policy's limits the new version would break, if the trial ended now."""
        return verdicts.limit_breach(
            self.new.revision.model, self._evidence(0), self._limits(), is_final=True
        )

    def route(self, request: Request) -> Pool:
        if self._rollback or self.plan.mode == "shadow":
            return self.old
        if self.plan.mode == "probation":
            return self.new
        key = request.routing_key or str(random.random())
        is_chosen = self.new.serving and verdicts.in_canary(key, self.new.revision.digest, self.plan.percent)
        return self.new if is_chosen else self.old

    def open_request(self, request: Request) -> None:
        """A probation does not end while a client's request from before its end is open."""
        if request.purpose == "client":
            self._open_requests[id(request)] = time.monotonic()

    def close_request(self, request: Request) -> None:
        self._open_requests.pop(id(request), None)
        self._probes.discard(id(request))

    def wants_probe(self, abandoned: Request) -> bool:
        """Whether to run a request again whose client has left: only if the new version may be hanging."""
        is_silent = not abandoned.streaming and self._last_success_at < abandoned.arrived
        return abandoned.purpose == "client" and is_silent and self.has_room_for_probe(abandoned)

    def has_room_for_probe(self, request: Request) -> bool:
        return len(self._probes) < self.plan.max_failures and request.size <= _MAX_PROBE_BYTES

    def open_probe(self, probe: Request, since: float) -> None:
        self._probes.add(id(probe))
        self._open_requests[id(probe)] = since

    def count(self, pool: Pool, result: Answer | ModelbayError) -> None:
        if tally := self._tallies.get(pool):
            tally.add(result)

    def record_new_result(self, fault: str | None) -> None:
        """The new version has answered a request, or has failed one that the old version answers."""
        self._recent_faults.append(fault)
        if not fault:
            self._last_success_at = time.monotonic()
            return
        self._failures += 1
        self._act_on_evidence()

    def record_failure(self, request: Request, failure: Answer | ModelbayError, fault: str | None) -> None:
        """The old version has answered what the new one could not, if only because it was idle."""
        if isinstance(failure, Overloaded) and not self._is_overload_its_own_fault():
            self._overloaded += 1
            self._time(request)
            return
        if isinstance(failure, ModelbayError) and failure.code == "worker_crashed":
            self._deaths += 1
        self.record_new_result(fault)

    def compare(self, pool: Pool, request: Request, answer: Answer) -> None:
        """Have the other version answer this request too, in its spare time."""
        answering = self.old if self.plan.mode == "shadow" else self.new
        if pool is not answering or not (self._copies.target.serving and self.may_run_twice()):
            return
        limits = self._limits()
        if self.plan.mode != "probation":
            is_busy = self.active.queue.waiting > self.active.size * self.active.settings.max_batch_size
            self._copies.compare(request, answer, is_busy=is_busy)
        elif limits.min_agreement:
            self._copies.compare_if_due(request, answer)
        if limits.max_latency_ratio or self._copies.seems_slow:
            self._time(request)

    def status(self) -> schemas.Trial:
        seconds_left = self.seconds_left
        outputs = self._copies.outputs
        times = timing.summary(self._copies.times)
        return schemas.Trial(
            mode=self.plan.mode,
            percent=self.plan.percent if self.plan.mode == "canary" else None,
            seconds_left=None if seconds_left is None else round(seconds_left, 1),
            old=self._tallies[self.old].status(self.old.revision.model),
            new=self._tallies[self.new].status(self.new.revision.model),
            failures=self._failures,
            compared=outputs.compared,
            agreement=outputs.agreement,
            dropped=self._copies.dropped,
            deaths=self._deaths,
            overloaded=self._overloaded,
            timing=times,
            warnings=verdicts.trial_warnings(outputs.agreement, times, self._deaths) + outputs.warnings(),
        )

    def _evidence(self, seconds: float) -> Evidence:
        return Evidence(
            recent=self._recent_faults,
            seconds=seconds,
            new_fault=self.new.fault if self.new.state is PoolState.CRASHED else None,
            deaths=self._deaths,
            last_death=self.new.deaths.last_cause,
            votes=self._copies.votes,
            ratios=list(map(timing.ratio, self._copies.times)),
        )

    def _limits(self) -> Limits:
        if self.plan.forced:
            return Limits()
        policy = self._policy()
        ratios = filter(None, (policy.max_latency_ratio, self.plan.max_latency_ratio))
        return Limits(None if self.plan.evaluated else policy.min_agreement, min(ratios, default=None))

    def _act_on_evidence(self) -> None:
        verdict = self.verdict()
        if verdict and verdict.action == "rollback":
            self._rollback = verdict
            self._on_verdict()

    def may_run_twice(self) -> bool:
        """A backend that keeps no sample does not want that, unless it has asked for a shadow."""
        return self.plan.mode == "shadow" or self.old.settings.sample_size > 0

    def _time(self, request: Request) -> None:
        if self.old.serving and self.new.serving and self.may_run_twice():
            self._copies.time(request)

    def _is_overload_its_own_fault(self) -> bool:
        """Whether the old version would have coped with the same traffic, as far as can be told."""
        old, new = self.old, self.new
        if new.settings.max_queue < old.settings.max_queue or new.settings.timeout < old.settings.timeout:
            return True
        if new.settings.worker_range.maximum < old.settings.worker_range.maximum:
            return True
        times = timing.summary(self._copies.times)
        if times and times.requests >= 3 and times.ratio > _MAX_LATENCY_RATIO:
            return True
        old_rate, new_rate = old.items_per_second(), new.items_per_second()
        return old_rate is not None and new_rate is not None and old_rate > _MAX_THROUGHPUT_RATIO * new_rate

    def _record_death(self, cause: str) -> None:
        if self.old.deaths.unexplained > self._old_deaths_excused:  # The machine kills those of both.
            self._old_deaths_excused += 1
        else:
            self._deaths += 1
            self.record_new_result(f"{cause}, though no request was to blame")

    def _record_copy(self, result: Result, old_answer: Answer) -> None:
        """The shadow has had a copy. Copies that pile up are the server's doing, and no fault of it."""
        if result is not None:
            self.count(self.new, result)
            if isinstance(result, Overloaded) and not self._is_overload_its_own_fault():
                self._overloaded += 1
            else:
                self.record_new_result(agreement.fault_of(result, old_answer))

    def _seconds_at(self, moment: float) -> float:
        """Since the trial began, with both versions up."""
        starts = [self._created_at, self.old.queue.opened_at, self.new.queue.opened_at]
        return max(0.0, moment - max(starts)) if all(starts) else 0.0
