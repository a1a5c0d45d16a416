"""Run the rows of many requests as one table, and give each request its own answer."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from backends.errors import InputError
from backends.plugins.context import Context, apply_distro
from backends.plugins.runner import Runner, TensorSpec
from backends.tables import faults, invocations, labels
from backends.tables.csv_bodies import read_csv
from backends.tables.model import PREDICT, Outputs, TableModel
from backends.tables.protocol import CSV_TYPE, INVOCATION
from backends.tables.schema import Row, Table
from backends.tensors.scores import top_k

_DEFAULT_TOP_K = 5
_MAX_SHOWN_CATEGORIES = 100


class _RecordOutputs(dict[str, Any]):
    """One record's entry of each output. A table's outputs are a plain dict of arrays."""


class TableRunner(Runner):
    """Serves a `TableModel`. One worker owns it."""

    _predicts_tensors = True

    def __init__(
        self,
        model: TableModel,
        context: Context,
        warnings: Sequence[str] = (),
        invocation_answer: Callable[[Outputs], Any] = itemgetter(PREDICT),
    ) -> None:
        """`invocation_answer` picks what /invocations gives as `predictions`."""
        self._model = model
        self._schema = model.schema
        self._invocation_answer = invocation_answer
        self._order: list[int] | None = None
        self._index_of: dict[Any, int] | None = None
        self.task = model.task
        self.parameters = (INVOCATION,)
        if model.classes is not None:
            self._use_classes(model.classes.tolist(), context)
        wanted = context.options["batchable"]
        self.batchable = model.is_row_wise if wanted is None else wanted
        self.inputs = self._schema.specs()
        self._warnings = list(warnings)
        self.outputs = self._tried_outputs()
        self.facts = self._facts(context)

    def _use_classes(self, classes: list[Any], context: Context) -> None:
        order = labels.order_of(context.labels, classes) if context.labels else list(range(len(classes)))
        if not context.labels:
            context.labels = [*map(labels.label_of, classes)]
            apply_distro(context, context.threshold, None)
        self._order = None if order == sorted(order) else order
        self._index_of = {classes[position]: index for index, position in enumerate(order)}
        self.task = "classification"
        self._applies_distro = True
        self.parameters = ("top_k", INVOCATION)

    def _tried_outputs(self) -> list[TensorSpec]:
        """Run a made-up row. That gives the outputs' shapes, and stops a model that can answer nothing."""
        try:
            outputs = self._run([[column.sample for column in self._schema.columns]])
        except Exception as error:
            if not self._model.may_refuse_sample(error):
                raise
            if self._model.is_row_wise:  # Its columns' types are known, so the row should have suited it.
                self._warnings.append(
                    f"the model refused a made-up record, so it may refuse all: {faults.first_line(error)}. "
                    "If a column's type in the status is wrong, set it in options.types"
                )
            names = filter(None, (PREDICT, self._model.scores))
            return [TensorSpec(name, self._dtype_of(name), None) for name in names]
        return [
            TensorSpec(name, _dtype_name(array), ("batch", *array.shape[1:]))
            for name, array in outputs.items()
        ]

    def _dtype_of(self, output: str) -> str:
        classes = self._model.classes
        return _dtype_name(classes) if output == PREDICT and classes is not None else "float64"

    def _facts(self, context: Context) -> dict[str, Any]:
        facts = {**self._model.facts, "columns": len(self._schema.columns)}
        categorical = [column for column in self._schema.columns if column.categories]
        if categorical:
            facts["categories"] = {
                column.name: column.categories[:_MAX_SHOWN_CATEGORIES] for column in categorical
            }
        if self._index_of:
            facts |= {"labels": context.labels, "scores": self._model.scores or PREDICT}
        if self._warnings:
            facts["warnings"] = self._warnings
        return facts

    def prepare(self, item: Any, context: Context) -> Table:
        if context.parameters:
            top_k(context, None)
            if context.parameters.get(INVOCATION, CSV_TYPE) != CSV_TYPE and isinstance(item, bytes):
                return invocations.read_table(invocations.parse(item), self._schema)
        return read_csv(item, self._schema) if isinstance(item, bytes) else self._schema.read(item)

    def predict(self, items: list[Table], contexts: list[Context]) -> list[Any]:
        try:
            outputs = self._run([row for table in items for row in table.rows])
        except faults.VALUE_ERRORS as error:
            if len(items) > 1 or isinstance(error, InputError):
                raise  # The pipeline halves the batch until the item is alone.
            raise faults.refusal(items[0], self._schema, self._run, error) from error
        results: list[Any] = []
        start = 0
        for table in items:
            end = start + len(table.rows)
            if table.is_record:
                results.append(_RecordOutputs({name: array[start] for name, array in outputs.items()}))
            else:
                results.append({name: array[start:end] for name, array in outputs.items()})
            start = end
        return results

    def _run(self, rows: Sequence[Row]) -> Outputs:
        outputs = self._model.predict(rows)
        if len(outputs[PREDICT]) != len(rows):
            raise RuntimeError(f"the model gave {len(outputs[PREDICT])} answers for {len(rows)} rows")
        if self._order and (name := self._model.scores):
            outputs[name] = outputs[name][:, self._order]
        return outputs

    def finish(self, output: Any, context: Context) -> Any:
        if INVOCATION in context.parameters:
            return {"predictions": self._invocation_answer(output).tolist()}
        if self._index_of is None:
            values = output[PREDICT]
            is_one_target = values.shape[0 if type(output) is _RecordOutputs else 1 :] == (1,)
            return (values[..., 0] if is_one_target else values).tolist()
        count = top_k(context, _DEFAULT_TOP_K) if context.parameters else _DEFAULT_TOP_K
        predicted = output[PREDICT].tolist()
        scores = output[self._model.scores].tolist() if self._model.scores else None
        if type(output) is _RecordOutputs:
            return self._labelled(predicted, scores, count, context)
        rows = zip(predicted, scores or [None] * len(predicted), strict=True)
        return [self._labelled(*row, count, context) for row in rows]

    def _labelled(
        self, predicted: Any, scores: list[float] | None, count: int | None, context: Context
    ) -> list[dict[str, Any]]:
        assert self._index_of is not None
        if isinstance(predicted, list):  # Multi-label: a 0 or a 1 for each.
            return labels.ranked(scores or [*map(float, predicted)], None, count, context)
        chosen = self._index_of[predicted]
        if scores is None:
            return [{"label": context.mapping[chosen], "score": 1.0}]
        return labels.ranked(scores, chosen, count, context)


def _dtype_name(array: np.ndarray[Any, Any]) -> str:
    return "string" if array.dtype.kind in "OSU" else array.dtype.name
