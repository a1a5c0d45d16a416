"""The command that answers every row of a file."""

import dataclasses
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli import output
from serving.cli.options import Command, Id, Remote, parse_pairs, with_remote
from serving.cli.predicting import Parameters
from serving.errors import ModelbayError

if TYPE_CHECKING:
    from serving.client.batch.run import Summary


@with_remote
def batch(
    remote: Remote,
    id: Id,
    file: Annotated[Path, typer.Argument(help="A JSON Lines or CSV file, or a folder of files.")],
    target: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write: a .jsonl or .csv file.")
    ],
    parameter: Parameters = None,
    input_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column that holds the input. Default: input.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Copy this column to the output, and not to a handler; repeatable."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, and replace the output if it exists.")
    ] = False,
) -> None:
    """Answer every row of a file, behind live traffic. Run it again to resume."""
    from serving.client.batch.run import Batch, run_batch

    asked = Batch(id, file, target, parse_pairs(parameter), input_column, keep or [], overwrite)
    notes = _Notes()
    has_begun = False
    try:
        with output.bar(f"Reading {file}", in_bytes=False) as update:

            def show(done: int, total: int) -> None:
                nonlocal has_begun
                has_begun = True
                update(done, total, f"{done:,} of {total:,} rows")

            update(0, None)
            summary = run_batch(remote.client, asked, show, notes.add)
    except (KeyboardInterrupt, ModelbayError):
        if has_begun:
            command = "it without --overwrite" if overwrite else "the same command"
            output.note(f"Stopped. The rows so far are in {target}; run {command} to resume")
        raise
    remote.show(dataclasses.asdict(summary), _in_words(summary, target))
    if summary.failed:
        message = f'{summary.failed:,} of {summary.rows:,} rows failed; see "error" in {target}'
        raise ModelbayError("invalid_input", message)


class _Notes:
    """Prints notes from any thread. Requests that fail together give the same one, which is printed once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = ""

    def add(self, text: str) -> None:
        with self._lock:
            if text != self._last:
                output.note(text)
            self._last = text


def _in_words(summary: "Summary", target: Path) -> str:
    models = ", ".join(f"{count:,} by {model}" for model, count in summary.models.items())
    rows = f"{summary.rows:,} row{'s' if summary.rows != 1 else ''}" + (f" ({models})" if models else "")
    if summary.resumed_after == summary.rows:
        return f"{target} already has all {rows}; add --overwrite to run them again"
    return f"Wrote {rows} to {target}"


COMMANDS: dict[str, Command] = {"batch": batch}
