"""One HTTP request, as the routes see it. It needs no Flask context, which costs more than a small model."""

from __future__ import annotations

import logging
import random
import re
import time
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any

import werkzeug

from serving.errors import ModelbayError

if TYPE_CHECKING:
    from serving.api.guard import Seat
    from serving.api.routing import Route

_SAFE_ID = re.compile(r"[A-Za-z0-9._:=+/-]{1,128}")
_current: ContextVar[Exchange] = ContextVar("exchange")
current = _current.get

log = logging.getLogger("modelbay")


class Exchange:
    route: Route | None = None
    seat: Seat | None = None
    failure: Exception | None = None
    """What went wrong before Flask had the request."""
    error: ModelbayError | None = None
    """What the caller was told."""

    def __init__(self, environ: dict[str, Any]) -> None:
        """Becomes the current one of its thread."""
        self.environ = environ
        self.started = time.monotonic()
        offered = environ.get("HTTP_X_REQUEST_ID")
        # Not uuid4: its system call gives up the GIL, and under load that means a wait.
        self.id: str = (
            offered if offered and _SAFE_ID.fullmatch(offered) else f"{random.getrandbits(128):032x}"
        )
        self._before = _current.set(self)

    def forget(self) -> None:
        """Or an idle thread would keep its last request's buffers."""
        _current.reset(self._before)

    @cached_property
    def request(self) -> werkzeug.Request:
        """For what is too rare to be worth reading from `environ`."""
        return werkzeug.Request(self.environ, populate_request=False)

    @property
    def query(self) -> dict[str, str]:
        return self.request.args.to_dict() if self.environ.get("QUERY_STRING") else {}

    @property
    def media_type(self) -> str:
        return str(self.environ.get("CONTENT_TYPE", "").partition(";")[0].strip().lower())

    @property
    def length(self) -> int | None:
        """Granian has refused a length that is not a number."""
        given = self.environ.get("CONTENT_LENGTH")
        return int(given) if given and "HTTP_TRANSFER_ENCODING" not in self.environ else None

    def end(self, status: int) -> list[tuple[str, str]]:
        """Log it, and give the headers that every answer has."""
        method, path = self.environ["REQUEST_METHOD"], self.environ["PATH_INFO"]
        route, error = self.route, self.error
        level = (
            logging.DEBUG if route and (route.method == "GET" or route.access == "predict") else logging.INFO
        )
        if error and error.code not in ("not_ready", "queue_full"):  # Those come in floods.
            level = logging.ERROR if status >= 500 else logging.INFO
        if log.isEnabledFor(level):
            elapsed = 1000 * (time.monotonic() - self.started)
            parts = (method, self.request.path[:300], status, elapsed, f": {error}" if error else "")
            log.log(level, "%s %s %d in %.0f ms%s", *parts, extra={"request_id": self.id})
        headers = [("X-Request-Id", self.id), ("X-Content-Type-Options", "nosniff")]
        return [*headers, ("X-TypeSafe-Request-Id", self.id)] if path.startswith("/v1/") else headers
