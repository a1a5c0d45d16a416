"""Decode a file as UTF-8, or as UTF-16 if a byte order mark says so."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from backends.csv_files.errors import RowTooLarge, UnreadableFile

_SAVE_AS_UTF8 = 'save the file as UTF-8 (in Excel, "CSV UTF-8")'
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CONTROL_BYTE = re.compile(rb"[\x01-\x08\x0e-\x1a]")
_SNIFFED_BYTES = 8192


def is_binary(content: bytes) -> bool:
    """Whether it is no text at all. NUL bytes alone may be UTF-16 without a byte order mark."""
    head = content[:_SNIFFED_BYTES]
    return b"\0" in head and bool(_CONTROL_BYTE.search(head)) and not head.startswith(_UTF16_MARKS)


@contextmanager
def decoded(file: BinaryIO) -> Iterator[TextIO]:
    """The file as text from its start, with every kind of line break as a newline. It stays open."""
    file.seek(0)
    is_utf16 = file.read(2) in _UTF16_MARKS
    file.seek(0)
    # Bad bytes are escaped, not raised, so that `utf8_of` can say which line has them.
    text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")
    try:
        yield text
    except UnicodeDecodeError:
        raise UnreadableFile(
            "the file starts as UTF-16 but is damaged or cut short; save it again as UTF-8"
        ) from None
    finally:
        if not file.closed:
            text.detach()


def utf8_of(text: str, where: str) -> bytes:
    """Encode text that came from `decoded`, or raise if the file had another encoding."""
    if "\0" in text:
        raise UnreadableFile(
            f"{where} has a NUL character, as binary files and UTF-16 without a byte order mark do; "
            f"remove it, or {_SAVE_AS_UTF8}",
        )
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UnreadableFile(f"{where} is not UTF-8 text; {_SAVE_AS_UTF8}") from None


def numbered_lines(text: TextIO, max_row_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield each line from the start as UTF-8, with its number. An overlong line is not read to its end."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(max_row_bytes + 1), ""), 1):
        content = utf8_of(line, f"line {number}")
        if len(content) > max_row_bytes:
            raise RowTooLarge(f"line {number}", max_row_bytes)
        yield number, content.removeprefix(codecs.BOM_UTF8)  # Files joined with `cat` keep their marks.
