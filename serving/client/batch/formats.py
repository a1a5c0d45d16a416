"""Write answered rows as JSON Lines or CSV."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from serving.client.batch.inputs import JSON_LINES_SUFFIXES
from serving.client.batch.rows import Row
from serving.errors import ModelbayError

_OWN_COLUMNS = ("row", "output", "score", "error", "model")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")  # The last four are full-width forms.
_WRITTEN_AS_JSON = (bool, list, dict)
_NEGATIVE_NUMBER = re.compile(r"-[0-9.,]*[0-9](?:[eE][+-]?[0-9]+)?%?")


class JsonLines:
    """`{"row", ...the kept columns, "output" or "error", "model"}` on each line."""

    header = b""

    def __init__(self, kept: Sequence[str]) -> None:
        self._names = _output_names(kept)

    def start_of(self, number: int) -> bytes:
        """What the line of the row with this number begins with."""
        return b'{"row":%d,' % number

    def encode(self, rows: Iterable[Row], first_number: int) -> bytes:
        lines = []
        for number, row in enumerate(rows, first_number):
            kept = {self._names.get(name, name): value for name, value in row.kept.items()}
            result = {"error": row.error} if row.error else {"output": row.output}
            lines.append({"row": number, **kept, **result, "model": row.model})
        return msgspec.json.Encoder().encode_lines(lines)


class Csv:
    """The columns are the same for every model, as a switch may change the answers' form midway."""

    def __init__(self, kept: Sequence[str]) -> None:
        self._kept = kept
        first, *last = _OWN_COLUMNS
        names = [first, *_output_names(kept).values(), *last]
        self.header = codecs.BOM_UTF8 + _csv_lines([names])  # Excel reads UTF-8 only after this mark.

    def start_of(self, number: int) -> bytes:
        """What the line of the row with this number begins with."""
        return b"%d," % number

    def encode(self, rows: Iterable[Row], first_number: int) -> bytes:
        return _csv_lines(
            [number, *map(row.kept.get, self._kept), *_output_and_score(row.output), _message(row), row.model]
            for number, row in enumerate(rows, first_number)
        )


Format = JsonLines | Csv


def format_of(path: Path) -> type[Format]:
    if path.suffix.lower() == ".csv":
        return Csv
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        return JsonLines
    raise ModelbayError("invalid_input", f"{path} must end in .jsonl or .csv, which chooses its format")


def _output_names(kept: Sequence[str]) -> dict[str, str]:
    """A column named like one of the output's own gets a prefix. The unnamed one is pandas' index."""
    names = {}
    for name in kept:
        renamed = name or "index"
        while renamed in _OWN_COLUMNS or (renamed != name and renamed in kept):
            renamed = f"input_{renamed}"
        names[name] = renamed
    return names


def _message(row: Row) -> str | None:
    return row.error["message"] if row.error else None


def _output_and_score(output: Any) -> tuple[Any, Any]:
    """A classifier's label, or the text of a generation, a transcript or an answer. Else all of it.

    The label is the first, which under a tuned decision threshold need not have the highest score.
    """
    first = output[0] if isinstance(output, list) and output else output
    if not isinstance(first, dict):
        return output, None
    keys = first.keys()
    if keys == {"label", "score"}:  # An entity or a detection has more keys, and all of them matter.
        return first["label"], first["score"]
    if first is output and keys == {"answer", "score", "start", "end"}:
        return first["answer"], first["score"]
    if first is output and keys - {"finish_reason"} == {"text"}:
        return first["text"], None
    return output, None


def _csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    """All text is quoted, or a reader that also splits at semicolons could find a formula inside it."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value) else value
    if isinstance(value, _WRITTEN_AS_JSON):
        return msgspec.json.encode(value).decode()
    return value
