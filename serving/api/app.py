"""The Flask app: every route, behind one guard and one way of reporting errors."""

import functools
import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import flask
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from serving.api import (
    backends,
    compatible,
    completions,
    decisions,
    embeddings,
    guard,
    health,
    jobs,
    models,
    openapi,
    predict,
)
from serving.api.routing import Route, json_response
from serving.errors import ModelbayError
from serving.faults import translate
from serving.service import Service

_MODULES = (health, models, backends, predict, jobs, compatible, embeddings, completions, decisions)
ROUTES: list[Route] = [route for module in _MODULES for route in module.routes]

_SAFE_ID = re.compile(r"[A-Za-z0-9._:=+/-]{1,128}")
_MOST_DRAINED = 64 << 20
_MOST_DRAINING = 8  # These hold threads but no seats.

log = logging.getLogger("modelbay")


def create_app(service: Service) -> flask.Flask:
    app = flask.Flask("modelbay", static_folder=None, root_path="/")
    app.url_map.strict_slashes = app.url_map.merge_slashes = False
    room = guard.Room(service.settings)

    @functools.cache
    def description() -> Any:
        return openapi.describe(ROUTES)

    def openapi_json(_: Service) -> Any:
        return description()

    for route in (*ROUTES, Route("GET", "/openapi.json", openapi_json, access="open")):
        view = _guarded(route, service, room)
        app.add_url_rule(route.path, f"{route.method} {route.path}", view, methods=[route.method])
    app.before_request(_begin)
    app.after_request(_finish)
    app.register_error_handler(Exception, functools.partial(_report, threading.Semaphore(_MOST_DRAINING)))
    return app


def _guarded(route: Route, service: Service, room: guard.Room) -> Callable[..., flask.Response]:
    handle = route.bind(service)

    def view(**arguments: Any) -> flask.Response:
        guard.check_caller(service.settings, route.access, flask.request.headers)  # type: ignore[arg-type]
        flask.g.routine = route.method == "GET" or route.access == "predict"
        flask.g.invalid_status = route.invalid_status
        if not route.holds_thread:
            return handle(**arguments)
        flask.g.seat = seat = room.enter()
        streams = False
        try:
            response = handle(**arguments)
            if streams := response.is_streamed:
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


def _begin() -> None:
    offered = flask.request.headers.get("X-Request-Id", "")
    flask.g.request_id = offered if _SAFE_ID.fullmatch(offered) else uuid.uuid4().hex
    flask.g.started = time.monotonic()


def _finish(response: flask.Response) -> flask.Response:
    request, error = flask.request, flask.g.get("error")
    response.headers["X-Request-Id"] = flask.g.request_id
    if request.path.startswith("/v1/"):
        response.headers["X-TypeSafe-Request-Id"] = flask.g.request_id
    response.headers["X-Content-Type-Options"] = "nosniff"
    level = logging.DEBUG if flask.g.get("routine") else logging.INFO
    if error and error.code not in ("not_ready", "queue_full"):  # Those come in floods.
        level = logging.ERROR if response.status_code >= 500 else logging.INFO
    elapsed = 1000 * (time.monotonic() - flask.g.started)
    parts = (request.method, request.path[:300], response.status_code, elapsed, f": {error}" if error else "")
    log.log(level, "%s %s %d in %.0f ms%s", *parts, extra={"request_id": flask.g.request_id})
    return response


def _report(draining: threading.Semaphore, cause: Exception) -> flask.Response:
    flask.g.error = error = _from_router(cause) if isinstance(cause, HTTPException) else translate(cause)
    status = flask.g.get("invalid_status", 400) if error.code == "invalid_input" else error.status or 500
    response = json_response(openapi.Failure.of(error), status)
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
