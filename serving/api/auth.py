"""Decide who a caller is and whether they may use a route: by their token, or else by Host and Origin."""

import functools
from urllib.parse import urlsplit

from serving.access.callers import ANONYMOUS
from serving.access.keys import Keys
from serving.api.request import HttpRequest
from serving.api.routing import Access
from serving.errors import ModelbayError
from settings.server import is_loopback


def check_caller(http: HttpRequest, keys: Keys, access: Access, *, is_counted: bool = True) -> None:
    """Set `http.caller`, or raise. The request counts against its key's rate if it `is_counted`."""
    settings = http.settings
    if not keys.are_required:
        _check_local(settings.allowed_hosts, http.headers.get(b"host", b""), http.headers.get(b"origin"))
        http.caller = ANONYMOUS
        return
    if access == "open" or (access == "metrics" and settings.public_metrics):
        http.caller = ANONYMOUS
        return
    credential = keys.authenticate(http.headers.get(b"authorization", b""))
    http.caller = caller = credential.caller
    if access == "server":
        caller.require_whole_server("this route")
    elif access != "predict":
        caller.require_role("read" if access == "metrics" else access, "this route")
    if is_counted:
        credential.count_request()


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
