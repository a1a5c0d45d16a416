"""XGBoost's boosters."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from backends.errors import OWN_ENVIRONMENT, BundleError
from backends.plugins.context import Context
from backends.runtimes.tabular.formats import XGBOOST_CLASSIFIERS
from backends.tables.arrays import coded_matrix
from backends.tables.columns import Column
from backends.tables.model import PREDICT, PROBABILITIES, Outputs, TableModel, from_probabilities
from backends.tables.schema import Row, Schema


class XgboostModel(TableModel):
    """Calls a booster on one array of floats. One `TableRunner` owns it."""

    def __init__(self, booster: Any, context: Context, wrapper: str | None, missing: float = np.nan) -> None:
        """`wrapper` is the kind of scikit-learn estimator that it was fitted as, if it was."""
        booster.set_param({"nthread": context.threads, "device": "cpu"})
        learner = json.loads(booster.save_config())["learner"]
        sizes = learner["learner_model_param"]
        objective = learner["objective"]["name"]
        self._booster = booster
        self._missing = missing
        self._is_linear = learner["gradient_booster"]["name"] == "gblinear"
        self._gives_class = objective == "multi:softmax"
        self._is_multi_label = int(sizes["num_target"]) > 1
        self.schema = Schema.of(columns_of(booster), booster.feature_names, context.options)
        check_categories(self.schema)
        if objective in XGBOOST_CLASSIFIERS and wrapper != "regressor":
            self.classes = np.arange(max(2, int(sizes["num_class"]), int(sizes["num_target"])))
            self.scores = PROBABILITIES

        # After early stopping, the wrappers stop at the best round, and a plain booster uses all.
        stops_at_best = context.options["best_iteration"]
        if stops_at_best is None:
            stops_at_best = wrapper is not None
        best = booster.attr("best_iteration") if stops_at_best and not self._is_linear else None
        self._rounds = (0, 0 if best is None else int(best) + 1)
        self.facts = {"objective": objective, "iterations": self._rounds[1] or booster.num_boosted_rounds()}

    def predict(self, rows: Sequence[Row]) -> Outputs:
        values = coded_matrix(rows, self.schema)
        if self._is_linear:
            import xgboost

            data = xgboost.DMatrix(values, missing=self._missing)
            given = self._booster.predict(data, output_margin=self._gives_class, validate_features=False)
        else:
            given = self._booster.inplace_predict(
                values,
                iteration_range=self._rounds,
                predict_type="margin" if self._gives_class else "value",
                missing=self._missing,
                validate_features=False,
            )
        if self.classes is None:
            return {PREDICT: given}
        if self._gives_class:
            powers = np.exp(given - given.max(axis=1, keepdims=True))
            given = powers / powers.sum(axis=1, keepdims=True)
        return from_probabilities(given, self.classes, self._is_multi_label)


def load(file: Path, context: Context) -> XgboostModel:
    import xgboost

    try:  # From bytes, since XGBoost would otherwise judge the format by the suffix.
        booster = xgboost.Booster(model_file=bytearray(file.read_bytes()))
    except (xgboost.core.XGBoostError, UnicodeError, IndexError) as error:
        raise BundleError(
            f'XGBoost {xgboost.__version__} cannot read "{file.name}": it is damaged, or in the binary '
            'format of old versions. Save it again with `save_model("model.ubj")`, or put the xgboost that '
            f"saved it in requirements.txt, and use {OWN_ENVIRONMENT}"
        ) from error
    saved_as = booster.attr("scikit_learn")
    return XgboostModel(booster, context, saved_as and json.loads(saved_as).get("_estimator_type", ""))


def adapted(loaded: Any, context: Context) -> XgboostModel | None:
    """The model for an unpickled object. None for a wrapper that does more than call its booster."""
    import xgboost

    if isinstance(loaded, xgboost.Booster):
        return XgboostModel(loaded, context, None)
    is_classifier = isinstance(loaded, xgboost.XGBClassifier)
    if is_classifier and loaded.objective not in XGBOOST_CLASSIFIERS:
        return None
    missing = np.nan if loaded.missing is None else loaded.missing
    return XgboostModel(
        loaded.get_booster(), context, "classifier" if is_classifier else "regressor", missing
    )


def columns_of(booster: Any) -> list[Column]:
    """A categorical column has no categories here if the model does not hold them."""
    types = booster.feature_types or ["float"] * booster.num_features()
    if "c" not in types:
        return [Column()] * len(types)
    stored = _stored_categories(booster) or [()] * len(types)
    categorical = Column(kind="category", frame_dtype="category")
    columns = []
    for kind, categories in zip(types, stored, strict=True):
        takes_codes = not booster.feature_names  # It was fitted on an array, which can hold nothing else.
        is_number = kind != "c" or takes_codes
        columns.append(Column() if is_number else dataclasses.replace(categorical, categories=categories))
    return columns


def check_categories(schema: Schema) -> None:
    for column in schema.columns:
        if column.kind == "category" and not column.categories:
            raise BundleError(
                f'the column "{column.name}" is categorical, but the model does not hold its categories: '
                "XGBoost stores none before version 3.1, and garbles those that are not ASCII. List them "
                f'under options.types, in the order of `frame["{column.name}"].cat.categories` in training'
            )


def _stored_categories(booster: Any) -> list[tuple[Any, ...]]:
    """Read from the model's JSON, as `get_categories` shows them only through pyarrow."""
    _, found, rest = booster.save_raw("json").partition(b'"cats":{"enc":')
    columns = json.JSONDecoder().raw_decode(rest.decode())[0] if found else []
    return [*map(_decoded, columns)]


def _decoded(column: dict[str, Any]) -> tuple[Any, ...]:
    values = column["values"]
    if "offsets" not in column:
        return tuple(values)
    if not all(0 <= byte < 128 for byte in values):  # Its offsets count characters, and its values bytes.
        return ()
    return tuple(bytes(values[start:end]).decode() for start, end in itertools.pairwise(column["offsets"]))
