"""Find a call's method, check its caller, serve it, and report any error in one way."""

import asyncio

from httpunk.h2.server import ServerRequest

from serving.api import auth, request_log
from serving.api.admission import Limiter
from serving.api.grpc.call import Call
from serving.api.grpc.health import HealthService
from serving.api.grpc.inference import InferenceService
from serving.api.grpc.methods import Method, logged, status_of
from serving.api.request import HttpRequest
from serving.errors import ModelbayError
from serving.service import Service

_WATCH_DELAY = 0.2


class GrpcApp:
    """Lives on the event loop. A connection calls `handle` for each call, in a task of its own."""

    def __init__(self, service: Service, limiter: Limiter) -> None:
        self._settings = service.settings
        self._limiter = limiter
        self._methods = InferenceService(service).methods() | HealthService(service).methods()
        self._unwatched: set[Call] = set()
        self._watch_is_due = False

    async def handle(self, request: ServerRequest) -> None:
        if not request.headers.get("content-type", b"").startswith(b"application/grpc"):
            await request.respond(415, body=b"This port speaks only gRPC.\n")
            return
        call = Call(request, self._settings, self._limiter)
        http = call.new_request()
        method = self._methods.get(http.path, _UNKNOWN)
        self._watch_soon(call)
        try:
            auth.check_caller(http, method.access)
            await method.serve(call, http)
            await call.finish()
            request_log.answered(http, 200, is_change=method.is_change)
        except Exception as cause:
            error = logged(http, cause, is_change=method.is_change)
            await call.fail(status_of(error), error.described().message, http.id)
        finally:
            http.release()
            self._unwatched.discard(call)
            await call.close()

    def _watch_soon(self, call: Call) -> None:
        """Most calls have ended by then, and are spared a second task."""
        self._unwatched.add(call)
        if not self._watch_is_due:
            self._watch_is_due = True
            asyncio.get_running_loop().call_later(_WATCH_DELAY, self._watch_all)

    def _watch_all(self) -> None:
        self._watch_is_due = False
        while self._unwatched:
            self._unwatched.pop().watch()


async def _refuse(call: Call, http: HttpRequest) -> None:
    message = f"this server has no {http.path[:200]}; docs/grpc.md lists its methods"
    raise ModelbayError("not_found", message, status=501)


_UNKNOWN = Method("predict", _refuse)
