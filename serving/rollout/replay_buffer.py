"""A backend's latest answered requests, kept in memory so that a candidate can be tried on them."""

import threading
import time
from collections import OrderedDict
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from serving.pool.request import Answer, Request

_WINDOW_SECONDS, _SPARE = 0.25, 64
_MOST_BYTES = 16 << 20
_KEY_BYTES = 4096


class Recorded(Struct, frozen=True):
    request: Request
    answer: Answer
    options: dict[str, Any]
    """The backend's, when it answered."""
    outdated: bool = False
    """Whether the active version might answer otherwise by now. It can show faults, but not agreement."""

    @property
    def size(self) -> int:
        outputs = sum(len(each.output) + 200 for each in self.answer.outcomes)
        return self.request.size + outputs


class Sample:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[int, tuple[Recorded, int]] = OrderedDict()
        self._bytes = self._recent = 0
        self._recent_until = 0.0

    def add(self, recorded: Recorded, most: int) -> None:
        """A repeated request takes one place, so that a monitor's probe cannot crowd out the others."""
        if (now := time.monotonic()) > self._recent_until:
            self._recent, self._recent_until = 0, now + _WINDOW_SECONDS
        self._recent += 1
        if self._recent > most + _SPARE:  # In a flood, these would be pushed out again at once.
            return
        if recorded.request.purpose == "job":  # A whole job may take longer than a replay is given.
            first = replace(recorded.request, items=recorded.request.items[:1], progress=None)
            recorded = Recorded(
                first, replace(recorded.answer, outcomes=recorded.answer.outcomes[:1]), recorded.options
            )
        if not most or (size := recorded.size) > _MOST_BYTES // 2:
            return
        key = _key(recorded.request)
        with self._lock:
            self._bytes += size - self._kept.pop(key, (None, 0))[1]
            self._kept[key] = (recorded, size)
        self.trim(most)

    def trim(self, most: int) -> None:
        with self._lock:
            while len(self._kept) > most or self._bytes > _MOST_BYTES:
                self._bytes -= self._kept.popitem(last=False)[1][1]

    def newest_first(self) -> list[Recorded]:
        with self._lock:
            return [recorded for recorded, _ in reversed(self._kept.values())]


def _key(request: Request) -> int:
    """Of a long input it reads only the start, the end, and bytes from all over."""
    first = request.items[0]
    parts = (
        slice(_KEY_BYTES),
        slice(-_KEY_BYTES, None),
        slice(0, None, 1 + len(first.content) // _KEY_BYTES),
    )
    asked = (request.size, request.parameters, *request.each_parameters, request.outputs, first.tensors)
    return hash((asked, *(bytes(first.content[part]) for part in parts)))
