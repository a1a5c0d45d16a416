"""The two ways that a request's bytes travel: through uvicorn's ASGI calls, or directly."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle
from uvicorn.server import ServerState

from serving.api.request import Stream
from serving.api.response import JSON_TYPE, Headers, Response
from serving.concurrency import LARGE

_MAX_UNREAD_BYTES = 1 << 20
_ONLY_JSON = [JSON_TYPE]
_PLAIN_ANSWER = (
    b"HTTP/1.1 200 OK\r\ndate: %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
    b"x-request-id: %b\r\nx-content-type-options: nosniff\r\n\r\n%b"
)
_header_line = b"%b: %b\r\n".__mod__


class AsgiStream(Stream):
    """Any request, as uvicorn handles it. Its connection owns it, on the event loop."""

    def __init__(self, cycle: RequestResponseCycle, on_body_end: Callable[[], None]) -> None:
        self._cycle = cycle
        self._on_body_end = on_body_end
        self._ends_by_closing = False
        self._task_to_cancel: asyncio.Task[Any] | None = None

    @property
    def has_whole_body(self) -> bool:  # type: ignore[override]
        return not self._cycle.more_body

    @property
    def expects_continue(self) -> bool:  # type: ignore[override]
        return self._cycle.waiting_for_100_continue

    @property
    def is_lost(self) -> bool:  # type: ignore[override]
        return self._cycle.disconnected

    async def receive(self) -> tuple[bytes, bool]:
        message = await self._cycle.receive()
        if message["type"] != "http.request":
            if self._cycle.more_body:
                raise EOFError
            return bytes(self._cycle.body), True  # The client has left, but its request is whole.
        if not message["more_body"]:
            self._on_body_end()
        return message["body"], not message["more_body"]

    async def send_head(self, status: int, headers: Headers) -> None:
        # HTTP/1.0 has no chunks, and ends a body of unknown length by closing. uvicorn does not know that.
        has_length = any(name.lower() == b"content-length" for name, _ in headers)
        self._ends_by_closing = self._cycle.scope["http_version"] == "1.0" and not has_length
        if self._ends_by_closing:
            self._cycle.chunked_encoding = False
        await self._cycle.send({"type": "http.response.start", "status": status, "headers": headers})

    async def send_body(self, chunk: bytes, *, is_last: bool) -> None:
        if self._ends_by_closing:
            self._cycle.expected_content_length = len(chunk)
        await self._cycle.send({"type": "http.response.body", "body": chunk, "more_body": not is_last})

    def cancel_on_disconnect(self) -> None:
        self._task_to_cancel = asyncio.current_task()
        if self.is_lost:
            self.disconnect()

    def abort(self) -> None:
        self._cycle.disconnected = True
        self._cycle.transport.abort()

    def disconnect(self) -> None:
        """The connection is lost."""
        self._cycle.disconnected = True
        self._cycle.message_event.set()
        if self._task_to_cancel:
            self._task_to_cancel.cancel()


class Outbox:
    """Collects the small answers of one turn of the loop, and writes them together. All connections share it.

    Writes that come between other work each wake the client, which takes longer than the write itself.
    """

    def __init__(self) -> None:
        self.requests_in_flight = 0
        """On the direct path. The connections count them."""
        self._loop = asyncio.get_running_loop()
        self._pending: list[tuple[asyncio.Transport, bytes]] = []

    def send(self, transport: asyncio.Transport, data: bytes) -> None:
        if self._pending or self.requests_in_flight > 1:
            if not self._pending:
                self._loop.call_soon(self.flush)
            self._pending.append((transport, data))
        elif not transport.is_closing():
            transport.write(data)

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for transport, data in pending:
            if not transport.is_closing():
                transport.write(data)


class DirectStream(Stream):
    """A plain POST whose body and answer both have a Content-Length, on a connection that stays open.

    It does without ASGI's messages, which cost more than a small model, and copies a large body less often.
    The connection's own task runs it, and is cancelled if the client leaves.
    """

    __slots__ = (
        "_chunks",
        "_flow",
        "_outbox",
        "_server",
        "_transport",
        "_unread",
        "_waiter",
        "has_whole_body",
        "must_close",
    )

    expects_continue = False

    def __init__(
        self, transport: asyncio.Transport, flow: FlowControl, server: ServerState, outbox: Outbox
    ) -> None:
        self.has_whole_body = False
        self.must_close = False
        self._transport = transport
        self._flow = flow
        self._server = server
        self._outbox = outbox
        self._chunks: list[bytes] = []
        self._unread = 0
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_lost(self) -> bool:  # type: ignore[override]
        return self._transport.is_closing()

    def add_body(self, chunk: bytes, *, is_last: bool) -> None:
        self._chunks.append(chunk)
        self.has_whole_body = is_last
        if not is_last:
            self._unread += len(chunk)
            if self._unread > _MAX_UNREAD_BYTES:
                self._flow.pause_reading()
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def take_whole_body(self) -> list[bytes] | None:
        if not self.has_whole_body:
            return None
        chunks, self._chunks = self._chunks, []
        return chunks

    async def receive(self) -> tuple[bytes, bool]:
        if not self._chunks:
            self._unread = 0
            self._flow.resume_reading()
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        chunk = self._chunks.pop(0)
        return chunk, self.has_whole_body and not self._chunks

    async def send_head(self, status: int, headers: Headers) -> None:
        self.must_close = (b"connection", b"close") in headers
        lines = map(_header_line, self._server.default_headers + headers)
        await self.send_body(b"".join((STATUS_LINE[status], *lines, b"\r\n")), is_last=False)

    async def send_body(self, chunk: bytes, *, is_last: bool) -> None:
        if self._flow.write_paused:
            await self._flow.drain()
        if not self._transport.is_closing():
            self._transport.write(chunk)

    def try_send_whole(self, response: Response, request_id: str) -> bool:
        is_plain = response.status == 200 and response.headers == _ONLY_JSON
        if not (is_plain and self.has_whole_body) or self._flow.write_paused:
            return False
        if sum(map(len, response.body)) >= LARGE:
            return False
        body = b"".join(response.body)
        [(_, date)] = self._server.default_headers
        self._outbox.send(self._transport, _PLAIN_ANSWER % (date, len(body), request_id.encode(), body))
        return True

    def cancel_on_disconnect(self) -> None:
        pass

    def abort(self) -> None:
        self._transport.abort()


class LargeStream(DirectStream):
    """A direct request with a large body, which can go from the socket straight to where its route says."""

    __slots__ = ("_is_being_read", "_unfilled")

    can_read_into = True

    def __init__(
        self, transport: asyncio.Transport, flow: FlowControl, server: ServerState, outbox: Outbox
    ) -> None:
        super().__init__(transport, flow, server, outbox)
        self._unfilled: memoryview | None = None
        self._is_being_read = False

    async def receive(self) -> tuple[bytes, bool]:
        self._is_being_read = True
        return await super().receive()

    def read_into(self, memory: memoryview) -> None:
        for chunk in self._chunks:  # What came with the head.
            memory[: len(chunk)] = chunk
            memory = memory[len(chunk) :]
        self._unfilled = memory

    def stop_reading_into(self) -> None:
        self._unfilled = None

    def add_body(self, chunk: bytes, *, is_last: bool) -> None:
        if not (is_last or self._is_being_read):  # Leave the rest in the socket until it has a place.
            self._flow.pause_reading()
        super().add_body(chunk, is_last=is_last)

    def next_buffer(self, scratch: memoryview) -> memoryview:
        """Where the connection should read to."""
        return scratch if self._unfilled is None else self._unfilled

    def take_read(self, size: int, scratch: memoryview) -> Any:
        """The bytes that the connection has read to `next_buffer`."""
        if self._unfilled is None:
            return bytes(scratch[:size])
        filled = self._unfilled[:size]
        self._unfilled = self._unfilled[size:]
        return filled
