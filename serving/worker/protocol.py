"""The channel between the server and one worker: length-prefixed msgpack frames on a socket.

Both say `Hello`. Then the server sends an `Assignment`, and gets `Report`s until the model runs. Each `Batch`
after that is answered by `Outcomes` until every call has one. A model that streams instead takes one step for
each `Batch`, and answers with one `Outcomes`.
"""

import io
import select
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from backends.messages import (
    Assignment,
    Call,
    Description,
    Item,
    MediaLimits,
    Outcome,
    Placed,
    Tensor,
    Tuning,
)

T = TypeVar("T")
WorkerState = Literal["Loading", "Preheating", "Running", "Exited", "Error"]

_PREFIX = 4
_LARGE = 1 << 16
_HUGE = 1 << 27  # Less than any four characters of text give as a length.
_SOCKET_BUFFER = 4 << 20  # The system may grant less.


class Report(msgspec.Struct):
    state: WorkerState
    reason: str = ""
    placed: Placed | None = None
    description: Description | None = None


class Batch(msgspec.Struct, array_like=True):
    calls: list[Call]
    tuning: Tuning | None
    """The distro for these calls and later ones; None if it is unchanged."""
    cancelled: list[int]
    attached: dict[int, int] = {}
    """For the channel: the sizes of the contents that follow the frame, by their calls' places."""


class Outcomes(msgspec.Struct, array_like=True):
    outcomes: list[Outcome]


class Hello(msgspec.Struct):
    """The fields of every other message. A side that lacked one would drop it unnoticed."""

    fields: list[tuple[str, ...]]


_MESSAGES = (
    Assignment,
    MediaLimits,
    Tuning,
    Report,
    Placed,
    Description,
    Batch,
    Call,
    Item,
    Tensor,
    Outcomes,
    Outcome,
)
HELLO = Hello([each.__struct_fields__ for each in _MESSAGES])


class Unheard(EOFError):
    """The other side has gone without reading all that it was sent."""


class ProtocolError(Exception):
    """The other side has sent something that the protocol does not allow. The channel is of no more use."""


class Channel:
    """Raises EOFError once the other side is gone, TimeoutError when it is silent for too long, and
    ProtocolError for a frame that is not the message expected.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self.socket, self._limit = connection, 0.0
        self._reader = io.BufferedReader(io.FileIO(connection.fileno(), closefd=False), 1 << 16)
        self._encoder = msgspec.msgpack.Encoder()

    def limit_wait(self, seconds: float) -> None:
        """By the kernel's timeouts. Python's own would add a poll to each send and receive."""
        if seconds != self._limit:
            self._limit, microseconds = seconds, max(1000, int(1e6 * seconds))
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self.socket.setsockopt(
                    socket.SOL_SOCKET, option, struct.pack("ll", *divmod(microseconds, 10**6))
                )

    def send(self, message: Any, attached: Sequence[bytes] = ()) -> None:
        frame = bytearray(_PREFIX)
        self._encoder.encode_into(message, frame, _PREFIX)
        frame[:_PREFIX] = (len(frame) - _PREFIX).to_bytes(_PREFIX)
        try:
            self.socket.sendall(frame)
            for content in attached:
                self.socket.sendall(content)
        except ConnectionError:
            raise Unheard from None
        except BlockingIOError:
            raise TimeoutError from None

    def receive(self, kind: type[T]) -> T:
        size = int.from_bytes(self._read(_PREFIX))
        if size > _HUGE:
            self._check_start_of_frame()
        try:
            return msgspec.msgpack.decode(self._read(size), type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ProtocolError(f"an invalid {kind.__name__} message ({error})") from None

    def send_batch(self, batch: Batch) -> None:
        """Large items follow the frame as they are, which saves a copy on each side."""
        attached = []
        for place, call in enumerate(batch.calls):
            if len(call.item.content) > _LARGE:
                attached.append(call.item.content)
                batch.attached[place] = len(call.item.content)
                batch.calls[place] = replace(call, item=replace(call.item, content=b""))
        self.send(batch, attached)

    def receive_batch(self) -> Batch:
        batch = self.receive(Batch)
        for place, size in batch.attached.items():
            call = batch.calls[place]
            batch.calls[place] = replace(call, item=replace(call.item, content=self._read(size)))
        return batch

    def _check_start_of_frame(self) -> None:
        """Stray text reads as a huge length, and waiting for that many bytes would look like a hang."""
        try:
            start = self._reader.peek(1)
        except ConnectionError:
            raise Unheard from None
        if start and start[0] < 0x80:  # In msgpack that is a number, and a message is a map or an array.
            raise ProtocolError("bytes that are not a frame")

    def _read(self, size: int) -> bytes:
        try:
            content = self._reader.read(size)
            if content is None or len(content) < size:  # The other side has gone, or has stopped.
                with suppress(BlockingIOError):
                    if not self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                        raise EOFError
                raise TimeoutError
        except ConnectionError:
            raise Unheard from None
        return content

    def stays_silent(self, seconds: float) -> bool:
        """For the worker, to which messages come one at a time."""
        poll = select.poll()  # The descriptor's number comes from the server, and may be too high for select.
        poll.register(self.socket, select.POLLIN)
        return not poll.poll(1000 * seconds)

    def interrupt(self) -> None:
        """End the conversation. Safe while another thread sends or receives."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
