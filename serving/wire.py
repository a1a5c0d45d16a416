"""The channel between the server and one worker: length-prefixed msgpack frames on a socket.

The server sends an `Assignment` and gets `Report`s until the model runs. Each `Batch` after that is
answered by `Outcomes` until every call has one. A model that streams instead takes one step for each `Batch`,
and answers with one `Outcomes`.
"""

import socket
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec

from backends.messages import Call, Description, Outcome, Tuning

T = TypeVar("T")
WorkerState = Literal["Loading", "Preheating", "Running", "Exited", "Error"]

_PREFIX = 4


class Report(msgspec.Struct):
    state: WorkerState
    reason: str = ""
    description: Description | None = None


class Batch(msgspec.Struct, array_like=True):
    calls: list[Call]
    tuning: Tuning | None
    """The distro for these calls and later ones; None if it is unchanged."""
    cancelled: list[int]


class Outcomes(msgspec.Struct, array_like=True):
    outcomes: list[Outcome]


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

    def interrupt(self) -> None:
        """End the conversation. Safe while another thread sends or receives."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()
