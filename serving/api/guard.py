"""Decide whether a request may come in: its token, its origin, and whether there is room for it."""

import functools
import hmac
import threading
from collections.abc import Mapping
from urllib.parse import urlsplit

from serving.api.routing import Access
from serving.errors import ModelbayError
from settings.server import ServerSettings, is_loopback


def check_caller(settings: ServerSettings, access: Access, environ: Mapping[str, str]) -> None:
    if not settings.token:
        return _check_local(settings.allowed_hosts, environ.get("HTTP_HOST", ""), environ.get("HTTP_ORIGIN"))
    if access == "open" or (access == "metrics" and settings.public_metrics):
        return None
    scheme, _, offered = environ.get("HTTP_AUTHORIZATION", "").strip().partition(" ")
    offered = offered.strip() if scheme.lower() == "bearer" else ""
    if _matches(offered, settings.token):
        return None
    if not _matches(offered, settings.predict_token):
        problem = "the token is wrong" if offered else "a token is needed"
        raise ModelbayError(
            "unauthorized", f"{problem}; send `Authorization: Bearer TOKEN`, or set MODELBAY_TOKEN"
        )
    if access != "predict":
        raise ModelbayError("forbidden", "this token can only predict; this route needs the admin token")
    return None


def _matches(offered: str, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(offered.encode(errors="replace"), token.encode())


@functools.lru_cache(maxsize=16)
def _check_local(allowed_hosts: tuple[str, ...], host: str, origin: str | None) -> None:
    """Without a token, a web page must not be able to reach the server through its visitor's browser."""
    allowed = {_hostname(f"//{each}") for each in allowed_hosts} - {""}
    name = _hostname(f"//{host}")
    if host and not is_loopback(name) and name not in allowed:
        raise ModelbayError("forbidden", f"the Host {host[:200]!r} is foreign; set a token, or allowed_hosts")
    if origin is not None and origin.partition("://")[2] != host and _hostname(origin) not in allowed:
        raise ModelbayError(
            "forbidden", f"the Origin {origin[:200]!r} is foreign; set a token, or allowed_hosts"
        )


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


class Room:
    """The server-wide bound on requests that hold a thread, and on the bytes of their bodies."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._requests = self._bytes = 0
        self.most_alone = max(settings.max_queue_size, 3 * settings.max_body_size)

    def enter(self) -> "Seat":
        self.change(requests=1)
        return Seat(self)

    def change(self, requests: int = 0, size: int = 0) -> None:
        with self._lock:
            if requests > 0 and self._requests >= self._settings.max_requests:
                raise _full(f"max_requests ({self._settings.max_requests})")
            if size > 0 and self._requests > 1 and self._bytes + size > self._settings.max_queue_size:
                raise _full(f"max_queue_size ({self._settings.max_queue_size:,} bytes)")
            self._requests += requests
            self._bytes += size


class Seat:
    def __init__(self, room: Room) -> None:
        self._room = room
        self._bytes = 0

    def hold(self, size: int) -> None:
        self._room.change(size=size)
        self._bytes += size

    def hold_copy(self, size: int) -> None:
        """For bytes made from the body. A request that is alone may pass the bound, but not without end."""
        if self._bytes + size > self._room.most_alone:
            raise ModelbayError(
                "too_large", "with the shared part in every input, the request is too large; split it"
            )
        self.hold(size)

    def leave(self) -> None:
        self._room.change(requests=-1, size=-self._bytes)


def _full(limit: str) -> ModelbayError:
    return ModelbayError("queue_full", f"the server is at its {limit}; try again soon")
