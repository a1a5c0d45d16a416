"""The app: find a request's route, check its caller, run its view, and report any error in one way."""

import asyncio
import functools
import logging
import re
from typing import TYPE_CHECKING, Any

from werkzeug.exceptions import HTTPException, MethodNotAllowed

from serving.access.keys import RateLimited
from serving.api import (
    auditing,
    auth,
    bodies,
    failures,
    health,
    invocations,
    jobs,
    predict,
    request_log,
    request_metrics,
)
from serving.api.admission import Limiter
from serving.api.manage import audit, backends, backup, console, keys, models, safeguards
from serving.api.manage.bridge import FlaskBridge
from serving.api.openai import audio, common, completions, decisions, embeddings, semif
from serving.api.request import HttpRequest, Stream
from serving.api.response import Response, json_response
from serving.api.routing import Route, Router
from serving.api.torchserve import predictions, replies
from serving.api.v2 import inference, repository
from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.management import Management
from serving.pool.request import Run
from serving.service import Service
from serving.translation import translate

if TYPE_CHECKING:
    from serving.api.tracing import Tracer

_NATIVE = (health, models, backends, safeguards, predict, jobs, backup, keys, audit)
_COMPATIBLE = (
    common,
    embeddings,
    completions,
    audio,
    decisions,
    semif,
    inference,
    repository,
    invocations,
    predictions,
)
ROUTES: list[Route] = [route for module in (*_NATIVE, *_COMPATIBLE) for route in module.routes]
"""Those that the OpenAPI description lists."""

_PLAIN_URL = re.compile(rb"/[A-Za-z0-9._~/-]{1,300}(\?[!-\"$-~]{0,700})?")  # It needs no decoding.
_CLIENT_LEFT = 499  # Only for the log, as nginx has it.

log = logging.getLogger("modelbay")


class App:
    """Lives on the event loop. A connection calls `handle` for each request."""

    def __init__(self, service: Service, max_requests: int) -> None:
        self._service = service
        self._settings = settings = service.settings
        routes = [*ROUTES, *console.routes, Route("GET", "/openapi.json", _openapi_json, access="open")]
        self._router = Router(routes)
        self._flask = FlaskBridge([route for route in routes if not route.runs_on_loop], service)
        # A request's body is held along with its items, and may be sent on in yet another form.
        max_request_bytes = max(settings.max_queue_size, 3 * settings.max_body_size)
        self.limiter = Limiter(max_requests, settings.max_queue_size, max_request_bytes, service.backends)
        self._logs_every_request = log.isEnabledFor(logging.DEBUG)
        self.direct_target = functools.lru_cache(maxsize=1024)(self._find_direct_target)

    def _find_direct_target(self, method: bytes, url: bytes) -> tuple[str, bytes] | None:
        """The path and the query, if this is a request for a direct route."""
        raw_path, _, query = url.partition(b"?")
        if method != b"POST" or not _PLAIN_URL.fullmatch(url):
            return None
        try:
            route, _ = self._router.match("POST", self._without_prefix(raw_path.decode()))
        except HTTPException:
            return None
        return (raw_path.decode(), query) if route.direct else None

    async def handle(
        self,
        method: str,
        path: str,
        query: bytes,
        headers: dict[bytes, bytes],
        stream: Stream,
        runs: list[Run] | None = None,
    ) -> HttpRequest:
        """Answer one request, and return it. This never raises, not even when it is cancelled."""
        if self._settings.path_prefix:
            path = self._without_prefix(path)
        http = HttpRequest(method, path, query, headers, stream, self._settings, self.limiter, runs)
        route = None
        try:
            try:
                route, arguments = self._router.match(method, path)
                if route.action:
                    auditing.open_change(http, self._service.audit, route.action, arguments)
                auth.check_caller(http, self._service.keys, route.access)
                if route.runs_on_loop:
                    stream.cancel_on_disconnect()
                if route.action:
                    arguments = arguments | await _parse_change(http, route)
                    await auditing.begin(http, self._service.audit)
                elif route.has_records:
                    arguments = arguments | await _parse_records(http, route)
                if not route.runs_on_loop:
                    status = await self._flask.handle(http, route, arguments)
                    request_log.answered(http, status, is_change=route.method != "GET")
                    return http
                result = await route.view(self._service, http, **arguments)
            except Exception as cause:
                result = _error_response(self._service, http, route, cause)
                http.release()
                if http.has_responded:  # Only a broken connection can still tell the client.
                    stream.abort()
                    return http
            else:
                if route.action:
                    auditing.end(http)
                if result is not None and type(result) is not Response:
                    result = json_response(*route.content_and_status(result))
                if self._logs_every_request:
                    request_log.answered(http, result.status if result else 200)
            if result and not http.try_respond(result):
                await http.respond(result)
        except asyncio.CancelledError:
            http.error_code = http.error_code or "cancelled"
            request_log.answered(http, _CLIENT_LEFT)
            if not http.has_responded:
                auditing.end(http, "interrupted", "the client left")
        except Exception:
            http.error_code = "internal_error"
            log.exception("unexpected error")
            stream.abort()
        finally:
            http.release()
        return http

    def _without_prefix(self, path: str) -> str:
        prefix = self._settings.path_prefix
        return path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path


