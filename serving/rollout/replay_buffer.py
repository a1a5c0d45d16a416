"""A backend's latest answered requests, kept in memory so that a candidate can be tried on them."""

from collections import OrderedDict
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from serving.pool.pool import Pool
from serving.pool.request import Answer, Request

_MAX_BYTES = 16 << 20
_KEY_BYTES = 2048
_KEY_SAMPLES = 256
# In a flood, only the first requests of each window are kept: the others would be pushed out again at once.
_WINDOW_SECONDS = 0.25
_EXTRA_PER_WINDOW = 64
_BYTES_PER_REQUEST = 64 << 10


class Recorded(Struct, frozen=True):
    request: Request
    answer: Answer
    options: dict[str, Any]
    """The backend's, when it answered."""
    outdated: bool = False
    """Whether the active version might answer otherwise by now. It can show faults, but not agreement."""


class ReplayBuffer:
    """Owned by a backend's safeguards, on the event loop."""

    def __init__(self) -> None:
        self.restored: list[Request] = []
        """From before a restart, newest first. They have no answers, and give way to new requests."""
        self.changes = 0
        self._entries: OrderedDict[int, tuple[Recorded, int]] = OrderedDict()
        self._bytes = 0
        self._room_in_window = 0
        self._window_ends = 0.0

    def add(self, request: Request, answer: Answer, pool: Pool) -> None:
        """Keep an answered request. Repeats take one place, so a monitor cannot crowd out the others."""
        if request.arrived > self._window_ends:
            self._window_ends = request.arrived + _WINDOW_SECONDS
            self._room_in_window = pool.settings.sample_size + _EXTRA_PER_WINDOW
        self._room_in_window -= 1
        if self._room_in_window < 0 or not (max_requests := pool.settings.sample_size):
            return

        if request.progressed_at and answer.running > pool.settings.timeout:  # It would hold up a switch.
            return
        if request.purpose == "job":  # A whole job may take longer than a replay is given.
            request = replace(request, items=request.items[:1])
            answer = replace(answer, outcomes=answer.outcomes[:1], size=len(answer.outcomes[0].output))
        size = request.size + answer.size + 200 * len(answer.outcomes)
        if size > _MAX_BYTES // 2:
            return
        # A large request counts for several, as it takes longer to tell apart.
        self._room_in_window -= size // _BYTES_PER_REQUEST

        request = request.copy("copy")
        key = _key(request)
        if key in self._entries:
            self._bytes -= self._entries.pop(key)[1]
        self._entries[key] = (Recorded(request, answer, pool.settings.options), size)
        self._bytes += size
        self.trim(max_requests)

    def trim(self, max_requests: int) -> None:
        while len(self._entries) > max_requests or self._bytes > _MAX_BYTES:
            _, (_, size) = self._entries.popitem(last=False)
            self._bytes -= size
        del self.restored[max_requests - len(self._entries) :]
        self.changes += 1

    def count(self) -> int:
        return len(self._entries) + len(self.restored)

    def requests(self) -> list[Request]:
        """Newest first, and within the buffer's size."""
        requests, size = [], 0
        for request in [recorded.request for recorded in self.newest_first()] + self.restored:
            if (size := size + request.size) <= _MAX_BYTES:
                requests.append(request)
        return requests

    def newest_first(self) -> list[Recorded]:
        return [recorded for recorded, _ in reversed(self._entries.values())]


def _key(request: Request) -> int:
    """Tell requests apart cheaply: of a long input, read only the start, the end, and bytes from all over."""
    first = request.items[0]
    content = bytes(first.content)  # It may be `Chunks`.
    asked = (request.size, request.parameters, *request.item_parameters, request.outputs, first.tensors)
    samples = (content[:_KEY_BYTES], content[-_KEY_BYTES:], content[:: 1 + len(content) // _KEY_SAMPLES])
    return hash((asked, *samples))
