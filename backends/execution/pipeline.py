"""Take a batch of requests through the handler and the runner, so that none can harm another.

Whatever their code raises fails a request and not the worker, `SystemExit` and `CancelledError` included.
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
from backends.plugins.options import unknown
from backends.plugins.runner import Runner
from backends.tensors import binary
from backends.tensors.runner import TensorRunner

HOOKS = ("preprocess", "postprocess")
BATCH_BUDGET = 256 << 20
"""Once the prepared items hold this many bytes, they are run before any more are prepared."""


class PreparedCall(msgspec.Struct):
    call: Call
    outcome: Outcome
    item: Any
    context: Context
    size: int
    """About how many bytes its pictures, sounds and arrays take."""


class Pipeline:
    def __init__(
        self, runner: Runner, handler: ModuleType | None, context: Context, memory: MemoryManager
    ) -> None:
        self.runner = runner
        self.context = context
        self.memory = memory
        self.hooks = tuple(name for name in HOOKS if hasattr(handler, name))
        self._gives_tensors = isinstance(runner, TensorRunner) and "postprocess" not in self.hooks
        self.may_stream = "postprocess" not in self.hooks  # Pieces would get past it.
        self._preprocess: Callable[..., Any] | None = getattr(handler, "preprocess", None)
        self._postprocess: Callable[..., Any] = getattr(handler, "postprocess", runner.finish)
        self._parameters = None if handler else runner.parameters

    def run(self, calls: Sequence[Call], *, last_try: bool = False) -> Iterator[list[Outcome]]:
        """Gives one outcome per call, in parts as they become known.

        Calls that failed together, or for lack of memory, are halved until each is alone. Each try starts
        from the request's own bytes, because the failed one may have changed its items.
        """
        left, short_of_memory = {call.id: call for call in calls}, False
        for outcomes, together in self._try(calls):
            if any(each.error is not None for each in outcomes):
                self.memory.check()
                short_of_memory |= any(each.out_of_memory for each in outcomes)
            if not together and (final := [each for each in outcomes if last_try or not each.out_of_memory]):
                for each in final:
                    del left[each.id]
                yield final
        if short_of_memory:  # Only now is nothing of the try held any more.
            self.memory.release()
        if not left:
            return
        again = [*left.values()]
        for half in filter(None, (again[: len(again) // 2], again[len(again) // 2 :])):
            yield from self.run(half, last_try=len(half) == 1)

    def _try(self, calls: Sequence[Call]) -> Iterator[tuple[list[Outcome], bool]]:
        """Outcomes, and whether they are one failure that several calls share."""
        while calls:
            batch, refused = self.accept(calls)
            calls = calls[len(batch) + len(refused) :]
            if refused:
                yield refused, False
            if batch:
                yield self._run_batch(batch)
            del batch  # Before more are prepared.

    def _run_batch(self, batch: Sequence[PreparedCall]) -> tuple[list[Outcome], bool]:
        started = time.perf_counter()
        try:
            outputs = self._predict(
                [prepared.item for prepared in batch], [prepared.context for prepared in batch]
            )
        except BaseException as error:
            call, outcome = batch[0].call, batch[0].outcome
            if len(batch) > 1:
                return [Outcome(call.id, error="", out_of_memory=is_out_of_memory(error))], True
            outcome.inference = time.perf_counter() - started
            return [failed(outcome, call, error)], False
        elapsed = time.perf_counter() - started
        for prepared in batch:
            prepared.outcome.inference, prepared.outcome.batch_size = elapsed, len(batch)
        return [*map(self.finish, batch, outputs)], False

    def accept(self, calls: Sequence[Call]) -> tuple[list[PreparedCall], list[Outcome]]:
        """The calls that could be prepared, and the outcomes of those that could not.

        It takes them in order, and leaves the rest once their bytes reach the budget.
        """
        batch, refused = [], []
        held = 0
        for call in calls:
            if held >= BATCH_BUDGET:
                break
            outcome, started = Outcome(call.id), time.perf_counter()
            try:
                item, context = self._prepare(call)
                size = footprint(item)
                if context.passby:
                    size += footprint(context.passby)
                batch.append(PreparedCall(call, outcome, item, context, size))
                held += size
            except BaseException as error:
                refused.append(failed(outcome, call, error))
            outcome.preprocess = time.perf_counter() - started
        return batch, refused

    def _prepare(self, call: Call) -> tuple[Any, Context]:
        context = object.__new__(Context)  # copy.copy would take longer than all the rest.
        context.__dict__ = vars(self.context).copy()
        context.request_id, context.passby, context.usage = call.request_id, {}, {}
        context.parameters = {} if call.parameters == b"{}" else _parse(call.parameters)
        for name in context.parameters:
            if self._parameters is not None and name not in self._parameters:
                raise InputError(unknown("parameter", name, self._parameters))
        if call.item.tensors and not (self._preprocess or self.runner.takes_tensors):
            raise InputError('this model takes one BYTES tensor, called "input"')
        item = _value(call.item)
        if self._preprocess:
            try:
                item = self._preprocess(item, context)
            except ValueError as error:
                param = error.param if isinstance(error, InputError) else None
                raise InputError(str(error) or type(error).__name__, param=param) from error
        if not isinstance(item, BaseException):
            item = self.runner.prepare(item, context)
        if isinstance(item, BaseException):  # Returned, as `predict` may do.
            raise item
        return item, context

    def _predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        returned = self.runner.predict(items, list(contexts))
        self.memory.device.synchronize()
        outputs = returned if type(returned) is list else _as_list(returned)
        if len(outputs) != len(contexts):
            raise BundleError(f"predict returned {len(outputs)} results for {len(contexts)} items")
        return outputs

    def finish(self, prepared: PreparedCall, output: Any) -> Outcome:
        call, outcome, context = prepared.call, prepared.outcome, prepared.context
        if isinstance(output, BaseException):
            return failed(outcome, call, output)
        started = time.perf_counter()
        try:
            self._answer(call, outcome, output, context)
        except BaseException as error:
            failed(outcome, call, error)
        outcome.postprocess = time.perf_counter() - started
        return outcome

    def _answer(self, call: Call, outcome: Outcome, output: Any, context: Context) -> None:
        wants_tensors = call.outputs is not None
        as_it_is = wants_tensors and self._gives_tensors and isinstance(output, Mapping)
        answer = output if as_it_is else self._postprocess(output, context)
        if isinstance(answer, BaseException):
            raise answer
        outcome.usage = checked_usage(context.usage)
        arrays, non_finite = chosen_tensors(answer, call.outputs or ()) if wants_tensors else ({}, False)
        if arrays:
            outcome.tensors, outcome.output = binary.pack(arrays, self.runner.outputs if as_it_is else ())
            outcome.non_finite = non_finite
        else:
            outcome.output = to_json(answer)
            outcome.non_finite = b"null" in outcome.output and has_non_finite(answer)


def _as_list(returned: Any) -> list[Any]:
    if returned is None or isinstance(returned, str | bytes | Mapping):
        raise BundleError(f"predict must return a list of results, not {type(returned).__name__}")
    # Going through a table would give the names of its columns.
    return pandas_values.records(returned) if pandas_values.is_table(returned) else list(returned)


def _value(item: Item) -> Any:
    if item.tensors:
        return binary.unpack(item)
    return decoding.unwrap(_parse(item.content)) if item.is_json else item.content


def _parse(content: bytes) -> Any:
    try:
        return msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"the request is not valid UTF-8 JSON: {error}") from None


def failed(outcome: Outcome, call: Call, error: BaseException) -> Outcome:
    error = translated(error)
    outcome.error, outcome.callers_fault = explain(error), isinstance(error, InputError)
    outcome.out_of_memory = is_out_of_memory(error)
    if isinstance(error, InputError) and isinstance(error.param, str):
        outcome.param = error.param[:200].encode(errors="replace").decode()
    if not outcome.callers_fault:
        log_traceback(call.request_id, error)
    return outcome
