"""What the command prints. Results go to standard output; progress and errors go to standard error.

rich is imported where it is used, so that `serve` and the commands that draw nothing start sooner.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from serving.logs import printable


def error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def note(text: str) -> None:
    """Print to standard error, so that it stays out of the output that a script reads."""
    print(printable(text), file=sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"WARNING: {warning}")


def say(text: str) -> None:
    print(printable(text), flush=True)


def as_json(content: Any) -> None:
    """Print JSON: Unicode on a terminal, and ASCII in a pipe, which every locale can write."""
    text = json.dumps(content, indent=2, ensure_ascii=not sys.stdout.isatty())
    print(re.sub(r"[\x7f-\x9f]", lambda control: f"\\u{ord(control[0]):04x}", text))


def ref(version: dict[str, Any] | None) -> str:
    """Format a version as name:version, or "-" for None."""
    return f"{version['name']}:{version['version']}" if version else "-"


def size(count: int) -> str:
    from rich import filesize

    return filesize.decimal(count)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False, show_header=any(columns))
    for column in columns:
        grid.add_column(column, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(file=file)
    if not console.is_terminal:
        console.width = 10_000  # In a pipe, a row is one line.
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=file)


@contextmanager
def bar(label: str, *, in_bytes: bool) -> Iterator[Any]:
    """Show a progress bar, on a terminal only. Yield a function `update(done, total, text=label)`."""
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        DownloadColumn,
        Progress,
        TextColumn,
        TimeElapsedColumn,
        TransferSpeedColumn,
    )

    console = Console(stderr=True)
    measures = (DownloadColumn(), TransferSpeedColumn()) if in_bytes else ()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), *measures, TimeElapsedColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task(printable(label), total=None)

    def update(done: int, total: int | None, text: str = label) -> None:
        if console.is_terminal:
            progress.start()  # Not sooner: a download from the Hub draws its own bars first.
            progress.update(task, completed=done, total=total, description=printable(text))

    try:
        yield update
    finally:
        if console.is_terminal:
            progress.stop()
