"""Listen for gRPC, on the event loop and the address that HTTP has."""

import asyncio
import time

import grpc

from serving.api.admission import Limiter
from serving.api.grpc import health, inference
from serving.api.grpc.calls import Calls
from serving.errors import ModelbayError
from serving.server import tls
from serving.service import Service

_MAX_MESSAGE_BYTES = 2**31 - 1
_IDLE_CALL_GRACE = 0.5
_KEEPALIVE_MS = 60_000


class GrpcServer:
    """grpcio's server, with this one's services and limits. Made on the event loop, and lives there."""

    def __init__(self, service: Service, limiter: Limiter, host: str, max_connections: int) -> None:
        settings = service.settings
        self._limiter = limiter
        self._client_timeout = settings.client_timeout
        options = {
            "grpc.so_reuseport": 0,  # Or a second server would share the port unnoticed.
            "grpc.enable_channelz": 0,
            "grpc.max_receive_message_length": min(int(settings.max_body_size), _MAX_MESSAGE_BYTES),
            "grpc.max_allowed_incoming_connections": max_connections,
            # A client holds further calls back unseen, so leave room for refusals and health checks.
            "grpc.max_concurrent_streams": settings.max_requests + 100,
            # Past these, gRPC would cancel calls that the loop has yet to pick up.
            "grpc.server.max_pending_requests": 2 * settings.max_requests + 1000,
            "grpc.server.max_pending_requests_hard_limit": 3 * settings.max_requests + 3000,
            "grpc.server_handshake_timeout_ms": int(1000 * settings.client_timeout),
            "grpc.keepalive_time_ms": _KEEPALIVE_MS,
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 1000,
        }
        self._server = grpc.aio.server(options=[*options.items()])
        calls = Calls(settings, limiter)
        services = {
            inference.NAME: inference.InferenceService(service, calls).handlers(),
            health.NAME: health.HealthService(service, calls).handlers(),
        }
        self._server.add_generic_rpc_handlers(
            [*map(grpc.method_handlers_generic_handler, services, services.values())]
        )

        host = f"[{host}]" if ":" in host else host
        wanted = f"{host}:{settings.grpc_port}"
        try:
            if pem := tls.read_pem(settings):
                credentials = grpc.ssl_server_credentials([(pem.key.encode(), pem.chain.encode())])
                port = self._server.add_secure_port(wanted, credentials)
            else:
                port = self._server.add_insecure_port(wanted)
        except RuntimeError:  # gRPC has logged the cause, and does not give it.
            message = f"cannot listen for gRPC on {wanted}; if the port is in use, give another --grpc-port"
            raise ModelbayError("invalid_input", message) from None
        self.address = f"{host}:{port}"

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        """Let the last answers go out. Then end the streams and watches, which would stay for ever."""
        deadline = time.monotonic() + self._client_timeout
        while self._limiter.total.permits and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await self._server.stop(_IDLE_CALL_GRACE)
