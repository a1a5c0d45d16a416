"""Shell completion of backend ids and model names, if the server answers within a second."""

import io
import os
import re
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING

import typer

from serving.cli import output
from serving.errors import ModelbayError

if TYPE_CHECKING:
    from serving.client.client import Client


def backends(context: typer.Context) -> list[str]:
    return _query_server(context, lambda client: [backend["id"] for backend in client.backends()])


def names(context: typer.Context) -> list[str]:
    return _query_server(context, lambda client: sorted({version["name"] for version in client.models()}))


def versions(context: typer.Context) -> list[str]:
    return _query_server(context, lambda client: [*map(output.ref, client.models())])


def for_bash(complete: Callable[[], object]) -> None:
    """Run `complete` with Bash's word splitting undone.

    Bash splits name:version and a URL into words, and replaces only what follows the last colon.
    """
    typed = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
    words = re.sub(r"\n([:=])(\n|$)", r"\1", "\n".join(typed)).split("\n")
    os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
    with redirect_stdout(io.StringIO()) as offered, suppress(SystemExit):
        complete()
    print(*(word[words[-1].rfind(":") + 1 :] for word in offered.getvalue().split()), sep="\n")


def _query_server(context: typer.Context, read: "Callable[[Client], list[str]]") -> list[str]:
    from serving.client.client import Client

    url, token, ca_file = map(context.params.get, ("url", "token", "ca_file"))
    with suppress(ModelbayError), Client(url, token, timeout=1, ca_file=ca_file) as client:
        return read(client)
    return []
