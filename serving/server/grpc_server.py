"""Accept gRPC's connections, on the event loop and under the same rules as HTTP's."""

import asyncio
import math
import socket
import time
from typing import TYPE_CHECKING, Any

from serving.api.admission import Limiter
from serving.api.grpc.app import GrpcApp
from serving.api.grpc.http2 import Http2Connection
from serving.concurrency import spawn
from serving.server import tls
from serving.server.clients import Clients, accept_tls
from serving.service import Service

if TYPE_CHECKING:
    from serving.api.tracing import Tracer

_POLL_SECONDS = 0.05
_SILENCE_SECONDS = 0.5


class GrpcServer:
    """Made on the event loop, and lives there. It shares its limits with the HTTP server."""

    def __init__(self, service: Service, limiter: Limiter, clients: Clients, tracer: "Tracer | None") -> None:
        self._app = GrpcApp(service, limiter, tracer)
        self._limiter = limiter
        self._clients = clients
        self._tls_context = tls.context_for(service.settings)
        self._channels: set[_Channel] = set()

    async def start(self, listener: socket.socket, backlog: int) -> None:
        def protocol() -> _Channel:
            return _Channel(self._app, self._clients, self._channels)

        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # A channel may be idle for ever.
        if self._tls_context:
            self._tls_context.set_alpn_protocols(["h2"])
            spawn(accept_tls(listener, self._tls_context, self._clients, protocol))
        else:
            loop = asyncio.get_running_loop()
            self._server = await loop.create_server(protocol, sock=listener, backlog=backlog)

    async def stop(self) -> None:
        """Let the last answers go out. It does not wait for streams and watches, which may never end."""
        deadline = time.monotonic() + self._clients.client_timeout
        while self._limiter.total.requests and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        channels = set(self._channels)
        for channel in channels:
            channel.go_away()
        while time.monotonic() < deadline and any(
            channel.is_reading for channel in channels & self._channels
        ):
            await asyncio.sleep(_POLL_SECONDS)


class _Channel(Http2Connection):
    """A connection as one of the server's `Clients`. Lives on the event loop."""

    def __init__(self, app: GrpcApp, clients: Clients, channels: "set[_Channel]") -> None:
        super().__init__(app.handle)
        self._clients = clients
        self._channels = channels
        self._heard_at = time.monotonic()
        self._first_byte_deadline = self._heard_at + clients.client_timeout
        self._write_deadline = math.inf

    @property
    def waiting_since(self) -> float:
        return math.inf if self.streams else self._heard_at

    @property
    def drop_at(self) -> float:
        """When to drop a client that has never spoken, or that reads nothing."""
        return min(self._first_byte_deadline, self._write_deadline)

    @property
    def is_reading(self) -> bool:
        """After `go_away`: whether answers may be on their way. A client that is not idle acknowledges it."""
        if self.state.shutdown_final:
            return False
        return self.has_unsent or time.monotonic() - self._heard_at < _SILENCE_SECONDS

    def go_away(self) -> None:
        self._heard_at = time.monotonic()
        super().go_away()

    def abort(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._channels.add(self)
        self._clients.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._channels.discard(self)
        self._clients.remove(self)

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        self._first_byte_deadline = math.inf
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_deadline = time.monotonic() + self._clients.client_timeout

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_deadline = math.inf
