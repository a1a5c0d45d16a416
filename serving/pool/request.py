"""A request for predictions, its progress through one pool, and its answer."""

import math
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from backends.messages import Call, Item, Outcome
from serving.errors import ModelbayError
from storage.records import Version

Purpose = Literal["client", "job", "copy"]
"""In the order that workers take them. A copy is for a comparison, and nobody waits for it."""

DOES_NOT_FIT = "there is not enough memory for this input; send a smaller one, or give the backend more"


class Progress:
    """Lets another thread see whether a request has begun to run, and call it off."""

    def __init__(self) -> None:
        self.cancelled = False
        self._ticket: Ticket | None = None
        self._withdraw: Callable[[], None] = lambda: None

    @property
    def started(self) -> bool:
        return bool(self._ticket and self._ticket.started)

    def follow(self, ticket: "Ticket", withdraw: Callable[[], None]) -> None:
        self._ticket, self._withdraw = ticket, withdraw
        if self.cancelled:
            withdraw()

    def cancel(self) -> None:
        self.cancelled = True
        self._withdraw()


class Request(Struct):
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
    purpose: Purpose = "client"
    routing_key: str | None = None
    begun: bool = False
    """Whether the caller has had a piece of a stream."""
    gives: Any = None
    """The type that its route needs each output to have, if it needs one."""
    progress: Progress | None = None
    outputs: tuple[str, ...] | None = None
    """The tensors to answer with; see `Call`."""
    each_parameters: Sequence[bytes] = ()
    """For each item, in place of `parameters`."""
    keys: Mapping[str, str] | None = None
    """On the /v1 routes: the keys that the caller sent, by the model's name for each."""

    def check(self, outcome: Outcome) -> None:
        try:
            if self.gives:
                msgspec.json.decode(outcome.output, type=self.gives)
        except msgspec.ValidationError as error:
            raise ModelbayError(
                "model_error", f"the model's output does not suit this route: {error}"
            ) from None

    @property
    def size(self) -> int:
        size = len(self.parameters) + sum(map(len, self.each_parameters)) + 300 * len(self.outputs or ())
        for item in self.items:
            size += len(item.content) + 100 + 500 * len(item.tensors)
        return size

    def again(self, purpose: Purpose) -> Self:
        """The same input, for the server's own use."""
        return replace(
            self,
            purpose=purpose,
            arrived=time.monotonic(),
            streamed=False,
            admitted=True,
            begun=False,
            progress=None,
        )

    def call(self, number: int, index: int) -> Call:
        parameters = self.each_parameters[index] if self.each_parameters else self.parameters
        return Call(number, self.id, self.items[index], parameters, self.streamed, self.outputs)

    def error(self, code: str, message: str, index: int) -> ModelbayError:
        place = f"{self.place}[{index}]" if self.listed else self.place
        return ModelbayError(code, f"{place}: {message}" if self.listed else message, place)

    def failure(self, outcome: Outcome, index: int) -> ModelbayError:
        """The error that a worker has reported. With `keys`, a refusal names the key that is at fault."""
        message = outcome.error or ""
        if not outcome.callers_fault:
            return self.error("model_error", message, index)
        if self.keys is None:
            return self.error("invalid_input", message, index)

        key = self.keys.get(outcome.param or "", self.place)
        if self.listed and key == self.place:
            return self.error("invalid_input", message, index)
        if outcome.param in self.keys:
            message = re.sub(rf"(?<![\w.]){outcome.param}\b", key, message)
        if not message.startswith(f'"{key}"'):
            message = f"{key}: {message}"
        if self.listed and len(self.items) > 1:
            message += f" (for {self.place}[{index}])"
        return ModelbayError("invalid_input", message, key)


def too_many_inputs(limit: int) -> ModelbayError:
    return ModelbayError(
        "too_large", f"there are more inputs than max_queue ({limit}); send fewer at once", "inputs"
    )


class Piece(Struct, frozen=True):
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
        self.deaths: dict[int, int] = {}
        self.strandings = 0
        self.outcomes: dict[int, Outcome] = {}
        self.error: ModelbayError | None = None
        self.started = self.finished = 0.0
        self.ended = False
        self.pieces: SimpleQueue[Piece | None] = SimpleQueue()
        """Ends with None."""
        self.begun = False
        """Whether a piece has gone out, after which the request cannot start again."""

    def next_piece(self) -> Piece | None:
        """None once it has ended. Raises `queue.Empty` at the deadline."""
        return self.pieces.get(
            timeout=None if self.deadline == math.inf else max(0, self.deadline - time.monotonic())
        )

    @property
    def answered(self) -> bool:
        return len(self.outcomes) == len(self.request.items)


Task = tuple[Ticket, int]
"""One item of a ticket, by its index."""


class Answer(Struct, frozen=True):
    """Times are in seconds."""

    version: Version
    outcomes: list[Outcome]
    queued: float
    running: float
    loading: float
    """How long the request waited for the model to load."""
    inference: float

    @property
    def work(self) -> float:
        """The workers' time, with each batch's shared among its items."""
        return sum(
            each.preprocess + each.inference / each.batch_size + each.postprocess for each in self.outcomes
        )

    @property
    def non_finite(self) -> bool:
        return any(outcome.non_finite for outcome in self.outcomes)

    @property
    def usage(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for outcome in self.outcomes:
            total.update(outcome.usage)
        return total


Result = Answer | ModelbayError | None
"""None means that the pool was retired first."""
