"""Run any of MLflow's python_function models."""

import io
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Literal

import numpy as np

from backends.errors import BundleError, InputError
from backends.plugins.context import Context
from backends.plugins.runner import Runner
from backends.runtimes.mlflow import bodies, signatures
from backends.runtimes.mlflow.raw_models import raw_model
from backends.tables import arrays, invocations
from backends.tables.csv_bodies import read_csv, schema_of_csv
from backends.tables.faults import VALUE_ERRORS
from backends.tables.protocol import CSV_TYPE, INVOCATION
from backends.tables.schema import Row, Schema, Table
from backends.tensors.datatypes import INPUT, OUTPUT
from backends.tensors.grouping import positions_by, run_grouped

_Form = Literal["record", "whole", "predictions", "tensors"]
"""How to answer: with the one row's result, with all of it, as /invocations does, or as /v2 does."""


@dataclass
class _Call:
    """One item. `data` is a `Table` of the signature's columns, or else what the model is given."""

    data: Any
    params: dict[str, Any] | None
    form: _Form


class PyfuncRunner(Runner):
    """Serves a PyFuncModel. One worker owns it.

    Its code may look at all the rows that it is given, so requests share a call only with `batchable: true`.
    """

    def __init__(self, model: Any, context: Context, warnings: Sequence[str]) -> None:
        self._model = model
        signature = model.metadata.get_input_schema()
        columns = None if bodies.has_type_hints(model) else signatures.columns_of(signature)
        self._schema = Schema(columns) if columns else None
        params = model.metadata.get_params_schema()
        self._params = [param.name for param in params.params] if params else []
        self._has_preprocess = hasattr(context.module("handler"), "preprocess")
        self._takes_float32 = not signature and _has_float32_weights(model)
        self.task = context.task or "custom"
        self.parameters = (*self._params, INVOCATION)
        self.batchable = bool(context.options["batchable"])
        if self.batchable and not self._schema:
            raise BundleError("options.batchable needs a signature of named columns, with plain types")
        self.inputs = signatures.specs_of(signature, INPUT)
        self.outputs = signatures.specs_of(model.metadata.get_output_schema(), OUTPUT)
        facts = {"columns": len(columns or ()), "parameters": self._params, "warnings": list(warnings)}
        self.facts = {name: value for name, value in facts.items() if value}

    def prepare(self, item: Any, context: Context) -> _Call:
        media_type = context.parameters.get(INVOCATION)
        if media_type not in (None, CSV_TYPE) and isinstance(item, bytes):
            return self._invocation(invocations.parse(item))
        params = {name: context.parameters[name] for name in self._params if name in context.parameters}
        if isinstance(item, bytes):
            schema = self._schema or schema_of_csv(item)
            table = read_csv(item, schema)
            data = table if self._schema else bodies.from_frame(self._model, arrays.frame(table.rows, schema))
            return _Call(data, params, "predictions" if media_type else "whole")
        if self._schema:
            data = self._schema.read(item)
            is_record = data.is_record
        else:
            data, is_record = bodies.from_item(self._model, item)
        if bodies.has_arrays(item) and not self._has_preprocess:
            return _Call(data, params, "tensors")
        return _Call(data, params, "record" if is_record else "whole")

    def _invocation(self, body: dict[str, Any]) -> _Call:
        if self._schema and body.keys() & invocations.FORMS:
            return _Call(invocations.read_table(body, self._schema), body.get("params"), "predictions")
        data, params, is_wrapped = bodies.parsed_by_mlflow(self._model, body)
        return _Call(data, params, "predictions" if is_wrapped else "whole")

    def predict(self, items: list[_Call], contexts: list[Context]) -> list[Any]:
        groups = positions_by(starmap(self._batch_key, enumerate(items)))
        outputs = run_grouped(items, groups, self._run_together)
        return [_shaped(output, call.form) for output, call in zip(outputs, items, strict=True)]

    def _batch_key(self, position: int, call: _Call) -> Hashable:
        """Rows run together if their calls have the same params and the same optional columns."""
        if not (self.batchable and isinstance(call.data, Table)):
            return position
        return json.dumps(call.params or {}, sort_keys=True), self._absent(call.data.rows)

    def _run_together(self, calls: list[_Call]) -> list[Any]:
        first = calls[0]
        if not isinstance(first.data, Table):
            return [self._run(first.data, first.params)]
        assert self._schema
        rows = [row for call in calls for row in call.data.rows]
        frame = arrays.frame(rows, self._schema).drop(columns=list(self._absent(rows)))
        output = self._run(frame, first.params)
        if len(calls) == 1:
            return [output]
        if not _has_rows(output) or len(output) != len(rows):  # The pipeline then runs each alone.
            raise BundleError("the model did not give one answer for each row")
        ends = np.cumsum([len(call.data.rows) for call in calls]).tolist()
        by_position = getattr(output, "iloc", output)
        return [by_position[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def _absent(self, rows: Sequence[Row]) -> tuple[str, ...]:
        """The optional columns that have no value. The model is not given them, as under MLflow."""
        assert self._schema
        return tuple(
            column.name
            for position, column in enumerate(self._schema.columns)
            if not column.required and all(row[position] is None for row in rows)
        )

    def _run(self, data: Any, params: dict[str, Any] | None) -> Any:
        if self._takes_float32 and isinstance(data, np.ndarray) and data.dtype == np.float64:
            data = data.astype(np.float32)
        with bodies.refusing_bad_input():
            try:
                return self._model.predict(data, params=params or None)
            except VALUE_ERRORS as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(f"the model refuses the input: {type(error).__name__}: {error}") from error


def _has_float32_weights(model: Any) -> bool:
    """Without a signature, MLflow would give a PyTorch module JSON's numbers as float64, which it refuses."""
    if "pytorch" not in model.metadata.flavors:
        return False
    return any(str(weight.dtype) == "torch.float32" for weight in raw_model(model).parameters())


def _has_rows(output: Any) -> bool:
    return isinstance(output, list) or bool(getattr(output, "ndim", 0))


def _shaped(output: Any, form: _Form) -> Any:
    if form == "tensors":
        if hasattr(output, "columns"):
            return {name: column.to_numpy() for name, column in output.items()}
        is_flat_list = isinstance(output, list) and all(
            isinstance(value, int | float | str) for value in output
        )
        if is_flat_list or hasattr(output, "ndim"):
            return np.asarray(output)
        if isinstance(output, Mapping):
            return output
    answer = _as_mlflow_writes(output)
    if form == "predictions":
        return {"predictions": answer}
    return answer[0] if form == "record" and isinstance(answer, list) and len(answer) == 1 else answer


def _as_mlflow_writes(output: Any) -> Any:
    from mlflow.pyfunc import scoring_server

    text = io.StringIO()
    scoring_server.predictions_to_json(output, text)
    return json.loads(text.getvalue())["predictions"]
