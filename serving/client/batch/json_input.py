"""Read a batch's rows from JSON Lines."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from backends.csv_files.errors import RowTooLarge, UnreadableFile
from backends.csv_files.text import utf8_of
from serving.client.batch.layout import Wanted, layout_of
from serving.client.batch.rows import MAX_DEPTH, MAX_ROW_BYTES, Input, Row
from serving.errors import ModelbayError
from serving.json_text import parse_json

_MAX_KEPT_KEYS = 1000


def read_json_lines(text: TextIO, folder: Path, wanted: Wanted, digest: str) -> Input:
    """A first pass counts the rows and finds the keys to copy, which a CSV output needs for its header."""
    count = 0
    kept: dict[str, Any] = {}
    for row in _rows(text, folder, wanted):
        count += 1
        kept |= dict.fromkeys(row.kept)
        if len(kept) > _MAX_KEPT_KEYS:
            message = f"its rows have over {_MAX_KEPT_KEYS:,} keys that the model does not take; remove them"
            raise ModelbayError("too_large", message)
    if missing := [name for name in wanted.keep if name not in kept]:
        raise ModelbayError("invalid_input", f"no row has the key {missing[0]!r}, which --keep names")
    return Input(_rows(text, folder, wanted), count, list(kept), digest, [])


def _rows(text: TextIO, folder: Path, wanted: Wanted) -> Iterator[Row]:
    layout_for = functools.lru_cache(64)(functools.partial(layout_of, wanted=wanted))
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise RowTooLarge(f"line {number}", MAX_ROW_BYTES)
        if not line.strip("\ufeff \t\n"):
            continue
        row = Row(size=len(line))
        try:
            row.input = value = parse_json(utf8_of(line, "it"), Any, MAX_DEPTH, "it")
            if isinstance(value, dict):
                layout = layout_for(tuple(value))
                row.kept = {name: value[name] for name in layout.kept}
                layout.fill(row, value, folder)
        except (ModelbayError, UnreadableFile) as error:
            row.fail(ModelbayError("invalid_input", f"line {number}: {error}"))
        yield row
