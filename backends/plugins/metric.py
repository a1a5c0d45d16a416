"""What a plugin implements to score a model's answers against a labelled set."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any


class Metric(ABC):
    """A way to score answers. It keeps no state, and runs in the server's threads, not in a worker.

    A score is worked out from counts that add up over rows, so a set of any size takes little memory, and
    any part of it can be scored: one row, one label, or all but a few rows, which gives the interval.
    """

    name: str
    higher_is_better = True
    """If false, the score is an error, and the policy's `max_score_drop` is a share of it."""
    uses_labels = False
    """Whether expected values are labels. They are then checked against the model's, and scored apart."""

    def read_expected(self, value: Any) -> Any:
        """Turn a row's `expected` into the JSON value that `count` takes. Raise ValueError to refuse it."""
        return value

    def read_answer(self, output: Any, expected: Any, labels: Sequence[str]) -> Any:
        """Turn the model's output into the JSON value that `count` takes. Raise ValueError to fail the row.

        `expected` is as the set has it, and `labels` are the model's, if it has any.
        """
        return output

    @abstractmethod
    def count(self, expected: Any, answer: Any) -> Mapping[str, float]:
        """What one row adds to the totals. `answer` is None if the model failed the row.

        Where `expected` is a number or a list of numbers, and not a label, a failed row gets the set's
        farthest value for its answer instead.
        """

    @abstractmethod
    def score(self, totals: Mapping[str, float]) -> float:
        """The score of the rows whose counts add up to `totals`. A count that no row has made is absent."""
