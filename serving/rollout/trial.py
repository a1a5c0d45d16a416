"""Two pools side by side, in a canary, a shadow or a probation: who gets a request, and what is seen."""

import random
import statistics
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from serving import schemas
from serving.concurrency import compute, spawn
from serving.errors import ModelbayError
from serving.pool.pool import Pool, PoolState
from serving.pool.request import Answer, Request, Result
from serving.pool.submit import submit_copies
from serving.revisions import Plan
from serving.rollout import agreement, verdicts
from serving.rollout.verdicts import Evidence, Verdict

_LATENCIES_KEPT = 1000
_MAX_PROBE_BYTES = 8 << 20
_MAX_WAITING_COPIES = 32
_MAX_WAITING_COPY_BYTES = 16 << 20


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

    def __init__(self, plan: Plan, active: Pool, other: Pool, on_verdict: Callable[[], None]) -> None:
        self.plan = plan
        self.active = active
        self.other = other
        self.old, self.new = (other, active) if plan.mode == "probation" else (active, other)
        self._on_verdict = on_verdict
        self._created_at = time.monotonic()
        self._tallies = {self.old: _Tally(), self.new: _Tally()}
        self._recent_faults: deque[str | None] = deque(maxlen=verdicts.WINDOW)
        self._rollback: Verdict | None = None
        self._open_requests: dict[int, float] = {}
        self._probes: set[int] = set()
        self._last_success_at = 0.0
        self._copies: list[tuple[Request, Answer]] = []
        self._is_sending_copies = False
        self._failures = 0
        self._compared = 0
        self._agreed = 0
        self._dropped = 0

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
        crash = self.new.fault if self.new.state is PoolState.CRASHED else None
        evidence = Evidence(list(self._recent_faults), seconds, crash)
        return verdicts.judge_trial(self.plan, self.new.revision.model, evidence)

    def promotion_refusal(self) -> str | None:
        """Why a shadow should not be promoted: a canary like it would have been rolled back."""
        evidence = Evidence(list(self._recent_faults), 0)
        verdict = verdicts.judge_trial(replace(self.plan, mode="canary"), self.new.revision.model, evidence)
        return verdict.reason if verdict else None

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
        has_room = len(self._probes) < self.plan.max_failures and abandoned.size <= _MAX_PROBE_BYTES
        return abandoned.purpose == "client" and is_silent and has_room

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
        verdict = self.verdict()
        if verdict and verdict.action == "rollback":
            self._rollback = verdict
            self._on_verdict()

    def compare(self, pool: Pool, request: Request, answer: Answer) -> None:
        """Have the other version answer this request too, in its spare time."""
        if self.plan.mode == "shadow":
            is_wanted = pool is self.old and self.new.serving
        else:  # A backend that keeps no sample does not want requests run twice.
            is_wanted = self.plan.mode == "canary" and pool is self.new and self.old.settings.sample_size > 0
        if not is_wanted:
            return

        is_busy = self.active.queue.waiting > self.active.size * self.active.settings.max_batch_size
        waiting_bytes = sum(
            request.size + answer.size for request, answer in [*self._copies, (request, answer)]
        )
        if is_busy or len(self._copies) >= _MAX_WAITING_COPIES or waiting_bytes > _MAX_WAITING_COPY_BYTES:
            self._dropped += 1
            return
        self._copies.append((request.copy("copy"), answer))
        if not self._is_sending_copies:
            self._is_sending_copies = True
            spawn(self._send_copies())

    def status(self) -> schemas.Trial:
        seconds_left = self.seconds_left
        return schemas.Trial(
            mode=self.plan.mode,
            percent=self.plan.percent if self.plan.mode == "canary" else None,
            seconds_left=None if seconds_left is None else round(seconds_left, 1),
            old=self._tallies[self.old].status(self.old.revision.model),
            new=self._tallies[self.new].status(self.new.revision.model),
            failures=self._failures,
            compared=self._compared,
            agreement=round(self._agreed / self._compared, 4) if self._compared else None,
            dropped=self._dropped,
        )

    def _seconds_at(self, moment: float) -> float:
        """Since the trial began, with both versions up."""
        starts = [self._created_at, self.old.queue.opened_at, self.new.queue.opened_at]
        return max(0.0, moment - max(starts)) if all(starts) else 0.0

    async def _send_copies(self) -> None:
        target = self.new if self.plan.mode == "shadow" else self.old
        try:
            while self._copies:
                copies, self._copies = self._copies, []
                answers = (answer for _, answer in copies)
                # Their timeouts start now.
                requests = [replace(request, arrived=time.monotonic()) for request, _ in copies]
                async for result in submit_copies(target, requests):
                    await self._record_copy(target, next(answers), result)
        finally:
            self._is_sending_copies = False

    async def _record_copy(self, target: Pool, answer: Answer, result: Result) -> None:
        if result is not None and target is self.new:
            self.count(target, result)
            self.record_new_result(agreement.fault_of(result, answer))
        if isinstance(result, Answer):
            task = self.old.description.task if self.old.description else None
            votes = await compute(answer.size + result.size, agreement.votes, answer, result, task)
            self._compared += len(votes)
            self._agreed += sum(votes)
