"""Run a batch of requests through the handler and the runner, so that one's failure fails no other.

Whatever the model's code raises fails a request, not the worker: `SystemExit` and `CancelledError` too.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import msgspec

from backends.errors import BundleError, InputError
from backends.execution import pandas_values
from backends.execution.failures import explain, is_out_of_memory, log_traceback, translated
from backends.execution.footprint import footprint
from backends.execution.memory import MemoryManager
from backends.execution.outputs import chosen_tensors, has_non_finite, to_json
from backends.execution.usage import checked_usage
from backends.media import decoding
from backends.messages import Call, Item, Outcome
from backends.plugins.context import Context
from backends.plugins.encoded import Encoded
from backends.plugins.options import unknown
from backends.plugins.runner import Runner
from backends.tensors import binary
from backends.tensors.grouping import halves

HOOKS = ("preprocess", "postprocess")
BATCH_BUDGET = 256 << 20
"""Once the prepared items hold this many bytes, they are run before any more are prepared."""


class PreparedCall(msgspec.Struct):
    """A call that is preprocessed and ready for the model, with the outcome that is being filled in."""

    call: Call
    outcome: Outcome
    item: Any
    context: Context
    size: int
    """About how many bytes its pictures, sounds and arrays take."""


class Pipeline:
    """One loaded model: its handler's hooks, its runner, and the context that each request gets a copy of.

    A worker builds one at start, and only its main thread uses it.
    """

    def __init__(
        self, runner: Runner, handler: ModuleType | None, context: Context, memory: MemoryManager
    ) -> None:
        self.runner = runner
        self.context = context
        self.memory = memory
        self.hooks = tuple(name for name in HOOKS if hasattr(handler, name))
        self._gives_tensors = runner._predicts_tensors and "postprocess" not in self.hooks
        self.may_stream = "postprocess" not in self.hooks  # Streamed pieces would bypass the hook.
        self._preprocess: Callable[..., Any] | None = getattr(handler, "preprocess", None)
        self._postprocess: Callable[..., Any] = getattr(handler, "postprocess", runner.finish)
        self._allowed_parameters = None if handler else runner.parameters

    def send_progress_to(self, send: Callable[[int], None]) -> None:
        """`send` gets a call's id when the model's code reports progress on that call."""
        self.context._progress.send = send

    def send_pieces_to(self, send: Callable[[Outcome], None]) -> None:
        """`send` gets the pieces that a runner streams amid a batch or a step, on any thread."""
        self.context._progress.send_piece = send

    def run(self, calls: Sequence[Call], *, last_try: bool = False) -> Iterator[list[Outcome]]:
        """Run the calls, and yield one outcome per call, in groups as they become known.

        Calls whose batch failed as a whole, or that ran out of memory, are retried in halves until each is
        alone. A retry starts from the request's bytes, as the failed attempt may have changed its items.
        """
        answered: set[int] = set()
        out_of_memory = False
        for outcomes, batch_failed in self._attempt(calls):
            if any(outcome.error is not None for outcome in outcomes):
                self.memory.check_device()
                out_of_memory |= any(outcome.out_of_memory for outcome in outcomes)
                outcomes = [outcome for outcome in outcomes if last_try or not outcome.out_of_memory]
            if outcomes and not batch_failed:
                yield outcomes
                answered.update(outcome.id for outcome in outcomes)
        if out_of_memory:  # Not sooner: the attempt holds its items until the loop ends.
            self.memory.release()
        if len(answered) == len(calls):
            return
        for half in halves([call for call in calls if call.id not in answered]):
            yield from self.run(half, last_try=len(half) == 1)

    def _attempt(self, calls: Sequence[Call]) -> Iterator[tuple[list[Outcome], bool]]:
        """Run each call once, in batches within `BATCH_BUDGET`. Yields pairs as `_run_batch` returns them."""
        while calls:
            batch, refused = self.accept(calls)
            calls = calls[len(batch) + len(refused) :]
            if refused:
                yield refused, False
            if batch:
                yield self._run_batch(batch)
            del batch  # Free its items before more are prepared.

    def _run_batch(self, batch: Sequence[PreparedCall]) -> tuple[list[Outcome], bool]:
        """Predict and postprocess. Returns the outcomes, and whether several calls failed as one batch.

        In that case the one outcome is a placeholder, which only says whether memory ran out.
        """
        started = time.perf_counter()
        try:
            outputs = self._predict(batch)
        except BaseException as error:
            call, outcome = batch[0].call, batch[0].outcome
            if len(batch) > 1:
                return [Outcome(call.id, error="", out_of_memory=is_out_of_memory(error))], True
            outcome.inference = time.perf_counter() - started
            return [record_failure(outcome, call, error)], False
        elapsed = time.perf_counter() - started
        for prepared in batch:
            prepared.outcome.inference = elapsed
            prepared.outcome.batch_size = len(batch)
        return [*map(self.finish, batch, outputs)], False

    def accept(self, calls: Sequence[Call]) -> tuple[list[PreparedCall], list[Outcome]]:
        """Preprocess calls in order, until their items reach `BATCH_BUDGET`. The rest are left untouched.

        Returns the prepared calls, and the outcomes of those that failed.
        """
        batch, refused = [], []
        held_bytes = 0
        for call in calls:
            if held_bytes >= BATCH_BUDGET:
                break
            outcome = Outcome(call.id)
            started = time.perf_counter()
            try:
                item, context = self._prepare(call)
                size = footprint(item)
                if context.passby:
                    size += footprint(context.passby)
                batch.append(PreparedCall(call, outcome, item, context, size))
                held_bytes += size
            except BaseException as error:
                refused.append(record_failure(outcome, call, error))
            outcome.preprocess = time.perf_counter() - started
        return batch, refused

    def _prepare(self, call: Call) -> tuple[Any, Context]:
        context = object.__new__(Context)  # copy.copy would take longer than all the rest.
        context.__dict__ = vars(self.context).copy()
        context.request_id = call.request_id
        context._call_id = call.id
        context.passby = {}
        context.usage = {}
        context.parameters = {} if call.parameters == b"{}" else _parse_json(call.parameters)
        for name in context.parameters:
            if self._allowed_parameters is not None and name not in self._allowed_parameters:
                raise InputError(unknown("parameter", name, self._allowed_parameters))
        if self.runner._is_foreign:
            context._call = call
            return self.runner.prepare(call.item, context), context
        if call.item.tensors and not (self._preprocess or self.runner.takes_tensors):
            raise InputError('this model takes one BYTES tensor, called "input"')
        item = decode_item(call.item)
        if self._preprocess:
            try:
                item = self._preprocess(item, context)
            except ValueError as error:
                param = error.param if isinstance(error, InputError) else None
                raise InputError(str(error) or type(error).__name__, param=param) from error
        if not isinstance(item, BaseException):
            item = self.runner.prepare(item, context)
        if isinstance(item, BaseException):  # A hook may return its error, as `predict` may.
            raise item
        return item, context

    def _predict(self, batch: Sequence[PreparedCall]) -> list[Any]:
        items, contexts = [], []
        for prepared in batch:
            items.append(prepared.item)
            contexts.append(prepared.context)
        returned = self.runner.predict(items, contexts)
        self.memory.device.synchronize()
        outputs = returned if type(returned) is list else _as_list(returned)
        if len(outputs) != len(batch):
            raise BundleError(f"predict returned {len(outputs)} results for {len(batch)} items")
        return outputs

    def finish(self, prepared: PreparedCall, output: Any) -> Outcome:
        """Postprocess and serialise one call's output. An error becomes the call's outcome."""
        call, outcome, context = prepared.call, prepared.outcome, prepared.context
        if isinstance(output, BaseException):
            return record_failure(outcome, call, output)
        started = time.perf_counter()
        try:
            self._write_output(call, outcome, output, context)
        except BaseException as error:
            record_failure(outcome, call, error)
        outcome.postprocess = time.perf_counter() - started
        return outcome

    def _write_output(self, call: Call, outcome: Outcome, output: Any, context: Context) -> None:
        wants_tensors = call.outputs is not None
        skips_postprocess = wants_tensors and self._gives_tensors and isinstance(output, Mapping)
        answer = output if skips_postprocess else self._postprocess(output, context)
        if isinstance(answer, BaseException):
            raise answer
        outcome.usage = checked_usage(context.usage)
        if type(answer) is Encoded:
            answer.write_to(outcome)
            return
        if wants_tensors:
            arrays, non_finite = chosen_tensors(answer, call.outputs or ())
            if arrays:
                declared = self.runner.outputs if skips_postprocess else ()
                outcome.tensors, outcome.output = binary.pack(arrays, declared)
                outcome.non_finite = non_finite
                return
        outcome.output = to_json(answer)
        # NaN and infinity are written as null, so an output without one need not be searched.
        outcome.non_finite = b"null" in outcome.output and has_non_finite(answer)


def _as_list(returned: Any) -> list[Any]:
    if returned is None or isinstance(returned, str | bytes | Mapping):
        raise BundleError(f"predict must return a list of results, not {type(returned).__name__}")
    # Iterating over a DataFrame would give the names of its columns.
    return pandas_values.records(returned) if pandas_values.is_table(returned) else list(returned)


def decode_item(item: Item) -> Any:
    if item.tensors:
        return binary.unpack(item)
    return decoding.unwrap(_parse_json(item.content)) if item.is_json else item.content


def _parse_json(content: bytes) -> Any:
    try:
        return msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"the request is not valid UTF-8 JSON: {error}") from None


def record_failure(outcome: Outcome, call: Call, error: BaseException) -> Outcome:
    """Write the error into the outcome and return that. Logs a traceback unless the caller is at fault."""
    error = translated(error)
    outcome.error = explain(error)
    outcome.callers_fault = isinstance(error, InputError)
    outcome.out_of_memory = is_out_of_memory(error)
    if isinstance(error, InputError) and isinstance(error.param, str):
        outcome.param = error.param[:200].encode(errors="replace").decode()
    if not outcome.callers_fault:
        log_traceback(call.request_id, error)
    return outcome
