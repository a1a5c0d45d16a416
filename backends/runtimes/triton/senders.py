"""What `get_response_sender` gives a model."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from backends.messages import Call, ReplyHead
from backends.plugins.encoded import Encoded
from backends.runtimes.triton.api.errors import TritonModelException
from backends.runtimes.triton.api.inference import RESPONSE_COMPLETE_FINAL, InferenceResponse
from backends.runtimes.triton.codec import Codec

_MAX_KEPT_BYTES = 1 << 20
_QUIET_WAIT_SECONDS = 5
_CLOSED = "the response sender is closed, as it has sent the flag TRITONSERVER_RESPONSE_COMPLETE_FINAL"


class SingleSender:
    """Takes the one response of a model that is not decoupled, on any thread. Its request owns it."""

    __slots__ = ("_codec", "_future", "call")
    _lock = threading.Lock()  # One for all, as few models use their senders.

    def __init__(self, codec: Codec, call: Call) -> None:
        self.call = call
        self._codec = codec
        self._future: Future[Encoded] | None = None

    @property
    def has_sent(self) -> bool:
        return self._future is not None and self._future.done()

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        _check(response, flags)
        if response is None and not self.has_sent:
            raise TritonModelException("a model that is not decoupled must send one response before it ends")
        if response is not None and self.has_sent:
            raise TritonModelException(
                "a model that is not decoupled sends only one response; for more, set "
                "`model_transaction_policy { decoupled: true }` in config.pbtxt"
            )
        if response is not None:
            self._result().set_result(self.encode(response))

    def is_cancelled(self) -> bool:
        """A worker is not told of a cancellation while it runs a batch."""
        return False

    def encode(self, response: InferenceResponse) -> Encoded:
        return self._codec.encode(response, self.call)

    def wait(self) -> Encoded:
        """The response. If it never comes, `worker_timeout` ends the worker, and its log says why."""
        with suppress(TimeoutError):
            return self._result().result(_QUIET_WAIT_SECONDS)
        print(
            f"[{self.call.request_id}] execute returned None; waiting for its response sender",
            file=sys.stderr,
        )
        return self._result().result()

    def _result(self) -> Future[Encoded]:
        with self._lock:
            if self._future is None:
                self._future = Future()
            return self._future


class StreamSender:
    """Takes a decoupled model's responses to one request, on any thread, and streams each at once.

    The runner reads `result` on the worker's main thread, once `on_end` has been called.
    """

    def __init__(
        self,
        codec: Codec,
        call: Call,
        stream: Callable[[int, Encoded], None],
        is_wanted: Callable[[], bool],
        on_end: Callable[[], None],
    ) -> None:
        self.result: Encoded | BaseException | None = None
        self.has_sent = False
        self._codec = codec
        self._call = call
        self._stream = stream
        self._is_wanted = is_wanted
        self._on_end = on_end
        self._lock = threading.RLock()
        self._is_closed = False
        self._kept: list[bytes] | None = []
        """Each response as JSON. None once a streamed call has had too many."""
        self._kept_bytes = 0
        self._non_finite = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        _check(response, flags)
        is_final = flags == RESPONSE_COMPLETE_FINAL
        with self._lock:
            if self._is_closed:
                raise TritonModelException(_CLOSED)
            if response is not None and self.result is None and self._is_wanted():
                self._pass_on(response, is_final)
            if is_final:
                self._is_closed = True
                content = b"null" if self._kept is None else b"[" + b",".join(self._kept) + b"]"
                self.end(Encoded(content, non_finite=self._non_finite))

    def is_cancelled(self) -> bool:
        return not self._is_closed and (self.result is not None or not self._is_wanted())

    def end(self, result: Encoded | BaseException) -> None:
        """End the request, unless it has ended. Later responses are dropped."""
        with self._lock:
            if self.result is None:
                self.result = result
                self._on_end()

    def _pass_on(self, response: InferenceResponse, is_final: bool) -> None:
        if response.has_error():
            self.end(self._codec.encode(response, self._call))
            return
        self.has_sent = True
        if self._call.streamed:
            piece = self._codec.encode(response, self._call)
            self._stream(self._call.id, _marked_final(piece) if is_final else piece)
            if self._kept_bytes + len(piece.content) > _MAX_KEPT_BYTES:
                self._kept = None
        if self._kept is not None:
            kept = self._codec.as_json(response, self._call)
            self._kept.append(kept.content)
            self._kept_bytes += len(kept.content)
            self._non_finite |= kept.non_finite


def _check(response: object, flags: int) -> None:
    if flags not in (0, RESPONSE_COMPLETE_FINAL):
        raise TritonModelException(
            f"send takes the flags 0 or TRITONSERVER_RESPONSE_COMPLETE_FINAL, not {flags}"
        )
    if response is None and not flags:
        raise TritonModelException("send needs a response, or the flag TRITONSERVER_RESPONSE_COMPLETE_FINAL")
    if response is not None and not isinstance(response, InferenceResponse):
        raise TypeError(f"send takes an InferenceResponse, not {type(response).__name__}")


def _marked_final(piece: Encoded) -> Encoded:
    """Triton's clients stop reading at the response that has this parameter."""
    parameters = msgspec.json.decode(piece.head.parameters) if piece.head else {}
    return replace(
        piece, head=ReplyHead(parameters=msgspec.json.encode(parameters | {"triton_final_response": True}))
    )