class TracedApp(App):
    """Also records a span for each prediction. A server that does not trace pays nothing for this."""

    def __init__(self, service: Service, max_requests: int, tracer: "Tracer") -> None:
        super().__init__(service, max_requests)
        self._tracer = tracer

    async def handle(
        self,
        method: str,
        path: str,
        query: bytes,
        headers: dict[bytes, bytes],
        stream: Stream,
        runs: list[Run] | None = None,
    ) -> HttpRequest:
        http = await super().handle(method, path, query, headers, stream, [])
        try:
            route, _ = self._router.match(method, http.path)
            if route.access == "predict" and method in ("POST", "PUT"):
                self._tracer.record_http(http, route)
        except HTTPException:  # There is no such route.
            pass
        except Exception:
            log.exception("unexpected error")
        return http


async def _parse_records(http: HttpRequest, route: Route) -> dict[str, Any]:
    records = {}
    if route.query_type:
        records["query"] = route.query_type.parse(_given_query(http))
    if route.body_type:
        records["body"] = await bodies.read_record(http, route.body_type)
    return records


async def _parse_change(http: HttpRequest, route: Route) -> dict[str, Any]:
    """The same for a route that the audit trail tells of, which keeps what was asked even if it is wrong."""
    query = _given_query(http)
    body = await auditing.read_change(http, route, query)
    records = {}
    if route.query_type:
        records["query"] = route.query_type.parse(query)
    if route.body_type:
        records["body"] = await compute(http.permit().size, route.body_type.parse, body)
    return records


def _given_query(http: HttpRequest) -> dict[str, str]:
    return {key: value for key, value in http.query().items() if value}


def _openapi_json(management: Management) -> Any:
    return _description(management.settings.path_prefix)


@functools.cache
def _description(path_prefix: str) -> dict[str, Any]:
    from serving.api.openapi.document import describe  # Only now, so that the server starts sooner.

    return describe(ROUTES, path_prefix)


def _error_response(service: Service, http: HttpRequest, route: Route | None, cause: Exception) -> Response:
    """Log, count and audit an error, and word it as the route's protocol does."""
    if isinstance(cause, MethodNotAllowed) and http.method == "OPTIONS":
        return Response(200, [_allow_header(cause)], [])

    error = _routing_error(http, cause) if isinstance(cause, HTTPException) else translate(cause)
    form = failures.failure_for(http.path)
    if form is failures.TorchServeFailure:
        response = replies.error_response(error)
    else:
        status = route.invalid_status if route and error.status == 400 else error.status or 500
        response = json_response(form.of(error), status)
    status = response.status
    is_models_choice = error.code in ("invalid_input", "model_error")
    if isinstance(error, RateLimited):
        response.headers.append((b"retry-after", b"%d" % error.retry_after))
    elif status in (429, 503) and not is_models_choice:
        response.headers.append((b"retry-after", b"1"))
    elif error.code == "unauthorized":
        response.headers.append((b"www-authenticate", b"Bearer"))
    elif isinstance(cause, MethodNotAllowed):
        response.headers.append(_allow_header(cause))

    http.error_code = error.code
    request_metrics.failed(http, service.metrics, error)
    request_log.failed(http, status, error, is_change=http.change is not None)
    auditing.failed(http, service.audit, error)
    return response


def _routing_error(http: HttpRequest, cause: HTTPException) -> ModelbayError:
    asked = f"{http.method} {http.path[:300]}"
    if isinstance(cause, MethodNotAllowed):
        methods = ", ".join(sorted(set(cause.valid_methods or ()) - {"HEAD"}))
        return ModelbayError("method_not_allowed", f"there is no {asked}; this path takes {methods}")
    return ModelbayError("not_found", f"there is no {asked}; /openapi.json lists the routes")


def _allow_header(cause: MethodNotAllowed) -> tuple[bytes, bytes]:
    return b"allow", ", ".join(sorted({"OPTIONS", *(cause.valid_methods or ())})).encode()
