"""One HTTP request, as the routes see it: its head, the bytes of its body, and the way to answer it."""

import asyncio
import random
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import parse_qsl

from msgspec import Struct, field

from serving.access.audit import Change
from serving.access.callers import UNKNOWN, Caller
from serving.api.admission import Limiter, Permit
from serving.api.response import Headers, Response
from serving.errors import ModelbayError
from serving.pool.request import Run
from serving.worker.chunks import Buffer
from settings.server import ServerSettings

_SAFE_ID = re.compile(rb"[A-Za-z0-9._:=+/-]{1,128}")
_MIN_PROGRESS_BYTES = 16 << 10  # What a body must bring in each client_timeout.
_WRITE_BYTES = 256 << 10
_MAX_DISCARDED_BYTES = 64 << 20


class Stream:
    """The bytes of one request and of its answer. The server provides it, and only the event loop uses it."""

    __slots__ = ()

    has_whole_body: bool
    """Whether the last byte of the body has arrived, read or not."""
    expects_continue: bool
    """Whether the client waits to be told to send its body."""
    is_lost: bool
    can_read_into = False

    def take_whole_body(self) -> list[bytes] | None:
        """The parts of the body, if it has all arrived and can be had without waiting."""
        return None

    def read_into(self, memory: memoryview) -> None:
        """Put the body in this memory as it comes. Only if `can_read_into`, and before the first `receive`.

        That then gives views of the memory, which may be reused, so rely on nothing but their lengths.
        """
        raise NotImplementedError

    def stop_reading_into(self) -> None:
        raise NotImplementedError

    async def receive(self) -> tuple[bytes, bool]:
        """The next bytes of the body, and whether they are the last. Raises EOFError if it is cut off."""
        raise NotImplementedError

    async def send_head(self, status: int, headers: Headers) -> None:
        raise NotImplementedError

    async def send_body(self, chunk: bytes, *, is_last: bool) -> None:
        """Waits while the client reads slowly. If the client has left, the bytes go nowhere."""
        raise NotImplementedError

    def try_send_whole(self, response: Response, request_id: str) -> bool:
        """Send a small answer at once, if that is possible. It must add the same headers as `HttpRequest`."""
        return False

    def cancel_on_disconnect(self) -> None:
        """Cancel the current task if the client leaves before its answer is complete."""
        raise NotImplementedError

    def abort(self) -> None:
        """Break the connection."""
        raise NotImplementedError


