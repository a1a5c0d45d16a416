"""Run the server: one process, with one event loop under uvicorn."""

import asyncio
import errno
import functools
import gc
import logging
import math
import os
import signal
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, cast

import uvicorn
import uvloop

from serving import logs
from serving.api.app import App, TracedApp
from serving.concurrency import spawn
from serving.errors import ModelbayError
from serving.memory_tuning import reuse_large_buffers
from serving.server import banner, open_files, secrets, tls
from serving.server.clients import Clients, accept_tls
from serving.server.connection import Connection, asgi_app
from serving.server.startup import start_up
from serving.server.streams import Outbox
from serving.service import Service
from settings.server import ServerSettings

if TYPE_CHECKING:
    from serving.api.tracing import Tracer
    from serving.server.grpc_server import GrpcServer

_FLUSH_TIMEOUT = 10.0
_BACKLOG = 4096
_MAX_UNSENT_BYTES = 128 << 10

log = logging.getLogger("modelbay")


def serve(settings: ServerSettings, sources: Sequence[str], source_settings: dict[str, Any]) -> NoReturn:
    """Serve until a signal comes, then drain and end the process. Raises if the server cannot start."""
    tls_context = tls.context_for(settings)
    with _listen(settings.host, settings.port, "--port") as listener:
        settings = settings.model_copy(update={"port": listener.getsockname()[1]})
        logs.configure(settings.log_format, settings.log_level, background=True)
        secrets.warn_of_token_in_file(settings)
        if settings.admin_token_hash:
            secrets.hide_tokens()
        try:
            uvloop.run(_run(settings, sources, source_settings, listener, tls_context))
        finally:
            logs.flush()
    raise AssertionError("the server ends by a signal or by an error")


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        dual_stack = address[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            address[:2], family=family, backlog=_BACKLOG, dualstack_ipv6=dual_stack
        )
    except OSError as error:
        cause = (
            f"the port is in use; give another {flag}" if error.errno == errno.EADDRINUSE else error.strerror
        )
        raise ModelbayError("invalid_input", f"cannot listen on {host}:{port}: {cause}") from None
    # Or the kernel would take megabytes at once, and a slow reader would look like one that has stalled.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
    return listener


async def _run(
    settings: ServerSettings,
    sources: Sequence[str],
    source_settings: dict[str, Any],
    listener: socket.socket,
    tls_context: ssl.SSLContext | None,
) -> NoReturn:
    max_connections = open_files.raise_limit()
    tracer = _tracer(settings.traces_endpoint) if settings.traces_endpoint else None
    try:
        service = Service(settings)
    except OSError as error:
        raise ModelbayError("invalid_input", f"cannot use {settings.storage}: {error.strerror}") from None
    if service.keys.all() and not service.keys.are_required:
        log.warning("the stored keys are not checked, as there is no admin token; set MODELBAY_TOKEN")
    http = _HttpServer(service, max_connections, tls_context, tracer)
    grpc = None
    if settings.grpc_port is not None:
        grpc = _grpc_server_class()(service, http.app.limiter, http.clients, tracer)
        grpc_listener = _listen(settings.host, settings.grpc_port, "--grpc-port")
        await grpc.start(grpc_listener, _BACKLOG)
        log.info("gRPC is on %s:%d", banner.reachable_host(settings), grpc_listener.getsockname()[1])
    listening = spawn(http.serve_on(listener))
    signalled = asyncio.create_task(_first_signal())
    reuse_large_buffers()
    gc.freeze()  # A full collection would walk every imported module, and stall all requests meanwhile.
    log.info("listening on %s, with storage in %s", banner.url(settings), settings.storage)

    starting = asyncio.create_task(start_up(service, sources, source_settings))
    await asyncio.wait([starting, signalled], return_when=asyncio.FIRST_COMPLETED)
    if starting.done() and (failure := starting.exception()):
        await service.drain()
        raise failure
    if not signalled.done():
        banner.show(service)

    await signalled
    log.info("draining; a second signal stops at once")
    await service.drain()  # It goes on listening meanwhile, so that health checks see it drain.
    http.should_exit = True
    await listening
    if grpc:
        await grpc.stop()
    try:  # Outcomes are stored in the background, by the thread that also stores the backends' events.
        await asyncio.wait_for(service.audit.flush(), _FLUSH_TIMEOUT)
    except TimeoutError:
        log.warning("the last events and audit entries were not stored, as state.db is busy")
    if tracer:
        await tracer.close()
    logs.flush()
    os._exit(0)  # Python would wait for threads, such as one in a download. All state is on disk.


def _tracer(endpoint: str) -> "Tracer":
    try:
        from serving.api.tracing import Tracer
    except ModuleNotFoundError as error:
        message = f"traces_endpoint needs the package {error.name}: pip install 'modelbay[tracing]'"
        raise ModelbayError("invalid_input", message) from None
    log.info("traces go to %s", endpoint)
    return Tracer(endpoint)


def _grpc_server_class() -> "type[GrpcServer]":
    try:
        from serving.server.grpc_server import GrpcServer
    except ModuleNotFoundError as error:
        message = f"grpc_port needs the package {error.name}: pip install 'modelbay[grpc]'"
        raise ModelbayError("invalid_input", message) from None
    return GrpcServer


async def _first_signal() -> None:
    """Return at SIGINT or SIGTERM. A second one ends the process, and each worker then ends too."""
    received = asyncio.Event()

    def on_signal() -> None:
        if received.is_set():
            os._exit(1)
        received.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, on_signal)
    loop.add_signal_handler(signal.SIGTERM, on_signal)
    loop.add_signal_handler(signal.SIGHUP, lambda: None)  # A closed terminal is no reason to stop.
    await received.wait()


class _HttpServer(uvicorn.Server):
    """uvicorn, set up with this server's app and connections. Runs as a task on the event loop."""

    def __init__(
        self,
        service: Service,
        max_connections: int,
        tls_context: ssl.SSLContext | None,
        tracer: "Tracer | None",
    ) -> None:
        # Requests that wait must leave connections for health checks and management.
        max_requests = min(service.settings.max_requests, max_connections * 3 // 4)
        if max_requests < service.settings.max_requests:
            log.warning("only %d requests can wait, because of the limit on open files", max_requests)
        self._tls_context = tls_context
        self.clients = Clients(max_connections, service.settings.client_timeout)
        self.app = TracedApp(service, max_requests, tracer) if tracer else App(service, max_requests)
        self._protocol = functools.partial(Connection, self.app, self.clients, Outbox())
        config = uvicorn.Config(
            asgi_app,
            http=cast(Any, self._protocol),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=math.ceil(service.settings.client_timeout),
        )
        super().__init__(config)

    async def serve_on(self, listener: socket.socket) -> None:
        """Serve until `should_exit` is set."""
        if not self._tls_context:
            await self.serve([listener])
            return
        protocol = functools.partial(
            self._protocol, config=self.config, server_state=self.server_state, app_state={}
        )
        accepting = spawn(accept_tls(listener, self._tls_context, self.clients, protocol))
        await self.serve([])
        accepting.cancel()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would stop listening at a signal, before the backends have drained."""
        yield
