"""One gRPC call on an HTTP/2 stream: its messages in, its messages out, and its status."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import quote

from google.protobuf.message import DecodeError
from httpunk.exceptions import HTTPunkError
from httpunk.h2.server import SendStream, ServerRequest
from httpunk.http import HeaderMap

from serving.api.admission import Limiter
from serving.api.decompression import ENCODINGS, Decompressor
from serving.api.request import MIN_PROGRESS_BYTES, HttpRequest, Stream
from serving.concurrency import compute, spawn
from serving.errors import ModelbayError
from settings.server import ServerSettings

Message = Any
"""A protobuf message. Their classes are made at run time, and have no types."""

_LOST = (HTTPunkError, OSError)
_PREFIX_BYTES = 5  # Whether the message is compressed, and its length.
_WRITE_BYTES = 256 << 10
_DEADLINE_EXCEEDED = 4
_NO_BODY = Stream()
_HEAD = HeaderMap([("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip")])
_OK = HeaderMap([("grpc-status", "0")])
_MAX_DETAIL_BYTES = 2000  # Clients take 8 KiB of trailers, and percent-encoding may triple the text.


class Call:
    """Owned by the task that answers it, on the event loop.

    Each message that it brings belongs to an `HttpRequest`, so the routes' rules and limits hold for it.
    """

    def __init__(self, request: ServerRequest, settings: ServerSettings, limiter: Limiter) -> None:
        self._request = request
        self._settings = settings
        self._limiter = limiter
        self._headers = dict(request.headers.raw_items())
        self._headers[b"host"] = (request.authority or "").encode()
        self._chunks: Any = request.aiter_bytes()
        self._unread = memoryview(b"")
        self._replies: SendStream | None = None
        self._answering: Any = asyncio.current_task()
        self._watching: asyncio.Task[None] | None = None
        self._reading_since = math.inf
        self._writing_since = math.inf

    def new_request(self) -> HttpRequest:
        path = self._request.path or ""
        return HttpRequest("gRPC", path, b"", self._headers, _NO_BODY, self._settings, self._limiter)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        await self._chunks.aclose()  # Or the loop would start a task for that.

    def watch(self) -> None:
        """From now on, cancel the answering task if the client cancels, leaves or stalls."""
        self._watching = spawn(self._watch())

    async def _watch(self) -> None:
        timeout = self._settings.client_timeout
        while not await self._is_reset_within(min(1.0, timeout / 4)):
            now = time.monotonic()
            if now - self._writing_since > timeout:
                await self._request.reset()
                break
            if now - self._reading_since > timeout:
                details = f"the message stalled for {timeout:g} s (client_timeout); send it again"
                await self.fail(_DEADLINE_EXCEEDED, details, "")
                break
        self._answering.cancel()

    async def _is_reset_within(self, seconds: float) -> bool:
        with suppress(*_LOST):
            try:
                async with asyncio.timeout(seconds):
                    await self._request.reset_received()
            except TimeoutError:
                return False
        return True

    def _give_up(self) -> NoReturn:
        """The client has cancelled or left. End whichever task is at work, and the call's own."""
        self._answering.cancel()
        raise asyncio.CancelledError

    # Messages in

    async def has_message(self) -> bool:
        """Wait until there is more to read, or the client has sent its last."""
        try:
            while not self._unread:
                self._unread = memoryview(await anext(self._chunks))
        except StopAsyncIteration:
            return False
        except _LOST:
            self._give_up()
        return True

    async def read(self, http: HttpRequest) -> bytes:
        """The next message. It is charged to the request as it comes."""
        self._reading_since = time.monotonic()
        try:
            prefix = await self._take(http, _PREFIX_BYTES)
            size = int.from_bytes(prefix[1:])
            self._check_size(size)
            content = await self._take(http, size)
        finally:
            self._reading_since = math.inf
        return await self._decompressed(http, content) if prefix[0] else content

    async def _take(self, http: HttpRequest, size: int) -> bytes:
        taken = bytearray()
        progress_goal = MIN_PROGRESS_BYTES
        while len(taken) < size:
            if not (self._unread or await self.has_message()):
                raise ModelbayError("invalid_input", "the call has ended before its message did")
            part = self._unread[: size - len(taken)]
            self._unread = self._unread[len(part) :]
            http.permit().charge(len(part))
            taken += part
            if len(taken) >= progress_goal:
                progress_goal = len(taken) + MIN_PROGRESS_BYTES
                self._reading_since = time.monotonic()
        return bytes(taken)

    async def _decompressed(self, http: HttpRequest, content: bytes) -> bytes:
        encoding = http.header(b"grpc-encoding") or "identity"
        if encoding not in ENCODINGS:
            message = f"a message is compressed as {encoding[:50]!r}; use gzip, deflate, or none"
            raise ModelbayError("invalid_input", message, status=501)
        decompressor = Decompressor(encoding)
        decompressor.feed(content)
        plain = bytearray()
        while decompressor.has_input:
            part = decompressor.read()
            self._check_size(len(plain) + len(part))
            http.permit().charge(len(part))
            plain += part
            await asyncio.sleep(0)  # Few bytes may make many, so let other requests run.
        decompressor.check_complete()
        return bytes(plain)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_size):
            message = f"the message is larger than max_body_size ({limit:,} bytes); send less, or raise that"
            raise ModelbayError("too_large", message)

    # Messages out

    async def write(self, message: Message) -> None:
        """One task at a time may write. A client that reads nothing for `client_timeout` loses its call."""
        content = message.SerializeToString()
        framed = b"\0" + len(content).to_bytes(4) + content
        try:
            self._replies = self._replies or await self._request.send_response(200, headers=_HEAD)
            for start in range(0, len(framed), _WRITE_BYTES):
                self._writing_since = time.monotonic()
                await self._replies.send_data(framed[start : start + _WRITE_BYTES])
        except _LOST:
            self._give_up()
        self._writing_since = math.inf

    async def finish(self) -> None:
        await self._end(_OK)

    async def fail(self, status: int, details: str, request_id: str) -> None:
        details = details.encode()[:_MAX_DETAIL_BYTES].decode(errors="ignore")
        trailers = [
            ("grpc-status", str(status)),
            ("grpc-message", quote(details)),
            ("x-request-id", request_id),
        ]
        await self._end(HeaderMap(trailers))

    async def _end(self, trailers: HeaderMap) -> None:
        with suppress(*_LOST):
            if self._replies:
                await self._replies.send_trailers(trailers)
            else:
                only_head = HeaderMap(_HEAD.items() + trailers.items())
                await self._request.send_response(200, headers=only_head, end_stream=True)


async def parse(kind: Any, content: bytes) -> Message:
    try:
        return await compute(len(content), kind.FromString, content)
    except DecodeError:
        raise ModelbayError("invalid_input", f"the message is not a valid {kind.__name__}") from None
