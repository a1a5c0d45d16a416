"""Read a batch's rows from CSV, in two passes: one to count them and type the columns, and one to send."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from backends.csv_files.columns import Column, Converter, Kind, decimal_mark_of
from backends.csv_files.errors import UnreadableFile
from backends.csv_files.table import Header, checked_rows, find_header, guess_header
from serving.client.batch.layout import Layout, Wanted, layout_of
from serving.client.batch.rows import MAX_DEPTH, MAX_ROW_BYTES, Input, Row
from serving.errors import ModelbayError
from serving.json_text import parse_json

_UNTYPED = "json"  # As the status has it for a column whose type the model does not know.
_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]{0,17})([.,])[0-9]+")
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})")


def read_csv(text: TextIO, folder: Path, wanted: Wanted, digest: str) -> Input:
    header = _header(text, wanted)
    wanted.check(header.names)
    layout = _fitted(layout_of(list(dict.fromkeys(header.names)), wanted), header, wanted)
    # Unnamed columns after the first are empty in every row that is read.
    kept = {name: header.names.index(name) for name in layout.kept if name or not header.names[0]}
    dtypes = _dtypes(layout, wanted)
    columns = {name: Column(name) for name, dtype in dtypes.items() if dtype not in ("string", "bytes")}
    numeric = {name for name in columns if dtypes[name] != _UNTYPED}
    count = _observe(text, header, columns, numeric)

    mark = decimal_mark_of(columns.values(), header.delimiter)
    notes = [f"The header is on line {header.line}; lines above it are skipped"] if header.line > 1 else []
    if layout.record and not (wanted.inputs or wanted.is_handler):
        notes.append(f"Each input is a record of {', '.join(layout.record)}; --input-column sends one column")
    converters: dict[str, Converter] = {name: str for name in (*dtypes, layout.file) if name is not None}
    if layout.input is None and _is_table(wanted):  # To such a model, an empty cell is a missing value.
        converters |= dict.fromkeys(dtypes, _text_or_missing)
    for name, column in columns.items():
        if name in numeric:
            converters[name] = functools.partial(_cell_alone, name, mark)
        elif column.examples.keys() == {Kind.JSON, Kind.BROKEN_JSON}:
            converters[name] = functools.partial(_json, name)
        else:
            converters[name] = column.converter(mark, is_input=name == layout.input)
            if Kind.TEXT in column.examples and len(column.examples) > 1:
                notes.append(f"A whole column is sent as text, since {column.examples[Kind.TEXT]}")
    if layout.parameters is not None:
        converters[layout.parameters] = functools.partial(_json, layout.parameters)
    return Input(_rows(text, header, layout, kept, converters, folder), count, list(kept), digest, notes)


def _header(text: TextIO, wanted: Wanted) -> Header:
    """The row with the names that are known. Failing that, the first that is about as wide as the others."""

    def has_model_columns(cells: list[str]) -> bool:
        return 2 * sum(map(bool, map(wanted.model_column, cells))) > len(wanted.model_columns)

    def has_input(cells: list[str]) -> bool:
        if wanted.input_column is not None:
            return wanted.input_column in cells
        return any(cell.lower() in ("input", "file", "text") for cell in cells)

    header = find_header(text, MAX_ROW_BYTES, has_model_columns)
    if not header:
        header, guess = find_header(text, MAX_ROW_BYTES, has_input), guess_header(text, MAX_ROW_BYTES)
        if header and guess and guess.line < header.line and wanted.input_column is None:
            # Under a row that is as wide, such a common word is a value.
            header = guess if len(guess.names) >= len(header.names) else header
        header = header or guess
    if not header:
        raise UnreadableFile("it has no rows")
    if repeated := [name for name, times in Counter(header.names).items() if name and times > 1]:
        raise UnreadableFile(
            f'the header on line {header.line} has the column "{repeated[0]}" twice; rename or remove one'
        )
    return header


def _fitted(layout: Layout, header: Header, wanted: Wanted) -> Layout:
    """Raise if no row could suit the model. One that has no names for its columns gets them by position."""
    if layout.input is not None or layout.file is not None:
        return layout
    where = f"the header on line {header.line}"
    present = [wanted.model_column(name) for name in layout.record]
    is_table = _is_table(wanted)
    for name, column in wanted.model_columns.items():
        if is_table and column["required"] and column not in present:
            raise UnreadableFile(f'{where} has no column "{name}", which the model takes; add or rename one')
    if any(present) or set(layout.record) == set(map(str, range(len(layout.record)))):
        return layout  # The second is how pandas and the model both name columns that have no names.
    if all(_INTEGER.fullmatch(name) or _DECIMAL.fullmatch(name) for name in layout.record):
        raise UnreadableFile(f"{where} has only numbers; add a first line that names the columns")
    match wanted.whole_input:
        case {"shape": [_, int(width)]} if width == len(layout.record):
            return replace(layout, by_position=True)
        case {"shape": [_, int(width)]}:
            raise UnreadableFile(
                f"{where} has {len(layout.record)} columns to send, but the model takes {width}, "
                "by position; name each of the others with --keep"
            )
    return layout


def _is_table(wanted: Wanted) -> bool:
    """Whether each of the model's inputs is a column. Other tensors may be made from text."""
    return all(len(spec["shape"] or ()) == 1 for spec in wanted.inputs)


