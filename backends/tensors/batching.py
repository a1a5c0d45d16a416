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

_ALWAYS_CHECKED_MERGES = 8


def has_batch_axis(specs: Sequence[TensorSpec]) -> bool:
    """Whether every tensor is declared with a first axis of any size."""
    return bool(specs) and all(spec.shape and isinstance(spec.shape[0], str) for spec in specs)


def groups(feeds: Sequence[Tensors], shared: Collection[str] = ()) -> list[list[int]]:
    """Group the feeds that can be concatenated, and return each group's positions.

    They must agree in names, dtypes, every axis but the first, and the values of the `shared` inputs.
    """

    def group_key(position: int, feed: Tensors) -> Hashable:
        # A feed that cannot be merged gets its position as its key, and so a group of its own.
        if not all(isinstance(value, np.ndarray) for value in feed.values()):
            return position
        rows = {array.shape[0] if array.ndim else 0 for name, array in feed.items() if name not in shared}
        if len(rows) != 1 or 0 in rows:
            return position
        return tuple(
            (name, array.dtype, repr(array.tolist()) if name in shared else array.shape[1:])
            for name, array in feed.items()
        )

    return positions_by(starmap(group_key, enumerate(feeds)))


class Merger:
    """Concatenates several requests along the first axis, runs the model once, and splits the outputs.

    A dynamic first axis does not prove that rows are independent: the model may normalise over it, or it may
    be time. So unless the bundle sets `batchable: true`, merged answers are compared with separate ones: for
    the first few batches, then ever more rarely. One difference disables merging for good.

    A `TensorRunner` owns it, and only the worker's main thread uses it.
    """

    def __init__(
        self,
        run: Run,
        *,
        enabled: bool,
        trusted: bool,
        shared: Collection[str] = (),
        rounding: float = 0,
        pad_to_power_of_two: bool = False,
    ) -> None:
        """`trusted` skips the comparisons. `pad_to_power_of_two` pads a batch with copies of its last row."""
        self.enabled = enabled
        self._run = run
        self._trusted = trusted
        self._shared = shared
        self._tolerance = max(1e-4, rounding)
        self._merges = 0
        self._pad_to_power_of_two = pad_to_power_of_two

    def run(self, feeds: list[Tensors]) -> list[dict[str, Any]]:
        """Run one of the groups that `groups` found, and return each feed's outputs."""
        merged = self._run_merged(feeds) if self.enabled and len(feeds) > 1 else None
        if merged is None:
            return [self._run(feed) for feed in feeds]
        if not self._check_is_due():
            self._merges += 1
            return merged
        separate = [self._run(feed) for feed in feeds]
        if not all(_all_close(*pair, self._tolerance) for pair in zip(merged, separate, strict=True)):
            self._disable("its answers depend on the other rows in the batch")
        elif not all(_all_close(feeds[0], feed, self._tolerance) for feed in feeds[1:]):
            # Count the check only if the inputs differ: copies of one input agree even where rows do mix.
            self._merges += 1
        return separate

    def _check_is_due(self) -> bool:
        """Whether to compare this merge with separate runs: the first few, then at each power of two."""
        if self._trusted:
            return False
        return self._merges < _ALWAYS_CHECKED_MERGES or self._merges.bit_count() == 1

    def _run_merged(self, feeds: list[Tensors]) -> list[dict[str, Any]] | None:
        """Run the feeds as one batch. Returns None, and disables merging, if the outputs cannot be split."""
        names = [name for name in feeds[0] if name not in self._shared]
        ends = [0, *accumulate(len(feed[names[0]]) for feed in feeds)]
        size = next_power_of_two(ends[-1]) if self._pad_to_power_of_two else ends[-1]

        def joined(name: str) -> Any:
            padding = [feeds[-1][name][-1:]] * (size - ends[-1])
            return np.concatenate([*(feed[name] for feed in feeds), *padding])

        outputs = self._run(feeds[0] | {name: joined(name) for name in names})
        if not all(isinstance(rows, np.ndarray) and rows.shape[:1] == (size,) for rows in outputs.values()):
            self._disable("an output does not have one row per input row")
            return None
        return [{name: rows[start:end] for name, rows in outputs.items()} for start, end in pairwise(ends)]

    def _disable(self, reason: str) -> None:
        self.enabled = False
        print(f"Requests to this model are not merged from now on: {reason}.", file=sys.stderr)


def _all_close(first: dict[str, Any], second: dict[str, Any], tolerance: float) -> bool:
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
