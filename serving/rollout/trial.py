"""Two pools side by side, in a canary, a shadow or a probation: who gets a request, and what is seen."""

import random
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from serving import schemas
from serving.errors import ModelbayError
from serving.pool.pool import Pool
from serving.pool.request import Answer, Request
from serving.pool.submit import try_all
from serving.revisions import Plan
from serving.rollout import agreement, verdicts
from serving.rollout.agreement import fault_of
from serving.rollout.verdicts import Evidence, Verdict

_LATENCIES_KEPT = 1000
_MOST_COPIES, _MOST_COPY_BYTES = 32, 16 << 20


class _Tally:
    def __init__(self) -> None:
        self.requests = self.errors = 0
        self.seconds: deque[float] = deque(maxlen=_LATENCIES_KEPT)

    def view(self, pool: Pool) -> schemas.Tally:
        ordered = sorted(self.seconds)
        median, p95 = (statistics.median(ordered), ordered[int(0.95 * len(ordered))]) if ordered else (0, 0)
        latencies = (round(1000 * each, 3) if ordered else None for each in (median, p95))
        return schemas.Tally(pool.revision.model, self.requests, self.errors, *latencies)


class Trial:
    """`other` may not have loaded yet. Then it gets no share, and requests that need it wait there."""

    def __init__(self, plan: Plan, active: Pool, other: Pool, on_verdict: Callable[[], None]) -> None:
        self.plan, self.active, self.other = plan, active, other
        self.old, self.new = (other, active) if plan.mode == "probation" else (active, other)
        self._on_verdict = on_verdict
        self._lock = threading.Lock()
        self._tallies = {self.old: _Tally(), self.new: _Tally()}
        self._recent: deque[str | None] = deque(maxlen=verdicts.WINDOW)
        self._failures = self._compared = self._agreed = self._dropped = 0
        self._condemned: Verdict | None = None
        self._copies: list[tuple[Request, Answer]] = []
        self._copying = False
        self._created = time.monotonic()
        self._open: dict[int, float] = {}

    @property
    def seconds_left(self) -> float | None:
        if self.plan.mode != "probation":
            return None
        return max(0.0, self.plan.probation - self._seconds_at(time.monotonic()))

    def verdict(self) -> Verdict | None:
        """One against the new version stands, whatever it does afterwards."""
        with self._lock:
            # A request that hangs has not failed yet, so time counts only up to the oldest that is open.
            seconds = self._seconds_at(min(self._open.values(), default=time.monotonic()))
            evidence = Evidence([*self._recent], seconds, self.new.fault if self.new.description else None)
        return self._condemned or verdicts.judge_trial(self.plan, self.new.revision.model, evidence)

    def objection(self) -> str | None:
        """Why a shadow should not be promoted. A canary like it would have been rolled back."""
        with self._lock:
            evidence = Evidence([*self._recent], 0)
        verdict = verdicts.judge_trial(replace(self.plan, mode="canary"), self.new.revision.model, evidence)
        return verdict.reason if verdict else None

    @contextmanager
    def watching(self, request: Request) -> Iterator[None]:
        with self._lock:
            if request.purpose == "client":
                self._open[id(request)] = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._open.pop(id(request), None)

    def route(self, request: Request) -> Pool:
        if self._condemned or self.plan.mode == "shadow":
            return self.old
        if self.plan.mode == "probation":
            return self.new
        key = request.routing_key or str(random.random())
        chosen = self.new.serving and verdicts.in_canary(key, self.new.revision.digest, self.plan.percent)
        return self.new if chosen else self.old

    def count(self, pool: Pool, result: Answer | ModelbayError) -> None:
        with self._lock:
            if tally := self._tallies.get(pool):
                tally.requests += 1
                if isinstance(result, Answer):
                    tally.seconds.append(result.queued + result.running)
                else:
                    tally.errors += 1

    def note(self, fault: str | None) -> None:
        """The new version has answered a request, or has failed one that the old version answers."""
        with self._lock:
            self._recent.append(fault)
            self._failures += bool(fault)
        if fault and (verdict := self.verdict()) and verdict.action == "rollback":
            self._condemned = verdict
            self._on_verdict()

    def copy(self, pool: Pool, request: Request, answer: Answer) -> None:
        """Have the other version answer it too, in its spare time. The client has its answer already."""
        if self.plan.mode == "shadow":
            is_wanted = pool is self.old and self.new.serving
        else:  # A request that is run twice is not for a backend that keeps no sample.
            is_wanted = self.plan.mode == "canary" and pool is self.new and self.old.settings.sample_size > 0
        if not is_wanted:
            return
        settings = self.active.settings
        is_loaded = self.active.queue.waiting > self.active.size * settings.max_batch_size
        with self._lock:
            held = sum(each.size for each, _ in self._copies)
            if is_loaded or len(self._copies) >= _MOST_COPIES or held > _MOST_COPY_BYTES:
                self._dropped += 1
                return
            self._copies.append((request, answer))
            if not self._copying:
                self._copying = True
                threading.Thread(target=self._send_copies, name=f"{pool.backend}-copies", daemon=True).start()

    def view(self) -> schemas.Trial:
        with self._lock:
            return schemas.Trial(
                mode=self.plan.mode,
                percent=self.plan.percent if self.plan.mode == "canary" else None,
                seconds_left=self.seconds_left and round(self.seconds_left, 1),
                old=self._tallies[self.old].view(self.old),
                new=self._tallies[self.new].view(self.new),
                failures=self._failures,
                compared=self._compared,
                agreement=round(self._agreed / self._compared, 4) if self._compared else None,
                dropped=self._dropped,
            )

    def _seconds_at(self, moment: float) -> float:
        """Since the trial began, with both versions up."""
        starts = [self._created, self.old.queue.opened_at, self.new.queue.opened_at]
        return max(0.0, moment - max(starts)) if all(starts) else 0.0

    def _send_copies(self) -> None:
        target = self.new if self.plan.mode == "shadow" else self.old
        while True:
            with self._lock:
                copies, self._copies = self._copies, []
                if not copies:
                    self._copying = False
                    return
            results = try_all(target, [request.again("copy") for request, _ in copies])
            for (_, answer), result in zip(copies, results, strict=True):
                if result is not None and target is self.new:
                    self.count(target, result)
                    self.note(fault_of(result, answer))
                if isinstance(result, Answer):
                    votes = agreement.votes(
                        answer, result, self.old.description.task if self.old.description else None
                    )
                    with self._lock:
                        self._compared, self._agreed = self._compared + len(votes), self._agreed + sum(votes)
