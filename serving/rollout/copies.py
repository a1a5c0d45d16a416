"""In a trial, run requests again on the version that did not answer them, to compare outputs and times."""

import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from serving.concurrency import compute, spawn
from serving.pool.pool import Pool
from serving.pool.request import Answer, Request, Result
from serving.pool.submit import submit_copies
from serving.rollout import timing, verdicts
from serving.rollout.outputs import Outputs

_MAX_WAITING = 32
_MAX_WAITING_BYTES = 16 << 20
_VOTES_KEPT = 500
_TIMES_KEPT = 30
_MIN_TIMING_PAUSE = 0.1
_LATE_TIMING_PAUSE = 5.0


class Copies:
    """Owned by a trial, on the event loop. One task sends them all, so a timing has the lane to itself."""

    def __init__(
        self,
        old: Pool,
        new: Pool,
        target: Pool,
        on_new_result: Callable[[Result, Answer], None],
        on_evidence: Callable[[], None],
    ) -> None:
        self.outputs = Outputs()
        self.votes: deque[bool] = deque(maxlen=_VOTES_KEPT)
        """Whether the latest outputs agreed."""
        self.times: deque[timing.Pair] = deque(maxlen=_TIMES_KEPT)
        self.seems_slow = False
        """Whether the new version took far longer for the latest copy, though not on equal terms."""
        self.dropped = 0
        self.target = target
        """The version that gets the copies: the new one in a shadow, else the old."""
        self._old = old
        self._new = new
        self._on_new_result = on_new_result
        self._on_evidence = on_evidence
        self._stopwatch = timing.Stopwatch(old, new)
        self._waiting: list[tuple[Request, Answer]] = []
        self._to_time: Request | None = None
        self._timing_due_at = 0.0
        self._comparison_due_at = 0.0
        self._is_sending = False

    def compare(self, request: Request, answer: Answer, *, is_busy: bool) -> None:
        """Have `target` answer this request too. On a busy backend, only one copy is out at a time."""
        size = sum(request.size + answer.size for request, answer in [*self._waiting, (request, answer)])
        if (is_busy and self._is_sending) or len(self._waiting) >= _MAX_WAITING or size > _MAX_WAITING_BYTES:
            self.dropped += 1
            return
        self._waiting.append((request.copy("copy"), answer))
        self._start_sending()

    def compare_if_due(self, request: Request, answer: Answer) -> None:
        """Compare only now and then, where the two versions would otherwise do all the work twice."""
        if not self._is_sending and time.monotonic() >= self._comparison_due_at:
            self._comparison_due_at = time.monotonic() + 4 * answer.running
            self.compare(request, answer, is_busy=False)

    def time(self, request: Request) -> None:
        """Time both versions on this request, unless they have been timed just now."""
        if (
            not self._to_time
            and time.monotonic() >= self._timing_due_at
            and request.size <= _MAX_WAITING_BYTES
        ):
            self._to_time = request.copy("copy")
            self._start_sending()

    def _start_sending(self) -> None:
        if not self._is_sending:
            self._is_sending = True
            spawn(self._send())

    async def _send(self) -> None:
        try:
            while self._waiting or self._to_time:
                if self._waiting:
                    await self._send_waiting()
                if self._to_time:
                    await self._time(self._to_time)
                self._on_evidence()
        finally:
            self._is_sending = False

    async def _send_waiting(self) -> None:
        copies, self._waiting = self._waiting, []
        answers = (answer for _, answer in copies)
        # Timeouts start now.
        requests = [replace(request, arrived=time.monotonic()) for request, _ in copies]
        task = self._old.description.task if self._old.description else None
        async for result in submit_copies(self.target, requests):
            answer = next(answers)
            if self.target is self._new:
                self._on_new_result(result, answer)
            if isinstance(result, Answer):
                old, new = (answer, result) if self.target is self._new else (result, answer)
                self.votes.extend(await compute(old.size + new.size, self.outputs.add, old, new, task))
                self.seems_slow = (
                    timing.ratio((old.worker_seconds, new.worker_seconds)) > verdicts.LARGE_SLOWDOWN
                )

    async def _time(self, request: Request) -> None:
        pair = await self._stopwatch.time(request)
        if pair:
            self.times.append(pair)
        # The faster version pays for a timing with about three times its own time. Keep that to a tenth.
        pause = _LATE_TIMING_PAUSE if len(self.times) == _TIMES_KEPT else _MIN_TIMING_PAUSE
        self._timing_due_at = time.monotonic() + max(pause, 20 * min(pair or [0]))
        self._to_time = None
