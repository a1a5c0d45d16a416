"""One HTTP request, as the routes see it: its head, the bytes of its body, and the way to answer it."""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from serving.api.admission import Limiter, Permit
from serving.api.connection import Connection
from serving.api.response import Buffer, Headers, Response
from serving.errors import ModelbayError
from settings.server import ServerSettings

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

_SAFE_ID = re.compile(rb"[A-Za-z0-9._:=+/-]{1,128}")
_MIN_PROGRESS_BYTES = 16 << 10  # What a body must bring in each client_timeout.
_WRITE_BYTES = 256 << 10
_MAX_DISCARDED_BYTES = 64 << 20
_NO_SNIFFING = (b"x-content-type-options", b"nosniff")


class HttpRequest:
    """Made by the app for each request. Only the event loop may use it."""

    # What most requests never change.
    has_responded = False
    """Whether the status has been sent."""
    _permit: Permit | None = None
    _body_ended = False
    _body_bytes = 0
    _waited = 0.0
    _progress_goal = _MIN_PROGRESS_BYTES

    def __init__(
        self, scope: dict[str, Any], receive: Receive, send: Send, settings: ServerSettings, limiter: Limiter
    ) -> None:
        self.started = time.monotonic()
        self.settings = settings
        self.scope = scope
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        """Without the server's path prefix."""
        if (prefix := settings.path_prefix) and f"{self.path}/".startswith(f"{prefix}/"):
            self.path = self.path[len(prefix) :]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        """By their names in lower case."""
        self.connection: Connection = scope["state"]["connection"]
        self._receive = receive
        self._send = send
        self._limiter = limiter

        offered = self.headers.get(b"x-request-id")
        if offered and _SAFE_ID.fullmatch(offered):
            self.id = offered.decode()
        else:
            self.id = random.randbytes(16).hex()

    # The head

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")

    def header_values(self, name: bytes) -> list[str]:
        return [value.decode("latin-1") for key, value in self.scope["headers"] if key == name]

    def query_pairs(self) -> list[tuple[str, str]]:
        query: bytes = self.scope["query_string"]
        return parse_qsl(query.decode(errors="replace"), keep_blank_values=True) if query else []

    def query(self) -> dict[str, str]:
        """Of a key that is given twice, the first value."""
        query: dict[str, str] = {}
        for key, value in self.query_pairs():
            query.setdefault(key, value)
        return query

    @property
    def media_type(self) -> str:
        return self.headers.get(b"content-type", b"").partition(b";")[0].strip().lower().decode("latin-1")

    @property
    def content_length(self) -> int | None:
        """The parser has refused a length that is not a number."""
        given = self.headers.get(b"content-length")
        return int(given) if given else None

    # Its part of the server's limits

    def permit(self, backend_id: str | None = None) -> Permit:
        """Name the backend at the first call, if it is known by then."""
        if not self._permit:
            self._permit = Permit(self._limiter, backend_id)
        return self._permit

    def admit(self, backend_id: str) -> Permit:
        """Count the request against a backend's share of `max_requests`. Call before waiting for it."""
        permit = self.permit(backend_id)
        permit.admit(backend_id)
        return permit

    def release(self) -> None:
        if self._permit:
            self._permit.release()
            self._permit = None

    # The body

    @property
    def body_ended(self) -> bool:
        return self._body_ended

    async def next_chunk(self) -> bytes:
        """The next bytes of the body as it was sent. Call until `body_ended`."""
        if self.connection.has_whole_body:
            message = await self._receive()
        else:
            message = await self._receive_in_time()
        if message["type"] == "http.disconnect":
            raise ModelbayError("invalid_input", f"the body was cut off after {self._body_bytes:,} bytes")
        chunk: bytes = message["body"]
        self._body_bytes += len(chunk)
        if not message["more_body"]:
            self._body_ended = True
            self.connection.notice_disconnects()
        return chunk

    async def _receive_in_time(self) -> Any:
        """Only time spent waiting for the client counts, so a slow disk does not fail an import."""
        if self._body_bytes >= self._progress_goal:
            self._progress_goal = self._body_bytes + _MIN_PROGRESS_BYTES
            self._waited = 0.0
        timeout = self.settings.client_timeout
        began = time.monotonic()
        try:
            async with asyncio.timeout(timeout - self._waited):
                return await self._receive()
        except TimeoutError:
            message = (
                f"the body stalled after {self._body_bytes:,} bytes, for {timeout:g} s (client_timeout); "
                "send it again"
            )
            raise ModelbayError("request_timeout", message) from None
        finally:
            self._waited += time.monotonic() - began

    # The answer

    async def respond(self, response: Response) -> None:
        """Send a whole answer. It returns once the connection has taken all but the last bytes."""
        size = sum(map(len, response.body))
        headers = [*response.headers, (b"content-length", b"%d" % size)]
        if self.connection.has_whole_body and size <= _WRITE_BYTES:
            await self.start_response(response.status, headers)
            await self._send({"type": "http.response.body", "body": b"".join(response.body)})
            return

        will_send_body = not self.connection.awaits_permission_to_send
        is_closing = not self.connection.has_whole_body and (response.status == 408 or not will_send_body)
        await self.start_response(
            response.status, [*headers, (b"connection", b"close")] if is_closing else headers
        )
        for chunk in _in_chunks(response.body):
            await self.write(chunk)
        if not is_closing and not await self._discard_body():
            self.connection.abort()
        await self.end_response()

    def start_response(self, status: int, headers: Headers) -> Awaitable[None]:
        """Begin an answer in parts. `write` and `end_response` follow."""
        self.has_responded = True
        id = self.id.encode()
        headers += ((b"x-request-id", id), _NO_SNIFFING)
        if self.path.startswith("/v1/"):
            headers.append((b"x-typesafe-request-id", id))
        return self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, chunk: bytes) -> None:
        """Waits while the client reads slowly. If the client has left, the bytes go nowhere."""
        await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        await asyncio.sleep(0)  # A client that keeps up must not get the loop to itself.

    async def end_response(self) -> None:
        await self._send({"type": "http.response.body", "body": b""})

    async def _discard_body(self) -> bool:
        """Many clients send the whole body before they read, and would see a broken pipe, not the answer.

        Returns whether the end of the body came.
        """
        limit = self._body_bytes + _MAX_DISCARDED_BYTES
        with suppress(ModelbayError):
            while not self.connection.has_whole_body and self._body_bytes < limit:
                await self.next_chunk()
        return self.connection.has_whole_body


def _in_chunks(parts: Iterable[Buffer]) -> Iterator[bytes]:
    """The same bytes, cut and joined to one size."""
    pending: list[memoryview] = []
    room = _WRITE_BYTES
    for part in parts:
        rest = memoryview(part)
        while len(rest) >= room:
            yield b"".join([*pending, rest[:room]])
            rest = rest[room:]
            pending.clear()
            room = _WRITE_BYTES
        pending.append(rest)
        room -= len(rest)
    yield b"".join(pending)
