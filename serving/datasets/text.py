"""Open a file as text, and report what its readers raise as the API's errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from backends.csv_files import text
from backends.csv_files.errors import RowTooLarge, UnreadableFile
from serving.errors import ModelbayError


@contextmanager
def decoded(file: BinaryIO) -> Iterator[TextIO]:
    """The file as text from its start. An `UnreadableFile` in the block becomes a `ModelbayError`."""
    try:
        with text.decoded(file) as stream:
            yield stream
    except UnreadableFile as error:
        code = "too_large" if isinstance(error, RowTooLarge) else "invalid_input"
        raise ModelbayError(code, str(error)) from None
