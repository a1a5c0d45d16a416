"""Extend uvicorn's HTTP protocol with limits, timeouts, cancellation, and a direct path for predictions."""

import asyncio
import math
import socket
import string
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote_from_bytes

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from serving.api.app import App
from serving.concurrency import LARGE, spawn
from serving.server.buffered_input import BufferedInput
from serving.server.clients import Clients
from serving.server.streams import AsgiStream, DirectStream, LargeStream, Outbox

_KEEP_ALIVE = 90.0  # Longer than clients' and proxies' pools keep a connection, so that they close it first.
_MAX_HEAD_BYTES = 128 << 10
_MAX_PIPELINED = 32
_SCRATCH = memoryview(bytearray(256 << 10))  # For all connections: each parses what it has read at once.
_SCRATCH_FOR_HEAD = _SCRATCH[: 16 << 10]  # Small, as the part of a body that comes with it is copied.
_NOT_DIRECT = frozenset((b"expect", b"transfer-encoding", b"upgrade"))

_DirectRequest = tuple[str, str, bytes, dict[bytes, bytes], DirectStream]
"""The arguments of `App.handle`."""


class _TooManyPipelined(Exception):
    """Stops the parser, which reports any exception of a callback as an `HttpParserError`."""


async def asgi_app(scope: dict[str, Any], *_: Any) -> None:
    """What uvicorn calls. The request's stream stands for ASGI's `receive` and `send`."""
    state = scope["state"]
    await state["app"].handle(
        scope["method"], scope["path"], scope["query_string"], state["headers"], state["stream"]
    )


