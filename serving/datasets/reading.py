"""Read a set from one file, JSON Lines or CSV, in bounded memory."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from serving.datasets.csv_rows import read_csv
from serving.datasets.input_files import ReadOptions
from serving.datasets.json_lines import read_json_lines
from serving.datasets.rows import Row, encode_row, row_too_large, within_max_rows
from serving.datasets.text import decoded
from serving.errors import ModelbayError

_BINARY_FORMATS = {
    b"PK\x03\x04": 'an .xlsx workbook or a zip archive; save the sheet as "CSV UTF-8", or unpack the archive',
    b"\xd0\xcf\x11\xe0": 'an .xls workbook; save the sheet as "CSV UTF-8"',
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"PAR1\x15": "a Parquet file; save it as JSON Lines or CSV",
}
_JSON_ARRAY = re.compile(r'\[\s*(?:[\[\]{"]|$)')
_PEEK = 4096


def read_rows(
    file: BinaryIO, *, max_row_bytes: int, max_depth: int, folder: Path | None = None
) -> Iterator[Row]:
    """Yield the rows of a seekable file, from its start. An error can follow any number of good rows.

    Files that rows name are relative to `folder`. Without one they are refused.
    """
    refuse_binary_formats(file, "the set")
    is_empty = True
    with decoded(file) as text:
        for row in within_max_rows(_parse(text, ReadOptions(max_row_bytes, max_depth, folder))):
            if len(encode_row(row)) > max_row_bytes:
                raise row_too_large(row.name[:200], max_row_bytes)
            is_empty = False
            yield row
    if is_empty:
        raise ModelbayError("invalid_input", "the set has no rows; give at least one input and its answer")


def refuse_binary_formats(file: BinaryIO, what: str) -> None:
    file.seek(0)
    start = file.read(8)
    for signature, description in _BINARY_FORMATS.items():
        if start.startswith(signature):
            raise ModelbayError("invalid_input", f"{what} is {description}")


def _parse(text: TextIO, options: ReadOptions) -> Iterator[Row]:
    start = ""
    while not start and (chunk := text.read(_PEEK)):
        start = chunk.lstrip()
    if _JSON_ARRAY.match(start):
        raise ModelbayError(
            "invalid_input",
            "the set is a JSON array; write one object on each line instead, as `jq -c '.[]' FILE` does",
        )
    if start.startswith("{"):
        yield from read_json_lines(text, options)
    elif start:
        yield from read_csv(text, options)
