"""A request for predictions, its progress through one pool, and its answer."""

import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from backends.messages import Item, Outcome
from serving.errors import ModelbayError
from storage.records import Version


@dataclass
class Request:
    id: str
    items: Sequence[Item]
    parameters: bytes = b"{}"
    listed: bool = False
    """Whether the items came as a list, so that an error has to say which one it is about."""
    arrived: float = field(default_factory=time.monotonic)
    admitted: bool = False
    """Once one queue has taken the request, no other may turn it away for being full."""

    def error(self, code: str, message: str, index: int) -> ModelbayError:
        place = f"inputs[{index}]" if self.listed else "input"
        return ModelbayError(code, f"{place}: {message}" if self.listed else message, place)


def too_many_inputs(limit: int) -> ModelbayError:
    return ModelbayError(
        "too_large", f"there are more inputs than max_queue ({limit}); send fewer at once", "inputs"
    )


class Ticket:
    """One try at a request. If its pool is retired first, it ends with neither outcomes nor an error, and the
    request starts again in the next pool: all outputs of an answer come from one version and one distro.
    """

    def __init__(self, request: Request, version: Version, deadline: float) -> None:
        self.request = request
        self.version = version
        self.deadline = deadline
        self.waiting = deque(range(len(request.items)))
        self.deaths: Counter[int] = Counter()
        self.outcomes: dict[int, Outcome] = {}
        self.error: ModelbayError | None = None
        self.started = 0.0
        self.ended = threading.Event()

    @property
    def answered(self) -> bool:
        return len(self.outcomes) == len(self.request.items)


Task = tuple[Ticket, int]
"""One item of a ticket, by its index."""


@dataclass(frozen=True)
class Answer:
    """Times are in seconds."""

    version: Version
    outcomes: list[Outcome]
    queued: float
    loading: float
    """How long the request waited for the model to load."""

    @property
    def inference(self) -> float:
        return sum({outcome.inference for outcome in self.outcomes})  # Batch mates report the same time.
