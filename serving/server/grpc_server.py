"""Accept gRPC's HTTP/2 connections, on the event loop and under the same rules as HTTP's.

httpunk speaks HTTP/2. grpcio's own server takes several times as long for a call as a small model does.
"""

import asyncio
import math
import socket
import time
from typing import Any

from httpunk import Backend, H2Server
from httpunk.asyncio import H2ServerProtocol, ServerConnections
from httpunk.h2.server import ServerRequest

from serving.api.admission import Limiter
from serving.api.grpc.app import GrpcApp
from serving.concurrency import spawn
from serving.server import tls
from serving.server.clients import Clients, accept_tls
from serving.service import Service

_MAX_CALLS = 1000  # On one connection. Its client holds further ones back.
_CALL_WINDOW_BYTES = 1 << 20
_CONNECTION_WINDOW_BYTES = 8 << 20
_IDLE_CALL_GRACE = 0.5


class GrpcServer:
    """Made on the event loop, and lives there. It shares its limits with the HTTP server."""

    def __init__(self, service: Service, limiter: Limiter, clients: Clients) -> None:
        self._app = GrpcApp(service, limiter)
        self._limiter = limiter
        self._clients = clients
        self._tls_context = tls.context_for(service.settings)
        self._connections = ServerConnections()
        self._tracked = self._connections.track(_Connection)

    async def start(self, listener: socket.socket, backlog: int) -> None:
        def protocol() -> _Connection:
            return self._tracked(self._app, self._clients)

        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # A channel may be idle for ever.
        if self._tls_context:
            self._tls_context.set_alpn_protocols(["h2"])
            spawn(accept_tls(listener, self._tls_context, self._clients, protocol))
        else:
            self._server = await asyncio.get_running_loop().create_server(
                protocol, sock=listener, backlog=backlog
            )

    async def stop(self) -> None:
        """Let the last answers go out. Streams and watches would stay for ever, so it leaves those."""
        deadline = time.monotonic() + self._clients.client_timeout
        while self._limiter.total.requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        # The process ends next. Closing waits for TLS's last message, which an idle client never sends.
        await asyncio.wait([spawn(self._connections.shutdown())], timeout=_IDLE_CALL_GRACE)


class _Connection(H2ServerProtocol):
    """One client's channel, on the event loop. It is among the server's `Clients`."""

    def __init__(self, app: GrpcApp, clients: Clients) -> None:
        super().__init__()
        self._app = app
        self._clients = clients
        self._calls = 0
        self._idle_since = time.monotonic()
        self._speak_by = self._idle_since + clients.client_timeout
        self._read_by = math.inf

    @property
    def waiting_since(self) -> float:
        return math.inf if self._calls else self._idle_since

    @property
    def drop_at(self) -> float:
        """When to drop a client that has never spoken, or that reads nothing."""
        return min(self._speak_by, self._read_by)

    def abort(self) -> None:
        self._socket_transport.abort()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._socket_transport = transport
        self._clients.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._clients.remove(self)

    def data_received(self, data: bytes) -> None:
        self._speak_by = math.inf
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._read_by = time.monotonic() + self._clients.client_timeout

    def resume_writing(self) -> None:
        super().resume_writing()
        self._read_by = math.inf

    async def _make_server(self) -> H2Server:
        return H2Server(
            self,
            backend=Backend.asyncio,
            max_concurrent_streams=_MAX_CALLS,
            # It is no flood if a client cancels all its calls at once, or streams small messages far ahead.
            max_pending_accept_reset_streams=4 * _MAX_CALLS,
            data_frame_budget=4 * _CONNECTION_WINDOW_BYTES,
            initial_window_size=_CALL_WINDOW_BYTES,
            initial_connection_window_size=_CONNECTION_WINDOW_BYTES,
            auto_date_header=False,
        )

    async def handle(self, request: ServerRequest) -> None:
        self._calls += 1
        try:
            await self._app.handle(request)
        finally:
            self._calls -= 1
            self._idle_since = time.monotonic()
