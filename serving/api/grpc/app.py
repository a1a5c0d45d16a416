"""Find a call's method, check its caller, serve it, and report any error in one way."""

import logging
from typing import TYPE_CHECKING

from httpunk.http import HeaderMap

from serving.api import auditing, auth, request_log
from serving.api.admission import Limiter
from serving.api.grpc.call import Call
from serving.api.grpc.health import HealthService
from serving.api.grpc.http2 import Http2Stream
from serving.api.grpc.inference import MODEL_INFER, InferenceService
from serving.api.grpc.methods import Method, log_failure, status_of, trace_task
from serving.api.request import HttpRequest
from serving.errors import ModelbayError
from serving.service import Service

if TYPE_CHECKING:
    from serving.api.tracing import Tracer


class GrpcApp:
    """Lives on the event loop. A connection calls `handle` for each call, in a task of its own."""

    def __init__(self, service: Service, limiter: Limiter, tracer: "Tracer | None") -> None:
        self._service = service
        self._settings = service.settings
        self._limiter = limiter
        self._tracer = tracer
        self._methods = InferenceService(service, tracer).methods() | HealthService(service).methods()
        self._logs_every_call = request_log.log.isEnabledFor(logging.DEBUG)

    async def handle(self, stream: Http2Stream) -> None:
        call = Call(stream, self._settings, self._limiter)
        http = call.new_request()
        if not http.headers.get(b"content-type", b"").startswith(b"application/grpc"):
            stream.send_head(415, HeaderMap(), is_last=True)
            return
        method = self._methods.get(http.path, _UNKNOWN)
        if self._tracer is not None and http.path == MODEL_INFER:
            trace_task(self._tracer, http)
        timeout = http.headers.get(b"grpc-timeout")
        deadline = call.cancel_at_deadline(timeout) if timeout else None
        try:
            if method.action:
                auditing.open_change(http, self._service.audit, method.action, {})
            auth.check_caller(
                http, self._service.keys, method.access, is_counted=not method.checks_each_message
            )
            await method.serve(call, http)
        except Exception as cause:
            error = log_failure(http, self._service, cause)
            call.fail(status_of(error), error.described().message, http.id)
        else:
            call.finish()
            if method.action or self._logs_every_call:
                request_log.answered(http, 200, is_change=bool(method.action))
        finally:
            http.release()
            if deadline:
                deadline.cancel()


async def _refuse(call: Call, http: HttpRequest) -> None:
    message = f"this server has no {http.path[:200]}; docs/grpc.md lists its methods"
    raise ModelbayError("not_found", message, status=501)


_UNKNOWN = Method("predict", _refuse)
