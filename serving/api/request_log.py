"""Log how a request ended, at a level that keeps floods out of the log."""

import logging
import time

from serving.api.request import HttpRequest
from serving.errors import ModelbayError

log = logging.getLogger("modelbay")


def answered(http: HttpRequest, status: int, *, is_change: bool = False) -> None:
    _write(http, logging.INFO if is_change else logging.DEBUG, status)


def failed(http: HttpRequest, status: int, error: ModelbayError, *, is_change: bool) -> None:
    level = logging.ERROR if status >= 500 else logging.INFO
    if error.code in ("not_ready", "queue_full", "rate_limited"):  # These come in floods.
        level = logging.INFO if is_change else logging.DEBUG
    _write(http, level, status, error)


def _write(http: HttpRequest, level: int, status: int, error: ModelbayError | None = None) -> None:
    if log.isEnabledFor(level):
        elapsed_ms = 1000 * (time.monotonic() - http.started)
        parts = (http.method, http.path[:300], status, elapsed_ms, f": {error}" if error else "")
        log.log(level, "%s %s %d in %.0f ms%s", *parts, extra={"request_id": http.id})
