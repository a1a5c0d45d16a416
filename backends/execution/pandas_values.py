"""Turn pandas objects into lists, records and scalars. pandas is used only if the model has imported it."""

import sys
from typing import Any

import numpy as np

from backends.errors import BundleError


def is_pandas(value: Any) -> bool:
    if (pandas := _pandas()) is None:
        return False
    collections = (pandas.DataFrame, pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)
    scalars = (pandas.Timestamp, pandas.Timedelta, pandas.Period, pandas.Interval)
    return value is pandas.NaT or value is pandas.NA or isinstance(value, collections + scalars)


def is_table(value: Any) -> bool:
    return (pandas := _pandas()) is not None and isinstance(value, pandas.DataFrame)


def plain(value: Any) -> Any:
    """A pandas object in Python's own containers. Their elements may need converting in turn."""
    pandas = _pandas()
    if value is pandas.NaT or value is pandas.NA:
        return None
    if isinstance(value, pandas.Timestamp):
        return value.isoformat()
    if isinstance(value, pandas.Timedelta):
        return value / pandas.Timedelta(seconds=1)
    if isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    if is_table(value):
        return records(value)
    if isinstance(value, pandas.Series) and _has_labels(value.index):
        if value.index.nlevels == 1 and value.index.is_unique:
            return dict(zip(_elements(value.index), _elements(value), strict=True))
        return records(value.to_frame("value" if value.name is None else value.name))
    return _elements(value)


def records(table: Any) -> list[dict[Any, Any]]:
    """One dict per row. An index of labels, such as `groupby` leaves, becomes the first columns."""
    index_is_in_columns = all(_is_column_too(table, name) for name in table.index.names)
    if _has_labels(table.index) and not index_is_in_columns:
        table = table.reset_index(allow_duplicates=True)
    if not table.columns.is_unique:
        duplicate = table.columns[table.columns.duplicated()][0]
        raise BundleError(
            f'a table cannot be written as JSON with two columns called "{duplicate}"; rename one'
        )
    columns = {name: _elements(column) for name, column in table.items()}
    return [{name: column[row] for name, column in columns.items()} for row in range(len(table))]


def _is_column_too(table: Any, level: Any) -> bool:
    """Whether a column has this index level's name and values. After `groupby`, only the name may match."""
    return level in table.columns and table.index.get_level_values(level).equals(table.set_index(level).index)


def _pandas() -> Any:
    module = sys.modules.get("pandas")
    return module if hasattr(module, "DataFrame") else None


def _has_labels(index: Any) -> bool:
    """Whether an index carries data. Unnamed integers only number the rows, even after a filter or a sort."""
    return index.name is not None or index.dtype.kind not in "iu"


def _elements(values: Any) -> list[Any]:
    if isinstance(values, _pandas().MultiIndex):
        return list(values)
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        array = values.to_numpy()
        is_short_float = array.dtype.kind == "f" and array.dtype.itemsize < 8
        if is_short_float:  # As Python floats, they would print with spurious digits.
            return list(array)
        return list(array.tolist())
    return [None if missing else value for value, missing in zip(values, values.isna(), strict=True)]
