"""The server's log: one line per record, for people or as JSON."""

import json
import logging
import os
import re
import select
import sys
import threading
from datetime import UTC, datetime

_STDERR = 2
_MAX_BACKLOG_BYTES = 4 << 20
_FLUSH_TIMEOUT = 2.0
_FIELDS = ("backend", "pid", "request_id")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Users' text must not be able to forge a line, or steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        tags = " ".join(str(getattr(record, key)) for key in _FIELDS if hasattr(record, key))
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        lines = [f"{time} {record.levelname:<7} {f'[{tags}] ' if tags else ''}{record.getMessage()}"]
        if record.exc_info:
            lines += [f"    {line}" for line in self.formatException(record.exc_info).splitlines()]
        return "\n".join(map(printable, lines))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: getattr(record, key) for key in _FIELDS if hasattr(record, key)},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _BackgroundHandler(logging.Handler):
    """Writes to standard error from its own thread, so that a full pipe blocks nobody. Any thread may log.

    Lines that arrive while the backlog is full are dropped, and their number is logged later.
    """

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._backlog = bytearray()
        self._dropped = 0
        threading.Thread(target=self._write_backlog, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encoded(record)
        except Exception:
            self.handleError(record)
            return
        with self._changed:
            if len(self._backlog) > _MAX_BACKLOG_BYTES:
                self._dropped += 1
            else:
                self._backlog += line
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _FLUSH_TIMEOUT)

    def _encoded(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                chunk = self._backlog[: 1 << 16]
            try:
                written = os.write(_STDERR, chunk)
            except BlockingIOError:
                select.select([], [_STDERR], [])
                continue
            except OSError:  # The reader has gone, or the disk is full.
                written = len(chunk)
            with self._changed:
                del self._backlog[:written]
                if self._dropped and not self._backlog:
                    message = f"{self._dropped} log lines were dropped, because the log was read too slowly"
                    notice = logging.LogRecord("modelbay", logging.WARNING, "", 0, message, None, None)
                    self._backlog += self._encoded(notice)
                    self._dropped = 0
                self._changed.notify_all()


def configure(log_format: str, level: str, *, background: bool = False) -> None:
    """Log to standard error. A server does so in the background; a command in order with its other output."""
    handler = _BackgroundHandler() if background else logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("modelbay").setLevel(level.upper())


def flush() -> None:
    """Wait briefly for the lines that have not been written yet."""
    for handler in logging.getLogger().handlers:
        handler.flush()


def show_worker_output() -> None:
    logging.getLogger("modelbay.worker").setLevel(logging.INFO)
