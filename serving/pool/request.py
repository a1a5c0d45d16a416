"""A request for predictions, and its answer. Every protocol's adapter makes one and renders the other."""

import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from backends.messages import Call, Item, Outcome
from serving.errors import ModelbayError
from serving.worker.chunks import Chunks
from storage.records import Version

Purpose = Literal["client", "job", "copy"]
"""In the order that workers take them. A copy is for comparing two versions, and no client waits for it."""

OUT_OF_MEMORY = "there is not enough memory for this input; send a smaller one, or give the backend more"

_MAX_COPY_ANSWER_BYTES = 256 << 20


class Budget(Protocol):
    """The memory that a request's outputs may take in the server."""

    def charge(self, size: int) -> None:
        """Raise ModelbayError if there is no room for this many more bytes."""

    def refund(self, size: int) -> None: ...


class FixedBudget:
    """A budget that one request has to itself."""

    def __init__(self, limit: int, message: str) -> None:
        self._bytes_left = limit
        self._message = message

    def charge(self, size: int) -> None:
        if size > self._bytes_left:
            raise ModelbayError("too_large", self._message)
        self._bytes_left -= size

    def refund(self, size: int) -> None:
        self._bytes_left += size


def _default_budget() -> Budget:
    return FixedBudget(_MAX_COPY_ANSWER_BYTES, f"the answer is larger than {_MAX_COPY_ANSWER_BYTES:,} bytes")


class Run(Struct, frozen=True):
    """A request's time in one pool, for its trace. Times are in seconds, and moments are monotonic."""

    backend: str
    model: str
    """As name:version."""
    items: int
    arrived: float
    loaded_at: float
    """Until when it waited for the model to load. This is `arrived` if it did not."""
    started_at: float | None
    first_token_at: float | None
    ended_at: float
    error_code: str | None = None
    preprocess: float = 0.0
    inference: float = 0.0
    postprocess: float = 0.0
    batch_size: int = 0
    usage: Mapping[str, int] = {}


