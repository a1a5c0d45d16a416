"""Take requests through a streaming runner, one step at a time."""

import time
from collections.abc import Sequence

from backends.execution.outputs import to_json
from backends.execution.pipeline import BATCH_BUDGET, Pipeline, PreparedCall, record_failure
from backends.messages import Call, Outcome
from backends.plugins.runner import Step, StreamingRunner, take_step


class Stepper:
    """Continuous batching: holds a streaming runner's running and waiting calls.

    The worker's serving loop owns it, and only the main thread uses it. A call that runs out of memory beside
    others, or whose step fails for the whole batch, is preempted: it starts again when fewer are running.
    If a piece of it has already been streamed, it fails instead.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        assert isinstance(pipeline.runner, StreamingRunner)
        self._pipeline = pipeline
        self._runner = pipeline.runner
        self._running: list[PreparedCall] = []
        self._waiting: list[Call] = []
        self._streamed_ids: set[int] = set()
        """The calls that have sent a piece, and so cannot start again."""
        self._begun_ids: set[int] = set()
        """The calls that have made a piece or an output, whether or not it was sent."""
        self.first_outputs: list[int] = []
        """The ids of those that did so for the first time in the last step."""
        self._preempted_ids: set[int] = set()
        self._max_running: int | None = None
        """How many calls may run at once, until the preempted ones are done. None means no limit."""

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self._waiting)

    def step(self, calls: Sequence[Call], cancelled: Sequence[int]) -> list[Outcome]:
        """Queue new calls, drop cancelled ones, and run one step. Returns the outcomes to send."""
        self.first_outputs = []
        self._update_queues(calls, cancelled)
        joining, refused = self._pipeline.accept(self._waiting[: self._free_slots()])
        taken = len(joining) + len(refused)
        scheduled = [*(prepared.call for prepared in self._running), *self._waiting[:taken]]
        self._waiting = self._waiting[taken:]
        stepped, batch_failed = self._advance(self._running + joining)
        del joining  # Drop the references, so that `release` can free their memory.

        outcomes = refused + stepped
        if any(outcome.error is not None for outcome in outcomes):
            self._pipeline.memory.check_device()
        retry_ids = {outcome.id for outcome in outcomes if outcome.out_of_memory}
        if retry_ids:
            self._pipeline.memory.release()
        if batch_failed:
            retry_ids |= {outcome.id for outcome in stepped}
        if not retry_ids:
            return outcomes
        preempted_ids = self._preempt(scheduled, retry_ids)
        return [outcome for outcome in outcomes if outcome.id not in preempted_ids]

    def _update_queues(self, calls: Sequence[Call], cancelled: Sequence[int]) -> None:
        """Add new calls, remove cancelled ones, and forget those that have ended."""
        self._running = [prepared for prepared in self._running if prepared.call.id not in cancelled]
        self._waiting = [call for call in (*self._waiting, *calls) if call.id not in cancelled]
        live_ids = {prepared.call.id for prepared in self._running} | {call.id for call in self._waiting}
        self._streamed_ids &= live_ids
        self._begun_ids &= live_ids
        self._preempted_ids &= live_ids
        if not self._preempted_ids:
            self._max_running = None

    def _free_slots(self) -> int:
        """How many waiting calls may join this step."""
        if sum(prepared.size for prepared in self._running) >= BATCH_BUDGET:
            return 0
        if self._max_running is None:
            return len(self._waiting)
        return max(0, self._max_running - len(self._running))

    def _preempt(self, scheduled: Sequence[Call], retry_ids: set[int]) -> set[int]:
        """Requeue the failed calls that can start again, and halve the batch size. Returns their ids."""
        preempted_ids = retry_ids - self._streamed_ids
        if len(scheduled) == 1:  # A retry that fails alone has failed for good.
            preempted_ids -= self._preempted_ids
        self._waiting[:0] = [call for call in scheduled if call.id in preempted_ids]
        self._preempted_ids |= preempted_ids
        self._max_running = max(1, len(scheduled) // 2)
        return preempted_ids

    def _advance(self, batch: list[PreparedCall]) -> tuple[list[Outcome], bool]:
        """Run one step. Returns its outcomes, and whether a batch of several calls failed as a whole."""
        self._running = []
        if not batch:
            return [], False
        started = time.perf_counter()
        try:
            steps = take_step(
                self._runner, [prepared.item for prepared in batch], [prepared.context for prepared in batch]
            )
            self._pipeline.memory.device.synchronize()
        except BaseException as error:
            _record_step(batch, started)
            failures = [record_failure(prepared.outcome, prepared.call, error) for prepared in batch]
            return failures, len(batch) > 1
        _record_step(batch, started)
        outcomes = []
        for prepared, step in zip(batch, steps, strict=True):
            outcomes += self._handle_step(prepared, step)
        return outcomes, False

    def _handle_step(self, prepared: PreparedCall, step: Step | BaseException) -> list[Outcome]:
        """Turn one call's step into outcomes to send. The call keeps running unless it is done or failed."""
        if isinstance(step, BaseException):
            return [record_failure(prepared.outcome, prepared.call, step)]
        if (step.piece is not None or step.done) and prepared.call.id not in self._begun_ids:
            self._begun_ids.add(prepared.call.id)
            self.first_outputs.append(prepared.call.id)
        outcomes = []
        # An item with an envelope is streamed for another server's model, whose pieces have another form.
        is_streamed = prepared.call.streamed and not prepared.call.item.envelope
        if step.piece is not None and is_streamed and self._pipeline.may_stream:
            try:
                outcomes.append(Outcome(prepared.call.id, to_json(step.piece), partial=True))
            except BaseException as error:
                return [record_failure(prepared.outcome, prepared.call, error)]
            self._streamed_ids.add(prepared.call.id)
        if step.done:
            outcomes.append(self._pipeline.finish(prepared, step.output))
        else:
            self._running.append(prepared)
        return outcomes


def _record_step(batch: Sequence[PreparedCall], started: float) -> None:
    """Add this step to each call's inference time, and keep the largest batch that the call was in."""
    elapsed = time.perf_counter() - started
    for prepared in batch:
        prepared.outcome.inference += elapsed
        prepared.outcome.batch_size = max(prepared.outcome.batch_size, len(batch))
