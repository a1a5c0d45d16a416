"""The messages between the server and one worker, and the worker's end of the socket that carries them.

A message is a frame: a 4-byte length, then msgpack. Large inputs and outputs follow their frame unchanged, as
attachments, which saves a copy on each side. Large inputs for a local worker go in a `shared_buffer`.

Both sides say `Hello`. Then the server sends an `Assignment`, and gets `Report`s until the model runs. Each
`Batch` after that is answered by `Outcomes` until every call has one.

A model that streams takes steps by itself while it has calls, and sends one `Outcomes` for each step. The
server may send a `Batch` at any time, to add or cancel calls, but only once the last one is acknowledged.
"""

import io
import select
import socket
import threading
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from backends.messages import (
    Assignment,
    BundleEnvironment,
    Call,
    Description,
    Distro,
    Envelope,
    Item,
    Lock,
    MediaLimits,
    Outcome,
    Placed,
    ProtocolHints,
    ReplyHead,
    Tensor,
)
from serving.worker import shared_buffer
from serving.worker.chunks import Buffer, Chunks, parts_of
from serving.worker.shared_buffer import Lease, SharedBuffer

T = TypeVar("T")
WorkerState = Literal["Loading", "Preheating", "Running", "Exited", "Error"]

PREFIX_BYTES = 4
SOCKET_BUFFER_BYTES = 4 << 20  # The system may grant less.

_MAX_INLINE_CONTENT = 1 << 16
_MAX_INLINE_TOTAL = 4 << 20
_ENCODER = msgspec.msgpack.Encoder()


class Report(msgspec.Struct):
    state: WorkerState
    reason: str = ""
    placed: Placed | None = None
    description: Description | None = None
    restarts_in: Lock | None = None
    """The worker is about to start again in this environment, and to wait for a `Hello`."""


class Batch(msgspec.Struct, array_like=True):
    calls: list[Call]
    distro: Distro | None
    """The distro for these calls and later ones; None if it is unchanged."""
    cancelled: list[int]
    attached: dict[int, int] = {}
    """The sizes of the contents that follow the frame, by their call's index."""
    shared: dict[int, tuple[int, int]] = {}
    """Where the contents that are in the shared buffer start and end, by their call's index."""


class Outcomes(msgspec.Struct, array_like=True):
    outcomes: list[Outcome]
    acknowledges: bool = False
    """Whether a model that streams has read a `Batch` since its last step."""
    attached: dict[int, int] = {}
    """The sizes of the outputs that follow the frame, by their outcome's index."""
    progressed: int | None = None
    """The id of a call that is still moving. Such a message comes amid a batch, and may have a piece."""
    first_outputs: tuple[int, ...] = ()
    """The ids of the calls that made their first piece or their output in this step, streamed or not."""


class Hello(msgspec.Struct):
    """The fields of every other message. A side that lacked one would drop it unnoticed."""

    fields: list[tuple[str, ...]]


_MESSAGES = (
    Assignment,
    BundleEnvironment,
    Lock,
    MediaLimits,
    Distro,
    Report,
    Placed,
    Description,
    ProtocolHints,
    Batch,
    Call,
    Item,
    Envelope,
    Tensor,
    Outcomes,
    Outcome,
    ReplyHead,
)
HELLO = Hello([message.__struct_fields__ for message in _MESSAGES])


def frame(message: Any) -> bytes:
    content = _ENCODER.encode(message)
    return len(content).to_bytes(PREFIX_BYTES) + content


def frame_batch(batch: Batch, shared: SharedBuffer | None, leases: list[Lease]) -> list[Buffer]:
    """The frame and its attachments. Takes the large inputs out of `batch`.

    Those that go by the shared buffer are added to `leases`, to be kept until the worker is done with them.
    """
    attachments: list[Buffer] = []
    for index, call in enumerate(batch.calls):
        content = call.item.content
        if len(content) <= _MAX_INLINE_CONTENT:
            continue
        if shared and (lease := _in_shared_buffer(content, shared)):
            leases.append(lease)
            batch.shared[index] = (lease.end - len(content), lease.end)
        else:
            batch.attached[index] = len(content)
            attachments += parts_of(content)
        batch.calls[index] = _with_content(call, b"")
    return [frame(batch), *attachments]


def _in_shared_buffer(content: Buffer | Chunks, shared: SharedBuffer) -> Lease | None:
    """Copy the content there, unless it arrived there. None if there is no room."""
    if isinstance(content, Chunks) and content.lease and content.lease.buffer is shared:
        return content.lease
    if lease := shared.lease_for_batch(len(content)):
        unfilled = lease.view
        for part in parts_of(content):
            unfilled[: len(part)] = part
            unfilled = unfilled[len(part) :]
    return lease


def _with_content(call: Call, content: Any) -> Call:
    return replace(call, item=replace(call.item, content=content))


def frame_outcomes(message: Outcomes) -> list[bytes]:
    """The frame and its attachments. The frame stays small, so the server can refuse an output unread."""
    attachments = []
    inline_bytes = 0
    for index, outcome in enumerate(message.outcomes):
        size = len(outcome.output)
        if size > _MAX_INLINE_CONTENT or inline_bytes + size > _MAX_INLINE_TOTAL:
            attachments.append(outcome.output)
            message.attached[index] = size
            message.outcomes[index] = replace(outcome, output=b"")
        else:
            inline_bytes += size
    return [frame(message), *attachments]


class Channel:
    """The worker's end. It blocks, and raises EOFError once the server is gone.

    Any thread may send, and only the main one receives.
    """

    def __init__(self, connection: socket.socket, shared_descriptor: int | None = None) -> None:
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        self.socket = connection
        self._shared = (
            memoryview(b"") if shared_descriptor is None else shared_buffer.map_for_reading(shared_descriptor)
        )
        self._reader = io.BufferedReader(io.FileIO(connection.fileno(), closefd=False), 1 << 16)
        self._sending = threading.Lock()
        self._poll = select.poll()  # Not select(): the descriptor's number may be too high for it.
        self._poll.register(connection, select.POLLIN)

    def send(self, message: Any) -> None:
        parts = frame_outcomes(message) if isinstance(message, Outcomes) else [frame(message)]
        try:
            with self._sending:
                for part in parts:
                    self.socket.sendall(part)
        except ConnectionError:
            raise EOFError from None

    def receive(self, kind: type[T]) -> T:
        size = int.from_bytes(self._read(PREFIX_BYTES))
        return msgspec.msgpack.decode(self._read(size), type=kind)

    def receive_batch(self) -> Batch:
        batch = self.receive(Batch)
        for index, size in batch.attached.items():
            batch.calls[index] = _with_content(batch.calls[index], self._read(size))
        for index, (start, end) in batch.shared.items():
            call, content = batch.calls[index], self._shared[start:end]
            # Tensors are copied into their arrays. Other content may reach the model, which may keep it.
            batch.calls[index] = _with_content(call, content if call.item.tensors else bytes(content))
        return batch

    def has_message(self, timeout: float) -> bool:
        """Wait for the next message. None can be buffered already, as the server sends one at a time."""
        return bool(self._poll.poll(1000 * timeout))

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def _read(self, size: int) -> bytes:
        try:
            content = self._reader.read(size)
        except ConnectionError:
            raise EOFError from None
        if len(content) < size:
            raise EOFError
        return content


def hang_up(connection: socket.socket) -> None:
    """End the conversation for both sides. Safe on any thread, also while another one sends or receives."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
