"""Find the row and the column that made a model's library raise, since its own message names neither."""

from collections.abc import Callable, Sequence

from backends.errors import InputError
from backends.tables.columns import shown
from backends.tables.schema import Row, Schema, Table

VALUE_ERRORS = (ValueError, TypeError, KeyError, OverflowError)
"""What libraries raise for a value that they cannot take."""

_MAX_MESSAGE = 300


def refusal(
    table: Table, schema: Schema, predict: Callable[[Sequence[Row]], object], error: Exception
) -> InputError:
    """The error for a table on which `predict` raised. It halves the rows, and then the columns."""

    def error_on(rows: Sequence[Row]) -> Exception | None:
        try:
            predict(rows)
        except Exception as raised:  # The user's own steps may raise anything at a made-up value.
            return raised
        return None

    index = _first(len(table.rows), lambda start, end: error_on(table.rows[start:end]))
    row = table.rows[index]
    sample = [column.sample for column in schema.columns]

    def error_with(start: int, end: int) -> Exception | None:
        return error_on([[*sample[:start], *row[start:end], *sample[end:]]])

    if not error_on([sample]):
        position = _first(len(row), error_with)
        if cause := error_with(position, position + 1):
            fault = f'the column "{schema.names[position]}" has {shown(row[position])}'
            return table.error(index, f"{fault}, which the model refuses: {first_line(cause)}")
    if cause := error_on([row]):
        return table.error(index, f"the model refuses the record: {first_line(cause)}")
    return InputError(f"the model refuses the table: {first_line(error)}")


def _first(count: int, fails: Callable[[int, int], object]) -> int:
    """The first position that fails, given that the whole range does."""
    start, end = 0, count
    while end - start > 1:
        middle = (start + end) // 2
        start, end = (start, middle) if fails(start, middle) else (middle, end)
    return start


def first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0][:_MAX_MESSAGE]
    return line if isinstance(error, ValueError) else f"{type(error).__name__}: {line}"
