"""Find out a scikit-learn model's column types, by following each column to the first step that reads it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from backends.runtimes.tabular import lightgbm_models, xgboost_models
from backends.tables.columns import Column

_NUMBER, _TEXT, _UNKNOWN = Column(), Column(kind="text"), Column(kind="unknown")
DOCUMENT = Column(kind="text", default="")
_UNUSED = Column(kind="unused", required=False)
_KNOWN_LIBRARIES = ("sklearn", "xgboost", "lightgbm")


def columns_of(steps: Sequence[Any], count: int) -> list[Column]:
    """The `count` columns that go into these steps, which run one after another."""
    if not steps:
        return [_NUMBER] * count
    step, *rest = steps
    if _passes_through(step):
        return columns_of(rest, count)
    if is_own_code(step):
        return [_UNKNOWN] * count
    if hasattr(step, "steps"):
        return columns_of([*(inner for _, inner in step.steps), *rest], count)
    if hasattr(step, "transformers_"):
        return _of_column_transformer(step, rest, count)
    if hasattr(step, "build_analyzer"):
        return [DOCUMENT] * count
    if hasattr(step, "categories_"):
        return [
            _categorical(
                categories, step.handle_unknown != "error" if hasattr(step, "handle_unknown") else True
            )
            for categories in step.categories_
        ]
    if hasattr(step, "statistics_"):
        return _of_imputer(step, rest, count)
    if hasattr(step, "get_booster"):
        return xgboost_models.columns_of(step.get_booster())
    if hasattr(step, "booster_"):
        return lightgbm_models.columns_of(step.booster_)
    if getattr(step, "_preprocessor", None) is not None:  # Histogram boosting, with categorical features.
        return columns_of([step._preprocessor], count)
    columns = None
    for inner in members_of(step):
        if getattr(inner, "n_features_in_", count) == count:
            found = columns_of([inner], count)
            columns = found if columns is None else [*map(_more_telling, columns, found)]
    return columns or [_NUMBER] * count


def members_of(step: Any) -> list[Any]:
    """The fitted estimators that it hands its input to unchanged."""
    if hasattr(step, "transformer_list"):
        return [inner for _, inner in step.transformer_list if inner != "drop"]
    if hasattr(step, "calibrated_classifiers_"):
        return [step.calibrated_classifiers_[0].estimator]
    if hasattr(step, "named_estimators_"):
        return list(step.estimators_)
    is_bagged_on_all_columns = hasattr(step, "estimators_features_") and all(
        np.array_equal(features, range(step.n_features_in_)) for features in step.estimators_features_
    )
    if is_bagged_on_all_columns or type(step).__name__.startswith(("MultiOutput", "OneVsRest")):
        return list(step.estimators_[:1])
    if type(step).__name__ == "FrozenEstimator":
        return [step.estimator]
    if hasattr(step, "estimators_"):  # An ensemble's `estimator_` is only a template.
        return []
    return [
        getattr(step, name) for name in ("best_estimator_", "regressor_", "estimator_") if hasattr(step, name)
    ]


def is_own_code(step: Any) -> bool:
    """Whether it is the user's code, or a third party's. Nothing is known of what that does with a table."""
    if type(step).__name__ == "FunctionTransformer":
        return not _passes_through(step) and not isinstance(step.func, np.ufunc)
    return type(step).__module__.partition(".")[0] not in _KNOWN_LIBRARIES


def _passes_through(step: Any) -> bool:
    if step is None or isinstance(step, str) or hasattr(step, "fit_resample"):  # Samplers only act in `fit`.
        return True
    if type(step).__name__ != "FunctionTransformer":
        return False
    from sklearn.utils import check_array  # Histogram boosting passes its numeric columns through it.

    return step.func is None or (isinstance(step.func, functools.partial) and step.func.func is check_array)


def _of_column_transformer(step: Any, rest: Sequence[Any], count: int) -> list[Column]:
    columns = [_UNUSED] * count
    for name, inner, _ in step.transformers_:
        positions = step._transformer_to_input_indices.get(name, [])
        if (isinstance(inner, str) and inner == "drop") or not len(positions):
            continue
        found = columns_of([inner], len(positions))
        output = step.output_indices_[name]
        if _keeps_values(inner) and output.stop - output.start == len(positions):
            width = max(span.stop for span in step.output_indices_.values())
            found = columns_of(rest, width)[output]
        for position, column in zip(positions, found, strict=True):
            columns[position] = _more_telling(columns[position], column)
    return columns


def _keeps_values(step: Any) -> bool:
    """Whether values leave it as they came, so that a later step decides their type."""
    if hasattr(step, "steps"):
        return all(_keeps_values(inner) for _, inner in step.steps)
    return _passes_through(step) or hasattr(step, "statistics_")


def _of_imputer(step: Any, rest: Sequence[Any], count: int) -> list[Column]:
    fills = step.statistics_.tolist()
    own = [_TEXT if isinstance(fill, str) else _NUMBER for fill in fills]
    indicators = len(step.indicator_.features_) if step.add_indicator else 0  # They follow the columns.
    if not rest or len(step.get_feature_names_out()) != count + indicators:
        return own
    later = columns_of(rest, count + indicators)[:count]
    return [
        first if then.kind in ("unused", "unknown") else then for first, then in zip(own, later, strict=True)
    ]


def _categorical(categories: Any, takes_others: bool) -> Column:
    known = [value for value in categories.tolist() if not (isinstance(value, float) and math.isnan(value))]
    if categories.dtype.kind == "M" or not all(
        isinstance(value, str | int | float | None) for value in known
    ):
        return _UNKNOWN
    return Column("", "category", tuple(known), takes_others) if known else _NUMBER


def _more_telling(first: Column, second: Column) -> Column:
    """For a column that two steps read."""
    if first.kind == second.kind == "category":
        return dataclasses.replace(first, frame_dtype=first.frame_dtype or second.frame_dtype)
    order = ("unused", "unknown", "number", "text", "category")
    return max(first, second, key=lambda column: order.index(column.kind))
