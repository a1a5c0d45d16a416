"""Name a classifier's classes, and rank them under the distro."""

from collections.abc import Sequence
from typing import Any

from backends.errors import BundleError
from backends.plugins.context import Context
from backends.tables.columns import listed


def label_of(value: Any) -> str:
    """A class as text. 1.0 is "1", as a target with missing values is read as floats."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def order_of(declared: Sequence[str], classes: Sequence[Any]) -> list[int]:
    """For each label in model.yaml, the position of its class.

    Labels that are the classes' own names match by name. Other names stand for numbered classes in order.
    """
    own = [label_of(value).lower() if isinstance(value, bool) else label_of(value) for value in classes]
    given = [label.lower() if label.lower() in own and label not in own else label for label in declared]
    if sorted(given) == sorted(own):
        return [own.index(label) for label in given]
    if len(given) != len(own):
        fault = f"there are {len(given)} labels, but the model has {len(own)} classes"
    elif any(isinstance(value, str) for value in classes) or set(given) & set(own):
        fault = f"the labels are {listed(declared)}, which are not the model's own classes"
    else:
        return list(range(len(own)))
    raise BundleError(f"{fault}: {listed(own)}. List those as `labels`, and rename them with `mapping`")


def ranked(
    scores: list[float], chosen: int | None, count: int | None, context: Context
) -> list[dict[str, Any]]:
    """The first `count` labels that reach their thresholds, best first.

    The class that the model chose leads even if another scores more, as under a tuned decision threshold.
    """
    order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    if chosen is not None and order[0] != chosen:
        order.remove(chosen)
        order.insert(0, chosen)
    thresholds, names = context.threshold, context.mapping
    return [
        {"label": names[index], "score": scores[index]}
        for index in order
        if not thresholds[index] or scores[index] >= thresholds[index]
    ][:count]
