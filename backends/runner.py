"""A loaded model, as the worker sees it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from backends.context import Context

Activation = Literal["softmax", "sigmoid", "none"]


@dataclass(kw_only=True)
class TensorOptions:
    """The options that `TensorRunner` and `Bundle.pick` read."""

    file: str | None = None
    batchable: bool | None = None
    activation: Activation | None = None


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str | None = None
    """A NumPy name, "bfloat16" or "string". None if unknown."""
    shape: tuple[int | str, ...] | None = None
    """A name stands for an axis of any size. None if unknown."""
    required: bool = True


class Runner(ABC):
    """An item passes through: the handler's `preprocess`, `prepare`, `predict`, then either the
    handler's `postprocess` or `finish`.
    """

    task: str = "custom"
    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()
    batchable: bool = True
    """False if `predict` gains nothing from several items; it then gets them one at a time."""
    parameters: Collection[str] | None = None
    """The request parameters that it honours; others are refused. None lets any through."""

    def prepare(self, item: Any, context: Context) -> Any:
        """Check and convert one item. Raise `InputError` if it is no good."""
        return item

    @abstractmethod
    def predict(self, items: list[Any], contexts: list[Context]) -> Sequence[Any]:
        """One result per item, in order. An exception in an item's place fails that item alone."""

    def finish(self, output: Any, context: Context) -> Any:
        """Turn one result into the answer."""
        return output
