"""Read a connection's bytes into memory of its own choosing, which saves a copy of a large body."""

import asyncio
from typing import Protocol


class Receiver(Protocol):
    def get_buffer(self) -> memoryview: ...

    def buffer_updated(self, size: int) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...

    def pause_writing(self) -> None: ...

    def resume_writing(self) -> None: ...


class BufferedInput(asyncio.BufferedProtocol):
    """Stands between a transport and its connection, on the event loop.

    The loop asks only a `BufferedProtocol` where to read to, and uvicorn's protocol cannot be one.
    """

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._receiver.get_buffer()

    def buffer_updated(self, nbytes: int) -> None:
        self._receiver.buffer_updated(nbytes)

    def connection_lost(self, exc: Exception | None) -> None:
        self._receiver.connection_lost(exc)
        del self._receiver  # Under TLS the transport keeps this object, which would make a cycle.

    def pause_writing(self) -> None:
        self._receiver.pause_writing()

    def resume_writing(self) -> None:
        self._receiver.resume_writing()
