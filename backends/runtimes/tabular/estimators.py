"""scikit-learn's estimators and pipelines, and others that have their interface."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import BundleError
from backends.plugins.context import Context
from backends.runtimes.tabular import estimator_columns, lightgbm_models, xgboost_models
from backends.tables import arrays
from backends.tables.columns import Column
from backends.tables.model import MARGINS, PREDICT, PROBABILITIES, Outputs, TableModel
from backends.tables.schema import Row, Schema
from backends.tensors.datatypes import INPUT

# Their `predict` is the best of `predict_proba`, so one pass gives both. Others are asked for each.
_CHOOSE_THE_LIKELIEST = {
    *("LogisticRegression", "LogisticRegressionCV", "DecisionTreeClassifier", "MLPClassifier"),
    *("RandomForestClassifier", "ExtraTreesClassifier", "KNeighborsClassifier", "CalibratedClassifierCV"),
    *("GradientBoostingClassifier", "HistGradientBoostingClassifier", "XGBClassifier", "LGBMClassifier"),
}


class EstimatorModel(TableModel):
    """Calls an estimator on the kind of input that it was fitted on. One `TableRunner` owns it."""

    def __init__(self, estimator: Any, context: Context) -> None:
        self._estimator = estimator
        self._floats = "float64"
        parts = list(_parts_of(estimator, set()))
        for part in parts:
            _limit_threads(part, context.threads)
        self.is_row_wise = not any(map(estimator_columns.is_own_code, parts))
        self._needs_pandas_output = any(map(_relies_on_global_pandas_output, parts))
        self._as_input: Callable[[Sequence[Row]], Any]
        self._find_inputs(context.options)
        xgboost_models.check_categories(self.schema)
        self._find_outputs()
        self.facts = {"estimator": type(_last_step(estimator)).__name__}

    def _find_inputs(self, options: dict[str, Any]) -> None:
        first = _first_step(self._estimator)
        names = _names_of(self._estimator)
        count = getattr(self._estimator, "n_features_in_", None) or getattr(first, "n_features_in_", None)
        if type(first).__name__ == "DictVectorizer":
            columns = _dict_columns(first)
            self.schema = Schema.of(list(columns.values()), columns, options)
            self._as_input = self._as_dicts
        elif count:
            self.schema = Schema.of(estimator_columns.columns_of([self._estimator], count), names, options)
            self._as_input = self._as_matrix if names is None else self._as_frame
        elif len(options["columns"] or ()) <= 1 and self._takes_texts(first):
            self.schema = Schema.of([estimator_columns.DOCUMENT], options["columns"] or [INPUT], options)
            self._as_input = lambda rows: [row[0] or "" for row in rows]
        elif given := options["columns"]:
            self.schema = Schema.of([Column(kind="unknown")] * len(given), None, options)
            self._as_input = self._as_frame
        else:
            raise BundleError(
                f"its {type(first).__name__} does not say which columns it takes; if it has been fitted, "
                "list them in options.columns"
            )

    def _takes_texts(self, first: Any) -> bool:
        if hasattr(first, "build_analyzer"):
            return True
        try:
            return len(self._estimator.predict(["one text", "another"])) == 2
        except Exception:  # The user's code may raise anything at an input that it was not written for.
            return False

    def _as_frame(self, rows: Sequence[Row]) -> Any:
        return arrays.frame(rows, self.schema, self._floats)

    def _as_matrix(self, rows: Sequence[Row]) -> Any:
        return arrays.matrix(rows, self.schema, self._floats)

    def _as_dicts(self, rows: Sequence[Row]) -> Any:
        names = self.schema.names
        return [{key: cell for key, cell in zip(names, row, strict=True) if cell is not None} for row in rows]

    def _find_outputs(self) -> None:
        from sklearn.base import is_outlier_detector

        estimator, last = self._estimator, _last_step(self._estimator)
        tried = self._try_sample()
        classes = getattr(estimator, "classes_", None)
        targets = tried.shape[1] if tried is not None and tried.ndim > 1 else 1
        has_several_targets = isinstance(classes, list) or targets > 1
        self._chooses_likeliest = type(last).__name__ in _CHOOSE_THE_LIKELIEST and not has_several_targets
        if not estimator_columns.is_own_code(last) and is_outlier_detector(last):
            classes = np.array([-1, 1])
        if isinstance(classes, list) and np.ndim(classes[0]):  # The classes of each target.
            is_multi_label = all(list(target) == [0, 1] for target in classes)
            classes = np.arange(len(classes)) if is_multi_label else None
            self.task = "custom"
        elif classes is not None and targets > 1:  # Multi-label. XGBoost gives its classes as 0 and 1.
            classes = np.arange(targets)
        elif classes is None and hasattr(last, "fit_predict"):
            self.task = "clustering"
        if classes is None:
            return
        self.classes = _plain(classes)
        if hasattr(estimator, PROBABILITIES):
            self.scores = PROBABILITIES
        elif hasattr(estimator, MARGINS) and getattr(last, "decision_function_shape", None) != "ovo":
            self.scores = MARGINS

    def _try_sample(self) -> NDArray[Any] | None:
        """Predict a made-up row. That shows if it takes only float32, and if it needs pandas output."""
        from sklearn.exceptions import NotFittedError

        guess = self._needs_pandas_output
        for needs_pandas_output, floats in itertools.product((guess, not guess), ("float64", "float32")):
            self._needs_pandas_output = needs_pandas_output
            self._floats = floats
            try:
                sample = self._as_input([[column.sample for column in self.schema.columns]])
                return _plain(self._call(PREDICT, sample))
            except NotFittedError:
                raise BundleError("it has not been fitted; save it after `fit`") from None
            except Exception as error:
                if not self.may_refuse_sample(error):
                    raise
        self._needs_pandas_output = guess
        self._floats = "float64"
        return None

    def predict(self, rows: Sequence[Row]) -> Outputs:
        given = self._as_input(rows)
        if self.scores is None or self.classes is None:
            return {PREDICT: _plain(self._call(PREDICT, given))}
        scores = self._call(self.scores, given)
        if isinstance(scores, list):  # For each label, the probabilities of 0 and of 1.
            scores = np.column_stack([pair[:, 1] for pair in scores])
        scores = np.asarray(scores)
        if scores.ndim == 1:  # A margin in favour of the second class.
            scores = np.column_stack([-scores, scores])
        if self._chooses_likeliest:
            return {PREDICT: self.classes[scores.argmax(axis=1)], self.scores: scores}
        # The input is made again, as a step of the user's may have changed it in place.
        given = given if self.is_row_wise else self._as_input(rows)
        return {PREDICT: _plain(self._call(PREDICT, given)), self.scores: scores}

    def _call(self, method: str, given: Any) -> Any:
        if not self._needs_pandas_output:
            return getattr(self._estimator, method)(given)
        import sklearn

        with sklearn.config_context(transform_output="pandas"):
            return getattr(self._estimator, method)(given)


def _relies_on_global_pandas_output(part: Any) -> bool:
    """Whether it is a pipeline that was fitted after `sklearn.set_config(transform_output="pandas")`.

    No pickle holds that setting. It shows where a step that gives arrays has given the next one column names.
    """
    steps = [step for _, step in getattr(part, "steps", ()) if not isinstance(step, str | None)]
    return any(
        _gives_arrays(_last_step(step)) and _names_of(following) is not None
        for step, following in itertools.pairwise(steps)
    )


def _gives_arrays(step: Any) -> bool:
    is_sklearns = type(step).__module__.startswith("sklearn.") and hasattr(step, "set_output")
    if not is_sklearns or type(step).__name__ in ("FunctionTransformer", "FeatureUnion"):  # These may not.
        return False
    return "transform" not in getattr(step, "_sklearn_output_config", {})


def _names_of(estimator: Any) -> Any:
    """The column names that it was fitted on, or None."""
    first = _first_step(getattr(estimator, "best_estimator_", estimator))
    if hasattr(first, "booster_"):  # LightGBM makes up names for an array's columns.
        return lightgbm_models.names_of(first.booster_)
    own = getattr(estimator, "feature_names_in_", None)  # A pipeline that starts with "passthrough" has none.
    return getattr(first, "feature_names_in_", None) if own is None else own


def _plain(values: Any) -> NDArray[Any]:
    """An array whose dtype is not `object`, where its values allow that."""
    array = np.asarray(values)
    return np.array(array.tolist()) if array.dtype == object else array


def _first_step(estimator: Any) -> Any:
    if hasattr(estimator, "steps"):
        return _first_step(next(step for _, step in estimator.steps if step not in (None, "passthrough")))
    members = [] if hasattr(estimator, "n_features_in_") else estimator_columns.members_of(estimator)
    return _first_step(members[0]) if members else estimator


def _last_step(estimator: Any) -> Any:
    if hasattr(estimator, "steps"):
        return _last_step(estimator.steps[-1][1])
    return _last_step(estimator.best_estimator_) if hasattr(estimator, "best_estimator_") else estimator


def _dict_columns(vectorizer: Any) -> dict[str, Column]:
    """A DictVectorizer calls its features "age" and "city=Paris"."""
    categories: dict[str, list[str]] = {}
    for feature in vectorizer.feature_names_:
        name, separator, category = feature.partition(vectorizer.separator)
        categories.setdefault(name, []).extend([category] if separator else [])
    return {
        name: Column(name, "category", tuple(found), True) if found else Column(name)
        for name, found in categories.items()
    }


def _parts_of(value: Any, seen: set[int]) -> Iterator[Any]:
    """Every estimator that is inside one, and that one itself."""
    if isinstance(value, list | tuple):
        for member in value:
            yield from _parts_of(member, seen)
    elif hasattr(value, "__dict__") and not isinstance(value, type) and id(value) not in seen:
        seen.add(id(value))
        if hasattr(value, "predict") or hasattr(value, "transform") or hasattr(value, "predict_proba"):
            yield value
            yield from _parts_of(list(vars(value).values()), seen)


def _limit_threads(part: Any, threads: int) -> None:
    """A model keeps the n_jobs and the device of its training. joblib's pools cost more than a batch does."""
    library = type(part).__module__.partition(".")[0]
    if library == "xgboost" and hasattr(part, "set_param"):
        part.set_param({"nthread": threads, "device": "cpu"})
    if "n_jobs" in vars(part):
        part.n_jobs = threads if library in ("xgboost", "lightgbm") else 1
    if library == "sklearn" and "verbose" in vars(part):
        part.verbose = 0
