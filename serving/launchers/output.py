"""Read a worker's standard output as lines, at a rate that the server can afford."""

import io
import time
from collections.abc import Callable

_MAX_LINE_BYTES = 8192
_BURST_LINES = 2000
_LINES_PER_SECOND = 1000
_TAIL_LINES = 20
_READ_INTERVAL = 0.01


def forward_lines(pipe: io.RawIOBase, emit: Callable[[str], None]) -> None:
    """Call `emit` with each line until the pipe closes. Blocks, so it needs a thread.

    In a flood only the last lines of each read are kept: those are the ones that explain a crash.
    """
    unfinished = b""
    allowance = float(_BURST_LINES)
    last_read = time.monotonic()
    while chunk := pipe.read(1 << 16):
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        if len(unfinished) > _MAX_LINE_BYTES:
            lines.append(unfinished)
            unfinished = b""

        now = time.monotonic()
        allowance = min(_BURST_LINES, allowance + (now - last_read) * _LINES_PER_SECOND)
        last_read = now
        kept = lines[-max(_TAIL_LINES, int(allowance)) :]
        allowance = max(0, allowance - len(kept))
        if len(kept) < len(lines):
            emit(f"({len(lines) - len(kept)} lines were dropped, because the worker writes too many)")
        for line in kept:
            _emit_in_parts(line, emit)
        if allowance < _BURST_LINES / 2 or len(chunk) > _MAX_LINE_BYTES:  # It may be a flood.
            time.sleep(_READ_INTERVAL)
    if unfinished:
        _emit_in_parts(unfinished, emit)


def _emit_in_parts(line: bytes, emit: Callable[[str], None]) -> None:
    for start in range(0, len(line) or 1, _MAX_LINE_BYTES):
        emit(line[start : start + _MAX_LINE_BYTES].decode(errors="replace").rstrip())
