"""Turn scores into the labelled answers that classifiers and detectors give."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import InputError
from backends.plugins.context import Context
from backends.plugins.runner import Activation


def activate(logits: NDArray[Any], activation: Activation) -> NDArray[Any]:
    values = logits.astype(np.float64)
    if activation == "softmax":
        powers = np.exp(values - values.max())
        values = powers / powers.sum()
    elif activation == "sigmoid":
        values = np.exp(-np.logaddexp(0, -values))
    return values


def add_up_to_one(rows: NDArray[Any]) -> bool:
    """Whether every row looks like a softmax's output.

    The tolerance allows for the rounding of a quantised softmax, which grows with the number of scores.
    """
    width = rows.shape[1]
    return bool(
        width > 1 and np.all((rows >= 0) & (rows <= 1)) and np.all(abs(rows.sum(1) - 1) <= 0.002 * width)
    )


def top_k(context: Context, default: int | None) -> int | None:
    """The request's validated `top_k` parameter. None means all."""
    count = context.parameters.get("top_k", default)
    if count is None:
        return None
    if isinstance(count, bool) or not isinstance(count, int | float) or count < 1 or count % 1:
        raise InputError(f"parameters.top_k must be a whole number from 1 up, or null for all, not {count!r}")
    return int(count)


def threshold_of(index: int, context: Context) -> float:
    return float(context.threshold[index] if context.labels else context.threshold)


def name_of(index: int, context: Context) -> str:
    return context.mapping[index] if context.labels else str(index)


def classify(scores: Iterable[float], context: Context) -> list[dict[str, Any]]:
    """Label the `top_k` best scores that reach their thresholds, best first.

    A threshold of 0 keeps everything, negative raw scores included.
    """
    ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])
    kept = []
    for index, score in ranked:
        threshold = threshold_of(index, context)
        if threshold and score < threshold:
            continue
        kept.append((index, score))
    return [{"label": name_of(index, context), "score": score} for index, score in kept[: top_k(context, 5)]]
