"""Take requests through a streaming runner, one step at a time."""

import time
from collections.abc import Sequence

from backends.messages import Call, Outcome
from backends.outputs import to_json
from backends.pipeline import Job, Pipeline, failed
from backends.runner import StreamingRunner


class Stepper:
    """A call that runs out of memory beside others starts again when fewer are running, unless a piece of it
    has gone out.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        assert isinstance(pipeline.runner, StreamingRunner)
        self._pipeline, self._runner = pipeline, pipeline.runner
        self._open: list[Job] = []
        self._waiting: list[Call] = []
        self._begun: set[int] = set()
        self._put_back: set[int] = set()
        self._room: int | None = None
        """How many may run at once, until the calls that were put back are done."""

    def step(self, calls: Sequence[Call], cancelled: Sequence[int]) -> list[Outcome]:
        """Let calls join and leave, then take one step."""
        self._open = [job for job in self._open if job.call.id not in cancelled]
        waiting = [call for call in (*self._waiting, *calls) if call.id not in cancelled]
        live = {job.call.id for job in self._open} | {call.id for call in waiting}
        self._begun &= live
        self._put_back &= live
        self._room = self._room if self._put_back else None
        count = len(waiting) if self._room is None else max(0, self._room - len(self._open))
        self._waiting = waiting[count:]
        running = [*(job.call for job in self._open), *waiting[:count]]
        outcomes = self._advance(waiting[:count])
        if any(each.error is not None for each in outcomes):
            self._pipeline.steward.check()
        if not (short := {each.id for each in outcomes if each.out_of_memory}):
            return outcomes
        self._pipeline.steward.release()
        may_retry = short - self._begun - (self._put_back if len(running) == 1 else set())
        self._waiting[:0] = [call for call in running if call.id in may_retry]
        self._put_back |= may_retry
        self._room = max(1, len(running) // 2)
        return [each for each in outcomes if each.id not in may_retry]

    def _advance(self, calls: Sequence[Call]) -> list[Outcome]:
        joining, outcomes = self._pipeline.accept(calls)
        jobs, self._open = self._open + joining, []
        started = time.perf_counter()
        try:
            steps = (
                self._runner.step([job.item for job in jobs], [job.context for job in jobs]) if jobs else []
            )
            self._pipeline.steward.device.synchronize()
        except Exception as error:
            steps = [error] * len(jobs)
        elapsed = time.perf_counter() - started
        for job, step in zip(jobs, steps, strict=True):
            job.outcome.inference += elapsed
            job.outcome.batch_size = max(job.outcome.batch_size, len(jobs))
            if isinstance(step, Exception):
                outcomes.append(failed(job.outcome, job.call, step))
                continue
            if step.piece is not None and job.call.streamed and self._pipeline.may_stream:
                outcomes.append(Outcome(job.call.id, to_json(step.piece), partial=True))
                self._begun.add(job.call.id)
            if step.done:
                outcomes.append(self._pipeline.finish(job, step.output))
            else:
                self._open.append(job)
        return outcomes
