"""Load an MLflow folder in a worker. The table libraries' flavours run as their own runtimes run them."""

import dataclasses
import platform
import warnings
from operator import itemgetter
from pathlib import Path
from typing import Any

from backends.errors import BundleError
from backends.plugins.context import Context
from backends.plugins.runner import Runner
from backends.runtimes.mlflow import signatures
from backends.runtimes.mlflow.raw_models import raw_model
from backends.runtimes.mlflow.runner import PyfuncRunner
from backends.runtimes.tabular import formats, pickles
from backends.runtimes.tabular.loading import table_model
from backends.tables.model import PREDICT, PROBABILITIES, Outputs, TableModel
from backends.tables.runner import TableRunner
from backends.tables.schema import Schema

_TABLE_LOADERS = ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm")


def load(folder: Path, context: Context) -> Runner:
    import mlflow.pyfunc

    files = [file for file in sorted(folder.rglob("*")) if file.suffix in formats.PICKLE_SUFFIXES]
    flavour = mlflow.models.Model.load(str(folder)).flavors["python_function"]
    other_python = _python_warnings(flavour)
    with pickles.explaining_failures("the MLflow model", files, other_python), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Trying to unpickle")
        model = mlflow.pyfunc.load_model(str(folder))
        notes = [*pickles.version_warnings(files), *other_python]
        runner = _table_runner(model, flavour, context, notes) or PyfuncRunner(model, context, notes)
    runner.facts = {"flavor": flavour["loader_module"].removeprefix("mlflow."), **runner.facts}
    return runner


def _python_warnings(flavour: dict[str, Any]) -> list[str]:
    """cloudpickle stores a class as bytecode, which only the same minor version of Python can run."""
    saved = str(flavour.get("python_version", "")).split(".")[:2]
    if "python_model" not in flavour or saved == list(platform.python_version_tuple()[:2]):
        return []
    return [
        f"the model's code was pickled by Python {'.'.join(saved)}, but this is {platform.python_version()}, "
        'so it may fail; save it as a model from code, with `python_model="model.py"`, or with this Python'
    ]


def _table_runner(model: Any, flavour: dict[str, Any], context: Context, notes: list[str]) -> Runner | None:
    """None if the model does more than call its library on one table."""
    inputs = model.metadata.get_input_schema()
    method = flavour.get("predict_fn", PREDICT)
    if flavour["loader_module"] not in _TABLE_LOADERS or method not in (PREDICT, PROBABILITIES):
        return None
    if model.metadata.get_params_schema():
        return None
    if inputs and inputs.is_tensor_spec():
        is_one_matrix = len(inputs.inputs) == 1 and len(inputs.inputs[0].shape) <= 2
        if not is_one_matrix:
            return None
    raw = raw_model(model)
    try:
        table = table_model(raw, context)
    except BundleError:
        if (
            flavour["loader_module"] != "mlflow.sklearn"
            or context.options["columns"]
            or context.options["types"]
        ):
            raise
        return None  # It does not say which columns it takes.
    _add_signature(table, inputs)
    if method == PROBABILITIES and table.scores != PROBABILITIES:
        return None
    is_booster = type(raw).__name__ == "Booster" and table.facts["objective"] != "multi:softmax"
    if is_booster and table.classes is not None:
        return TableRunner(table, context, notes, _as_booster_gives)
    return TableRunner(table, context, notes, itemgetter(method))


def _add_signature(table: TableModel, inputs: Any) -> None:
    """Take from the signature what the model itself does not know: names, and the types of some columns."""
    declared = signatures.columns_of(inputs)
    schema = table.schema
    if not declared:
        return
    columns = list(schema.columns)
    if not schema.has_names or schema.is_one_text:
        if len(declared) != len(columns):
            return
        columns = [
            dataclasses.replace(own, name=given.name) for own, given in zip(columns, declared, strict=True)
        ]
    by_name = {column.name: column for column in declared}
    table.schema = Schema([by_name.get(own.name, own) if own.kind == "unknown" else own for own in columns])


def _as_booster_gives(outputs: Outputs) -> Any:
    """A plain booster's `predict` gives probabilities, and of two classes only the second one's."""
    probabilities = outputs[PROBABILITIES]
    is_binary = probabilities.shape[1] == 2 and outputs[PREDICT].ndim == 1
    return probabilities[:, 1] if is_binary else probabilities
