"""The app: every route, behind one guard and one way of reporting errors."""

import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import flask
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from serving.api import exchange, guard, health, jobs, openapi, predict
from serving.api.manage import backends, backup, console, models
from serving.api.openai import common, completions, decisions, embeddings
from serving.api.routing import Payload, Route, json_payload
from serving.api.v2 import inference, repository
from serving.errors import ModelbayError
from serving.service import Service
from serving.translation import translate

_NATIVE = (health, models, backends, predict, jobs, backup)
_COMPATIBLE = (common, embeddings, completions, decisions, inference, repository)
ROUTES: list[Route] = [route for module in (*_NATIVE, *_COMPATIBLE) for route in module.routes]

_MOST_DRAINED = 64 << 20
_MOST_DRAINING = 8  # These hold threads but no seats.

_View = Callable[..., Payload | flask.Response]


class App:
    """Flask, with a shortcut around it for the `direct` routes. Their errors are still Flask's to report."""

    def __init__(self, service: Service) -> None:
        self._flask = app = flask.Flask("modelbay", static_folder=None, root_path="/")
        self._shortcuts: list[tuple[re.Pattern[str], _View]] = []
        app.url_map.strict_slashes = app.url_map.merge_slashes = False
        self._prefix = service.settings.path_prefix
        room = guard.Room(service.settings)

        @functools.cache
        def description() -> Any:
            return openapi.describe(ROUTES, self._prefix)

        def openapi_json(_: Service) -> Any:
            return description()

        for route in (*ROUTES, *console.routes, Route("GET", "/openapi.json", openapi_json, access="open")):
            view = _guarded(route, service, room)
            app.add_url_rule(route.path, f"{route.method} {route.path}", view, methods=[route.method])
            if route.direct:
                pattern = re.sub(r"<(\w+)>", r"(?P<\1>[A-Za-z0-9._-]+)", f"{route.method} {route.path}")
                self._shortcuts.append((re.compile(pattern), view))
        app.before_request(_raise_failure)
        app.after_request(_finish)
        app.register_error_handler(Exception, functools.partial(_report, threading.Semaphore(_MOST_DRAINING)))

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if (prefix := self._prefix) and f"{environ['PATH_INFO']}/".startswith(f"{prefix}/"):
            environ["SCRIPT_NAME"], environ["PATH_INFO"] = prefix, environ["PATH_INFO"][len(prefix) :]
        current = exchange.Exchange(environ)
        try:
            return self._shortcut(current, start_response) or self._flask(environ, start_response)
        finally:
            current.forget()

    def _shortcut(self, current: exchange.Exchange, start_response: Any) -> list[bytes] | None:
        asked = f"{current.environ['REQUEST_METHOD']} {current.environ['PATH_INFO']}"
        for pattern, view in self._shortcuts:
            if found := pattern.fullmatch(asked):
                try:
                    payload: Any = view(**found.groupdict())
                except Exception as error:
                    current.failure = error
                    break
                start_response("200 OK", payload.headers + current.end(200))
                return [payload.body]
        return None


def _guarded(route: Route, service: Service, room: guard.Room) -> _View:
    handle = route.bind(service)

    def view(**arguments: Any) -> Payload | flask.Response:
        current = exchange.current()
        guard.check_caller(service.settings, route.access, current.environ)
        current.route = route
        if not route.holds_thread:
            return handle(**arguments)
        current.seat = seat = room.enter()
        streams = False
        try:
            response = handle(**arguments)
            if not isinstance(response, Payload) and (streams := response.is_streamed):
                response.response = _Seated(response.response, seat)
            return response
        finally:
            if not streams:
                seat.leave()

    return view


class _Seated:
    """A response stream that gives up its seat when it is closed or dropped, read or not."""

    def __init__(self, chunks: Any, seat: guard.Seat) -> None:
        self._chunks = chunks
        self._leave = functools.cache(seat.leave)

    def close(self) -> None:
        self._leave()
        self._chunks.close()

    def __iter__(self) -> Iterator[bytes]:
        return filter(None, self._chunks)

    def __del__(self) -> None:
        self.close()


def _raise_failure() -> None:
    if failure := vars(exchange.current()).pop("failure", None):  # Its frames hold the request's body.
        raise failure


def _finish(response: flask.Response) -> flask.Response:
    response.headers.extend(exchange.current().end(response.status_code))
    return response


def _report(draining: threading.Semaphore, cause: Exception) -> flask.Response:
    current = exchange.current()
    error = _from_router(cause) if isinstance(cause, HTTPException) else translate(cause)
    current.error = ModelbayError(*error.args)
    status = (
        current.route.invalid_status
        if current.route and error.code == "invalid_input"
        else error.status or 500
    )
    response = flask.make_response(json_payload(openapi.failure_for(flask.request.path).of(error), status))
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if isinstance(cause, MethodNotAllowed):
        response.headers["Allow"] = ", ".join(sorted(cause.valid_methods or ()))
    if status not in (401, 403, 413, 429) and draining.acquire(blocking=False):
        _drain()
        draining.release()
    return response


def _from_router(cause: HTTPException) -> ModelbayError:
    asked = f"{flask.request.method} {flask.request.path[:300]}"
    if isinstance(cause, MethodNotAllowed):
        methods = ", ".join(sorted({*(cause.valid_methods or ())} - {"HEAD", "OPTIONS"}))
        return ModelbayError("method_not_allowed", f"there is no {asked}; this path takes {methods}")
    if cause.code == 404:
        return ModelbayError("not_found", f"there is no {asked}; /openapi.json lists the routes")
    return ModelbayError("invalid_input", str(cause.description))


def _drain() -> None:
    """Many clients send the whole body before they read, and would see a broken pipe, not the error."""
    stream, left = flask.request.environ["wsgi.input"], _MOST_DRAINED
    with suppress(Exception):
        while left > 0 and (chunk := stream.read(1 << 20)):
            left -= len(chunk)
