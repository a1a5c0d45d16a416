"""LightGBM's boosters."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from backends.errors import BundleError
from backends.plugins.context import Context
from backends.runtimes.tabular.formats import LIGHTGBM_CLASSIFIERS
from backends.tables.arrays import coded_matrix
from backends.tables.columns import Column, listed
from backends.tables.model import PREDICT, PROBABILITIES, Outputs, TableModel, from_probabilities
from backends.tables.schema import Row, Schema


class LightgbmModel(TableModel):
    """Calls a booster on one array of floats. One `TableRunner` owns it."""

    def __init__(
        self, booster: Any, context: Context, classes: Any = None, is_regressor: bool = False
    ) -> None:
        self._booster = booster
        self._threads = context.threads
        self._rounds = -1 if context.options["best_iteration"] is False else None  # None stops at the best.
        self.schema = Schema.of(columns_of(booster), names_of(booster), context.options)
        _check_categories(self.schema, booster.pandas_categorical or [])
        objective = _objective(booster)
        if objective in LIGHTGBM_CLASSIFIERS and not is_regressor:
            numbered = np.arange(max(2, booster.num_model_per_iteration()))
            self.classes = numbered if classes is None else np.array(classes.tolist())
            self.scores = PROBABILITIES
        best = max(0, booster.best_iteration) if self._rounds is None else 0
        self.facts = {"objective": objective, "iterations": best or booster.current_iteration()}

    def predict(self, rows: Sequence[Row]) -> Outputs:
        values = coded_matrix(rows, self.schema)
        given = self._booster.predict(values, num_iteration=self._rounds, num_threads=self._threads)
        return {PREDICT: given} if self.classes is None else from_probabilities(given, self.classes)


def load(file: Path, context: Context) -> LightgbmModel:
    import lightgbm

    # Reading text turns CRLF into LF. LightGBM finds its trees by offsets, and aborts if they are off.
    text = file.read_text(encoding="utf-8", errors="replace")
    if "\nend of trees" not in text or "\nend of parameters" not in text:
        raise BundleError(f'"{file.name}" is cut short, or is no LightGBM model; copy it again')
    try:
        return LightgbmModel(lightgbm.Booster(model_str=text), context)
    except lightgbm.basic.LightGBMError as error:
        raise BundleError(f'LightGBM cannot read "{file.name}": {error}') from None


def adapted(loaded: Any, context: Context) -> LightgbmModel | None:
    """The model for an unpickled object. None for a wrapper that does more than call its booster."""
    import lightgbm

    if isinstance(loaded, lightgbm.Booster):
        return LightgbmModel(loaded, context)
    if not isinstance(loaded, lightgbm.LGBMClassifier):
        return LightgbmModel(loaded.booster_, context, is_regressor=True)
    is_plain = _objective(loaded.booster_) in LIGHTGBM_CLASSIFIERS
    return LightgbmModel(loaded.booster_, context, loaded.classes_) if is_plain else None


def names_of(booster: Any) -> list[str] | None:
    names: list[str] = booster.feature_name()
    return None if names == [f"Column_{index}" for index in range(len(names))] else names


def columns_of(booster: Any) -> list[Column]:
    """The model lists the categories of pandas' categorical columns, but not which columns those were.

    They are the features that it splits by category, if the two lists fit. Otherwise all are left as numbers.
    """
    columns = [Column()] * booster.num_feature()
    text = booster.model_to_string(num_iteration=1)
    positions = sorted(map(int, re.findall(r"\d+", _line(text, r"\[categorical_feature: "))))
    stored = booster.pandas_categorical or []
    if len(positions) != len(stored):
        return columns
    seen_codes = _line(text, "feature_infos=").split()
    for position, categories in zip(positions, stored, strict=True):
        if any(int(code) >= len(categories) for code in re.findall(r"-?\d+", seen_codes[position])):
            return [Column()] * len(columns)
        columns[position] = Column("", "category", tuple(categories), True, "category")
    return columns


def _check_categories(schema: Schema, stored: list[list[Any]]) -> None:
    if stored and [list(column.categories) for column in schema.columns if column.categories] != stored:
        lists = "; ".join(f"[{listed(categories)}]" for categories in stored)
        raise BundleError(
            f"the model was fitted on categorical columns with the categories {lists}, but does not say "
            "which columns those are. Give each of these lists under its column's name in options.types"
        )


def _objective(booster: Any) -> str:
    return _line(booster.model_to_string(num_iteration=1), "objective=").partition(" ")[0] or "custom"


def _line(text: str, start: str) -> str:
    found = re.search(f"^{start}(.*)", text, re.MULTILINE)
    return found[1] if found else ""
