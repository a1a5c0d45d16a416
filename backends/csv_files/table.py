"""Find the table in a CSV file: its delimiter, its header and the cells under it."""

import csv
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

from backends.csv_files.errors import RowTooLarge, UnreadableFile
from backends.csv_files.text import numbered_lines

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50
_MAX_C_LONG = 2**31 - 1


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    """Up to the last column that has a name."""


class _MalformedCsv(UnreadableFile):
    """The quotes do not pair up under the delimiter that was tried."""


def find_header(text: TextIO, max_row_bytes: int, is_header: Callable[[list[str]], bool]) -> Header | None:
    """The first row whose cells `is_header` accepts, under any delimiter. Rows above it are titles."""
    headers = []
    for delimiter in _DELIMITERS:
        for line, cells in _first_records(text, delimiter, max_row_bytes):
            if is_header(cells):
                headers.append(Header(line, delimiter, cells))
                break
    return min(headers, key=lambda header: header.line, default=None)


def guess_header(text: TextIO, max_row_bytes: int) -> Header | None:
    """The header where no name is known: the first row over half as wide as most. None if there is none.

    Where no delimiter gives several columns, the table has one, and its first row is the header.
    """
    headers = []
    for delimiter in _DELIMITERS:
        records = list(_first_records(text, delimiter, max_row_bytes))
        widths = sorted(len(cells) for _, cells in records) or [0]
        width = widths[len(widths) // 2]
        if width > 1:
            line, cells = next(record for record in records if len(record[1]) > width // 2)
            headers.append(Header(line, delimiter, cells))
    if headers:
        return min(headers, key=lambda header: (header.line, -len(header.names)))
    return next((Header(line, ",", cells) for line, cells in _records(text, ",", max_row_bytes)), None)


def _first_records(text: TextIO, delimiter: str, max_row_bytes: int) -> Iterator[tuple[int, list[str]]]:
    with suppress(_MalformedCsv):
        yield from itertools.islice(_records(text, delimiter, max_row_bytes), _HEADER_SEARCH_ROWS)


def body_rows(
    text: TextIO, header: Header, max_row_bytes: int, *, pads_short_rows: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells, one for each column, of every row under the header."""
    for line, cells in checked_rows(text, header, max_row_bytes, pads_short_rows=pads_short_rows):
        if isinstance(cells, UnreadableFile):
            raise cells
        yield line, cells


def checked_rows(
    text: TextIO, header: Header, max_row_bytes: int, *, pads_short_rows: bool = False
) -> Iterator[tuple[int, list[str] | UnreadableFile]]:
    """Like `body_rows`, but a row that does not fit the header gives its error, and the reading goes on."""
    width = len(header.names)
    # A first column without a name is the row index that pandas and R write.
    unnamed = [index for index in range(1, width) if not header.names[index]]
    for line, cells in _records(text, header.delimiter, max_row_bytes, keep_cells=width):
        # Files joined with `cat` repeat the header. In a lone column, that may as well be a value.
        if line <= header.line or (width > 1 and cells == header.names):
            continue
        if pads_short_rows:
            cells += [""] * (width - len(cells))
        if len(cells) != width:
            fault = f"line {line} has {len(cells)} cells, but the header on line {header.line} has {width}"
            way_out = (
                f"name every column, and put double quotes around a cell that holds {header.delimiter!r}"
            )
            if len(cells) < width:
                way_out = "give every column a cell, even an empty one"
            yield line, UnreadableFile(f"{fault}; {way_out}")
        elif filled := [index for index in unnamed if cells[index]]:
            fault = f"line {line} has a value in column {filled[0] + 1}, which the header does not name"
            yield line, UnreadableFile(f"{fault}; name the column, or remove it")
        else:
            yield line, cells


def _records(
    text: TextIO, delimiter: str, max_row_bytes: int, keep_cells: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-empty row's first line number, and its trimmed cells.

    Empty cells at the end are dropped, unless they are among the first `keep_cells`.
    """
    first_line = 1
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, content in numbered_lines(text, max_row_bytes):
            size += len(content)
            if size > max_row_bytes:
                raise RowTooLarge(f"the quoted text that starts on line {first_line}", max_row_bytes)
            yield content.decode()

    # The csv module has one limit for the whole process, 128 KiB by default, so it is only ever raised.
    # It refuses a subclass of int, such as a setting's ByteSize.
    csv.field_size_limit(max(csv.field_size_limit(), min(int(max_row_bytes), _MAX_C_LONG)))
    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while len(cells) > keep_cells and not cells[-1]:
                cells.pop()
            if any(cells):
                yield first_line, cells
            first_line = reader.line_num + 1
            size = 0
    except csv.Error as error:
        raise _MalformedCsv(
            f"line {first_line} is not valid CSV ({error}); a cell that starts with a double quote must end "
            'with one, and those inside it are doubled, as in "say ""hi"""',
        ) from None
