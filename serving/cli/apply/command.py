"""The command's flags. Its work is imported late, which keeps other commands quick."""

from pathlib import Path
from typing import Annotated

import typer

from serving.cli.options import Command, JsonFlag, Reason


def apply(
    file: Annotated[Path, typer.Argument(help="A YAML file with `backends:`, such as a settings file.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the difference, and change nothing.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Stop the backends that the file does not have.")
    ] = False,
    reason: Reason = None,
    url: Annotated[
        list[str] | None,
        typer.Option(
            help="A server's address; repeatable. Default: the file's `servers`, or else MODELBAY_URL."
        ),
    ] = None,
    token: Annotated[
        str | None,
        typer.Option(envvar="MODELBAY_TOKEN", help="Token for the servers with no token_variable."),
    ] = None,
    ca_file: Annotated[
        Path | None,
        typer.Option(envvar="MODELBAY_CA_FILE", help="PEM file of certificates to trust for HTTPS."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Make running servers match a file of backends: show the difference, then change one at a time."""
    from serving.cli.apply.run import apply_file

    apply_file(
        file,
        urls=url or (),
        token=token,
        ca_file=ca_file,
        dry_run=dry_run,
        prune=prune,
        reason=reason,
        as_json=json,
    )


COMMANDS: dict[str, Command] = {"apply": apply}
