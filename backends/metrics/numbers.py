"""The metric for regressors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from backends.metrics.outputs import flattened, is_number, unwrapped
from backends.plugins.metric import Metric

_NUMBER_KEYS = ("prediction", "value", "score", "logits")
_MAX_MAGNITUDE = 1e100  # Sums and squares of these are still finite.


class MeanAbsoluteError(Metric):
    """How far the answer is from the expected number, or from each of several, on average."""

    name = "mae"
    higher_is_better = False

    def read_expected(self, value: Any) -> list[float]:
        return _numbers(value, "a number or a list of numbers")

    def read_answer(self, output: Any, expected: Any, labels: Sequence[str]) -> list[float]:
        numbers = _numbers(unwrapped(output, _NUMBER_KEYS), "a finite number or a list of them")
        if len(numbers) != len(flattened(expected)):
            raise ValueError(f"it has {len(numbers)} number(s), not {len(flattened(expected))}")
        return numbers

    def count(self, expected: list[float], answer: list[float]) -> Mapping[str, float]:
        errors = (abs(wanted - given) for wanted, given in zip(expected, answer, strict=True))
        return {"numbers": len(expected), "error": math.fsum(errors)}

    def score(self, totals: Mapping[str, float]) -> float:
        return totals["error"] / totals["numbers"]


def _numbers(value: Any, wanted: str) -> list[float]:
    numbers = flattened(value)
    if not numbers or not all(is_number(number) and abs(number) < _MAX_MAGNITUDE for number in numbers):
        raise ValueError(f"it is not {wanted}")
    return numbers
