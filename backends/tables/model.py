"""A table model, as each library's adapter presents it to the runner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.tables.faults import VALUE_ERRORS
from backends.tables.schema import Row, Schema

PREDICT = "predict"
PROBABILITIES = "predict_proba"
MARGINS = "decision_function"
"""The outputs are named for scikit-learn's methods, as MLServer's are."""

Outputs = dict[str, NDArray[Any]]


class TableModel(ABC):
    """A loaded model. One `TableRunner` owns it."""

    schema: Schema
    classes: NDArray[Any] | None = None
    """A classifier's classes, in the order of its scores."""
    scores: str | None = None
    """The output that has a score for each class, if there is one."""
    task: str = "regression"
    """Used if it has no classes."""
    is_row_wise: bool = True
    """Whether a row's answer is sure not to depend on the rows beside it."""
    facts: Mapping[str, Any] = {}

    @abstractmethod
    def predict(self, rows: Sequence[Row]) -> Outputs:
        """`PREDICT`, and the scores if it has any. Each has an entry for each row."""

    def may_refuse_sample(self, error: Exception) -> bool:
        """Whether a sound model may raise this at a made-up row. The user's own code may raise anything."""
        return isinstance(error, VALUE_ERRORS) or not self.is_row_wise


def from_probabilities(given: NDArray[Any], classes: NDArray[Any], is_multi_label: bool = False) -> Outputs:
    """A booster's outputs. For two classes it gives only the second one's probability."""
    if is_multi_label:
        return {PREDICT: (given > 0.5).astype(np.int64), PROBABILITIES: given}
    if given.ndim == 1:
        given = np.column_stack([1 - given, given])
    return {PREDICT: classes[given.argmax(axis=1)], PROBABILITIES: given}
