"""Open a batch's input: JSON Lines, CSV, or a folder of files."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from backends.csv_files.errors import UnreadableFile
from backends.csv_files.text import decoded
from serving.client.batch.csv_input import read_csv
from serving.client.batch.json_input import read_json_lines
from serving.client.batch.layout import Wanted
from serving.client.batch.rows import Input, Row
from serving.datasets.input_files import unreadable
from serving.datasets.reading import refuse_binary_formats
from serving.datasets.sources import entries
from serving.errors import ModelbayError

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


@contextmanager
def open_input(path: Path, wanted: Wanted) -> Iterator[Input]:
    """Read it through once, so that a fault of the whole file is found before any row is sent."""
    with ExitStack() as opened:
        with _naming_errors(path):
            found = _read_folder(path, wanted) if path.is_dir() else _read_file(path, wanted, opened)
            if not found.count:
                raise UnreadableFile("it has no files" if path.is_dir() else "it has no rows")
        yield replace(found, rows=_all_rows(path, found))


@contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from None
    except (ModelbayError, UnreadableFile) as error:
        raise ModelbayError("invalid_input", f"{path}: {error}") from None
    except UnicodeDecodeError:
        message = f"{path} starts as UTF-16 but is damaged or cut short; save it again as UTF-8"
        raise ModelbayError("invalid_input", message) from None


def _all_rows(path: Path, found: Input) -> Iterator[Row]:
    count = 0
    with _naming_errors(path):
        for row in found.rows:
            count += 1
            yield row
        if count != found.count:
            raise UnreadableFile("it changed during the run; start again with --overwrite")


def _read_file(path: Path, wanted: Wanted, opened: ExitStack) -> Input:
    if path.exists() and not path.is_file():
        raise UnreadableFile("it is a pipe or a device, which cannot be read twice; save it to a file first")
    file = opened.enter_context(path.open("rb"))
    refuse_binary_formats(file, "it")
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    text = opened.enter_context(decoded(file))
    read = read_json_lines if _is_json_lines(path.suffix.lower(), text) else read_csv
    return read(text, path.parent, wanted, digest)


def _is_json_lines(suffix: str, text: TextIO) -> bool:
    start = text.read(4096).lstrip()
    if start.startswith("[" if suffix == ".json" else "[\n"):
        raise UnreadableFile(
            "it is a JSON array; write one value on each line instead, as `jq -c '.[]' FILE` does, "
            "and call that file .jsonl"
        )
    return suffix in JSON_LINES_SUFFIXES or (suffix not in (".csv", ".tsv") and start.startswith(("{", "[")))


def _read_folder(folder: Path, wanted: Wanted) -> Input:
    """Its digest is of names, sizes and times, as reading every file twice could take hours."""
    wanted.check(["file"])
    digest, count = hashlib.sha256(), 0
    for file in _files(folder):
        count += 1
        digest.update(os.fsencode(file.relative_to(folder)) + b"\0")
        with suppress(OSError):  # It will be that row's error.
            status = file.stat()
            digest.update(b"%d %d\0" % (status.st_size, status.st_mtime_ns))
    rows = (Row({"file": _name_of(file.relative_to(folder))}, file=file) for file in _files(folder))
    return Input(rows, count, ["file"], digest.hexdigest(), [])


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """At any depth, by name. Links are followed, unless they lead back up."""
    above |= {folder.resolve()}
    for entry in entries(folder):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:
            yield from _files(entry, above)


def _name_of(file: Path) -> str:
    return os.fsencode(file.as_posix()).decode(errors="backslashreplace")
