"""Read a CSV body into a table. A column's type, where the model knows it, decides how its cells are read."""

import io
import itertools
import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TextIO

from backends.csv_files import columns as cell_types
from backends.csv_files.table import Header, body_rows, find_header, guess_header
from backends.csv_files.text import decoded, is_binary
from backends.errors import InputError
from backends.tables.columns import Column, listed
from backends.tables.schema import MAX_ROWS, Schema, Table, too_many_rows

_MAX_ROW_BYTES = 16 << 20
_PLAIN_NUMBERS = re.compile(r"[0-9.eE+-]*")
_DECIMAL = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})?[.,][0-9]+")


def read_csv(content: bytes, schema: Schema) -> Table:
    with _as_text(content) as text:
        header = _header(text, schema)
        positions = _positions(header, schema)
        # A short row is refused, since its cells may have moved to other columns.
        rows = body_rows(text, header, _MAX_ROW_BYTES, pads_short_rows=False)
        numbered = list(itertools.islice(rows, MAX_ROWS + 1))
    if len(numbered) > MAX_ROWS:
        raise too_many_rows()
    if not numbered:
        raise InputError(f"the CSV has no rows under its header, on line {header.line}")
    table = Table([], lines=[line for line, _ in numbered])
    cells = [
        [""] * len(numbered) if position is None else [row[position] for _, row in numbered]
        for position in positions
    ]
    typed = _typed(schema.columns, cells, table.lines, header.delimiter)
    for index, values in enumerate(zip(*typed, strict=True)):
        try:
            table.rows.append(
                schema.row(values) if schema.is_numeric else [*map(_checked, schema.columns, values)]
            )
        except InputError as error:
            raise table.error(index, error) from None
    return table


def schema_of_csv(content: bytes) -> Schema:
    """The body's own columns, for a model that names none."""
    with _as_text(content) as text:
        header = _header(text, None)
    return Schema([Column(name, "unknown") for name in header.names if name])


def _as_text(content: bytes) -> AbstractContextManager[TextIO]:
    if is_binary(content):
        raise InputError(
            "this is not a CSV file, but binary data such as a picture or an Excel workbook; this model "
            "takes a table, as CSV or as JSON records"
        )
    return decoded(io.BytesIO(content))


def _header(text: TextIO, schema: Schema | None) -> Header:
    """The first row with all of the model's columns. Failing that, the row that looks like a header."""
    header = None
    if schema and schema.has_names:
        needed = {column.name for column in schema.columns if column.required}
        if needed:
            header = find_header(text, _MAX_ROW_BYTES, lambda cells: needed <= {*map(schema.name_for, cells)})
    if header := header or guess_header(text, _MAX_ROW_BYTES):
        return header
    raise InputError("the CSV is empty; send a header, and a row for each record")


def _positions(header: Header, schema: Schema) -> list[int | None]:
    """Where each of the model's columns is in a row. None for an optional one that is not there."""
    named = [(position, name) for position, name in enumerate(header.names) if name]
    sent = [name for _, name in named]
    where = f"a raw body is read as CSV, and its header, on line {header.line}, has {listed(sent)}"
    if not schema.has_names and set(sent) != set(schema.names):
        if all(map(_is_number, sent)):
            raise InputError(f"{where}, which are numbers; add a first line that names the columns")
        if len(named) != len(schema.columns):
            raise InputError(f"{where}, but this model takes {len(schema.columns)} columns, by position")
        return [position for position, _ in named]
    positions: dict[str, int] = {}
    for position, key in named:
        if (name := schema.name_for(key)) and positions.setdefault(name, position) != position:
            raise InputError(f'the header has the column "{name}" twice; rename or remove one')
    schema.check_names(positions, sent, hint=where)
    return [positions.get(name) for name in schema.names]


def _typed(
    columns: Sequence[Column], cells: list[list[str]], lines: Sequence[int], delimiter: str
) -> list[list[Any]]:
    """Read the numbers. One cell may not show which mark is the decimal one, so all of them decide."""
    may_hold_numbers = {
        index: column
        for index, column in enumerate(columns)
        if not column.holds_text and column.kind != "unused"
    }
    has_points = delimiter != ";" and not any("," in "".join(cells[index]) for index in may_hold_numbers)
    typed: list[list[Any]] = list(cells)
    observed: dict[int, cell_types.Column] = {}
    for index, column in may_hold_numbers.items():
        if has_points and column.kind == "number" and (numbers := _plain_numbers(cells[index])):
            typed[index] = numbers
            continue
        observed[index] = cell_types.Column(column.name)
        for cell, line in zip(cells[index], lines, strict=True):
            if _is_read_by_file(column, cell):
                observed[index].observe(cell, line)
    mark = cell_types.decimal_mark_of(observed.values(), delimiter)
    for index, seen in observed.items():
        convert, column = seen.converter(mark), columns[index]
        typed[index] = [convert(cell) if _is_read_by_file(column, cell) else cell for cell in cells[index]]
    return typed


def _plain_numbers(cells: list[str]) -> list[float | None] | None:
    """Read the usual column, which is several times as quick. None if any cell needs a closer look."""
    if not _PLAIN_NUMBERS.fullmatch("".join(cells)):
        return None
    try:
        numbers = [float(cell) if cell else None for cell in cells]
    except ValueError:
        return None
    return None if math.inf in numbers or -math.inf in numbers else numbers


def _is_read_by_file(column: Column, cell: str) -> bool:
    """Whether the file's other cells have a say in its value. If not, its column reads it alone."""
    return column.kind == "unknown" or bool(_DECIMAL.fullmatch(cell))


def _checked(column: Column, value: Any) -> Any:
    """An empty cell is a missing value, as it is to pandas. A category may be empty too."""
    if value == "" and column.kind != "category":
        return column.convert(None)
    return value if column.kind == "unknown" else column.convert(value)


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