class HttpRequest(Struct, eq=False):
    """Made by the app for each request. Only the event loop may use it."""

    method: str
    path: str
    """Without the server's path prefix."""
    query_string: bytes
    headers: dict[bytes, bytes]
    """By their names in lower case. The values of a repeated header are joined by commas."""
    stream: Stream
    settings: ServerSettings
    _limiter: Limiter
    runs: list[Run] | None = None
    """If it is traced: what the pools have done for it."""
    id: str = ""
    started: float = field(default_factory=time.monotonic)
    body_bytes: int = 0
    """How many `next_chunk` has given."""
    body_ended: bool = False
    has_responded: bool = False
    """Whether the status has been sent."""
    status: int = 200
    """Of its answer. A gRPC call that has failed has gRPC's own."""
    error_code: str | None = None
    """Why it failed, even if that was after its status had been sent."""
    caller: Caller = UNKNOWN
    change: Change | None = None
    """Its entry in the audit trail, if it asks for a change."""
    _permit: Permit | None = None
    _waited: float = 0.0
    _progress_goal: int = _MIN_PROGRESS_BYTES

    def __post_init__(self) -> None:
        offered = self.headers.get(b"x-request-id")
        if offered and _SAFE_ID.fullmatch(offered):
            self.id = offered.decode()
        else:
            self.id = random.getrandbits(128).to_bytes(16).hex()

    # The head

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")

    def query_pairs(self) -> list[tuple[str, str]]:
        return parse_qsl(self.query_string.decode(errors="replace"), keep_blank_values=True)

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

    def use_batch_limits(self) -> None:
        """Call before the body is read."""
        self._limiter = self._limiter.for_batches

    def permit(self, backend_id: str | None = None) -> Permit:
        """Name the backend at the first call, if it is known by then."""
        if self._permit is None:
            self._permit = Permit(self._limiter, backend_id)
        return self._permit

    def admit(self, backend_id: str) -> Permit:
        """Count the request against a backend's share of `max_requests`. Call before waiting for it."""
        permit = self._permit or self.permit(backend_id)
        permit.admit(backend_id)
        return permit

    def release(self) -> None:
        if self._permit is not None:
            self._permit.release()
            self._permit = None

    # The body

    async def next_chunk(self) -> bytes:
        """The next bytes of the body as it was sent. Call until `body_ended`."""
        try:
            if self.stream.has_whole_body:
                chunk, self.body_ended = await self.stream.receive()
            else:
                chunk, self.body_ended = await self._receive_in_time()
        except EOFError:
            raise ModelbayError(
                "invalid_input", f"the body was cut off after {self.body_bytes:,} bytes"
            ) from None
        self.body_bytes += len(chunk)
        return chunk

    async def _receive_in_time(self) -> tuple[bytes, bool]:
        """Only time spent waiting for the client counts, so a slow disk does not fail an import."""
        if self.body_bytes >= self._progress_goal:
            self._progress_goal = self.body_bytes + _MIN_PROGRESS_BYTES
            self._waited = 0.0
        timeout = self.settings.client_timeout
        began = time.monotonic()
        try:
            async with asyncio.timeout(timeout - self._waited):
                return await self.stream.receive()
        except TimeoutError:
            message = (
                f"the body stalled after {self.body_bytes:,} bytes, for {timeout:g} s (client_timeout); "
                "send it again"
            )
            raise ModelbayError("request_timeout", message) from None
        finally:
            self._waited += time.monotonic() - began

    # The answer

    def try_respond(self, response: Response) -> bool:
        """A short cut for a small JSON answer on the direct path. If it returns False, call `respond`."""
        return not self.path.startswith("/v1/") and self.stream.try_send_whole(response, self.id)

    async def respond(self, response: Response) -> None:
        """Send a whole answer. It returns once the connection has taken all but the last bytes."""
        stream = self.stream
        size = sum(map(len, response.body))
        headers = [*response.headers, (b"content-length", b"%d" % size)]
        if size <= _WRITE_BYTES and stream.has_whole_body:
            await self.start_response(response.status, headers)
            await stream.send_body(b"".join(response.body), is_last=True)
            return

        body_will_not_come = self._gives_up_on_body(response.status)
        await self.start_response(response.status, headers)
        for chunk in _in_chunks(response.body):
            await self.write(chunk)
        if not body_will_not_come and not await self._discard_body():
            stream.abort()
        await self.end_response()

    async def start_response(self, status: int, headers: Headers) -> None:
        """Begin an answer in parts. `write` and `end_response` follow."""
        self.has_responded = True
        self.status = status
        if self._gives_up_on_body(status):
            headers = [*headers, (b"connection", b"close")]
        await self.stream.send_head(status, [*headers, *self._common_headers()])

    async def write(self, chunk: bytes) -> None:
        await self.stream.send_body(chunk, is_last=False)
        await asyncio.sleep(0)  # A client that keeps up must not get the loop to itself.

    async def end_response(self) -> None:
        await self.stream.send_body(b"", is_last=True)

    def _gives_up_on_body(self, status: int) -> bool:
        """The client has stalled, or still waits to be asked for its body. Its connection is then closed."""
        return not self.stream.has_whole_body and (status == 408 or self.stream.expects_continue)

    def _common_headers(self) -> Headers:
        id = self.id.encode()
        headers = [(b"x-request-id", id), (b"x-content-type-options", b"nosniff")]
        if self.path.startswith("/v1/"):
            headers.append((b"x-typesafe-request-id", id))
        return headers

    async def _discard_body(self) -> bool:
        """Many clients send the whole body before they read, and would see a broken pipe, not the answer.

        Returns whether the end of the body came.
        """
        limit = self.body_bytes + _MAX_DISCARDED_BYTES
        with suppress(ModelbayError):
            while not self.stream.has_whole_body and self.body_bytes < limit:
                await self.next_chunk()
        return self.stream.has_whole_body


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
