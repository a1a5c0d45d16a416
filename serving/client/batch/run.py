"""Run one batch from its input to its output."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving.client.batch.formats import format_of
from serving.client.batch.inputs import open_input
from serving.client.batch.layout import Wanted
from serving.client.batch.output_file import Run, open_output
from serving.client.batch.sending import Sender
from serving.client.client import Client
from serving.errors import ModelbayError

_ERRORS_SHOWN = 3


@dataclass(frozen=True)
class Batch:
    """What the command line asks for."""

    backend_id: str
    source: Path
    target: Path
    parameters: dict[str, Any]
    input_column: str | None
    keep: Sequence[str]
    overwrite: bool


@dataclass(frozen=True)
class Summary:
    """Of the whole output, with what earlier runs wrote."""

    rows: int
    failed: int
    resumed_after: int
    models: dict[str, int]
    """How many rows each version had."""


def run_batch(
    client: Client, batch: Batch, progress: Callable[[int, int], None], note: Callable[[str], None]
) -> Summary:
    """`progress` gets the rows done and their total. `note` may be called from any thread."""
    format = format_of(batch.target)
    _refuse_overlap(batch.source, batch.target)
    model = client.inputs(batch.backend_id)
    wanted = Wanted(model["inputs"], model["handler"], batch.input_column, batch.keep)
    with open_input(batch.source, wanted) as found:
        columns = [batch.input_column, sorted(batch.keep), found.kept]
        run = Run(batch.backend_id, found.digest, batch.parameters, columns)
        with open_output(batch.target, format(found.kept), run, overwrite=batch.overwrite) as output:
            skipped = output.written.rows
            for text in found.notes:
                note(text)
            if found.kept and not batch.source.is_dir():
                note(f"Columns copied to the output: {', '.join(name or 'index' for name in found.kept)}")
            if 0 < skipped < found.count:
                note(f"Resuming after row {skipped:,} of {found.count:,}")
            progress(skipped, found.count)

            sender = Sender(client, batch.backend_id, batch.parameters, note)
            for rows in sender.answered(itertools.islice(found.rows, skipped, None)):
                before = output.written
                output.write(rows)
                errors = [
                    (number, row.error) for number, row in enumerate(rows, before.rows + 1) if row.error
                ]
                for number, error in errors[: max(0, _ERRORS_SHOWN - before.failed)]:
                    note(f"Row {number} failed: {error['message']}")
                progress(output.written.rows, found.count)
    return Summary(output.written.rows, output.written.failed, skipped, output.written.models)


def _refuse_overlap(source: Path, target: Path) -> None:
    if source.is_dir() and target.resolve().is_relative_to(source.resolve()):
        message = f"{target} is inside {source}, so it would be one of the inputs; write it somewhere else"
        raise ModelbayError("invalid_input", message)
    if source.exists() and target.exists() and target.samefile(source):
        raise ModelbayError("invalid_input", f"{target} is the input; choose another output")
