"""A row on its way from the input to the output, and what every kind of input provides."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from serving.errors import ModelbayError

# Generous, because the server applies its own limits to what it is sent.
MAX_ROW_BYTES = 256 << 20
MAX_DEPTH = 200


class Row(Struct):
    """A reader fills in the first part. The thread that sends the row adds its answer."""

    kept: dict[str, Any] = {}
    """The columns that are copied to the output."""
    input: Any = None
    file: Path | None = None
    """Holds the input. It is read only when the row is sent, so skipping a row is cheap."""
    parameters: dict[str, Any] = {}
    size: int = 0
    """About how many bytes it takes to send."""
    error: dict[str, str] | None = None
    """Its `code` and `message`. A row that cannot be read has one from the start, and is not sent."""
    output: Any = None
    model: str | None = None
    """The name:version that answered."""

    def fail(self, error: ModelbayError) -> None:
        self.error = {"code": error.code, "message": error.described().message}


@dataclass(frozen=True)
class Input:
    """A file or a folder that has been read through once, and is ready to give its rows."""

    rows: Iterator[Row]
    count: int
    kept: list[str]
    """The names of the columns that are copied to the output."""
    digest: str
    notes: list[str]
    """How it was read, where a user might expect otherwise."""
