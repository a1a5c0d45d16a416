"""The latest lines that one backend's workers wrote."""

import itertools
import logging
import threading
from collections import deque

from serving.schemas import LogLine, now

_LINES_KEPT = 2000

log = logging.getLogger("modelbay.worker")


class WorkerLog:
    """Shared by a backend's pools. The threads that read the workers' output add to it, so it has a lock."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._lines: deque[LogLine] = deque(maxlen=_LINES_KEPT)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def add(self, pid: int, text: str) -> None:
        with self._lock:
            self._lines.append(LogLine(next(self._numbers), now(), pid, text))
        log.info("%s", text, extra={"backend": self._backend, "pid": pid})

    def after(self, seq: int) -> list[LogLine]:
        with self._lock:
            return [line for line in self._lines if line.seq > seq]

    def last_lines(self, pid: int) -> str:
        """The end of one worker's output, to append to a sentence about its death."""
        lines = [line.text.strip()[:200] for line in self.after(0) if line.pid == pid and line.text]
        # A crash report lists the innermost call first, so its start says more than its end.
        crashes = [number for number, text in enumerate(lines) if text.startswith("Fatal Python error")]
        start = crashes[-1] if crashes else len(lines) - 5
        shown = lines[max(0, start - 2) : start + 8]
        return f"; its last output: {' | '.join(shown)}" if shown else ""
