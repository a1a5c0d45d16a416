"""Make the one array or DataFrame that a batch of rows runs as. Its dtypes never depend on the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.tables.columns import Column
from backends.tables.schema import Row, Schema


def coded_matrix(rows: Sequence[Row], schema: Schema) -> NDArray[np.float64]:
    """Floats, with each category as its code. A missing value and an unknown category are NaN."""
    if schema.is_numeric:
        return np.array(rows, np.float64)
    columns = [
        [*map(column.codes.get, values)] if column.categories else values
        for column, values in zip(schema.columns, zip(*rows, strict=True), strict=True)
    ]
    return np.ascontiguousarray(np.array(columns, np.float64).T)


def matrix(rows: Sequence[Row], schema: Schema, floats: str = "float64") -> NDArray[Any]:
    """Floats, or objects if a column may hold what floats cannot."""
    if not any(column.holds_text or column.holds_large_integers for column in schema.columns):
        try:
            return np.array(rows, floats)
        except ValueError:
            if all(column.kind != "unknown" for column in schema.columns):
                raise
    return np.array([[*map(_or_missing, schema.columns, row)] for row in rows], object)


def frame(rows: Sequence[Row], schema: Schema, floats: str = "float64") -> Any:
    import pandas as pd

    if schema.is_numeric and not any(column.frame_dtype for column in schema.columns):
        return pd.DataFrame(np.array(rows, floats), columns=schema.names)
    columns = zip(schema.columns, zip(*rows, strict=True), strict=True)
    return pd.DataFrame({column.name: _series(column, values, floats) for column, values in columns})


def _series(column: Column, values: Sequence[Any], floats: str) -> Any:
    import pandas as pd

    if column.frame_dtype == "category":
        codes = [column.codes.get(value, -1) for value in values]
        return pd.Categorical.from_codes(codes, list(column.categories))
    if column.kind == "datetime":
        return pd.Series(values, dtype="datetime64[ns]")
    if column.kind in ("integer", "boolean") and None not in values:
        return np.array(values, column.frame_dtype or column.dtype)
    if column.holds_text or column.holds_large_integers or column.kind == "boolean":
        return pd.Series([_or_missing(column, value) for value in values], dtype=object)
    if column.kind == "unknown":  # As pandas would have read it from a file.
        return pd.Series([_or_missing(column, value) for value in values])
    return np.array(values, (column.kind == "number" and column.frame_dtype) or floats)


def _or_missing(column: Column, value: Any) -> Any:
    """NaN for a missing value, unless the model was fitted on None."""
    return np.nan if value is None and None not in column.codes else value