def _dtypes(layout: Layout, wanted: Wanted) -> dict[str, str]:
    """The model's type for each column that is sent."""
    names = layout.record if layout.input is None else [layout.input]
    specs = {name: wanted.model_column(name) or wanted.whole_input for name in names}
    return {name: spec["dtype"] if spec else _UNTYPED for name, spec in specs.items()}


def _observe(text: TextIO, header: Header, columns: dict[str, Column], numeric: set[str]) -> int:
    """Show each column its cells, and count the rows.

    Columns that are known to be numeric only have to show the decimal mark. Their first cell that leaves no
    doubt settles it, and a later cell like 1,234 that goes against it is its own row's error.
    """
    untyped = [(header.names.index(name), column) for name, column in columns.items() if name not in numeric]
    undecided = [(header.names.index(name), columns[name]) for name in columns if name in numeric]
    count = 0
    for line, cells in checked_rows(text, header, MAX_ROW_BYTES):
        count += 1
        if isinstance(cells, UnreadableFile):
            continue
        for index, column in untyped:
            column.observe(cells[index], line)
        for index, column in undecided:
            if _DECIMAL.fullmatch(cells[index]):
                column.observe(cells[index], line)
                if column.examples.keys() & {Kind.DECIMAL_POINT, Kind.DECIMAL_COMMA}:
                    undecided = []
    return count


def _rows(
    text: TextIO,
    header: Header,
    layout: Layout,
    kept: dict[str, int],
    converters: dict[str, Converter],
    folder: Path,
) -> Iterator[Row]:
    placed = [(name, header.names.index(name), convert) for name, convert in converters.items()]
    names_size = sum(len(name) + 6 for name in converters)
    for line, cells in checked_rows(text, header, MAX_ROW_BYTES):
        row = Row()
        if isinstance(cells, UnreadableFile):
            row.fail(ModelbayError("invalid_input", str(cells)))
            yield row
            continue
        row.kept = {name: cells[index] for name, index in kept.items()}
        row.size = names_size + sum(map(len, cells))
        try:
            layout.fill(row, {name: convert(cells[index]) for name, index, convert in placed}, folder)
            if layout.input is not None and row.input in (None, ""):
                raise UnreadableFile(f'the column "{layout.input}" is empty')
        except (ModelbayError, UnreadableFile) as error:
            row.fail(ModelbayError("invalid_input", f"line {line}: {error}"))
        yield row


def _text_or_missing(cell: str) -> str | None:
    return cell or None


def _json(name: str, cell: str) -> Any:
    return parse_json(cell.encode(), Any, MAX_DEPTH, f'"{name}"') if cell else None


def _cell_alone(name: str, decimal_mark: str | None, cell: str) -> Any:
    """For a column that the model takes as numbers, where a bad cell must fail only its own row.

    What is neither a number, a boolean nor JSON is sent as text, for the model to judge.
    """
    if (decimal := _DECIMAL.fullmatch(cell)) and decimal[1] == decimal_mark:
        return float(cell.replace(",", "."))
    if not cell:
        return None
    if _INTEGER.fullmatch(cell):
        return int(cell)
    column = Column(name)
    column.observe(cell, line=0)
    try:
        return column.converter(decimal_mark)(cell)
    except UnreadableFile:
        raise UnreadableFile(
            f'{cell[:40]!r} in the column "{name}" is not a plain number; save numbers without thousands '
            "separators or units, and with one decimal mark throughout"
        ) from None
