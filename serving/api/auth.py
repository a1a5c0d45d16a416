"""Decide whether a caller may use a route: by its token, or without tokens by its Host and Origin."""

import functools
import hmac
from urllib.parse import urlsplit

from serving.api.request import HttpRequest
from serving.api.routing import Access
from serving.errors import ModelbayError
from settings.server import is_loopback


def check_caller(http: HttpRequest, access: Access) -> None:
    settings = http.settings
    if not settings.token:
        _check_local(settings.allowed_hosts, http.headers.get(b"host", b""), http.headers.get(b"origin"))
        return
    if access == "open" or (access == "metrics" and settings.public_metrics):
        return
    scheme, _, offered = (http.header(b"authorization") or "").strip().partition(" ")
    offered = offered.strip() if scheme.lower() == "bearer" else ""
    if _matches(offered, settings.token):
        return
    if not _matches(offered, settings.predict_token):
        problem = "the token is wrong" if offered else "a token is needed"
        raise ModelbayError(
            "unauthorized", f"{problem}; send `Authorization: Bearer TOKEN`, or set MODELBAY_TOKEN"
        )
    if access != "predict":
        raise ModelbayError("forbidden", "this token can only predict; this route needs the admin token")


def _matches(offered: str, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(offered.encode(errors="replace"), token.encode())


@functools.lru_cache(maxsize=16)
def _check_local(allowed_hosts: tuple[str, ...], raw_host: bytes, raw_origin: bytes | None) -> None:
    """Without a token, a web page must not be able to reach the server through its visitor's browser."""
    host = raw_host.decode("latin-1")
    origin = None if raw_origin is None else raw_origin.decode("latin-1")
    allowed = {_hostname(f"//{allowed_host}") for allowed_host in allowed_hosts} - {""}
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
