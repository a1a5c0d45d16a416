"""How a service declares its methods, and how a failure becomes a gRPC status."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpc import StatusCode

from serving.api import auditing, request_log, request_metrics
from serving.api.grpc.call import Call, Message
from serving.api.request import HttpRequest
from serving.api.routing import Access
from serving.errors import ModelbayError
from serving.pool.request import ModelRefusal
from serving.service import Service
from serving.translation import translate

if TYPE_CHECKING:
    from serving.api.tracing import Tracer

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
_NAMES = {status.value[0]: status.name for status in StatusCode}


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


def trace_task(tracer: "Tracer", http: HttpRequest) -> None:
    """Record a span for the request once the current task, which answers it, has ended."""

    def record(task: asyncio.Task[Any]) -> None:
        if http.error_code:
            tracer.record_grpc(http, _NAMES[http.status])
        elif task.cancelled() or task.exception():  # Only a lost client gets an error past the task's code.
            http.error_code = "cancelled"
            tracer.record_grpc(http, "CANCELLED")
        else:
            tracer.record_grpc(http, "OK")

    http.runs = []
    task = asyncio.current_task()
    assert task
    task.add_done_callback(record)


def log_failure(http: HttpRequest, service: Service, cause: Exception) -> ModelbayError:
    """Log, count and audit a failure, and give the error that its caller sees."""
    error = translate(cause)
    request_log.failed(http, error.status or 500, error, is_change=http.change is not None)
    auditing.failed(http, service.audit, error)
    request_metrics.failed(http, service.metrics, error)
    http.status = status_of(error)
    http.error_code = error.code
    return error


def status_of(error: ModelbayError) -> int:
    status = error.status or 500
    name = _STATUSES.get(status, "INVALID_ARGUMENT" if status < 500 else "INTERNAL")
    if isinstance(error, ModelRefusal) and error.outcome.head:
        name = error.outcome.head.grpc_code or name
    number, _ = StatusCode[name].value
    return int(number)
