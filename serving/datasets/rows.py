"""One labelled example, and the line of JSON that it is stored as."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from backends.csv_files.errors import RowTooLarge
from serving.errors import ModelbayError

T = TypeVar("T")

MAX_ROWS = 1_000_000
NO_PARAMETERS = msgspec.Raw(b"{}")


class Row(msgspec.Struct, omit_defaults=True, frozen=True):
    """An input and the answer that is right for it."""

    input: msgspec.Raw
    """The JSON of one predict input. A file is `{"b64": "..."}`."""
    expected: Any
    """Any JSON value but null."""
    parameters: msgspec.Raw = NO_PARAMETERS
    name: str = ""
    """Where the user finds the row: "line 3", or "cat/1.jpg"."""


_DECODER = msgspec.json.Decoder(Row)


def encode_row(row: Row) -> bytes:
    """Return exactly one line of JSON, ending in a newline."""
    # Raw JSON may be indented. It has line breaks only between tokens, where they mean nothing.
    return msgspec.json.encode(row).translate(None, b"\r\n") + b"\n"


def decode_row(line: bytes) -> Row:
    """Read a line that `encode_row` made."""
    return _DECODER.decode(line)


def as_raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def compact(json: msgspec.Raw) -> msgspec.Raw:
    """Drop the white space between tokens, and leave numbers as they were written."""
    return msgspec.Raw(msgspec.json.format(bytes(json), indent=-1))


def within_max_rows(rows: Iterable[T]) -> Iterator[T]:
    """Yield the rows, and raise at the first one past `MAX_ROWS`."""
    for count, row in enumerate(rows, 1):
        if count > MAX_ROWS:
            raise ModelbayError("too_large", f"the set has more than {MAX_ROWS:,} rows; use a sample of it")
        yield row


def row_too_large(where: str, max_row_bytes: int) -> ModelbayError:
    return ModelbayError("too_large", str(RowTooLarge(where, max_row_bytes)))
