"""One gRPC call on an HTTP/2 stream: its messages in, its messages out, and its status."""

import asyncio
import re
from typing import Any
from urllib.parse import quote

from google.protobuf.message import DecodeError
from httpunk.http import HeaderMap

from serving.api.admission import Limiter
from serving.api.decompression import ENCODINGS, Decompressor
from serving.api.grpc.http2 import Http2Stream
from serving.api.request import HttpRequest, Stream
from serving.errors import ModelbayError
from settings.server import ServerSettings

Message = Any
"""A protobuf message. Their classes are made at run time, and have no types."""

_PREFIX_BYTES = 5  # Whether the message is compressed, and its length.
_HEAD = HeaderMap([("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip")])
_OK = HeaderMap([("grpc-status", "0")])
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_UNIT_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_DEADLINE_GRACE = 0.25  # So that the client's own timer comes first, and it reports DEADLINE_EXCEEDED.
_MAX_DETAIL_BYTES = 2000  # Clients take 8 KiB of trailers, and percent-encoding may triple the text.


class Call(Stream):
    """Owned by the task that answers it, on the event loop.

    Each message that it brings is the body of an `HttpRequest`, so the routes' rules and limits hold for it.
    """

    __slots__ = ("_has_replied", "_headers", "_limiter", "_settings", "_stream", "_unread")

    def __init__(self, stream: Http2Stream, settings: ServerSettings, limiter: Limiter) -> None:
        self._stream = stream
        self._settings = settings
        self._limiter = limiter
        self._headers = dict(stream.head.headers.raw_items())
        self._headers[b"host"] = (stream.head.authority or "").encode()
        self._unread = bytearray()
        self._has_replied = False

    def new_request(self) -> HttpRequest:
        path = self._stream.head.path or ""
        return HttpRequest("gRPC", path, b"", self._headers, self, self._settings, self._limiter)

    def cancel_at_deadline(self, timeout: bytes) -> asyncio.TimerHandle | None:
        """Apply a `grpc-timeout`. A client resets its own call by then, but not if it hangs or is cut off."""
        found = _TIMEOUT.fullmatch(timeout)
        if not found:
            return None
        seconds = int(found[1]) * _UNIT_SECONDS[found[2]] + _DEADLINE_GRACE
        return asyncio.get_running_loop().call_later(seconds, self._stream.task.cancel)

    # Messages in

    @property
    def has_whole_body(self) -> bool:  # type: ignore[override]
        return self._stream.has_ended

    async def receive(self) -> tuple[bytes, bool]:
        if chunk := await self._stream.receive():
            return chunk, False
        raise EOFError

    async def has_message(self) -> bool:
        """Wait, however long, until a message begins or the client has sent its last."""
        if not self._unread:
            self._unread += await self._stream.receive()
        return bool(self._unread)

    async def read(self, http: HttpRequest, kind: Any) -> Message:
        """The next message, which is of this class. It is charged to the request as it comes."""
        unread, permit = self._unread, http.permit()
        if not unread:  # Or a stream of small messages would be taken faster than it is read.
            unread += self._stream.take()  # Most messages have arrived whole.
        while len(unread) < _PREFIX_BYTES:
            unread += await http.next_chunk()
        size = int.from_bytes(unread[1:_PREFIX_BYTES])
        self._check_size(size)
        end = _PREFIX_BYTES + size
        permit.charge(min(len(unread), end))
        while (missing := end - len(unread)) > 0:
            if chunk := self._stream.take():  # It spares a timer for each frame.
                http.body_bytes += len(chunk)
            else:
                chunk = await http.next_chunk()
            permit.charge(min(len(chunk), missing))
            unread += chunk

        self._unread = unread[end:]
        content = memoryview(unread)[_PREFIX_BYTES:end]
        if unread[0]:
            content = await self._decompressed(http, content)
        try:
            return kind.FromString(content)  # It holds the GIL, so a thread would not help.
        except DecodeError:
            raise ModelbayError("invalid_input", f"the message is not a valid {kind.__name__}") from None

    async def _decompressed(self, http: HttpRequest, content: memoryview) -> memoryview:
        encoding = http.header(b"grpc-encoding") or "identity"
        if encoding not in ENCODINGS:
            message = f"a message is compressed as {encoding[:50]!r}; use gzip, deflate, or none"
            raise ModelbayError("invalid_input", message, status=501)
        decompressor = Decompressor(encoding)
        decompressor.feed(bytes(content))
        plain = bytearray()
        while decompressor.has_input:
            part = decompressor.read()
            self._check_size(len(plain) + len(part))
            http.permit().charge(len(part))
            plain += part
            await asyncio.sleep(0)  # Few bytes may make many, so let other requests run.
        decompressor.check_complete()
        return memoryview(plain)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_size):
            message = f"the message is larger than max_body_size ({limit:,} bytes); send less, or raise that"
            raise ModelbayError("too_large", message)

    # Messages out

    async def write(self, message: Message) -> None:
        """One task at a time may write."""
        content = message.SerializeToString()
        if not self._has_replied:
            self._has_replied = True
            self._stream.send_head(200, _HEAD)
        await self._stream.send(b"\0" + len(content).to_bytes(4) + content, self._settings.client_timeout)

    def finish(self, trailers: HeaderMap = _OK) -> None:
        if self._has_replied:
            self._stream.send_trailers(trailers)
        else:
            self._stream.send_head(200, HeaderMap(_HEAD.items() + trailers.items()), is_last=True)

    def fail(self, status: int, details: str, request_id: str) -> None:
        details = details.encode()[:_MAX_DETAIL_BYTES].decode(errors="ignore")
        trailers = [
            ("grpc-status", str(status)),
            ("grpc-message", quote(details)),
            ("x-request-id", request_id),
        ]
        self.finish(HeaderMap(trailers))
