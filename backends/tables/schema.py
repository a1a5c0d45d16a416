"""Turn an item, in any of its forms, into rows of checked values in the model's order."""

import dataclasses
import difflib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from backends.errors import BundleError, InputError
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec
from backends.tables.columns import Column, listed, shown
from backends.tensors.datatypes import INPUT

MAX_ROWS = 100_000
"""In one item."""

Row = Sequence[Any]

_PLAIN_NUMBERS = frozenset({int, float, type(None)})
_BYTES_PER_VALUE = 32
_SEND_NULL = "send null for a value that is not known"


class Table:
    """The checked rows of one item. A missing value is None."""

    __slots__ = ("is_record", "lines", "rows")

    def __init__(self, rows: list[Row], is_record: bool = False, lines: Sequence[int] = ()) -> None:
        self.rows = rows
        self.is_record = is_record
        """Whether the item was one record, whose answer is not put in a list."""
        self.lines = lines
        """Each row's line, if it came as CSV."""

    @property
    def nbytes(self) -> int:
        """The pipeline bounds a batch by this."""
        return _BYTES_PER_VALUE * len(self.rows) * len(self.rows[0])

    def error(self, index: int, message: object) -> InputError:
        """An error about one row, which says where the caller finds it."""
        if self.is_record:
            return InputError(str(message))
        return InputError(f"line {self.lines[index]}: {message}" if self.lines else f"row {index}: {message}")


