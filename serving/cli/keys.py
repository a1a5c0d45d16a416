"""Commands for a server's named keys."""

from typing import Annotated, Any, Literal

import typer

from serving.cli import output
from serving.cli.options import Command, Reason, Remote, with_remote
from serving.errors import ModelbayError


@with_remote
def keys(
    remote: Remote,
    action: Annotated[
        Literal["add", "rm"] | None,
        typer.Argument(help="add makes a key, and rm revokes one. Default: list them."),
    ] = None,
    name: Annotated[str | None, typer.Argument(help="Who the key is for.")] = None,
    role: Annotated[
        Literal["predict", "read", "deploy", "admin"] | None,
        typer.Option(help="What it may do. Each role includes those before it. Default: predict."),
    ] = None,
    backends: Annotated[
        list[str] | None,
        typer.Option(
            "--backend",
            "--backends",
            metavar="ID",
            help="Limit it to this id, or pattern with * and ?; repeatable.",
        ),
    ] = None,
    rate: Annotated[float | None, typer.Option(metavar="N", help="Limit it to N requests a second.")] = None,
    reason: Reason = None,
) -> None:
    """List, add or revoke named keys. A new key's token is printed once."""
    if action != "add" and (role or backends or rate is not None):
        raise ModelbayError("invalid_input", "--role, --backend and --rate are for `modelbay keys add NAME`")
    if not action:
        found = remote.client.list_keys()
        columns = ("NAME", "ROLE", "BACKENDS", "RATE", "CREATED")
        return remote.show(found, lambda: output.table(columns, map(_row, found)))
    if not name:
        raise ModelbayError("invalid_input", f"give the key's name: `modelbay keys {action} NAME`")
    if action == "rm":
        return remote.show(remote.client.revoke_key(name, reason=reason), f"Revoked {name}")
    patterns = backends and [pattern.strip() for given in backends for pattern in given.split(",")]
    key = remote.client.add_key(name, role or "predict", backends=patterns or None, rate=rate, reason=reason)
    output.note(f"Added {name}, with the role {key['role']}. Its token is shown only now:")
    return remote.show(key, key["token"])


def _row(key: dict[str, Any]) -> tuple[str, ...]:
    backends = ", ".join(key["backends"] or ["all"])
    rate = f"{key['rate']:g}/s" if key["rate"] else "-"
    return key["name"], key["role"], backends, rate, key["created"][:19]


COMMANDS: dict[str, Command] = {"keys": keys}
