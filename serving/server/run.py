"""Run the app on Granian.

Granian is two processes. The parent is the one that the user started, and only passes signals on. The child
holds the app. A pipe joins them: the parent writes to ask for a drain, the child says when it is done,
and a child that finds the pipe closed knows that its parent was killed.
"""

import errno
import functools
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from granian import Granian
from granian.constants import HTTPModes, Interfaces

from serving.collector import collecting_seldom
from serving.errors import ModelbayError
from serving.server import tls
from settings.server import ServerSettings

_SPARE_THREADS = 32  # For health and management routes, while max_requests are waiting.


def serve(settings: ServerSettings, sources: Sequence[str]) -> None:
    """Returns after a clean shutdown."""
    secured = tls.for_granian(settings)
    address, port = _free_address(settings.host, settings.port)
    settings = settings.model_copy(update={"port": port})
    # From Python 3.14 Granian would spawn its child, which would then lack this process's open files.
    multiprocessing.set_start_method("fork", force=True)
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
        **secured,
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


class _PolledEvent(threading.Event):
    """Python runs signal handlers in the main thread, which sleeps on if another thread caught the signal."""

    def wait(self, timeout: float | None = None) -> bool:
        while not super().wait(0.2):
            pass
        return True


class _Parent(Granian):  # type: ignore[misc,valid-type]
    def run(self, loader: Any, pipe: Connection) -> None:
        self._pipe, self._asked_to_stop = pipe, False
        self._failure: ModelbayError | None = None
        self.main_loop_interrupt = _PolledEvent()
        self.on_startup(lambda: threading.Thread(target=self._await_child, daemon=True).start())
        try:
            self.serve(target_loader=loader, wrap_loader=False)
        except SystemExit:
            if not self._asked_to_stop and not self._failure:
                hint = "; if it never answered, try another TLS key" * self.ssl_ctx[0]
                raise ModelbayError(
                    "internal_error", f"the server process ended unexpectedly{hint}"
                ) from None
        if self._failure:
            raise self._failure

    def _await_child(self) -> None:
        with suppress(EOFError, OSError):  # It has died, which Granian notices too.
            self._failure = self._pipe.recv()
            super().signal_handler_interrupt()

    def signal_handler_interrupt(self, *_: Any) -> None:
        if self._asked_to_stop:  # A second signal: do not wait for the drain.
            os._exit(1)
        self._asked_to_stop = True
        self._pipe.send("drain")

    def signal_handler_reload(self, *_: Any) -> None:
        """On SIGHUP Granian would start a second child, on the same storage folder."""


@collecting_seldom()
def _load_app(*arguments: Any) -> Any:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)  # The fork has copied the parent's handlers.
    from serving.server import child

    return child.load_app(*arguments)
