"""A request for predictions, its progress through one pool, and its answer."""

import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

from backends.messages import Call, Item, Outcome
from serving.errors import ModelbayError
from storage.records import Version

DOES_NOT_FIT = "there is not enough memory for this input; send a smaller one, or give the backend more"


@dataclass
class Request:
    id: str
    items: Sequence[Item]
    parameters: bytes = b"{}"
    listed: bool = False
    """Whether the items came as a list, so that an error has to say which one it is about."""
    place: str = "input"
    """What the caller calls the items."""
    streamed: bool = False
    arrived: float = field(default_factory=time.monotonic)
    admitted: bool = False
    """Once one queue has taken the request, no other may turn it away for being full."""

    def call(self, number: int, index: int) -> Call:
        return Call(number, self.id, self.items[index], self.parameters, self.streamed)

    def error(self, code: str, message: str, index: int) -> ModelbayError:
        place = f"{self.place}[{index}]" if self.listed else self.place
        return ModelbayError(code, f"{place}: {message}" if self.listed else message, place)


def too_many_inputs(limit: int) -> ModelbayError:
    return ModelbayError(
        "too_large", f"there are more inputs than max_queue ({limit}); send fewer at once", "inputs"
    )


@dataclass(frozen=True)
class Piece:
    """A part of one item's output, for a caller who streams."""

    version: Version
    index: int
    outcome: Outcome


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
        self.pieces: SimpleQueue[Piece | None] = SimpleQueue()
        """Ends with None."""
        self.begun = False
        """Whether a piece has gone out, after which the request cannot start again."""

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
    running: float
    loading: float
    """How long the request waited for the model to load."""

    @property
    def inference(self) -> float:
        """Batch mates report the same time, and items that run side by side overlap."""
        return min(sum({outcome.inference for outcome in self.outcomes}), self.running)

    @property
    def usage(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for outcome in self.outcomes:
            total.update(outcome.usage)
        return total
