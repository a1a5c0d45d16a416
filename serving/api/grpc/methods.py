"""How a service declares its methods, and how a failure becomes a gRPC status."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from grpc import StatusCode

from serving.api import auditing, request_log
from serving.api.grpc.call import Call, Message
from serving.api.request import HttpRequest
from serving.api.routing import Access
from serving.audit import AuditTrail
from serving.errors import ModelbayError
from serving.pool.request import ModelRefusal
from serving.translation import translate

UnaryHandler = Callable[[HttpRequest, Message], Awaitable[Message]]

_STATUSES = {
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


@dataclass(frozen=True)
class Method:
    access: Access
    serve: Callable[[Call, HttpRequest], Awaitable[None]]
    """Reads and writes the call's messages. If it returns, the status is OK."""
    action: str | None = None
    """What the audit trail calls it, if it is a change."""
    checks_each_message: bool = False
    """If so, its messages count against a key's rate, and the call itself does not."""


def unary(kind: Any, access: Access, handler: UnaryHandler, action: str | None = None) -> Method:
    """A method that takes one message of this kind, and gives one."""

    async def serve(call: Call, http: HttpRequest) -> None:
        await call.write(await handler(http, await call.read(http, kind)))

    return Method(access, serve, action)


def log_failure(http: HttpRequest, trail: AuditTrail, cause: Exception) -> ModelbayError:
    """Log and audit a failure, and give the error that its caller sees."""
    error = translate(cause)
    request_log.failed(http, error.status or 500, error, is_change=http.change is not None)
    auditing.failed(http, trail, error)
    return error


def status_of(error: ModelbayError) -> int:
    status = error.status or 500
    name = _STATUSES.get(status, "INVALID_ARGUMENT" if status < 500 else "INTERNAL")
    if isinstance(error, ModelRefusal) and error.outcome.head:
        name = error.outcome.head.grpc_code or name
    number, _ = StatusCode[name].value
    return int(number)
