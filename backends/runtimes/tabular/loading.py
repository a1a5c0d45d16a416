"""Load a table model's file in a worker, and choose the adapter for what it holds."""

import warnings
from typing import Any

from backends.errors import BundleError
from backends.plugins.base import Bundle
from backends.plugins.bundle_code import make_importable
from backends.plugins.context import Context
from backends.runtimes.tabular import formats, lightgbm_models, pickles, xgboost_models
from backends.tables.columns import listed
from backends.tables.model import TableModel
from backends.tables.runner import TableRunner


def load(bundle: Bundle, name: str, impl: str, context: Context) -> TableRunner:
    file = bundle.path / name
    unused = _unused_pickles(bundle, name)
    if impl != "sklearn":
        library = xgboost_models if impl == "xgboost" else lightgbm_models
        return TableRunner(library.load(file, context), context, unused)
    make_importable(bundle.path)  # A pickle names its classes by their modules.
    with pickles.explaining_failures(f'"{name}"', [file]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Trying to unpickle")  # One for each tree; the status has ours.
        model = table_model(pickles.unpickle(file), context)
        return TableRunner(model, context, [*pickles.version_warnings([file]), *unused])


def table_model(loaded: Any, context: Context) -> TableModel:
    """Boosters and their plain wrappers are run directly, which spares a DataFrame for each batch."""
    library = type(loaded).__module__.partition(".")[0]
    if library == "xgboost" and (xgboost_model := xgboost_models.adapted(loaded, context)):
        return xgboost_model
    if library == "lightgbm" and (lightgbm_model := lightgbm_models.adapted(loaded, context)):
        return lightgbm_model
    if not hasattr(loaded, "predict"):
        raise BundleError(
            f"it holds a {type(loaded).__name__}, which has no `predict`; save the fitted model or Pipeline "
            "itself, or write a handler.py with a `class Model`"
        )
    from backends.runtimes.tabular.estimators import EstimatorModel

    return EstimatorModel(loaded, context)


def _unused_pickles(bundle: Bundle, model: str) -> list[str]:
    """A scaler that was saved beside the model is not applied, and the answers would not show that."""
    others = [file for file in formats.pickles(bundle) if file != model]
    if not others or "handler.py" in bundle.files or bundle.options["file"]:
        return []
    return [
        f'only "{model}" is run, and not {listed(others)}; if the model needs them, save all as one '
        "Pipeline, or apply them in a handler's preprocess. If not, set options.file"
    ]
