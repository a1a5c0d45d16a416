"""Run the app on Granian.

Granian is two processes. The parent is the one that the user started, and only passes signals on. The child
holds the app. A pipe joins them: the parent writes to ask for a drain, the child answers with the exit status,
and a child that finds the pipe closed knows that its parent was killed.
"""

import errno
import functools
import logging
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import prometheus_client
from granian import Granian
from granian.constants import HTTPModes, Interfaces

from serving import greeting, logs
from serving.api.app import create_app
from serving.errors import ModelbayError
from serving.faults import translate
from serving.service import Service
from serving.startup import start_up
from settings.server import ServerSettings

_SPARE_THREADS = 32  # For health and management routes, while max_requests are waiting.

log = logging.getLogger("modelbay")


def serve(settings: ServerSettings, sources: Sequence[str]) -> None:
    """Returns after a clean shutdown."""
    address, port = _free_address(settings.host, settings.port)
    settings = settings.model_copy(update={"port": port})
    parent_end, child_end = multiprocessing.Pipe()
    server = _Parent(
        "modelbay",
        address=address,
        port=port,
        interface=Interfaces.WSGI,
        http=HTTPModes.http1,
        websockets=False,
        blocking_threads=settings.max_requests + _SPARE_THREADS,
        backpressure=100_000,  # It counts idle keep-alive connections, and new ones hang at the limit.
        backlog=2048,
        workers_kill_timeout=5,
        log_enabled=False,
    )
    server.run(functools.partial(_load_app, settings, sources, parent_end, child_end), parent_end)


def _free_address(host: str, port: int) -> tuple[str, int]:
    """Granian would share a port with another server, silently."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.create_server(address[:2], family=family) as probe:
            return probe.getsockname()[0], probe.getsockname()[1]
    except OSError as error:
        cause = (
            "the port is in use; give another --port" if error.errno == errno.EADDRINUSE else error.strerror
        )
        raise ModelbayError("invalid_input", f"cannot listen on {host}:{port}: {cause}") from None


class _Parent(Granian):  # type: ignore[misc,valid-type]
    def run(self, loader: Any, pipe: Connection) -> None:
        self._pipe, self._asked_to_stop = pipe, False
        self._failure: ModelbayError | None = None
        self.on_startup(lambda: threading.Thread(target=self._await_child, daemon=True).start())
        try:
            self.serve(target_loader=loader, wrap_loader=False)
        except SystemExit:
            if not self._asked_to_stop and not self._failure:
                raise ModelbayError("internal_error", "the server process ended unexpectedly") from None
        if self._failure:
            raise self._failure

    def _await_child(self) -> None:
        self._failure = self._pipe.recv()
        super().signal_handler_interrupt()

    def signal_handler_interrupt(self, *_: Any) -> None:
        if self._asked_to_stop:  # A second signal: do not wait for the drain.
            os._exit(1)
        self._asked_to_stop = True
        self._pipe.send("drain")

    def signal_handler_reload(self, *_: Any) -> None:
        """On SIGHUP Granian would start a second child, on the same storage folder."""


def _load_app(
    settings: ServerSettings, sources: Sequence[str], parent_end: Connection, pipe: Connection
) -> Any:
    parent_end.close()
    os.setsid()  # Ctrl-C then reaches the parent alone.
    logs.configure(settings.log_format, settings.log_level)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    try:
        service = Service(settings)
    except Exception as error:
        if isinstance(error, OSError):
            error = ModelbayError("invalid_input", f"cannot use {settings.storage}: {error.strerror}")
        pipe.send(translate(error))
        time.sleep(1)  # So that the parent has read it before it sees this process end.
        os._exit(1)
    threading.Thread(target=_follow_parent, args=(service, pipe), daemon=True).start()
    threading.Thread(target=_start, args=(service, sources, pipe), daemon=True).start()
    return create_app(service)


def _start(service: Service, sources: Sequence[str], pipe: Connection) -> None:
    settings = service.settings
    log.info("listening on %s, with storage in %s", greeting.url(settings), settings.storage)
    try:
        start_up(service, sources)
    except Exception as error:
        service.close()
        pipe.send(translate(error))
        return
    if not service.draining:
        greeting.greet(service)


def _follow_parent(service: Service, pipe: Connection) -> None:
    def drain() -> None:
        log.info("draining; a second signal stops at once")
        service.close()
        pipe.send(None)

    with suppress(EOFError, OSError):
        while pipe.recv():
            threading.Thread(target=drain, daemon=True).start()
    os._exit(1)  # Each worker notices that, and ends too.
