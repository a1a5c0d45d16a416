"""Commands that back a server's storage folder up, and restore it."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from serving.cli import output
from serving.cli.offline import Config, file_errors, server_settings
from serving.cli.options import Command, JsonFlag, Remote, with_remote
from serving.client.atomic_file import replacing
from serving.errors import ModelbayError


@with_remote
def backup(
    remote: Remote, file: Annotated[Path, typer.Option("--output", "-o", help="The .tar file to write.")]
) -> None:
    """Download a running server's whole storage folder: models, backends and jobs."""
    from storage.backup import check

    if str(file) == "-" or file.suffix.lower() in (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".age"):
        raise ModelbayError("invalid_input", f"a backup is a plain tar file; do not call it {file.name}")
    with output.bar("Backing up", in_bytes=True) as update, file_errors(), replacing(file) as draft:
        report = check(remote.client.backup(draft, progress=update))
    written = f"Backed up {report.versions} version(s) to {file} ({output.size(file.stat().st_size)})"
    remote.show({"file": str(file), **dataclasses.asdict(report)}, written)
    _raise_if_damaged(report.damaged)


def restore(
    file: Annotated[Path, typer.Argument(help="A file written by `modelbay backup`.")],
    storage: Annotated[
        Path | None,
        typer.Option(help="The new or empty folder to restore into. Default: the one that serve uses."),
    ] = None,
    config: Config = None,
    json: JsonFlag = False,
) -> None:
    """Make a storage folder from a backup, for `modelbay serve` to start from."""
    from storage import backup

    with output.bar("Restoring", in_bytes=False) as update, file_errors():
        root = server_settings(config, "MODELBAY_STORAGE", "AISRV_STORAGE", storage=storage).storage
        update(0, None)
        report = backup.restore(file, root)
    if json:
        output.as_json({"storage": str(root), **dataclasses.asdict(report)})
    else:
        output.say(f"Restored {report.versions} version(s) to {root}")
    _raise_if_damaged(report.damaged)


def _raise_if_damaged(damaged: list[str]) -> None:
    if damaged:
        message = (
            f"the server's copy of {', '.join(damaged)} was damaged; import a good one. The rest is intact"
        )
        raise ModelbayError("digest_mismatch", message)


COMMANDS: dict[str, Command] = {"backup": backup, "restore": restore}
