"""Connect httpunk's HTTP/2 state machine, a port of hyper's, to a socket on the event loop.

The library parses, keeps the windows and refuses floods. Its own asyncio driver is left out, because its
queues and tasks cost more than a small model does. That leans on its internals, so setup.cfg pins it.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from httpunk import _httpunk as h2
from httpunk.http import HeaderMap

_LIMITS: dict[str, Any] = {
    "max_concurrent_streams": 1000,  # A client holds further ones back.
    "initial_window_size": 1 << 20,
    "connection_window": 8 << 20,
    "data_frame_budget": 32 << 20,  # It is no flood if a stream sends small messages far ahead.
    # The default. The library refuses a larger frame that comes in one read with the ack of this setting.
    "max_frame_size": 16 << 10,
    "max_header_list_size": 64 << 10,
    "max_send_buf_size": 256 << 10,
    "max_local_error_reset_streams": 1024,
    "auto_date_header": False,
}
_CANCEL = int(h2.H2Reason.CANCEL)
_WRITE_BYTES = 256 << 10


class Http2Stream:
    """One request and its response, on the event loop. Its task is cancelled if its client cancels or leaves.

    One task at a time may receive, and one may send.
    """

    __slots__ = ("_chunks", "_connection", "_readable", "_writable", "has_ended", "head", "id", "task")

    id: int
    head: h2.H2FrameHeaders
    task: asyncio.Task[None]

    def __init__(self, connection: "Http2Connection") -> None:
        self.has_ended = False
        """Whether the client has sent its last byte, read or not."""
        self._connection = connection
        self._chunks: deque[tuple[bytes, bool]] = deque()
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None

    async def receive(self) -> bytes:
        """The next bytes of the request. Empty at its end."""
        while not self._chunks:
            if self.has_ended:
                return b""
            self._readable = asyncio.get_running_loop().create_future()
            await self._readable
        return self.take()

    def take(self) -> bytes:
        """The next bytes of the request. Empty if none have arrived."""
        if not self._chunks:
            return b""
        chunk, is_budgeted = self._chunks.popleft()
        state = self._connection.state
        if is_budgeted:
            state.release_data_frame(self.id, len(chunk))
        if flags := state.release_capacity(self.id, len(chunk)):
            self._connection.follow(flags)
        return chunk

    def send_head(self, status: int, headers: HeaderMap, *, is_last: bool = False) -> None:
        self._check(self._connection.state.send_response_head(self.id, status, headers, is_last))

    async def send(self, content: bytes, timeout: float) -> None:
        """Wait while the client reads slowly. One that reads nothing within `timeout` loses the stream."""
        state, sent = self._connection.state, 0
        while not (verdict := self._check(state.send_data(self.id, content, sent, False))).done:
            sent += verdict.sent
            if not verdict.sent:
                self._writable = asyncio.get_running_loop().create_future()
                began = time.monotonic()
                await asyncio.wait([self._writable], timeout=timeout)
                if not (self._writable.done() or self._connection.has_held_up(self.id, since=began)):
                    self.reset()

    def send_trailers(self, trailers: HeaderMap) -> None:
        self._check(self._connection.state.send_trailers(self.id, trailers))

    def reset(self) -> None:
        """Break the stream off, unless its response is complete."""
        self._connection.follow(self._connection.state.reset_stream(self.id, _CANCEL).flags)

    def _check(self, verdict: h2.H2SendVerdict) -> h2.H2SendVerdict:
        self._connection.follow(verdict.flags)
        if verdict.stopped:
            self.task.cancel()
            raise asyncio.CancelledError  # The sender may be another task.
        return verdict

    # Called by the connection

    def add(self, chunk: bytes | None, *, is_budgeted: bool = False, is_last: bool) -> None:
        if chunk:
            self._chunks.append((chunk, is_budgeted))
        self.has_ended = is_last
        if self._readable and not self._readable.done():
            self._readable.set_result(None)

    def wake_sender(self) -> None:
        if self._writable and not self._writable.done():
            self._writable.set_result(None)


class Http2Connection(asyncio.Protocol):
    """One client's connection, on the event loop. It runs `answer` for each stream, in a task of its own."""

    transport: asyncio.Transport

    def __init__(self, answer: Callable[[Http2Stream], Coroutine[Any, Any, None]]) -> None:
        self.state = h2.H2Streams("server", **_LIMITS)
        self.streams: dict[asyncio.Task[None], Http2Stream] = {}
        """Those that are being answered."""
        self._answer = answer
        self._loop = asyncio.get_running_loop()
        self._flush_is_due = False
        self._unsent = memoryview(b"")
        """What is left of the bytes that were last taken from the state machine."""
        self._is_write_paused = False
        self._resumed_at = 0.0
        self._window_opened_at = 0.0

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent or self.state.has_pending() or self.transport.get_write_buffer_size())

    def has_held_up(self, id: int, *, since: float) -> bool:
        """Whether a stream has only been waiting for its turn, while the client read what was ahead of it."""
        if self._is_write_paused or self._resumed_at > since:
            return True
        return self._window_opened_at > since and bool(self.state.stream_send_window(id))

    def go_away(self) -> None:
        """Ask the client to start no more streams, and close once the others are through."""
        self.follow(self.state.begin_graceful_shutdown())

    def follow(self, flags: int) -> None:
        """Do what a step of the state machine has asked for."""
        if flags & h2.H2_FLAG_WAKE and not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)  # So that a head, its data and its trailers make one write.
        if flags == h2.H2_FLAG_WAKE:  # Nearly always.
            return
        if flags & h2.H2_FLAG_CAPACITY and (stream := self.state.next_capacity_wake()):
            _wake_senders([stream])
        if flags & (h2.H2_FLAG_CONN_DONE | h2.H2_FLAG_STOP_ACCEPTING):
            self._loop.call_soon(self._close)

    # Called by the loop

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.state.begin()
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.state.fail()
        for task in self.streams:
            task.cancel()

    def data_received(self, data: bytes) -> None:
        if self._is_write_paused:
            self.transport.pause_reading()  # Or answers to its pings would pile up.
        try:
            for frame in self.state.receive(data):
                try:
                    self._on_frame(frame)
                except h2.H2StreamError as error:
                    id, reason, initiator = error.args
                    if initiator != "remote":
                        self._on_stream_error(id, reason)
            if flags := self.state.maybe_goaway_reply():
                self.follow(flags)
        except h2.H2Error as error:
            reason = next((code for code in error.args if isinstance(code, int)), h2.H2Reason.PROTOCOL_ERROR)
            self.state.send_goaway(int(reason))
            self._close()

    def pause_writing(self) -> None:
        self._is_write_paused = True

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self._resumed_at = time.monotonic()
        if not self._unsent:
            self.transport.resume_reading()
        self.follow(h2.H2_FLAG_WAKE)

    # Helpers

    def _on_frame(self, frame: object) -> None:
        state = self.state
        stream: Any
        match frame:
            case h2.H2FrameHeaders():
                self._on_headers(frame)
            case h2.H2FrameData():
                data = state.recv_data(frame)
                if isinstance(data.handle, Http2Stream):
                    data.handle.add(data.payload, is_budgeted=data.budgeted, is_last=data.eof)
                if data.flags:
                    self.follow(data.flags)
            case h2.H2FrameWindowUpdate():
                if not frame.stream_id:
                    self._window_opened_at = time.monotonic()
                _wake_senders(state.recv_window_update(frame))
            case h2.H2FramePing():
                self.follow(state.recv_ping(frame))
            case h2.H2FrameSettings():
                _, streams, flags = state.recv_settings(frame)
                _wake_senders(streams)
                self.follow(flags)
            case h2.H2FrameRstStream() if reset := state.recv_reset(frame):
                stream, _, _, flags = reset
                stream.task.cancel()
                self.follow(flags)
            case h2.H2FrameGoAway():
                _, flags = state.recv_go_away(frame)  # It drops only streams that a server has begun.
                self.follow(flags)
            case h2.H2FrameStreamError():
                self._on_stream_error(frame.stream_id, frame.error_code)

    def _on_headers(self, frame: h2.H2FrameHeaders) -> None:
        stream = Http2Stream(self)
        verdict = self.state.recv_headers(frame, stream)
        if verdict.kind == h2.H2_HEADERS_OPENED:
            stream.id = verdict.stream_id
            stream.head = frame
            stream.has_ended = verdict.eof
            self.state.accepted(stream.id)
            stream.task = self._loop.create_task(self._answer(stream))
            stream.task.add_done_callback(self._on_answered)
            self.streams[stream.task] = stream
        elif verdict.kind == h2.H2_HEADERS_TRAILERS and isinstance(verdict.handle, Http2Stream):
            verdict.handle.add(None, is_last=True)
        if verdict.flags:
            self.follow(verdict.flags)

    def _on_stream_error(self, id: int, reason: int) -> None:
        verdict = self.state.reset_on_error(id, reason)
        if isinstance(verdict.handle, Http2Stream):
            verdict.handle.task.cancel()
        self.follow(verdict.flags)

    def _on_answered(self, task: asyncio.Task[None]) -> None:
        stream = self.streams.pop(task)
        if task.cancelled():
            stream.reset()

    def _flush(self) -> None:
        self._flush_is_due = False
        if self._is_write_paused or self.transport.is_closing():
            return
        if self._unsent:
            self._write_slice()
            return
        content = self._take_pending()
        if len(content) > _WRITE_BYTES:
            self._unsent = memoryview(content)
            self._write_slice()
            return
        self.transport.write(content)
        _wake_senders(self.state.credit_written())

    def _write_slice(self) -> None:
        """Much is written in parts, so that a slow reader shows its progress by resuming the writing."""
        self.transport.write(self._unsent[:_WRITE_BYTES])
        self._unsent = self._unsent[_WRITE_BYTES:]
        if not self._unsent:
            self._unsent = memoryview(b"")  # An empty slice would keep the whole.
            self.transport.resume_reading()
            _wake_senders(self.state.credit_written())
        self.follow(h2.H2_FLAG_WAKE)

    def _take_pending(self) -> bytes:
        pending, _ = self.state.take_pending()
        with pending:
            return bytes(pending)

    def _close(self) -> None:
        if not self.transport.is_closing():
            self.transport.writelines([self._unsent, self._take_pending()])
            self._unsent = memoryview(b"")
            self.transport.close()


def _wake_senders(streams: Iterable[Any]) -> None:
    for stream in streams:
        stream.wake_sender()
