"""Read a set that is CSV, in two passes: one to type the columns, and one to make the rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TextIO

import msgspec

from backends.csv_files.columns import Column, Converter, decimal_mark_of
from backends.csv_files.table import Header, body_rows, find_header
from backends.csv_files.text import numbered_lines
from serving.datasets.input_files import ReadOptions, read_named_input
from serving.datasets.rows import NO_PARAMETERS, Row, as_raw, compact, within_max_rows
from serving.errors import ModelbayError
from serving.json_text import deeper_than, parse_json

_ROW_KEYS = ("input", "file", "expected", "parameters", "name")


@dataclass(frozen=True)
class _Layout:
    """The position of each column that is read."""

    keys: dict[str, int]
    """Those that stand for a row's own keys, such as `expected`."""
    record: dict[str, int]
    """Those that make up the input, if there is neither `input` nor `file`."""


def read_csv(text: TextIO, options: ReadOptions) -> Iterator[Row]:
    header = _header(text, options.max_row_bytes)
    layout = _layout(header)
    converters = _converters(text, header, layout, options)
    for line, cells in body_rows(text, header, options.max_row_bytes):
        where = f"line {line}"
        given = {key: cells[index] for key, index in layout.keys.items()}
        values = {index: convert(cells[index]) for index, convert in converters.items()}
        if "file" in given:
            item = read_named_input(given["file"], where, options)
        elif "input" in given:
            item = as_raw(values[layout.keys["input"]])
        else:
            item = as_raw({name: values[index] for name, index in layout.record.items()})
        parameters = _parameters(given.get("parameters", ""), where, options.max_depth)
        yield Row(item, values[layout.keys["expected"]], parameters, given.get("name") or where)


def _header(text: TextIO, max_row_bytes: int) -> Header:
    """The first row with a cell `expected` beside another."""
    if header := find_header(text, max_row_bytes, _has_expected):
        return header
    first = next((line for _, line in numbered_lines(text, max_row_bytes) if line.strip()), b"")
    raise ModelbayError(
        "invalid_input",
        f"the set starts {first.decode().strip()[:80]!r}, which is neither JSON Lines (that starts "
        'with "{") nor a CSV header with a column "expected" and either "input" or the model\'s own columns',
    )


def _has_expected(cells: list[str]) -> bool:
    names = [cell.lower() for cell in cells if cell]
    return "expected" in names and len(names) > 1


def _layout(header: Header) -> _Layout:
    lowered = [name.lower() for name in header.names]
    if "input" in lowered and "file" in lowered:
        raise _header_error(header, 'has both "input" and "file"; keep one')
    is_record = "input" not in lowered and "file" not in lowered
    layout = _Layout({}, {})
    for index, name in enumerate(header.names):
        key = name.lower()
        if key in layout.keys or name in layout.record:
            raise _header_error(header, f'has the column "{name}" twice; rename or remove one')
        if key == "expected" or (key in _ROW_KEYS and not is_record):
            layout.keys[key] = index
        elif is_record and name:
            layout.record[name] = index
    return layout


def _converters(text: TextIO, header: Header, layout: _Layout, options: ReadOptions) -> dict[int, Converter]:
    """Check every row, and return the converter for each typed column by its position."""
    typed = [index for key, index in layout.keys.items() if key in ("input", "expected")]
    required = [index for key, index in layout.keys.items() if key in ("input", "file", "expected")]
    columns = {
        index: Column(header.names[index], partial(_check_depth, header.names[index], options.max_depth))
        for index in (*typed, *layout.record.values())
    }
    for line, cells in within_max_rows(body_rows(text, header, options.max_row_bytes)):
        for index in required:
            if not cells[index]:
                raise ModelbayError(
                    "invalid_input",
                    f'line {line} has nothing in the column "{header.names[index]}"; '
                    "fill it in, or remove the row",
                )
        for index, column in columns.items():
            column.observe(cells[index], line)
    mark = decimal_mark_of(columns.values(), header.delimiter)
    return {
        index: column.converter(mark, is_input=index == layout.keys.get("input"))
        for index, column in columns.items()
    }


def _check_depth(column: str, max_depth: int, cell: bytes, line: int) -> None:
    if deeper_than(cell, max_depth - 1):  # The row itself is one level, as in JSON Lines.
        raise ModelbayError(
            "invalid_input", f'line {line} is nested deeper than max_json_depth ({max_depth}) in "{column}"'
        )


def _parameters(cell: str, where: str, max_depth: int) -> msgspec.Raw:
    if not cell:
        return NO_PARAMETERS
    parameters = parse_json(cell.encode(), dict[str, msgspec.Raw], max_depth, f'"parameters" on {where}')
    return compact(as_raw(parameters))


def _header_error(header: Header, fault: str) -> ModelbayError:
    return ModelbayError("invalid_input", f"the header on line {header.line} {fault}")
