"""The command that puts a backend under load."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serving.cli import output
from serving.cli.options import Command, Id, Remote, pairs, with_remote
from serving.cli.predicting import AsText, Parameters, ask, item_of, request_of
from serving.errors import ModelbayError

if TYPE_CHECKING:
    from serving.cli.loadgen import Level

_MAX_CLIENTS = 1024
_CLIENT_IS_THE_LIMIT = 0.6


@with_remote
def bench(
    remote: Remote,
    id: Id,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(help="As for predict, or a .jsonl file with one on each line. Default: the examples."),
    ] = None,
    clients: Annotated[str, typer.Option("--clients", "-c", help="The concurrencies to try.")] = "1,8,32",
    seconds: Annotated[float, typer.Option("--seconds", "-s", help="For each concurrency.")] = 5,
    parameter: Parameters = None,
    text: AsText = False,
) -> None:
    """Measure a backend's throughput and latency."""
    from serving.cli import loadgen
    from serving.client import client, transport

    counts = _counts(clients)
    if not 0 < seconds <= 86_400:
        raise typer.BadParameter("give a time above 0, and up to a day", param_hint="--seconds")
    given = (
        [item for typed in inputs for item in ([typed] if text else _items(typed))]
        if inputs
        else _examples(remote, id)
    )
    requests = [request_of(item, pairs(parameter)) for item in given]
    _warm_up(remote, id, requests[0], is_own=bool(inputs))
    url, bodies = (
        remote.client.url + client.api_path("backends", id, "predict"),
        [*map(transport.encode, requests)],
    )
    levels: list[Level] = []
    trusted = transport.trusting(remote.ca_file)
    try:
        with output.bar("", in_bytes=False) as progress:
            for count in counts:
                progress(len(levels), len(counts), f"{count} client(s)")
                levels.append(loadgen.run(url, remote.token, bodies, count, seconds, trusted))
    finally:  # Also after Ctrl-C.
        remote.show({"backend": id, "levels": [*map(dataclasses.asdict, levels)]}, lambda: _table(levels))
    if any(each.client_cpu > _CLIENT_IS_THE_LIMIT for each in levels):
        output.note("This command was busy for most of a core, so the server can likely do more.")
    if failed := sum(count for each in levels for count in each.errors.values()):
        first = next(filter(None, (each.first_error for each in levels)))
        raise ModelbayError(
            "model_error", f"{failed} request(s) failed, and are not in the figures. First, {first}"
        )


def _counts(typed: str) -> list[int]:
    words = typed.replace(",", " ").split()
    if not words or not all(
        word.isdecimal() and len(word) < 9 and 1 <= int(word) <= _MAX_CLIENTS for word in words
    ):
        raise typer.BadParameter(
            f"give numbers from 1 to {_MAX_CLIENTS}, as in 1,8,32", param_hint="--clients"
        )
    return [*map(int, words)]


def _items(typed: str) -> list[Any]:
    file = Path(typed.removeprefix("@"))
    if "/" in typed and os.path.isdir(file):  # noqa: PTH112 (Path's raises on a long text)
        raise ModelbayError("invalid_input", f"{file} is a folder; name the files in it")
    if file.suffix.lower() not in (".jsonl", ".ndjson"):
        return [item_of(typed)]
    try:
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ModelbayError("invalid_input", f"cannot read {file}: {cause}") from None
    items = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1):
        try:
            items += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError):
            message = f'line {number} of {file} is not one JSON value, such as "a text" or {{"input": ...}}'
            raise ModelbayError("invalid_input", message) from None
    if not items:
        raise ModelbayError("invalid_input", f"{file} is empty")
    return items


def _examples(remote: Remote, id: str) -> list[Any]:
    found = remote.client.examples(id)
    if not found["examples"]:
        raise ModelbayError(
            "invalid_input", f"the bundle has no examples; name a file: modelbay bench {id} FILE"
        )
    if found["made_up"]:
        output.note(
            "The bundle has no examples, so the input is made up. Give your own for figures that hold."
        )
    return list(found["examples"])


def _warm_up(remote: Remote, id: str, request: dict[str, Any], *, is_own: bool) -> None:
    """Also wakes a backend that sleeps, and shows an error in full."""
    try:
        ask(remote, id, request)
    except ModelbayError as error:
        if is_own or error.code not in ("invalid_input", "model_error"):
            raise
        raise ModelbayError(error.code, f"{error}; give an input: modelbay bench {id} INPUT") from None


def _table(levels: "list[Level]") -> None:
    def row(level: "Level") -> list[object]:
        times = (level.p50_ms, level.p90_ms, level.p99_ms, level.max_ms)
        errors = ", ".join(f"{count} {code}" for code, count in level.errors.items())
        shown = ("-" if each is None else f"{each:,.1f}" for each in times)
        return [level.clients, level.requests, f"{level.requests_per_second:,.1f}", *shown, errors or 0]

    columns = ("CLIENTS", "REQUESTS", "PER SECOND", "P50 MS", "P90 MS", "P99 MS", "MAX MS", "ERRORS")
    output.table(columns, map(row, levels))


COMMANDS: dict[str, Command] = {"bench": bench}
