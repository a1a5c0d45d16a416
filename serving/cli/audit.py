"""The command that reads the audit trail."""

from typing import Annotated, Any

import typer

from serving.cli import completing, output
from serving.cli.options import Command, Remote, with_remote

_COLUMNS = ("TIME", "ACTOR", "ACTION", "TARGET", "OUTCOME", "REASON", "DETAIL")


@with_remote
def audit(
    remote: Remote,
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="ID",
            help="A backend's id, even a stopped one's; or a model's name, a name:version or a key's name.",
            autocompletion=completing.backends,
        ),
    ] = None,
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="Only what this key did.")] = None,
    limit: Annotated[
        int, typer.Option(min=0, metavar="N", help="Show the newest N entries; 0 for all.")
    ] = 100,
) -> None:
    """Show who changed what and why, and what was refused. --json adds the guards' reports."""
    entries = remote.client.audit(target, actor=actor, limit=limit or None)
    if not entries:
        return remote.show(entries, "No entries")
    if len(entries) == limit:
        output.note(f"These are the newest {limit}; --limit 0 shows all.")
    return remote.show(entries, lambda: output.table(_COLUMNS, map(_row, reversed(entries))))


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    request = dict(entry["request"] or {})
    action = entry["action"] + (" --force" if request.pop("force", False) is True else "")
    request.pop("wait", None)
    detail = entry["message"] or " ".join(f"{key}={value}" for key, value in request.items())
    time = entry["time"][:19]
    return (
        time,
        entry["actor"],
        action,
        entry["target"] or "-",
        entry["outcome"],
        entry["reason"] or "-",
        detail,
    )


COMMANDS: dict[str, Command] = {"audit": audit}
