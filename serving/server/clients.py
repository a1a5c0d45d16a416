"""Keep the number of connections within the limit on open files, and drop those whose time is up."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from serving.concurrency import spawn

_ACCEPT_RETRY_DELAY = 0.1


class Client(Protocol):
    """A connection, or a TLS handshake that is to become one."""

    @property
    def waiting_since(self) -> float: ...

    @property
    def drop_at(self) -> float: ...

    def abort(self) -> None: ...


class Clients:
    """All the clients that hold a descriptor of the server's. Lives on the event loop."""

    def __init__(self, max_count: int, client_timeout: float) -> None:
        self.client_timeout = client_timeout
        self._max_count = max_count
        self._open: set[Client] = set()
        self._drop_overdue()

    def add(self, client: Client) -> None:
        """At the limit, the client that has been silent longest makes room. That may be the new one."""
        self._open.add(client)
        if len(self._open) > self._max_count:
            self._drop(min(self._open, key=lambda candidate: candidate.waiting_since))

    def remove(self, client: Client) -> None:
        self._open.discard(client)

    def _drop(self, client: Client) -> None:
        self._open.discard(client)
        client.abort()

    def _drop_overdue(self) -> None:
        """Runs about once a second. One timer for all is cheaper than one for each request."""
        now = time.monotonic()
        for overdue in [client for client in self._open if client.drop_at < now]:
            self._drop(overdue)
        asyncio.get_running_loop().call_later(min(1.0, self.client_timeout / 4), self._drop_overdue)


async def accept_tls(
    listener: socket.socket,
    context: ssl.SSLContext,
    clients: Clients,
    protocol: Callable[[], asyncio.Protocol],
) -> None:
    """Accept clients until cancelled. The loop's own TLS server would hide each until it had shaken hands."""
    listener.setblocking(False)
    while True:
        try:
            accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:
            await asyncio.sleep(_ACCEPT_RETRY_DELAY)
        else:
            clients.add(_Handshake(accepted, context, clients, protocol))


class _Handshake:
    """Stands for a connection among the `Clients` until its TLS handshake ends. On the event loop."""

    def __init__(
        self,
        accepted: socket.socket,
        context: ssl.SSLContext,
        clients: Clients,
        protocol: Callable[[], asyncio.Protocol],
    ) -> None:
        async def shake_hands() -> None:
            with suppress(OSError):  # The client has left, or speaks no TLS.
                await asyncio.get_running_loop().connect_accepted_socket(protocol, accepted, ssl=context)
            clients.remove(self)

        self.waiting_since = time.monotonic()
        self.drop_at = self.waiting_since + clients.client_timeout
        self._socket = accepted
        spawn(shake_hands())

    def abort(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
