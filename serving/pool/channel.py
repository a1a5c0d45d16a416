"""The server's end of the socket to one worker. `serving.worker.protocol` describes the messages."""

import asyncio
import itertools
import math
import mmap
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from serving.worker.chunks import Buffer
from serving.worker.protocol import PREFIX_BYTES, SOCKET_BUFFER_BYTES, hang_up

T = TypeVar("T")

_MAX_FRAME_BYTES = 1 << 27  # Less than any four characters of text give as a length.
_READ_BYTES = 1 << 16
_MAX_BUFFERS_PER_SEND = 512
_NO_TIMEOUT = math.inf  # As the time of the last activity.


class UnreadError(EOFError):
    """The worker has gone without reading all that it was sent, so that cannot have killed it."""


class ProtocolError(Exception):
    """The worker has sent something that the protocol does not allow. The channel is of no more use."""


class Channel:
    """Owned by a replica, on the event loop. Sending never waits, and one task at a time may receive.

    Receiving raises EOFError once the worker is gone, TimeoutError when it is silent for too long, and
    ProtocolError for a frame that is not the expected message. It uses the socket directly, not an asyncio
    stream, so that large inputs and outputs are not copied.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._unsent: deque[Buffer] = deque()
        self._send_failed = False
        self._is_reading = False
        self._is_writing = False
        self._waiter: asyncio.Future[None] | None = None
        self._timeout = 0.0
        self._last_activity = _NO_TIMEOUT
        self._timer: asyncio.TimerHandle | None = None

    def set_timeout(self, seconds: float) -> None:
        """From now on, allow the worker to be silent for this long."""
        self._last_activity = time.monotonic()
        if seconds != self._timeout:
            self._timeout = seconds
            self._cancel_timer()
        if not self._timer:
            self._start_timer()

    def pause_timeout(self) -> None:
        """Allow any silence until `set_timeout`. Cheaper than cancelling the timer after each batch."""
        self._last_activity = _NO_TIMEOUT

    def send(self, parts: Sequence[Buffer]) -> None:
        if len(parts) == 1 and not self._is_writing:  # Nearly always, one call takes it all.
            try:
                sent = self._socket.send(parts[0])
            except OSError:  # `_write` deals with that.
                sent = 0
            if sent == len(parts[0]):
                return
            parts = [parts[0][sent:]]
        self._unsent.extend(parts)
        if not self._is_writing:
            self._write()

    async def receive(self, kind: type[T]) -> T:
        while len(self._received) < PREFIX_BYTES:
            await self._readable()
            self._received += self._scratch[: self._read_into(self._scratch)]
        end = PREFIX_BYTES + int.from_bytes(self._received[:PREFIX_BYTES])
        if end > _MAX_FRAME_BYTES:
            raise ProtocolError("bytes that are not a frame")
        while len(self._received) < end:
            await self._readable()
            self._received += self._scratch[: self._read_into(self._scratch)]

        content = self._received[PREFIX_BYTES:end]
        del self._received[:end]
        try:
            return msgspec.msgpack.decode(content, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ProtocolError(f"an invalid {kind.__name__} message ({error})") from None

    async def receive_attachment(self, size: int) -> memoryview:
        """Read the bytes that follow a frame, straight into their final buffer."""
        # Zeroing a large bytearray would hold up the loop. A mapping gets its pages as they are filled.
        content = memoryview(
            bytearray(size) if size <= SOCKET_BUFFER_BYTES else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        )
        filled = min(size, len(self._received))
        content[:filled] = self._received[:filled]
        del self._received[:filled]
        while filled < size:
            await self._readable()
            filled += self._read_into(content[filled:])
        return content

    async def skip_attachment(self, size: int) -> None:
        for start in range(0, size, SOCKET_BUFFER_BYTES):
            await self.receive_attachment(min(SOCKET_BUFFER_BYTES, size - start))

    def hang_up(self) -> None:
        """Make the worker exit, and the receiving task get EOFError."""
        hang_up(self._socket)

    def detach(self) -> None:
        """Take the socket off the loop, so that its process may close it."""
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._cancel_timer()
        self._unsent.clear()

    def _write(self) -> None:
        try:
            while self._unsent:
                self._drop_sent(self._socket.sendmsg(itertools.islice(self._unsent, _MAX_BUFFERS_PER_SEND)))
        except BlockingIOError:
            pass
        except OSError:  # The receiving task is about to find the worker gone.
            self._send_failed = True
            self._unsent.clear()

        if self._unsent and not self._is_writing:
            self._loop.add_writer(self._socket, self._on_writable)
        elif self._is_writing and not self._unsent:
            self._loop.remove_writer(self._socket)
        self._is_writing = bool(self._unsent)

    def _drop_sent(self, count: int) -> None:
        while self._unsent and len(self._unsent[0]) <= count:
            count -= len(self._unsent.popleft())
        if count:
            self._unsent[0] = memoryview(self._unsent[0])[count:]

    def _on_writable(self) -> None:
        self._note_activity()
        self._write()

    def _read_into(self, buffer: memoryview) -> int:
        try:
            count = self._socket.recv_into(buffer)
        except BlockingIOError:  # The timer woke the task.
            if time.monotonic() >= self._last_activity + self._timeout:
                raise TimeoutError from None
            return 0
        except ConnectionError:
            raise UnreadError from None
        if not count:
            raise UnreadError if self._send_failed else EOFError
        self._note_activity()
        return count

    def _note_activity(self) -> None:
        if self._last_activity != _NO_TIMEOUT:
            self._last_activity = time.monotonic()

    def _readable(self) -> asyncio.Future[None]:
        if not self._is_reading:
            self._is_reading = True
            self._loop.add_reader(self._socket, self._on_readable)
        if not self._timer:
            self._start_timer()
        self._waiter = self._loop.create_future()
        return self._waiter

    def _on_readable(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        else:  # The task is busy elsewhere, and the loop would keep calling.
            self._is_reading = False
            self._loop.remove_reader(self._socket)

    def _start_timer(self) -> None:
        if self._last_activity != _NO_TIMEOUT:
            delay = self._last_activity + self._timeout - time.monotonic()
            self._timer = self._loop.call_later(max(delay, 0.001), self._on_timer)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _on_timer(self) -> None:
        self._timer = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
