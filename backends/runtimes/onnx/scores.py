"""What the scores of an ONNX classifier mean: which class each stands for, and what they look like."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import BundleError
from backends.plugins.context import Context
from backends.plugins.runner import TensorSpec
from backends.runtimes.onnx.nodes import Classes, Graph
from backends.tensors import containers, scores
from backends.tensors.conversion import cast
from backends.tensors.runner import TensorRunner

_MAX_SAMPLE_SIZE = 1 << 22
_ROUNDING = 0.01


class Columns:
    """Maps score columns to the bundle's labels, if the graph names its classes. `OnnxRunner` owns it."""

    def __init__(self, graph: Graph, name: str, outputs: Sequence[TensorSpec], context: Context) -> None:
        classes = _classes(graph, name, outputs)
        self._order = _order(classes, context.labels)
        self._is_reversed = graph.has_pairwise_scores(name)  # One pair's scores come as [-s, s].
        if self._is_reversed and len(classes) > 2:
            raise BundleError(
                f'the output "{name}" has a score for each pair of classes; convert an SVC that has '
                'probability=True or decision_function_shape="ovr", or set `task: tensors`'
            )
        # Without labels, a column's index could be taken for a class that is a number.
        self._names = (
            [*map(str, classes)] if not context.labels and classes and isinstance(classes[0], int) else []
        )
        columns = [f"i{label}" if isinstance(label, int) else f"s{label}" for label in classes]
        is_spread = name in columns and set(columns) <= {spec.name for spec in outputs}
        self.outputs = columns if is_spread and not context.options.get("scores") else []
        """The outputs that hold the scores, if skl2onnx has written one output per class."""

    def classify(self, row: list[float], context: Context) -> list[dict[str, Any]]:
        if self._is_reversed:
            row = row[::-1]
        if len(self._order) == len(row):
            row = [row[column] for column in self._order]
        answer = scores.classify(row, context)
        if len(self._names) == len(row):
            return [entry | {"label": self._names[int(entry["label"])]} for entry in answer]
        return answer


def _classes(graph: Graph, name: str, outputs: Sequence[TensorSpec]) -> Classes:
    """Return the classes of the score columns.

    In a stacked model the last stage only numbers them, so the names come from the label output.
    """
    score_classes = graph.classes(name)
    labels = (graph.classes(spec.name) for spec in outputs if "float" not in str(spec.dtype))
    named = {(*classes,): classes for classes in labels if classes}
    if len(named) == 1 and score_classes == [*range(len(score_classes))]:
        return named.popitem()[1]
    return score_classes


def _order(classes: Classes, labels: Sequence[str]) -> list[int]:
    """The column of each label. Empty if they are in order."""
    names = [*map(str, classes)]
    if len(names) != len(labels):
        return []
    if sorted(names) == sorted(labels):
        return [*map(names.index, labels)]
    indices = [*map(str, range(len(names)))]
    if sorted(names) == sorted(indices):
        return [*map(names.index, indices)]
    if any(label in names and label != name for label, name in zip(labels, names, strict=True)):
        raise BundleError(
            f"the model's classes are {', '.join(names[:20])}, and `labels` has some in other places; "
            "list them in that order, or by exactly those names"
        )
    return []


def sample_rows(runner: TensorRunner, name: str) -> NDArray[Any] | None:
    """Return an output's rows for synthetic inputs, the same at each load. None if the model rejects them."""
    random = np.random.default_rng(0)
    found = []
    for low, high in ((0, 1), (-3, 3), (0, 100)):
        try:
            feed = {spec.name: _sample(spec, random, low, high) for spec in runner.inputs}
            output = runner.run(feed)
            values = np.asarray((getattr(output, "tensors", None) or output)[name], np.float64)
            rows = values.reshape(len(values) if values.ndim > 1 else 1, -1)
        except Exception:  # Such as a category that the model does not know.
            continue
        found += [row for row in rows if np.isfinite(row).all()]
    return np.array(found) if len(found) > 1 else None


def _sample(spec: TensorSpec, random: np.random.Generator, low: float, high: float) -> Any:
    if spec.dtype == containers.JSON:
        return {}
    shape = []
    for axis, size in enumerate(spec.shape or ()):
        if isinstance(size, int):
            shape.append(size)
        else:
            shape.append(1 if axis == 0 else 8)
    if np.prod(shape) > _MAX_SAMPLE_SIZE:
        raise ValueError
    if spec.dtype == "string":
        return np.full(shape, "text", object)
    return cast(random.uniform(low, high, shape) if "float" in str(spec.dtype) else np.ones(shape), spec)


def lie_between_0_and_1(rows: NDArray[Any]) -> bool:
    return bool(rows.min() >= -_ROUNDING and rows.max() <= 1 + _ROUNDING)


def are_distributions(rows: NDArray[Any]) -> bool:
    add_up = rows.shape[1] > 1 and np.allclose(rows.sum(axis=1), 1, atol=_ROUNDING)
    return bool(add_up and lie_between_0_and_1(rows))
