"""Read a set that is JSON Lines."""

from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from backends.csv_files.text import numbered_lines
from serving.datasets.input_files import ReadOptions, read_named_input
from serving.datasets.rows import NO_PARAMETERS, Row, as_raw, compact
from serving.errors import ModelbayError
from serving.json_text import parse_json


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    input: msgspec.Raw = msgspec.Raw()
    file: str | None = None
    expected: Any = None
    parameters: dict[str, msgspec.Raw] | None = None
    name: str | None = None


_FORM = (
    'each line is one whole JSON object, with the keys "input" (or "file") and "expected", '
    'and optionally "parameters" and "name"'
)


def read_json_lines(text: TextIO, options: ReadOptions) -> Iterator[Row]:
    for number, content in numbered_lines(text, options.max_row_bytes):
        if content.strip():
            yield _row(content, f"line {number}", options)


def _row(content: bytes, where: str, options: ReadOptions) -> Row:
    try:
        line = parse_json(content, _Line, options.max_depth, where)
    except ModelbayError as error:
        raise ModelbayError(error.code, f"{error}; {_FORM}") from None
    if line.expected is None:
        raise ModelbayError(
            "invalid_input", f'{where} has no "expected" value; give the right answer, or remove the line'
        )
    parameters = compact(as_raw(line.parameters)) if line.parameters else NO_PARAMETERS
    return Row(_input(line, where, options), line.expected, parameters, line.name or where)


def _input(line: _Line, where: str, options: ReadOptions) -> msgspec.Raw:
    if line.input and line.file:
        raise ModelbayError("invalid_input", f'{where} has both "input" and "file"; keep one')
    if line.file:
        return read_named_input(line.file, where, options)
    if not line.input:
        raise ModelbayError("invalid_input", f'{where} has no "input"; {_FORM}')
    return compact(line.input)
