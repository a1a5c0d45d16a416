"""The channel between the server and one worker: length-prefixed msgpack frames on a socket.

Both say `Hello`. Then the server sends an `Assignment`, and gets `Report`s until the model runs. Each `Batch`
after that is answered by `Outcomes` until every call has one. A model that streams instead takes one step for
each `Batch`, and answers with one `Outcomes`.
"""

import select
import socket
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec

from backends.messages import Assignment, Call, Description, Item, Outcome, Placed, Tuning

T = TypeVar("T")
WorkerState = Literal["Loading", "Preheating", "Running", "Exited", "Error"]

_PREFIX = 4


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


class Outcomes(msgspec.Struct, array_like=True):
    outcomes: list[Outcome]


class Hello(msgspec.Struct):
    """The fields of every other message. A side that lacked one would drop it unnoticed."""

    fields: list[tuple[str, ...]]


_MESSAGES = (Assignment, Tuning, Report, Placed, Description, Batch, Call, Item, Outcomes, Outcome)
HELLO = Hello([each.__struct_fields__ for each in _MESSAGES])


class Channel:
    """Raises EOFError once the other side is gone, and TimeoutError when it is silent for too long."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader = connection.makefile("rb", buffering=1 << 16)

    def limit_wait(self, seconds: float) -> None:
        self._socket.settimeout(max(seconds, 0.001))

    def send(self, message: Any) -> None:
        frame = bytearray(_PREFIX)
        msgspec.msgpack.Encoder().encode_into(message, frame, _PREFIX)
        frame[:_PREFIX] = (len(frame) - _PREFIX).to_bytes(_PREFIX)
        try:
            self._socket.sendall(frame)
        except ConnectionError:
            raise EOFError from None

    def receive(self, kind: type[T]) -> T:
        try:
            size = int.from_bytes(self._reader.read(_PREFIX))
            return msgspec.msgpack.decode(self._reader.read(size), type=kind)
        except (ConnectionError, msgspec.DecodeError):
            raise EOFError from None

    def stays_silent(self, seconds: float) -> bool:
        """For the worker, to which messages come one at a time."""
        poll = select.poll()  # The descriptor's number comes from the server, and may be too high for select.
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(1000 * seconds)

    def interrupt(self) -> None:
        """End the conversation. Safe while another thread sends or receives."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()
