"""Run several requests' tensors as one, where that changes no answer."""

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from backends.plugins.runner import TensorSpec
from backends.tensors.conversion import Tensors
from backends.tensors.grouping import positions_by
from backends.tensors.shapes import next_power_of_two

Run = Callable[[Tensors], dict[str, Any]]


def has_batch_axis(specs: Sequence[TensorSpec]) -> bool:
    """Whether every tensor is declared with a first axis of any size."""
    return bool(specs) and all(spec.shape and isinstance(spec.shape[0], str) for spec in specs)


def groups(feeds: Sequence[Tensors], shared: Collection[str] = ()) -> list[list[int]]:
    """The positions of feeds that agree in everything but their rows."""

    def form(position: int, feed: Tensors) -> Hashable:
        if not all(isinstance(value, np.ndarray) for value in feed.values()):
            return position
        rows = {array.shape[0] if array.ndim else 0 for name, array in feed.items() if name not in shared}
        if len(rows) != 1 or 0 in rows:
            return position
        return tuple(
            (name, array.dtype, repr(array.tolist()) if name in shared else array.shape[1:])
            for name, array in feed.items()
        )

    return positions_by(starmap(form, enumerate(feeds)))


class Merger:
    """A free first axis does not prove that rows are independent: the model may normalise over it, or it may
    be time. So unless the bundle vouches for it, merged answers are compared with separate ones: for the
    first few batches, then ever more rarely. One difference ends merging.
    """

    def __init__(
        self,
        run: Run,
        *,
        enabled: bool,
        vouched: bool,
        shared: Collection[str] = (),
        rounding: float = 0,
        few_shapes: bool = False,
    ) -> None:
        """`few_shapes` fills a merged batch up to a power of two, with copies of its last row."""
        self.enabled = enabled
        self._run = run
        self._vouched = vouched
        self._shared = shared
        self._tolerance = max(1e-4, rounding)
        self._merges = 0
        self._few_shapes = few_shapes

    def run(self, feeds: list[Tensors]) -> list[dict[str, Any]]:
        merged = self._together(feeds) if self.enabled and len(feeds) > 1 else None
        if merged is not None and not self._check_is_due():
            return merged
        separate = [self._run(feed) for feed in feeds]
        if merged is not None and not all(
            _alike(*pair, self._tolerance) for pair in zip(merged, separate, strict=True)
        ):
            self._give_up("its answers depend on the other rows in the batch")
        elif merged is not None and not all(_alike(feeds[0], feed, self._tolerance) for feed in feeds[1:]):
            self._merges += 1  # Copies of one input agree even where rows do mix, so they prove nothing.
        return separate

    def _check_is_due(self) -> bool:
        due = not self._vouched and (self._merges < 8 or self._merges.bit_count() == 1)
        self._merges += not due
        return due

    def _together(self, feeds: list[Tensors]) -> list[dict[str, Any]] | None:
        names = [name for name in feeds[0] if name not in self._shared]
        ends = [0, *accumulate(len(feed[names[0]]) for feed in feeds)]
        size = next_power_of_two(ends[-1]) if self._few_shapes else ends[-1]

        def joined(name: str) -> Any:
            filler = [feeds[-1][name][-1:]] * (size - ends[-1])
            return np.concatenate([*(each[name] for each in feeds), *filler])

        outputs = self._run(feeds[0] | {name: joined(name) for name in names})
        if not all(isinstance(each, np.ndarray) and each.shape[:1] == (size,) for each in outputs.values()):
            self._give_up("an output does not have one row per input row")
            return None
        return [{name: rows[start:end] for name, rows in outputs.items()} for start, end in pairwise(ends)]

    def _give_up(self, reason: str) -> None:
        self.enabled = False
        print(f"Requests to this model are not merged from now on: {reason}.", file=sys.stderr)


def _alike(first: dict[str, Any], second: dict[str, Any], tolerance: float) -> bool:
    return first.keys() == second.keys() and all(
        _close(first[name], second[name], tolerance) for name in first
    )


def _close(first: Any, second: Any, tolerance: float) -> bool:
    if np.shape(first) != np.shape(second):
        return False
    if first.dtype.kind != "f":
        return bool(np.array_equal(first, second))
    tolerance = max(tolerance, 4 * float(np.finfo(first.dtype).eps))
    scale = np.abs(second[np.isfinite(second)]).max(initial=0)
    return bool(np.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True))