class Connection(HttpToolsProtocol):
    """One client's connection, on the event loop. It collects each request's head, and then chooses its path.

    uvicorn runs most requests, each as a `cycle` in a new task. Those for a direct route share one task of
    this class, and uvicorn never hears of them. Either way one request is answered at a time, `_answering`.
    Any that arrive meanwhile wait in uvicorn's `pipeline`.
    """

    def __init__(self, app: App, clients: Clients, outbox: Outbox, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._heard_at = time.monotonic()
        """When the last answer ended, or the last part of an unfinished body came."""
        self._app = app
        self._clients = clients
        self._outbox = outbox
        self._head_deadline = math.inf
        self._write_deadline = math.inf
        self._answering: AsgiStream | DirectStream | None = None

        # The request that is being parsed.
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._head_bytes = 0
        self._direct: DirectStream | None = None
        self._direct_bytes_left = 0
        self._is_in_body = False

        self._direct_task: asyncio.Task[None] | None = None
        self._next_direct: asyncio.Future[_DirectRequest] = self.loop.create_future()
        self._closes_after_answer = False
        self._ignores_input = False

    @property
    def waiting_since(self) -> float:
        """Since when the server has been waiting for this client. Infinite if the client waits for it."""
        return math.inf if self._answering and self._answering.has_whole_body else self._heard_at

    @property
    def drop_at(self) -> float:
        """When to drop a client that neither sends its next request nor reads its answer."""
        if self._answering:
            return self._write_deadline
        return min(self._heard_at + _KEEP_ALIVE, self._head_deadline, self._write_deadline)

    def abort(self) -> None:
        if self._answering:
            self._answering.abort()
        else:
            self.transport.abort()

    # Called by the loop

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._clients.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._clients.remove(self)
        if isinstance(self._answering, AsgiStream):
            self._answering.disconnect()
        if self._direct_task:
            self._direct_task.cancel()
        # Each of these refers back to the connection, which would then wait for the garbage collector.
        self._answering = self._direct = self._direct_task = None
        self.cycle = self.scope = None  # type: ignore[assignment]
        self.pipeline.clear()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._ignores_input:
            return
        self._head_bytes += len(data)  # The end of a head, and each part of a body, reset this.
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserInvalidURLError:
            self._encode_url(bytes(data))
        except httptools.HttpParserError:
            self._refuse("The request is not valid HTTP.")
        if self._head_bytes:
            self._limit_head()
        if self._answering and not self._answering.has_whole_body:
            self._heard_at = time.monotonic()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_deadline = time.monotonic() + self._clients.client_timeout

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_deadline = math.inf

    # Called by `BufferedInput`

    def get_buffer(self) -> memoryview:
        if isinstance(self._direct, LargeStream):
            return self._direct.next_buffer(_SCRATCH)[: self._direct_bytes_left]
        return _SCRATCH if self._direct or self._is_in_body else _SCRATCH_FOR_HEAD

    def buffer_updated(self, size: int) -> None:
        if not isinstance(self._direct, LargeStream):
            self.data_received(_SCRATCH[:size])
            return
        self._heard_at = time.monotonic()
        self.on_body(self._direct.take_read(size, _SCRATCH))
        if not self._direct_bytes_left:
            self.on_message_complete()
            self._reset_parser()  # It has not seen these bytes, and still waits for them.

    # Called by the parser

    # Saves a call. `_give_to_uvicorn` makes it for the requests that need it.
    on_message_begin = None  # type: ignore[assignment]

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        value = value.rstrip(b" \t")
        self._headers[name] = self._headers[name] + b"," + value if name in self._headers else value

    def on_headers_complete(self) -> None:
        headers, parser = self._headers, self.parser
        self._headers = {}
        self._head_bytes = 0
        self._head_deadline = math.inf
        target = None
        stays_open = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        if stays_open and not self._answering and _NOT_DIRECT.isdisjoint(headers):
            target = self._app.direct_target(parser.get_method(), self._url)
        self._direct_bytes_left = int(headers.get(b"content-length", 0))
        if not (target and self._direct_bytes_left):
            self._give_to_uvicorn(headers)
            return

        if self._direct_bytes_left < LARGE:
            self._direct = DirectStream(self.transport, self.flow, self.server_state, self._outbox)
        else:
            self._direct = LargeStream(self.transport, self.flow, self.server_state, self._outbox)
            # From its first large body on, a connection chooses where its bytes are read to.
            if self.transport.get_protocol() is self:
                self.transport.set_protocol(BufferedInput(self))
        self._answering = self._direct
        self._next_direct.set_result(("POST", *target, headers, self._direct))
        if not self._direct_task:
            self._direct_task = spawn(self._answer_direct_requests())

    def on_body(self, body: Any) -> None:
        self._head_bytes = 0
        if self._direct:
            self._direct_bytes_left -= len(body)
            self._direct.add_body(body, is_last=not self._direct_bytes_left)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._url = b""
        if self._direct:
            self._direct = None
        else:
            self._headers = {}  # A chunked body may end with trailers.
            self._head_bytes = 0
            self._is_in_body = False
            super().on_message_complete()

    # Called by uvicorn

    def on_response_complete(self) -> None:
        """Like uvicorn's, with `drop_at` in place of a timer."""
        self._answering = None
        self._heard_at = time.monotonic()
        if self._closes_after_answer or (self._ignores_input and not self.pipeline):
            self._close()
        elif self.flow.read_paused:
            self._resume_reading()
        if self.pipeline and not self.transport.is_closing():
            self._start_asgi_task(*self.pipeline.pop())

    def shutdown(self) -> None:
        self._closes_after_answer = True
        if not (self._answering and self._answering.has_whole_body):
            self._close()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        if self._answering:  # It is pipelined behind a direct request, of which uvicorn knows nothing.
            self.pipeline.appendleft((cycle, app))
            return
        self._answering = AsgiStream(cycle, self._resume_reading)
        cycle.scope["state"]["stream"] = self._answering
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        """True makes uvicorn keep its hands off a request for an upgrade, which `_ignore_upgrade` takes."""
        return True

    # Helpers

    def _give_to_uvicorn(self, headers: dict[bytes, bytes]) -> None:
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise _TooManyPipelined
        HttpToolsProtocol.on_message_begin(self)
        self.url = self._url
        self.scope["state"].update(app=self._app, headers=headers)
        self.headers.extend(headers.items())
        self.expect_100_continue = headers.get(b"expect", b"").lower() == b"100-continue"
        super().on_headers_complete()
        if self.pipeline:
            self.flow.resume_reading()  # uvicorn has paused it, and would not see the client leave.
        self._is_in_body = not self.parser.should_upgrade()

    def _reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn has it.

    async def _answer_direct_requests(self) -> None:
        while not self.transport.is_closing():
            request = await self._next_direct
            self._next_direct = self.loop.create_future()
            self._outbox.requests_in_flight += 1
            await self._app.handle(*request)
            self._outbox.requests_in_flight -= 1
            if request[-1].must_close:
                self._closes_after_answer = True
            del request  # An idle connection holds nothing of its last request.
            self.on_response_complete()

    def _close(self) -> None:
        self._outbox.flush()
        self.transport.close()
        if self.scheme == "https" and (under_tls := self.transport.get_extra_info("socket")):
            # TLS would wait for the client's closing message, which an idle client does not send.
            with suppress(OSError), under_tls.dup() as duplicate:
                duplicate.shutdown(socket.SHUT_RD)

    def _resume_reading(self) -> None:
        """A large body pauses reading, and a connection that does not read cannot see its client leave."""
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _refuse(self, reason: str) -> None:
        """Take nothing more from this client. The whole requests that came before are still answered."""
        self._head_bytes = 0
        if self._answering and not self._is_in_body:
            self._ignores_input = True
        else:
            self._outbox.flush()
            self.send_400_response(reason)

    def _limit_head(self) -> None:
        """Bound the time and the size of a head that has begun to arrive."""
        if self._head_deadline == math.inf and not self._answering:
            self._head_deadline = time.monotonic() + self._clients.client_timeout
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self._refuse(f"The request's headers are larger than {_MAX_HEAD_BYTES:,} bytes.")

    def _encode_url(self, data: bytes) -> None:
        """Parse a request again with its URL percent-encoded. curl sends UTF-8 as it is."""
        request_line, end_of_line, rest = data.partition(b"\r\n")
        starts_here = self._head_bytes == len(data) and not self._answering
        if not starts_here or request_line.isascii():
            self._refuse("The request's URL is not valid.")
            return
        self._url = b""
        self._head_bytes = 0
        self._reset_parser()
        encoded = quote_from_bytes(request_line, string.punctuation + " ").encode()
        self.data_received(encoded + end_of_line + rest)

    def _ignore_upgrade(self, rest: bytes | memoryview) -> None:
        """Parse the request again as a plain one.

        Java's HTTP client and `curl --http2` offer to upgrade each connection, and the parser would skip the
        body of such a request.
        """
        headers = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(headers) == len(self.headers):  # CONNECT is an upgrade too.
            self._refuse("This server is not a proxy.")
            return
        request_line = b"%b %b HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self._reset_parser()
        self.data_received(b"".join([request_line, *headers, b"\r\n", rest]))
