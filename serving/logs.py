"""The server's log: one line per record, for people or as JSON."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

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


def configure(log_format: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("modelbay").setLevel(level.upper())


def show_worker_output() -> None:
    logging.getLogger("modelbay.worker").setLevel(logging.INFO)
