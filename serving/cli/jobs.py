"""The command that lists and clears jobs."""

from typing import Annotated, Any, Literal

import typer

from serving.cli import completing, output
from serving.cli.options import Command, Reason, Remote, with_remote
from serving.errors import ModelbayError

_COLUMNS = ("JOB", "BACKEND", "STATUS", "OWNER", "SIZE", "CREATED")
_DEFAULT_LIMIT = 100


@with_remote
def jobs(
    remote: Remote,
    backend: Annotated[
        str | None,
        typer.Argument(metavar="ID", help="Only this backend's jobs.", autocompletion=completing.backends),
    ] = None,
    status: Annotated[
        Literal["queued", "running", "done", "failed"] | None,
        typer.Option(help="Only jobs with this status."),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help=f"Show the newest N jobs; 0 for all. Default: {_DEFAULT_LIMIT}."
        ),
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Cancel or delete the jobs. It needs ID, --status or --all.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="With --clear: every job that you may delete.")
    ] = False,
    reason: Reason = None,
) -> None:
    """List jobs, newest first, or clear them."""
    if not clear:
        if everything or reason:
            raise ModelbayError(
                "invalid_input", "--all and --reason are for --clear; --limit 0 lists every job"
            )
        return _list(remote, backend, status, _DEFAULT_LIMIT if limit is None else limit)
    if limit is not None:
        raise ModelbayError("invalid_input", "--clear deletes every job that matches, so it takes no --limit")
    if backend is None and status is None and not everything:
        raise ModelbayError("invalid_input", "say which jobs to clear: a backend's id, --status, or --all")
    cleared = remote.client.clear_jobs(backend=backend, status=status, reason=reason)
    return remote.show(cleared, f"Deleted {cleared['deleted']:,} job(s)")


def _list(remote: Remote, backend: str | None, status: str | None, limit: int) -> None:
    found = remote.client.jobs(backend=backend, status=status, limit=limit or None)
    if not found:
        return remote.show(found, "No jobs")
    if len(found) == limit:
        output.note(f"These are the newest {limit}; --limit 0 shows all.")
    return remote.show(found, lambda: output.table(_COLUMNS, map(_row, found)))


def _row(job: dict[str, Any]) -> tuple[str, ...]:
    size, created = output.size(job["size"]), job["created"][:19]
    return job["id"], job["backend"], job["status"], job["owner"] or "-", size, created


COMMANDS: dict[str, Command] = {"jobs": jobs}
