"""A backend's latest answered requests, kept in memory so that a candidate can be tried on them."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

from serving.tickets import Answer, Request

_MOST_BYTES = 16 << 20
_KEY_BYTES = 4096


@dataclass(frozen=True)
class Recorded:
    request: Request
    answer: Answer
    options: dict[str, Any]
    """The backend's, when it answered."""

    @property
    def size(self) -> int:
        outputs = sum(len(each.output) + 200 for each in self.answer.outcomes)
        return self.request.size + outputs


class Sample:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[int, tuple[Recorded, int]] = OrderedDict()
        self._bytes = 0

    def add(self, recorded: Recorded, most: int) -> None:
        """A repeated request takes one place, so that a monitor's probe cannot crowd out the others."""
        if recorded.request.purpose == "job":  # A whole job may take longer than a replay is given.
            first = replace(recorded.request, items=recorded.request.items[:1], progress=None)
            recorded = Recorded(
                first, replace(recorded.answer, outcomes=recorded.answer.outcomes[:1]), recorded.options
            )
        if not most or (size := recorded.size) > _MOST_BYTES // 2:
            return
        request = recorded.request
        key = hash((request.size, request.parameters, request.items[0].content[-_KEY_BYTES:]))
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
