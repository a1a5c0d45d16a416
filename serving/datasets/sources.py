"""Read a set from the client's disk: one file, or a folder with a sub-folder of files for each label."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from serving.datasets.input_files import ReadOptions, read_input, unreadable
from serving.datasets.reading import read_rows
from serving.datasets.rows import Row, within_max_rows
from serving.errors import ModelbayError

# Generous, because the server applies its own limits to what it is sent.
_MAX_ROW_BYTES = 1 << 30
_MAX_DEPTH = 200

_JUNK = re.compile(
    r"""\..* | __MACOSX | Icon\r | Thumbs\.db | ehthumbs\.db | desktop\.ini | \$RECYCLE\.BIN
      | .*:Zone\.Identifier | __pycache__ | ~\$.* | .*~""",
    re.VERBOSE | re.IGNORECASE,
)
_LAYOUT = "a set's folder has a sub-folder of files for each label, such as cat/1.jpg"


def rows_of(path: Path) -> Iterator[Row]:
    """Yield the rows of a JSON Lines file, a CSV file or a folder."""
    try:
        if path.is_dir():
            yield from _folder_rows(path)
        else:
            yield from _file_rows(path)
    except OSError as error:
        raise unreadable(path, error) from None


def _file_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        if not file.seekable():
            raise ModelbayError("invalid_input", f"{path} is a pipe; save the set to a file first")
        try:
            yield from read_rows(file, max_row_bytes=_MAX_ROW_BYTES, max_depth=_MAX_DEPTH, folder=path.parent)
        except ModelbayError as error:
            raise ModelbayError(error.code, f"{path}: {error}") from None


def _folder_rows(folder: Path) -> Iterator[Row]:
    options = ReadOptions(_MAX_ROW_BYTES, _MAX_DEPTH, folder)
    is_empty = True
    for file in within_max_rows(_labelled_files(folder)):
        is_empty = False
        label = _text_of(file.parent)
        yield Row(read_input(file, options), label, name=f"{label}/{_text_of(file)}")
    if not is_empty:
        return
    if any(entry.is_file() for entry in entries(folder)):
        raise ModelbayError(
            "invalid_input",
            f"{folder} has files only at its top level; {_LAYOUT}. If the set is a CSV or JSON Lines file, "
            "give that file",
        )
    raise ModelbayError("invalid_input", f"{folder} has no files; {_LAYOUT}")


def _labelled_files(folder: Path) -> Iterator[Path]:
    for label in entries(folder):
        if label.is_file():  # Such as a README.
            continue
        for file in entries(label):
            if file.is_dir():  # Reading on would label test/cat/1.jpg as "test".
                raise ModelbayError(
                    "invalid_input",
                    f"{file} is a folder inside a label's folder; {_LAYOUT}. Give {label} if its sub-folders "
                    "are the labels, or else move the files up",
                )
            yield file


def entries(folder: Path) -> list[Path]:
    """In order, without hidden files and what operating systems and editors leave behind."""
    return sorted(entry for entry in folder.iterdir() if not _JUNK.fullmatch(entry.name))


def _text_of(path: Path) -> str:
    """The file's name as a model would spell it: macOS stores accents apart from their letters."""
    try:
        path.name.encode()
    except UnicodeEncodeError:
        raise ModelbayError(
            "invalid_input", f"{str(path)!r} has a name that is not UTF-8; rename it"
        ) from None
    return unicodedata.normalize("NFC", path.name)
