"""Call a TorchServe handler as TorchServe's worker does."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ts.protocol.otf_message_handler import create_predict_response

from backends.messages import Item
from backends.plugins.context import Context
from backends.plugins.runner import Runner, Step, StreamingRunner
from backends.runtimes.torchserve import frames
from backends.runtimes.torchserve.exchange import Exchange


class _BadResults(Exception):
    """The handler did not return one result for each request. The arguments are a message and a detail."""


class _Socket:
    """Stands for `context.cl_socket`, to which a handler writes a stream's pieces. A batch owns it."""

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        self._exchanges = {exchange.id: exchange for exchange in exchanges}

    def sendall(self, content: bytes | bytearray) -> None:
        frame = frames.parse(content)
        for chunk in frame.chunks:
            if not (exchange := self._exchanges.get(chunk.request_id)):
                continue  # From a thread that has outlived its batch.
            if frame.code == 200:
                exchange.add_piece(chunk)
            else:
                exchange.refuse(frame.code, frame.message)


class HandlerRunner(Runner):
    """An archive's handler, with the one TorchServe context that it keeps for the worker's life."""

    parameters = ()
    takes_tensors = False
    _is_foreign = True

    def __init__(self, handle: Callable[[list[Any], Any], Any], ts_context: Any) -> None:
        self._handle = handle
        self._ts_context = ts_context
        self._serial = itertools.count(1)

    def prepare(self, item: Item, context: Context) -> Exchange:
        return Exchange(item, context)

    def predict(self, items: list[Exchange], contexts: list[Context]) -> Sequence[Any]:
        self._make_ids_distinct(items)
        try:
            results = self._call_handler(items)
        except BaseException as error:
            if len(items) > 1 and not any(exchange.has_sent for exchange in items):
                raise  # The pipeline finds the request that is at fault.
            return [self._after_failure(exchange, error, is_alone=len(items) == 1) for exchange in items]
        for index, exchange in enumerate(items):
            if chunk := self._encode(exchange, index, results):
                exchange.add_last(chunk, results[index])
        return [exchange.output() for exchange in items]

    def _make_ids_distinct(self, exchanges: list[Exchange]) -> None:
        """The items of one request share its id, and clients may choose theirs."""
        if len({exchange.id for exchange in exchanges}) < len(exchanges):
            for exchange in exchanges:
                exchange.id += f"-{next(self._serial)}"

    def _call_handler(self, exchanges: list[Exchange]) -> list[Any]:
        ts_context = self._ts_context
        ts_context.request_ids = {index: exchange.id for index, exchange in enumerate(exchanges)}
        ts_context.request_processor = [exchange.processor for exchange in exchanges]
        ts_context.metrics.request_ids = ts_context.request_ids
        ts_context.cl_socket = _Socket(exchanges)
        results = self._handle([exchange.data for exchange in exchanges], ts_context)
        if not isinstance(results, list):
            detail = f"the handler must return a list, not {type(results).__name__}"
            raise _BadResults("Invalid model predict output", detail)
        if len(results) != len(exchanges):
            detail = f"the handler returned {len(results)} results for {len(exchanges)} requests"
            raise _BadResults("number of batch response mismatched", detail)
        return results

    def _encode(self, exchange: Exchange, index: int, results: list[Any]) -> frames.Chunk | None:
        """Have TorchServe's code write one result, so that one which it cannot write fails alone."""
        try:
            frame = frames.parse(
                create_predict_response(results, {index: exchange.id}, "", 200, self._ts_context)
            )
        except Exception as error:
            exchange.fail(error)
            return None
        if frame.code != 200:
            detail = "the handler must return bytes, text, tensors or JSON values"
            exchange.refuse(frame.code, frame.message, detail)
            return None
        return frame.chunks[0]

    def _after_failure(self, exchange: Exchange, error: BaseException, *, is_alone: bool) -> Any:
        """A request that may be blameless runs again, unless its client has had a piece."""
        if not (is_alone or exchange.has_sent):
            return self.predict([self.prepare(exchange.item, exchange.context)], [exchange.context])[0]
        _fail(exchange, error)
        return exchange.output()


class ContinuousRunner(StreamingRunner, HandlerRunner):
    """For `continuousBatching`: the handler is called with a request until its stopping criterion holds."""

    def prepare(self, item: Item, context: Context) -> Exchange:
        exchange = Exchange(item, context)
        exchange.id += f"-{next(self._serial)}"  # The handler keeps its state under this, between calls.
        return exchange

    def step(self, items: list[Exchange], contexts: list[Context]) -> Sequence[Step]:
        try:
            results = self._call_handler(items)
        except BaseException as error:
            for exchange in items:
                _fail(exchange, error)
            return [Step(done=True, output=exchange.output()) for exchange in items]
        return [self._advance(exchange, index, results) for index, exchange in enumerate(items)]

    def _advance(self, exchange: Exchange, index: int, results: list[Any]) -> Step:
        chunk = self._encode(exchange, index, results)
        if chunk and chunk.headers.get("ts_stream_next") == "true" and not exchange.failure:
            exchange.add_piece(chunk)
            return Step()
        if chunk:
            exchange.add_last(chunk, results[index])
        return Step(done=True, output=exchange.output())


def _fail(exchange: Exchange, error: BaseException) -> None:
    if isinstance(error, _BadResults):
        exchange.refuse(503, *error.args)
    else:
        exchange.fail(error)
