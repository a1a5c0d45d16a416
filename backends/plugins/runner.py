"""A loaded model, as the worker sees it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from backends.errors import BundleError
from backends.messages import ProtocolHints
from backends.plugins.context import Context
from backends.plugins.image_option import ImageOption

Activation = Literal["softmax", "sigmoid", "none"]


@dataclass(kw_only=True)
class TensorOptions:
    """The options that `TensorRunner` and `Bundle.pick` read."""

    file: str | None = None
    batchable: bool | None = None
    activation: Activation | None = None
    scores: str | None = None
    image: ImageOption | None = None


@dataclass(frozen=True)
class TensorSpec:
    """The name, dtype and shape of one of a model's inputs or outputs."""

    name: str
    dtype: str | None = None
    """A NumPy name, "bfloat16", "string", "bytes" (which takes text too), "json", or None if unknown."""
    shape: tuple[int | str, ...] | None = None
    """A name stands for an axis of any size. None if unknown."""
    required: bool = True

    @classmethod
    def of(cls, name: str, dtype: str, sizes: Iterable[int | None] | None, required: bool = True) -> Self:
        """Make a spec from a shape in which None or -1 stands for any size."""
        if sizes is None:
            return cls(name, dtype, None, required)
        shape: list[int | str] = []
        for axis, size in enumerate(sizes):
            if size is None or size == -1:
                shape.append("batch" if axis == 0 else "any")
            else:
                shape.append(int(size))
        return cls(name, dtype, tuple(shape), required)


class Runner(ABC):
    """A loaded model. `Runtime.load` makes one per worker, and the worker calls it only on its main thread.

    An item passes through the handler's `preprocess`, then `prepare` and `predict`, then either the
    handler's `postprocess` or `finish`.
    """

    task: str = "custom"
    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()
    batchable: bool = True
    """False if `predict` gains nothing from several items; it then gets them one at a time."""
    parameters: Collection[str] | None = None
    """The request parameters that it honours; others are refused. None lets any through."""

    takes_tensors: bool = True
    """False if its items are never arrays. The /v2 routes then tell their callers what to send."""

    facts: Mapping[str, Any] = {}
    """What to show of the model, as JSON values: max_model_len, dimensions, modalities, costs, ..."""
    batch_seconds: float | None = None
    """Keep batches to about this long, so that new requests get their turn."""
    most_at_once: int | None = None
    """The most items that it can hold, if that may be fewer than max_batch_size."""

    _applies_distro: bool = False
    """True if `finish` drops scores below their thresholds, and renames labels by the mapping."""
    _is_foreign: bool = False
    """True if it runs another server's model. A handler.py is then that model's own, and has no hooks. And
    `prepare` gets the undecoded `Item`, with its call in `context._call`."""
    _predicts_tensors: bool = False
    """True if `predict` gives arrays by name. A caller who asks for tensors gets those, without `finish`."""
    _protocol_hints: ProtocolHints = ProtocolHints()
    _wrapped: "Runner | None" = None
    """The model's own runner, if this one only adds a config's names and shapes to it."""

    def prepare(self, item: Any, context: Context) -> Any:
        """Check and convert one item. Raise `InputError` if it is invalid."""
        return item

    @abstractmethod
    def predict(self, items: list[Any], contexts: list[Context]) -> Sequence[Any]:
        """One result per item, in order. An exception in an item's place fails that item alone."""

    def finish(self, output: Any, context: Context) -> Any:
        """Turn one result into the answer."""
        return output

    def on_worker_exit(self) -> None:  # noqa: B027 (it is optional)
        """Clean up, within two seconds. It is not called if the worker is killed or crashes."""


@dataclass(frozen=True)
class Step:
    """What one item produced in one step of a `StreamingRunner`."""

    piece: Any = None
    """Sent at once to a caller who streams."""
    done: bool = False
    output: Any = None
    """The whole result, once it is done."""


class StreamingRunner(Runner):
    """A runner for continuous batching: it works in short steps, between which items join and leave.

    A prepared item holds its own state.
    """

    takes_turns: bool = False
    """True if a step advances only one of the items. It is then given only one item of a job at a time."""

    @abstractmethod
    def step(self, items: list[Any], contexts: list[Context]) -> Sequence[Step | Exception]:
        """Advance the unfinished items, oldest first. A cancelled item is simply not passed again."""

    def predict(self, items: list[Any], contexts: list[Context]) -> Sequence[Any]:
        results: dict[int, Any] = {}
        while unfinished := [position for position in range(len(items)) if position not in results]:
            steps = take_step(
                self,
                [items[position] for position in unfinished],
                [contexts[position] for position in unfinished],
            )
            for position, step in zip(unfinished, steps, strict=True):
                if isinstance(step, BaseException):
                    results[position] = step
                elif step.done:
                    results[position] = step.output
        return [results[position] for position in range(len(items))]


def take_step(
    runner: StreamingRunner, items: list[Any], contexts: list[Context]
) -> list[Step | BaseException]:
    """Call `step`, and check what it returns. A wrong entry becomes its item's error; a wrong list raises."""
    count = len(items)
    returned: object = runner.step(items, contexts)
    if not isinstance(returned, Iterable) or isinstance(returned, str | bytes | Mapping):
        raise BundleError(f"step must return a list with a Step for each item, not {type(returned).__name__}")
    steps = [_checked_step(step) for step in returned]
    if len(steps) != count:
        raise BundleError(f"step returned {len(steps)} results for {count} items")
    return steps


def _checked_step(step: Any) -> Step | BaseException:
    if isinstance(step, BaseException) or (isinstance(step, Step) and type(step.done) is bool):
        return step
    try:
        return Step(step.piece, bool(step.done), step.output)
    except AttributeError:
        return BundleError(
            f"step must return a Step or an exception for each item, not {type(step).__name__}"
        )
    except Exception as error:
        return BundleError(f"a Step's `done` must be true or false: {error}")