class Request(Struct):
    """Belongs to the task that asks. The queue keeps the fields from `admitted` on up to date."""

    id: str
    items: Sequence[Item]
    parameters: bytes = b"{}"
    listed: bool = False
    """Whether the items came as a list, so that an error has to say which one it is about."""
    field_name: str = "input"
    """What the caller calls the items."""
    budget: Budget = field(default_factory=_default_budget)
    routing_key: str | None = None
    runs: list[Run] | None = None
    """If it is traced: each pool that answers or fails it adds one."""
    purpose: Purpose = "client"
    arrived: float = field(default_factory=time.monotonic)
    on_pieces: "Callable[[list[Piece]], Awaitable[None]] | None" = None
    """For a caller who streams: takes the pieces as they are made."""
    output_type: Any = None
    """The type that its route needs each output to have, if it needs one."""
    outputs: tuple[str, ...] | None = None
    """The tensors to answer with; see `Call`."""
    item_parameters: Sequence[bytes] = ()
    """For each item, in place of `parameters`."""
    keys: Mapping[str, str] | None = None
    """On the /v1 routes: the keys that the caller sent, by the model's name for each."""
    items_fail_alone: bool = False
    """Whether an item's failure goes into `Answer.errors`, rather than failing the request."""
    is_copy: bool = False
    """Whether the server made it from another request, whichever lane it takes."""
    admitted: bool = False
    """Once one queue has taken the request, no other may turn it away for being full."""
    started: bool = False
    """Whether a worker has taken one of its items."""
    streaming: bool = False
    """Whether a piece has been made for the caller, after which the request cannot start again."""
    has_first_token: bool = False
    """Whether the metrics have its first token, which another pool may make again."""
    progressed_at: float = 0.0
    """When a worker last reported progress on it. Its timeout runs from then, in a later pool too."""
    lost_time: float = 0.0
    """Seconds that it lost to faults in earlier pools, which do not count against its timeout."""

    @property
    def size(self) -> int:
        """About how much memory it takes."""
        size = len(self.parameters) + sum(map(len, self.item_parameters)) + 300 * len(self.outputs or ())
        for item in self.items:
            size += len(item.content) + 100 + 500 * len(item.tensors)
            if item.envelope:
                size += len(item.envelope.content)
        return size

    def copy(self, purpose: Purpose) -> Self:
        """The same input, for the server's own use. It holds nothing of the client's connection or lease."""
        items = self.items
        content = items[0].content
        if isinstance(content, Chunks) and content.lease:  # Such a request has only this item.
            items = [replace(items[0], content=bytes(content))]
        return replace(
            self,
            items=items,
            runs=None,
            purpose=purpose,
            is_copy=True,
            arrived=time.monotonic(),
            budget=_default_budget(),
            on_pieces=None,
            admitted=True,
            streaming=False,
            lost_time=0.0,
        )

    def check_outputs(self, outcomes: Sequence[Outcome]) -> None:
        """Raise unless each has the `output_type`."""
        try:
            for outcome in outcomes:
                msgspec.json.decode(outcome.output, type=self.output_type)
        except msgspec.ValidationError as error:
            message = f"the model's output does not suit this route: {error}"
            raise ModelbayError("model_error", message) from None

    def call(self, number: int, index: int) -> Call:
        parameters = self.item_parameters[index] if self.item_parameters else self.parameters
        return Call(number, self.id, self.items[index], parameters, self.on_pieces is not None, self.outputs)

    def error(self, code: str, message: str, index: int) -> ModelbayError:
        name = f"{self.field_name}[{index}]" if self.listed else self.field_name
        return ModelbayError(code, f"{name}: {message}" if self.listed else message, name)

    def failure(self, outcome: Outcome, index: int) -> ModelbayError:
        """The error that a worker has reported. With `keys`, a refusal names the key that is at fault."""
        if outcome.out_of_memory:  # The library's own words go to the log: they list other processes.
            return self.error("out_of_memory", OUT_OF_MEMORY, index)
        message = outcome.error or ""
        if outcome.head:
            error = self.error("invalid_input" if outcome.callers_fault else "model_error", message, index)
            return ModelRefusal(error.code, error.message, error.param, outcome.head.status, outcome)
        if not outcome.callers_fault:
            return self.error("model_error", message, index)
        if self.keys is None:
            return self.error("invalid_input", message, index)

        key = self.keys.get(outcome.param or "", self.field_name)
        if self.listed and key == self.field_name:
            return self.error("invalid_input", message, index)
        if outcome.param in self.keys:
            message = re.sub(rf"(?<![\w.]){outcome.param}\b", key, message)
        if not message.startswith(f'"{key}"'):
            message = f"{key}: {message}"
        if self.listed and len(self.items) > 1:
            message += f" (for {self.field_name}[{index}])"
        return ModelbayError("invalid_input", message, key)


def too_many_inputs(limit: int) -> ModelbayError:
    return ModelbayError(
        "too_large", f"there are more inputs than max_queue ({limit}); send fewer at once", "inputs"
    )


class Overloaded(ModelbayError):
    """A request failed because others were ahead of it: the queue was full, or it timed out after waiting."""


class ModelRefusal(ModelbayError):
    """A failure for which the model has chosen the status. The outcome has the head, and any body."""

    def __init__(self, code: str, message: str, param: str | None, status: int, outcome: Outcome) -> None:
        super().__init__(code, message, param, status)
        self.args = (code, message, param, status, outcome)  # For `copy.copy`.
        self.outcome = outcome


class Piece(Struct, frozen=True):
    """A part of one item's output, for a caller who streams."""

    version: Version
    index: int
    outcome: Outcome


class Answer(Struct, frozen=True):
    """One outcome for each item, all from one version. Times are in seconds."""

    version: Version
    outcomes: list[Outcome]
    size: int
    """The bytes of the outputs."""
    queued: float
    running: float
    loading: float
    """How long the request waited for the model to load."""
    inference: float
    errors: Mapping[int, ModelbayError] | None = None
    """With `Request.items_fail_alone`: by the item's index. Such an item's outcome is empty."""

    @property
    def worker_seconds(self) -> float:
        """The workers' time, with each batch's shared among its items."""
        return sum(
            outcome.preprocess + outcome.inference / outcome.batch_size + outcome.postprocess
            for outcome in self.outcomes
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
"""What became of a request in one pool. None means that the pool was retired first."""
