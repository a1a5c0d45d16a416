"""Take requests through a streaming runner, one step at a time."""

import time
from collections.abc import Sequence

from backends.execution.outputs import to_json
from backends.execution.pipeline import BATCH_BUDGET, Pipeline, PreparedCall, failed
from backends.messages import Call, Outcome
from backends.plugins.runner import Step, StreamingRunner, take_step


class Stepper:
    """Holds the calls that a streaming runner is working on. Only the worker's main thread uses it.

    A call that runs out of memory beside others, or whose step fails for all of them, starts again when fewer
    are running, unless a piece of it has gone out.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        assert isinstance(pipeline.runner, StreamingRunner)
        self._pipeline, self._runner = pipeline, pipeline.runner
        self._open: list[PreparedCall] = []
        self._waiting: list[Call] = []
        self._begun: set[int] = set()
        self._put_back: set[int] = set()
        self._room: int | None = None
        """How many may run at once, until the calls that were put back are done."""

    @property
    def is_busy(self) -> bool:
        return bool(self._open or self._waiting)

    def step(self, calls: Sequence[Call], cancelled: Sequence[int]) -> list[Outcome]:
        """Let calls join and leave, then take one step."""
        self._open = [prepared for prepared in self._open if prepared.call.id not in cancelled]
        waiting = [call for call in (*self._waiting, *calls) if call.id not in cancelled]
        live = {prepared.call.id for prepared in self._open} | {call.id for call in waiting}
        self._begun &= live
        self._put_back &= live
        self._room = self._room if self._put_back else None
        count = len(waiting) if self._room is None else max(0, self._room - len(self._open))
        if sum(prepared.size for prepared in self._open) >= BATCH_BUDGET:
            count = 0
        joining, refused = self._pipeline.accept(waiting[:count])
        count = len(joining) + len(refused)
        self._waiting = waiting[count:]
        running = [*(prepared.call for prepared in self._open), *waiting[:count]]
        stepped, together = self._advance(self._open + joining)
        del joining  # Their memory may be about to be released.
        outcomes = refused + stepped
        if any(each.error is not None for each in outcomes):
            self._pipeline.memory.check()
        may_retry = {each.id for each in outcomes if each.out_of_memory}
        if may_retry:
            self._pipeline.memory.release()
        if together:
            may_retry |= {each.id for each in stepped}
        if not may_retry:
            return outcomes
        may_retry = may_retry - self._begun - (self._put_back if len(running) == 1 else set())
        self._waiting[:0] = [call for call in running if call.id in may_retry]
        self._put_back |= may_retry
        self._room = max(1, len(running) // 2)
        return [each for each in outcomes if each.id not in may_retry]

    def _advance(self, batch: list[PreparedCall]) -> tuple[list[Outcome], bool]:
        """The outcomes of one step, and whether they are one failure that several calls share."""
        self._open = []
        if not batch:
            return [], False
        started = time.perf_counter()
        try:
            steps = take_step(
                self._runner, [prepared.item for prepared in batch], [prepared.context for prepared in batch]
            )
            self._pipeline.memory.device.synchronize()
        except BaseException as error:
            _note_step(batch, started)
            return [failed(prepared.outcome, prepared.call, error) for prepared in batch], len(batch) > 1
        _note_step(batch, started)
        outcomes = []
        for prepared, step in zip(batch, steps, strict=True):
            outcomes += self._follow(prepared, step)
        return outcomes, False

    def _follow(self, prepared: PreparedCall, step: Step | BaseException) -> list[Outcome]:
        """What there is to send for one call's step. The call stays open unless it is done or has failed."""
        if isinstance(step, BaseException):
            return [failed(prepared.outcome, prepared.call, step)]
        outcomes = []
        if step.piece is not None and prepared.call.streamed and self._pipeline.may_stream:
            try:
                outcomes.append(Outcome(prepared.call.id, to_json(step.piece), partial=True))
            except BaseException as error:
                return [failed(prepared.outcome, prepared.call, error)]
            self._begun.add(prepared.call.id)
        if step.done:
            outcomes.append(self._pipeline.finish(prepared, step.output))
        else:
            self._open.append(prepared)
        return outcomes


def _note_step(batch: Sequence[PreparedCall], started: float) -> None:
    elapsed = time.perf_counter() - started
    for prepared in batch:
        prepared.outcome.inference += elapsed
        prepared.outcome.batch_size = max(prepared.outcome.batch_size, len(batch))