class Schema:
    """The columns of one model. Those of a model that has no names for them are called "0", "1" and so on."""

    def __init__(self, columns: Sequence[Column], has_names: bool = True) -> None:
        self.columns = columns
        self.has_names = has_names
        self.names = [column.name for column in columns]
        self.is_numeric = all(column.kind == "number" for column in columns)
        self.is_one_text = self.names == [INPUT] and columns[0].kind == "text"
        self._known = frozenset(self.names)
        self._values_of: Callable[[Mapping[str, Any]], Row] = (
            operator.itemgetter(*self.names) if len(columns) > 1 else lambda record: (record[self.names[0]],)
        )

    @classmethod
    def of(
        cls, columns: Sequence[Column], names: Iterable[Any] | None, options: Mapping[str, Any]
    ) -> "Schema":
        """The schema from what the model says, and from `options.columns` and `options.types`."""
        own = None if names is None else [str(name) for name in names]
        given = options["columns"]
        if given and own and given != own:
            raise BundleError(f"the model names its own columns ({listed(own)}); remove options.columns")
        if given and not len(given) == len(set(given)) == len(columns):
            raise BundleError(
                f"options.columns must have {len(columns)} different names, one for each column"
            )
        chosen = own or given or map(str, range(len(columns)))
        named = {
            name: dataclasses.replace(column, name=name) for name, column in zip(chosen, columns, strict=True)
        }
        if len(named) < len(columns):
            raise BundleError("two of the model's columns have one name; fit it with different names")
        for name, kind in options["types"].items():
            if name not in named:
                raise BundleError(unknown("column in options.types", name, named))
            if isinstance(kind, str):
                named[name] = Column(name, kind)  # type: ignore[arg-type]
            elif kind and len(set(kind)) == len(kind):
                takes_others = named[name].takes_other_categories
                named[name] = Column(name, "category", tuple(kind), takes_others, "category")
            else:
                raise BundleError(f'options.types must list each category of "{name}" once')
        return cls(list(named.values()), has_names=bool(own or given))

    def specs(self) -> list[TensorSpec]:
        """The inputs, for the status and /v2."""
        if not self.has_names:
            dtype = "json" if any(column.dtype != "float64" for column in self.columns) else "float64"
            return [TensorSpec(INPUT, dtype, ("batch", len(self.columns)))]
        return [TensorSpec(column.name, column.dtype, ("batch",), column.required) for column in self.columns]

    def read(self, item: Any) -> Table:
        """One record, or a table as a list of records, as columns by name, or as a matrix."""
        if type(item) is dict and not self._holds_columns(item):
            return Table([self.row(item)], is_record=True)
        if hasattr(item, "to_dict"):  # A handler's DataFrame or Series.
            item = item.astype(object).where(item.notna(), None)
            return self.read(item.to_dict("list") if item.ndim == 2 else item.to_dict())
        if isinstance(item, Mapping):
            return self.from_columns(item) if self._holds_columns(item) else self.read(dict(item))
        if isinstance(item, np.ndarray):
            is_column = item.ndim == 1 and len(self.columns) == 1
            _check_count(len(item) if is_column or item.ndim > 1 else 1)
            return self.from_rows(item.tolist()) if is_column else self.read(item.tolist())
        if isinstance(item, list | tuple) and item and isinstance(item[0], dict | list | tuple | np.ndarray):
            return self.from_rows(item)
        return Table([self.row(item)], is_record=True)

    def from_rows(self, records: Sequence[Any]) -> Table:
        _check_count(len(records))
        table = Table([])
        for index, record in enumerate(records):
            try:
                table.rows.append(self.row(record))
            except InputError as error:
                raise table.error(index, error) from None
        return table

    def from_columns(self, given: Mapping[Any, Any]) -> Table:
        """A list or a tensor for each column. A lone tensor of another name holds all the columns."""
        first, *others = given.values()
        if not others and isinstance(first, np.ndarray) and self.name_for(*given) is None:
            return self.read(first)
        columns = {}
        for key, values in given.items():
            if name := self.name_for(key):
                columns[name] = _column_values(name, values)
        self.check_names(columns, given)
        longest = max(columns, key=lambda name: len(columns[name]))
        count = len(columns[longest])
        for name, values in columns.items():
            if len(values) != count:
                raise InputError(f'the column "{name}" has {len(values)} values, but "{longest}" has {count}')
        return self.from_rows(
            list(zip(*(columns.get(name, [None] * count) for name in self.names), strict=True))
        )

    def row(self, record: Any) -> Row:
        """One record's values, checked and in the model's order. Any other columns are left out."""
        if type(record) is dict:
            try:
                values = self._values_of(record)
            except KeyError:
                values = self._values_by_alias(record)
        elif isinstance(record, list | tuple | np.ndarray):
            values = tuple(record)
            if len(values) != len(self.columns):
                names = f": {listed(self.names)}" if self.has_names else ""
                raise InputError(
                    f"the record has {len(values)} values, but this model takes {len(self.columns)}{names}"
                )
        elif len(self.columns) == 1:
            values = (record,)
        else:
            raise InputError(f"this model takes a record, not {shown(record)}; {self._usage()}")
        if self.is_numeric and _PLAIN_NUMBERS.issuperset(map(type, values)):
            return values
        return [column.convert(value) for column, value in zip(self.columns, values, strict=True)]

    def name_for(self, key: Any) -> str | None:
        """The column that a caller's key stands for. LightGBM stores "a b" as "a_b"."""
        key = str(key)
        alias = INPUT if self.is_one_text and key == "text" else key.replace(" ", "_")
        return next((name for name in (key, alias) if name in self._known), None)

    def check_names(self, present: Iterable[str], sent: Iterable[Any], hint: str = _SEND_NULL) -> None:
        """Raise unless every required column is present. The error ends in `hint`, unless one is misspelt."""
        present = set(present)
        missing = [column.name for column in self.columns if column.required and column.name not in present]
        if present and not missing:
            return
        if not self.has_names:
            raise InputError(
                f"this model was fitted without column names; {self._usage()}, or set options.columns"
            )
        missing = missing or self.names
        others = {str(key).lower(): key for key in sent if self.name_for(key) is None}
        near = difflib.get_close_matches(missing[0].lower(), list(others)[:1000], n=1, cutoff=0.8)
        if near:
            hint = f"is {shown(others[near[0]])} misspelt?"
        subject = f"columns {listed(missing)} are" if len(missing) > 1 else f"column {listed(missing)} is"
        raise InputError(f"the {subject} missing; {hint}")

    def _holds_columns(self, item: Mapping[Any, Any]) -> bool:
        """Whether its values are whole columns. Every record is asked this, so only the first one counts."""
        for key, value in item.items():
            if isinstance(value, np.ndarray):
                return True
            if key in self._known or self.name_for(key):
                return isinstance(value, list)
        return False

    def _values_by_alias(self, record: Mapping[Any, Any]) -> Row:
        found = {name: value for key, value in record.items() if (name := self.name_for(key))}
        found |= {name: record[name] for name in found if name in record}
        self.check_names(found, record)
        return [found.get(name) for name in self.names]

    def _usage(self) -> str:
        as_list = f"send a list of {len(self.columns)} values"
        return f"{as_list}, or an object with the keys {listed(self.names)}" if self.has_names else as_list


def too_many_rows() -> InputError:
    return InputError(
        f"the table has more than {MAX_ROWS:,} rows; send it in parts, as `modelbay batch` does"
    )


def _check_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise too_many_rows()
    if not rows:
        raise InputError("the table has no rows")


def _column_values(name: str, values: Any) -> Sequence[Any]:
    if isinstance(values, np.ndarray):
        if values.shape[1:] not in ((), (1,)):
            raise InputError(f'the column "{name}" has shape {list(values.shape)}; send [rows] or [rows, 1]')
        _check_count(values.size)
        values = values.ravel().tolist()
    if not isinstance(values, list):
        raise InputError(f'the column "{name}" has one value, but others have a list; send one or the other')
    _check_count(len(values))
    return values
