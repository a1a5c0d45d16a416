"""Add limits, timeouts and cancellation to uvicorn's HTTP protocol, for clients that connect directly."""

import asyncio
import functools
import math
import time
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_KEEP_ALIVE = 90.0  # Longer than clients' and proxies' pools keep a connection, so that they close it first.
_MAX_HEAD_BYTES = 128 << 10


class Connections:
    """All the open connections of a server. Lives on the event loop."""

    def __init__(self, max_count: int, client_timeout: float) -> None:
        self.client_timeout = client_timeout
        self._max_count = max_count
        self._open: set[Connection] = set()
        self._timer: asyncio.TimerHandle | None = None

    def protocol_class(self) -> Any:
        """For uvicorn's `http` setting."""
        return functools.partial(Connection, self)

    def add(self, connection: "Connection") -> None:
        """At the limit, the connection that has been idle longest makes room. That may be the new one."""
        self._open.add(connection)
        if len(self._open) > self._max_count:
            evicted = min(self._open, key=lambda each: each.idle_since)
            self._open.discard(evicted)
            evicted.abort()
        if not self._timer:
            self._close_overdue()

    def remove(self, connection: "Connection") -> None:
        self._open.discard(connection)

    def _close_overdue(self) -> None:
        """One timer for all is cheaper than one for each request."""
        now = time.monotonic()
        for connection in [each for each in self._open if each.gives_up_at < now]:
            connection.abort()
        interval = min(1.0, self.client_timeout / 4)
        self._timer = asyncio.get_running_loop().call_later(interval, self._close_overdue)


class Connection(HttpToolsProtocol):
    """One client's connection, on the event loop. The app finds it as `scope["state"]["connection"]`."""

    def __init__(self, owner: Connections, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self.app_state = {"connection": self}
        self.idle_since = time.monotonic()
        """Infinite while a request is being answered."""
        self.is_lost = False
        self._owner = owner
        self._read_deadline = self.idle_since + _KEEP_ALIVE
        self._write_deadline = math.inf
        self._head_bytes = 0
        self._answering: RequestResponseCycle | None = None
        self._task_to_cancel: asyncio.Task[Any] | None = None

    # For the app

    @property
    def gives_up_at(self) -> float:
        """When to give up on a client that neither sends its next request nor reads its answer."""
        return min(self._read_deadline, self._write_deadline)

    @property
    def has_whole_body(self) -> bool:
        return self._answering is None or not self._answering.more_body

    @property
    def awaits_permission_to_send(self) -> bool:
        """Whether the client has sent `Expect: 100-continue`, and has not been told to go on."""
        return self._answering is not None and self._answering.waiting_for_100_continue

    def cancel_on_disconnect(self) -> None:
        """Cancel the current task if the client leaves before its answer is complete."""
        self._task_to_cancel = asyncio.current_task(self.loop)
        if self.is_lost and self._task_to_cancel:
            self._task_to_cancel.cancel()

    def notice_disconnects(self) -> None:
        """uvicorn may have stopped reading at the end of a large body, and would not see the client leave."""
        if not self.pipeline and not self.is_lost:
            self.flow.resume_reading()

    def abort(self) -> None:
        if self._answering:
            self._answering.disconnected = True
        self.transport.abort()

    # Called by the loop

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._owner.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_lost = True
        self._owner.remove(self)
        if self._answering:  # With pipelining, uvicorn tells only the last request.
            self._answering.disconnected = True
            self._answering.message_event.set()
        if self._task_to_cancel:
            self._task_to_cancel.cancel()
        # Each of these refers back to the connection, which would then wait for the garbage collector.
        self.app_state = {}
        self._answering = self._task_to_cancel = None
        self.cycle = self.scope = None  # type: ignore[assignment]
        self.pipeline.clear()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)  # The end of the head, and each part of a body, reset this.
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP.")
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than {_MAX_HEAD_BYTES:,} bytes.")

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_deadline = time.monotonic() + self._owner.client_timeout

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_deadline = math.inf

    # Called by the parser and by uvicorn

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._answering:
            self._read_deadline = time.monotonic() + self._owner.client_timeout

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        """Like uvicorn's, with the deadline in place of a timer."""
        self._answering = self._task_to_cancel = None
        self.idle_since = time.monotonic()
        self._read_deadline = self.idle_since + _KEEP_ALIVE
        if self.transport.is_closing():
            return
        self.flow.resume_reading()
        if self.pipeline:
            self._start_asgi_task(*self.pipeline.pop())

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        self.idle_since = self._read_deadline = math.inf
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        """This makes uvicorn leave any request for an upgrade to `_ignore_upgrade`."""
        return True

    def _ignore_upgrade(self, rest: bytes) -> None:
        """Parse the request again as a plain one.

        Java's HTTP client and `curl --http2` offer to upgrade each connection, and the parser would skip the
        body of such a request.
        """
        headers = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(headers) == len(self.headers):  # CONNECT is an upgrade too.
            self.send_400_response("This server is not a proxy.")
            return
        request_line = b"%b %b HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"".join([request_line, *headers, b"\r\n", rest]))
