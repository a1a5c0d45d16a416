"""What every gRPC call goes through: the caller's token, the server's limits, and one way to fail."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from serving.api import auth, request_log
from serving.api.admission import Limiter
from serving.api.request import HttpRequest, Stream
from serving.api.routing import Access
from serving.concurrency import LARGE, compute
from serving.errors import ModelbayError
from serving.pool.request import ModelRefusal
from serving.translation import translate
from settings.server import ServerSettings

Message = Any
"""A protobuf message. Their classes are made at run time, and have no types."""
CallContext = Any
Answering = Callable[[HttpRequest, Message], Awaitable[Message]]

_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    409: "ABORTED",
    413: "RESOURCE_EXHAUSTED",
    422: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
    507: "RESOURCE_EXHAUSTED",
}
_MAX_DETAIL_BYTES = 2000  # Clients take 8 KiB of trailers, and percent-encoding may triple the text.
_CHANGES = ("RepositoryModelLoad", "RepositoryModelUnload")
_NO_STREAM = Stream()


class Calls:
    """Serves calls on the event loop. Each is an `HttpRequest` without a body, so the routes' rules hold."""

    def __init__(self, settings: ServerSettings, limiter: Limiter) -> None:
        self._settings = settings
        self._limiter = limiter

    def begin(self, method: str, context: CallContext) -> HttpRequest:
        headers = {
            key.encode(): value.encode() for key, value in context.invocation_metadata() if type(value) is str
        }
        return HttpRequest("gRPC", method, b"", headers, _NO_STREAM, self._settings, self._limiter)

    def unary(self, method: str, kind: Any, access: Access, answering: Answering) -> Any:
        """Make the handler of a method that takes one message of this kind, and gives one."""

        async def handle(_: object, context: CallContext) -> bytes:
            http = self.begin(method, context)
            try:
                auth.check_caller(http, access)
                answer = await answering(http, await self.receive(http, context, kind))
                encoded: bytes = answer.SerializeToString()
            except BaseException as cause:
                http.release()
                if not isinstance(cause, Exception):  # The client has left.
                    raise
                await abort(http, context, cause)
            if len(encoded) < LARGE:
                http.release()
            else:  # It stays in memory until a slow client has read it.
                context.add_done_callback(lambda _: http.release())
            request_log.answered(http, 200, is_change=method in _CHANGES)
            return encoded

        # For a plain unary handler, gRPC would read the whole message before the token is checked.
        return grpc.stream_unary_rpc_method_handler(handle)

    async def receive(self, http: HttpRequest, context: CallContext, kind: Any) -> Message:
        """A call's only message."""
        timeout = self._settings.client_timeout
        try:
            async with asyncio.timeout(timeout):
                content = await context.read()
        except TimeoutError:
            message = f"the message did not arrive within {timeout:g} s (client_timeout); send it again"
            raise ModelbayError("request_timeout", message) from None
        if not isinstance(content, bytes):
            raise ModelbayError("invalid_input", "the call has no message")
        return await parse(http, kind, content)


async def parse(http: HttpRequest, kind: Any, content: bytes) -> Message:
    """Parse a message, and charge it to its request."""
    http.body_bytes = len(content)
    http.permit().charge(len(content))
    try:
        return await compute(len(content), kind.FromString, content)
    except DecodeError:
        raise ModelbayError("invalid_input", f"the message is not a valid {kind.__name__}") from None


def logged(http: HttpRequest, cause: Exception) -> ModelbayError:
    """Log a failure, and give the error that its caller sees."""
    error = translate(cause)
    request_log.failed(http, error.status or 500, error, is_change=http.path in _CHANGES)
    return error


async def abort(http: HttpRequest, context: CallContext, cause: Exception) -> NoReturn:
    """End a call with the status that stands for this failure."""
    error = logged(http, cause)
    status = error.status or 500
    code = _CODES.get(status, "INVALID_ARGUMENT" if status < 500 else "INTERNAL")
    if isinstance(error, ModelRefusal) and error.outcome.head:
        code = error.outcome.head.grpc_code or code
    details = error.described().message.encode()[:_MAX_DETAIL_BYTES].decode(errors="ignore")
    await context.abort(grpc.StatusCode[code], details, (("x-request-id", http.id),))
    raise AssertionError("abort raises")
