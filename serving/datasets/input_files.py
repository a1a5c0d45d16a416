"""Turn a file on the client's disk into a predict input."""

import io
from dataclasses import dataclass
from pathlib import Path

import msgspec

from backends.csv_files.text import utf8_of
from serving.datasets.rows import as_raw, compact, row_too_large
from serving.datasets.text import decoded
from serving.errors import ModelbayError
from serving.json_text import parse_json


@dataclass(frozen=True)
class ReadOptions:
    """What bounds a row, and where the files that rows name are."""

    max_row_bytes: int
    max_depth: int
    folder: Path | None
    """None on the server, which opens nothing that a request names."""


def read_named_input(name: str, where: str, options: ReadOptions) -> msgspec.Raw:
    """Read the file that the row at `where` names."""
    if options.folder is None:
        raise ModelbayError(
            "invalid_input",
            f"{where} names a file, which the server does not open; send the set with "
            '`modelbay evaluation ID FILE`, or give the content as the input {"b64": "..."}',
        )
    try:
        return read_input(options.folder / name.replace("\\", "/"), options)
    except ModelbayError as error:
        raise ModelbayError(error.code, f"{where}: {error}") from None


def read_input(path: Path, options: ReadOptions) -> msgspec.Raw:
    """A .txt file is its text, a .json file is its value, and any other is `{"b64": ...}`."""
    content = _read_bytes(path, options.max_row_bytes)
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".json"):
        return as_raw({"b64": content})
    try:
        with decoded(io.BytesIO(content)) as file:
            text = file.read()
            content = utf8_of(text, "it")
        if suffix == ".txt":
            return as_raw(text.removesuffix("\n"))
        return compact(parse_json(content, msgspec.Raw, options.max_depth, "it"))
    except ModelbayError as error:
        raise ModelbayError(error.code, f"cannot read {path}: {error}") from None


def unreadable(path: Path, error: OSError) -> ModelbayError:
    return ModelbayError("invalid_input", f"cannot read {error.filename or path}: {error.strerror or error}")


def _read_bytes(path: Path, max_row_bytes: int) -> bytes:
    try:
        if not path.is_file():
            raise ModelbayError("invalid_input", f"there is no file {path}; correct the name or remove it")
        if path.stat().st_size > max_row_bytes:
            raise row_too_large(str(path), max_row_bytes)
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
