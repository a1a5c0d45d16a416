"""One request on its way through a handler, and the answer that comes of it."""

import threading
from typing import Any

import torch
from ts.utils.util import PredictionException

from backends.execution.failures import explain, is_out_of_memory, log_traceback
from backends.execution.outputs import has_non_finite
from backends.messages import Item, ReplyHead
from backends.plugins.context import Context
from backends.plugins.encoded import Encoded
from backends.runtimes.torchserve import protocol, requests
from backends.runtimes.torchserve.frames import Chunk

_SHOWN_BYTES = 500


class Exchange:
    """Gathers the chunks that a handler writes for one request. A runner owns it, for one attempt.

    A handler may stream from a thread of its own, while the worker's main thread waits for it to return.
    """

    def __init__(self, item: Item, context: Context) -> None:
        assert context._call
        self.item = item
        self.context = context
        self.id = context.request_id
        """What the handler knows it by."""
        self.has_sent = False
        self.failure: Encoded | BaseException | None = None
        self._call = context._call
        self._chunks: list[Chunk] = []
        self._failed_chunk: Chunk | None = None
        """The first with an error's status."""
        self._last_result: Any = None
        details = protocol.details_of(item)
        self._wants_raw = details is not None
        self.data, self.processor = (
            requests.from_predictions(item, details) if details else requests.from_other_route(item)
        )

    def add_piece(self, chunk: Chunk) -> None:
        """Keep a chunk that is not the last. A client who streams gets it now, unless it is an error's."""
        if self.failure:
            return
        self._keep(chunk)
        if self._wants_raw and self._call.streamed and not self._failed_chunk:
            self.has_sent = True
            self.context._progress.stream(self._call.id, Encoded(chunk.body, is_raw=True, head=self._head()))
        elif threading.current_thread() is threading.main_thread():
            self.context.report_progress()

    def add_last(self, chunk: Chunk, result: Any) -> None:
        """`result` is the value that the chunk was made from."""
        self._keep(chunk)
        self._last_result = result

    def _keep(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        if not (self._failed_chunk or 200 <= chunk.status < 400):
            self._failed_chunk = chunk

    def refuse(self, status: int, message: str, detail: str = "") -> None:
        """Fail with TorchServe's status and message. Callers on other routes are told the detail too."""
        if status == 413:
            status = 507
        elif not 400 <= status <= 599:
            status = 500
        if detail and not self._wants_raw:
            message = f"{message}: {detail}"
        self.failure = self.failure or Encoded(error=message, head=ReplyHead(status))

    def fail(self, error: BaseException) -> None:
        """Fail with what the handler has raised."""
        if isinstance(error, PredictionException):
            code = error.error_code
            self.refuse(code if isinstance(code, int) else 500, str(error.message))
        elif not self._wants_raw or (is_out_of_memory(error) and not self.has_sent):
            self.failure = error  # The pipeline reports it, and frees memory before it tries again.
        else:
            log_traceback(self.context.request_id, error)
            if is_out_of_memory(error) or "CUDA" in explain(error):
                self.refuse(507, "Out of resources")
            else:
                self.refuse(503, "Prediction failed")

    def output(self) -> Any:
        """The whole answer: TorchServe's bytes for /predictions, and a value for the other routes."""
        if self.failure:
            return self.failure
        body = b"".join(chunk.body for chunk in self._chunks)
        if self._failed_chunk:
            return self._error_with_body(self._failed_chunk, body)
        if self._wants_raw:
            return Encoded(body, is_raw=True, non_finite=self._has_non_finite(body), head=self._head())
        if len(self._chunks) == 1:
            return self._last_result
        try:
            return body.decode()
        except UnicodeError:
            return body

    def _has_non_finite(self, body: bytes) -> bool:
        result = self._last_result
        if isinstance(result, torch.Tensor):
            return (
                result.is_floating_point() and result.layout == torch.strided and not result.isfinite().all()
            )
        return (b"NaN" in body or b"Infinity" in body) and has_non_finite(result)

    def _head(self) -> ReplyHead:
        first = self._chunks[0]
        return ReplyHead(first.status, tuple(first.headers.items()))

    def _error_with_body(self, failed: Chunk, body: bytes) -> Encoded:
        shown = " ".join(body[:_SHOWN_BYTES].decode(errors="replace").split())
        message = f"the handler answered with the status {failed.status}: {shown}"
        head = ReplyHead(failed.status if 400 <= failed.status <= 599 else 500, tuple(failed.headers.items()))
        return Encoded(body if self._wants_raw else b"", is_raw=self._wants_raw, head=head, error=message)
