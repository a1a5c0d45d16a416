"""An MLflow signature, as columns and as tensor specs."""

from typing import Any

from backends.plugins.runner import TensorSpec
from backends.tables.columns import Column, Kind

_KINDS: dict[str, tuple[Kind, str | None]] = {
    "boolean": ("boolean", None),
    "integer": ("integer", "int32"),
    "long": ("integer", "int64"),
    "float": ("number", "float32"),
    "double": ("number", None),
    "string": ("text", None),
    "datetime": ("datetime", None),
}
"""For each of MLflow's plain types, the column's kind and its dtype in a DataFrame."""


def columns_of(schema: Any) -> list[Column] | None:
    """None unless the schema is named columns of plain types."""
    entries = schema.to_dict() if schema else []
    if not entries or not all(
        entry["type"] in _KINDS and isinstance(entry.get("name"), str) for entry in entries
    ):
        return None
    return [*map(_column, entries)]


def specs_of(schema: Any, default_name: str) -> list[TensorSpec]:
    """Nothing for several unnamed columns, which no one tensor describes."""
    entries = schema.to_dict() if schema else []
    if len(entries) > 1 and not schema.has_input_names():
        return []
    return [_spec(entry, str(entry.get("name", default_name))) for entry in entries]


def _column(entry: dict[str, Any]) -> Column:
    kind, dtype = _KINDS[entry["type"]]
    return Column(str(entry.get("name")), kind, frame_dtype=dtype, required=entry.get("required", True))


def _spec(entry: dict[str, Any], name: str) -> TensorSpec:
    if tensor := entry.get("tensor-spec"):
        dtype = "string" if tensor["dtype"] in ("str", "object") else tensor["dtype"]
        return TensorSpec.of(name, dtype, tensor["shape"])
    if entry["type"] not in _KINDS:
        return TensorSpec(name, "json", ("batch",), entry.get("required", True))
    column = _column(entry)
    return TensorSpec(name, column.frame_dtype or column.dtype, ("batch",), column.required)
