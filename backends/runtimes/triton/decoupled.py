"""Run a decoupled model, which sends any number of responses, at any time and from any thread."""

import threading
import weakref
from collections import deque
from collections.abc import Coroutine
from concurrent.futures import Executor
from types import CoroutineType
from typing import Any

from backends.errors import BundleError
from backends.execution.failures import explain, log_traceback
from backends.messages import Item
from backends.plugins.context import Context
from backends.plugins.runner import Step, StreamingRunner
from backends.runtimes.triton.api.errors import TritonError, TritonModelException
from backends.runtimes.triton.codec import Codec, failure, raised
from backends.runtimes.triton.model import Model
from backends.runtimes.triton.senders import StreamSender

_IDLE_STEP_SECONDS = 0.01
"""How long a new request or a cancellation may wait. A response never does."""


class _Stream:
    """A request, for as long as someone waits for it. Only the worker's stepper holds it.

    The stepper drops a cancelled request without a word, and may take no further step. So the end of this
    object is what tells the model.
    """

    attempt: "_Attempt"
    is_submitted = False


class _Attempt:
    """One try at a request. The main thread makes it, and the thread that runs `execute` starts it."""

    def __init__(self, codec: Codec, context: Context, stream: _Stream, ended: threading.Event) -> None:
        assert context._call
        self.call = context._call
        self.request = codec.request(self.call, context.parameters)
        reference = weakref.ref(stream)
        self.request._sender = self.sender = StreamSender(
            codec, self.call, context._progress.stream, lambda: reference() is not None, ended.set
        )
        self.batch_size = 0
        """How many requests its `execute` was given. 0 until that has started."""

    @property
    def needs_retry(self) -> bool:
        """Whether `execute` has raised for several requests, before it sent anything to this one."""
        has_raised = isinstance(self.sender.result, BaseException)
        return has_raised and self.batch_size > 1 and not self.sender.has_sent

    def step(self) -> Step | Exception:
        result = self.sender.result
        if result is None or self.needs_retry:
            return Step()
        if not isinstance(result, BaseException):
            return Step(done=True, output=result)
        if self.sender.has_sent and not isinstance(result, TritonModelException):
            # Not as an exception: after some of those, the stepper would start the request again.
            log_traceback(self.call.request_id, result)
            return Step(done=True, output=failure(TritonError(explain(result))))
        return Step(done=True, output=raised(result, self.call))


class DecoupledRunner(StreamingRunner):
    """Calls `execute` on a thread of its own, so that even a blocking one hears of a cancellation.

    The steps, on the worker's main thread, only hand requests over and collect those that have ended.
    """

    _is_foreign = True

    def __init__(self, model: Model, codec: Codec, thread: Executor) -> None:
        self._model = model
        self._codec = codec
        self._thread = thread
        self._waiting: deque[_Attempt] = deque()
        self._changed = threading.Event()
        """Set when a request starts or ends."""

    def prepare(self, item: Item, context: Context) -> _Stream:
        stream = _Stream()
        stream.attempt = _Attempt(self._codec, context, stream, self._changed)
        return stream

    def step(self, items: list[_Stream], contexts: list[Context]) -> list[Step | Exception]:
        self._changed.clear()
        self._submit(items, contexts)
        attempts = [stream.attempt for stream in items]
        if all(attempt.sender.result is None for attempt in attempts):
            # If none has started, the model is still busy with requests that are over. Should it have hung,
            # this step's silence lets `worker_timeout` replace the worker.
            has_started = any(attempt.batch_size for attempt in attempts)
            self._changed.wait(_IDLE_STEP_SECONDS if has_started else None)
        return [attempt.step() for attempt in attempts]

    def on_worker_exit(self) -> None:
        self._thread.submit(self._model.finalize).result()

    def _submit(self, streams: list[_Stream], contexts: list[Context]) -> None:
        joining = []
        for stream, context in zip(streams, contexts, strict=True):
            if not stream.is_submitted:
                stream.is_submitted = True
                joining.append(stream.attempt)
            elif stream.attempt.needs_retry:
                stream.attempt = _Attempt(self._codec, context, stream, self._changed)
                self._thread.submit(self._execute, [stream.attempt])
        if joining:
            self._waiting.extend(joining)
            self._thread.submit(self._execute_waiting)

    def _execute_waiting(self) -> None:
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        for positions in self._codec.batches([attempt.request for attempt in waiting]):
            self._execute([waiting[position] for position in positions])

    def _execute(self, batch: list[_Attempt]) -> None:
        batch = [attempt for attempt in batch if not attempt.sender.is_cancelled()]
        if not batch:
            return
        try:
            if not self._model.is_async:
                self._note_start(batch)
            returned = self._model.execute([attempt.request for attempt in batch])
            if isinstance(returned, CoroutineType):
                self._model.schedule(self._execute_async(batch, returned))
            else:
                _check_returned(returned)
        except BaseException as error:
            _fail(batch, error)

    async def _execute_async(self, batch: list[_Attempt], coroutine: Coroutine[Any, Any, Any]) -> None:
        self._note_start(batch)
        try:
            _check_returned(await coroutine)
        except BaseException as error:
            _fail(batch, error)

    def _note_start(self, batch: list[_Attempt]) -> None:
        for attempt in batch:
            attempt.batch_size = len(batch)
        self._changed.set()


def _check_returned(returned: object) -> None:
    responses = returned if isinstance(returned, list) else [returned]
    if any(response is not None for response in responses):
        raise BundleError(
            "a decoupled model's execute must return None, and send its responses with get_response_sender()"
        )


def _fail(batch: list[_Attempt], error: BaseException) -> None:
    if all(attempt.sender.result is not None or attempt.sender.is_cancelled() for attempt in batch):
        log_traceback(batch[0].call.request_id, error)  # No step will.
    for attempt in batch:
        attempt.sender.end(error)
