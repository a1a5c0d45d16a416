"""Have MLflow itself parse the input of a model that takes tensors, nested values or anything at all."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from backends.errors import InputError
from backends.tables.protocol import JSON_TYPE

_MAX_MESSAGE = 1000


def has_type_hints(model: Any) -> bool:
    """Whether its signature came from `predict(self, model_input: list[X])`. It then takes a plain list."""
    return bool(getattr(model.metadata, "_is_signature_from_type_hint", bool)())


def has_arrays(item: Any) -> bool:
    values = item.values() if isinstance(item, Mapping) else [item]
    return any(isinstance(value, np.ndarray) for value in values)


def parsed_by_mlflow(model: Any, body: dict[str, Any]) -> tuple[Any, dict[str, Any] | None, bool]:
    """The data and the params that MLflow's server would give the model, and whether it wraps the answer.

    That server's one public function also predicts, so it is given a model that only notes its arguments.
    """
    from mlflow.pyfunc import scoring_server

    given: list[Any] = []

    def predict(data: Any, params: Any = None) -> None:
        given.extend((data, params))

    recorder = SimpleNamespace(metadata=model.metadata, predict=predict)
    with refusing_bad_input():
        try:
            reply = scoring_server.invocations(body, JSON_TYPE, recorder, model.metadata.get_input_schema())
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(f"the input does not fit the model's signature: {error}") from error
    data, params = given
    return data, params, reply.response != "null"


def from_item(model: Any, item: Any) -> tuple[Any, bool]:
    """The model's input for one of predict's items, and whether that is one record rather than a batch."""
    if has_arrays(item) or hasattr(item, "columns"):
        return _with_text(item, model), False
    form, is_record = _form_of(item, model)
    data, _, _ = parsed_by_mlflow(model, {form: [item] if is_record else item})
    return data, is_record


def _form_of(item: Any, model: Any) -> tuple[str, bool]:
    """The key under which /invocations would take a JSON item, and whether the item is one record."""
    if has_type_hints(model):
        return "inputs", True
    signature = model.metadata.get_input_schema()
    if signature and signature.is_tensor_spec():
        return "inputs", not isinstance(item, dict) and _rank(item) < len(signature.inputs[0].shape)
    if isinstance(item, dict):
        if signature or not _has_containers(item.values()):
            return "dataframe_records", True
        return "inputs", False
    if isinstance(item, list) and _has_containers(item):
        return ("dataframe_records" if isinstance(item[0], dict) else "inputs"), False
    return "inputs", bool(signature) and not _is_column(item, signature)


def _has_containers(values: Iterable[Any]) -> bool:
    return any(isinstance(value, list | dict) for value in values)


def from_frame(model: Any, frame: Any) -> Any:
    """The model's input for a CSV body's columns."""
    signature = model.metadata.get_input_schema()
    if not signature:
        return frame
    if has_type_hints(model):
        return frame.iloc[:, 0].tolist() if frame.shape[1] == 1 else frame.to_dict("records")
    split = frame.to_dict("split")
    return parsed_by_mlflow(model, {"dataframe_split": split})[0]


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Turn the errors for which MLflow answers 400 into `InputError`."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.get_http_status_code() != 400:
            raise
        # A schema error quotes all the data before it gives the cause.
        raise InputError(error.message.rpartition(". Error: ")[2][:_MAX_MESSAGE]) from error


def _rank(value: Any) -> int:
    return 1 + _rank(value[0]) if isinstance(value, list) and value else 0


def _is_column(item: Any, signature: Any) -> bool:
    return isinstance(item, list) and len(signature.inputs) == 1


def _with_text(item: Any, model: Any) -> Any:
    """/v2's tensors as MLflow takes them: BYTES as text, and a lone tensor bare if it needs no name."""
    signature = model.metadata.get_input_schema()
    if isinstance(item, Mapping):
        arrays = {name: _with_text(value, model) for name, value in item.items()}
        is_bare = len(arrays) == 1 and signature and not signature.has_input_names()
        return next(iter(arrays.values())) if is_bare else arrays
    if isinstance(item, np.ndarray) and item.dtype == object:
        item = np.vectorize(_decoded, [object])(item)
    return item.tolist() if isinstance(item, np.ndarray) and has_type_hints(model) else item


def _decoded(element: Any) -> Any:
    try:
        return element.decode() if isinstance(element, bytes) else element
    except UnicodeError:
        raise InputError("a BYTES tensor is not UTF-8 text") from None
