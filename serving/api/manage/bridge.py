"""Run Flask's views in threads. Bodies stream both ways, so a bundle is never held in memory."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import flask

from serving.api import auditing
from serving.api.bodies import BodyReader
from serving.api.request import HttpRequest
from serving.api.response import Headers, json_response
from serving.api.routing import Route
from serving.errors import ModelbayError
from serving.importer import ChunkReader
from serving.management import Management
from serving.service import Service

T = TypeVar("T")

_MAX_THREADS = 256
_MAX_TRANSFERS = 128  # So that uploads cannot take every thread.
_ARGUMENTS = "modelbay.arguments"


class FlaskBridge:
    """Owned by the app, on the event loop. `handle` raises a view's exception, for the app to report."""

    def __init__(self, routes: Iterable[Route], service: Service) -> None:
        self._service = service
        self._flask = flask.Flask("modelbay", static_folder=None, root_path="/")
        self._flask.config["PROPAGATE_EXCEPTIONS"] = True
        self._flask.url_map.strict_slashes = self._flask.url_map.merge_slashes = False
        for route in routes:
            view = _flask_view(route)
            self._flask.add_url_rule(route.path, f"{route.method} {route.path}", view, methods=[route.method])
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "flask")
        self._transfers = 0

    async def handle(self, http: HttpRequest, route: Route, arguments: dict[str, Any]) -> int:
        """Run the route's view, send its answer, and return the status."""
        if route.is_transfer and self._transfers >= _MAX_TRANSFERS:
            message = f"{_MAX_TRANSFERS} imports and exports are running already; try again soon"
            raise ModelbayError("queue_full", message)
        self._transfers += int(route.is_transfer)
        try:
            management = Management(self._service, asyncio.get_running_loop(), http.caller, http.change)
            environ = _environ(http, {"management": management, **arguments})
            status, headers, body = await self._in_thread(self._call_flask, environ)
            auditing.end(http)
            try:
                await http.start_response(status, headers)
                chunks = filter(None, body)
                while not http.stream.is_lost and (chunk := await self._in_thread(next, chunks, b"")):
                    await http.write(chunk)
            finally:
                await self._in_thread(body.close)
            await http.end_response()
            return status
        finally:
            self._transfers -= int(route.is_transfer)

    def _call_flask(self, environ: dict[str, Any]) -> tuple[int, Headers, Any]:
        started = []
        body = self._flask(environ, lambda status, headers: started.append((status, headers)))  # type: ignore[arg-type]
        [(status, headers)] = started
        encoded = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
        return int(status[:3]), encoded, body

    def _in_thread(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


def download(
    chunks: Iterator[bytes], filename: str, media_type: str, size: int | None = None
) -> flask.Response:
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    if size:
        headers["Content-Length"] = str(size)
    return flask.Response(chunks, headers=headers, content_type=media_type)


def _flask_view(route: Route) -> Callable[..., flask.Response]:
    def view(**_: Any) -> flask.Response:
        result = route.view(**flask.request.environ[_ARGUMENTS])
        if isinstance(result, flask.Response):
            return result
        response = json_response(*route.content_and_status(result))
        return flask.Response(b"".join(response.body), response.status, content_type="application/json")

    return view


class _Upload:
    """The request's body for a Flask thread, which asks the loop for each chunk."""

    def __init__(self, http: HttpRequest) -> None:
        self._http = http
        self._loop = asyncio.get_running_loop()
        self._reader: BodyReader | None = None

    def chunks(self) -> Iterator[bytes]:
        """Not a generator: after an error, that would end as if the body were whole."""
        return iter(lambda: asyncio.run_coroutine_threadsafe(self._next_chunk(), self._loop).result(), b"")

    async def _next_chunk(self) -> bytes:
        if not self._reader:
            self._reader = BodyReader(self._http, self._http.settings.max_bundle_size, "max_bundle_size")
        return await self._reader.read()


def _environ(http: HttpRequest, arguments: dict[str, Any]) -> dict[str, Any]:
    environ = {
        "REQUEST_METHOD": http.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": http.path.encode().decode("latin-1"),
        "QUERY_STRING": http.query_string.decode("latin-1"),
        "CONTENT_TYPE": http.header(b"content-type") or "",
        "SERVER_NAME": "localhost",
        "SERVER_PORT": str(http.settings.port),
        "SERVER_PROTOCOL": "HTTP/1.1",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "https" if http.settings.tls_certificate else "http",
        "wsgi.input": ChunkReader(_Upload(http).chunks()),
        "wsgi.input_terminated": True,
        "wsgi.errors": sys.stderr,
        _ARGUMENTS: arguments,
    }
    for name, value in http.headers.items():
        if name != b"host":  # The app has checked it, and Flask has no use for it.
            environ["HTTP_" + name.decode("latin-1").upper().replace("-", "_")] = value.decode("latin-1")
    return environ
