"""The command that puts a backend under load."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serving.cli import output
from serving.cli.options import Command, Id, Remote, parse_pairs, with_remote
from serving.cli.predicting import AsText, Parameters, read_input, request_of, send_request
from serving.errors import ModelbayError

if TYPE_CHECKING:
    from serving.cli.loadgen import Level

_MAX_CLIENTS = 1024
_CLIENT_CPU_WARNING = 0.6  # Share of one core above which this command may be the bottleneck.


@with_remote
def bench(
    remote: Remote,
    id: Id,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Inputs to send, as for predict, or a .jsonl file with one per line. "
            "Default: the bundle's examples."
        ),
    ] = None,
    clients: Annotated[
        str, typer.Option("--clients", "-c", help="Numbers of concurrent clients to try, comma-separated.")
    ] = "1,8,32",
    seconds: Annotated[
        float, typer.Option("--seconds", "-s", help="How long to run each number of clients.")
    ] = 5,
    parameter: Parameters = None,
    text: AsText = False,
) -> None:
    """Measure a backend's throughput and latency."""
    from serving.cli import loadgen
    from serving.client import client, transport

    counts = _parse_concurrencies(clients)
    if not 0 < seconds <= 86_400:
        raise typer.BadParameter("give a time above 0, and up to a day", param_hint="--seconds")
    given: list[Any]
    if not inputs:
        given = _examples(remote, id)
    elif text:
        given = inputs
    else:
        given = [item for argument in inputs for item in _read_inputs(argument)]
    requests = [request_of(item, parse_pairs(parameter)) for item in given]
    _warm_up(remote, id, requests[0], from_user=bool(inputs))
    url = remote.client.url + client.api_path("backends", id, "predict")
    bodies = [transport.encode(request) for request in requests]
    levels: list[Level] = []
    tls_context = transport.ssl_context(remote.ca_file)
    try:
        with output.bar("", in_bytes=False) as progress:
            for count in counts:
                progress(len(levels), len(counts), f"{count} client(s)")
                levels.append(loadgen.run(url, remote.token, bodies, count, seconds, tls_context))
    finally:  # Also after Ctrl-C.
        remote.show(
            {"backend": id, "levels": [*map(dataclasses.asdict, levels)]}, lambda: _print_table(levels)
        )
    if any(level.client_cpu > _CLIENT_CPU_WARNING for level in levels):
        output.note("This command was busy for most of a core, so the server can likely do more.")
    if failed := sum(count for level in levels for count in level.errors.values()):
        first = next(filter(None, (level.first_error for level in levels)))
        raise ModelbayError(
            "model_error", f"{failed} request(s) failed, and are not in the figures. First, {first}"
        )


def _parse_concurrencies(argument: str) -> list[int]:
    words = argument.replace(",", " ").split()
    if not words or not all(
        word.isdecimal() and len(word) < 9 and 1 <= int(word) <= _MAX_CLIENTS for word in words
    ):
        raise typer.BadParameter(
            f"give numbers from 1 to {_MAX_CLIENTS}, as in 1,8,32", param_hint="--clients"
        )
    return [*map(int, words)]


def _read_inputs(argument: str) -> list[Any]:
    file = Path(argument.removeprefix("@"))
    if "/" in argument and os.path.isdir(file):  # noqa: PTH112 (Path's raises on a long text)
        raise ModelbayError("invalid_input", f"{file} is a folder; name the files in it")
    if file.suffix.lower() not in (".jsonl", ".ndjson"):
        return [read_input(argument)]
    try:
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ModelbayError("invalid_input", f"cannot read {file}: {cause}") from None
    items = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            items.append(json.loads(line))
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
            "The bundle has no examples, so the input is made up. Give your own for realistic figures."
        )
    return list(found["examples"])


def _warm_up(remote: Remote, id: str, request: dict[str, Any], *, from_user: bool) -> None:
    """Send one request before measuring. It wakes an idle backend, and shows any error in full."""
    try:
        send_request(remote, id, request)
    except ModelbayError as error:
        if from_user or error.code not in ("invalid_input", "model_error"):
            raise
        raise ModelbayError(error.code, f"{error}; give an input: modelbay bench {id} INPUT") from None


def _print_table(levels: "list[Level]") -> None:
    def row(level: "Level") -> list[object]:
        times = (level.p50_ms, level.p90_ms, level.p99_ms, level.max_ms)
        errors = ", ".join(f"{count} {code}" for code, count in level.errors.items())
        shown = ("-" if milliseconds is None else f"{milliseconds:,.1f}" for milliseconds in times)
        return [level.clients, level.requests, f"{level.requests_per_second:,.1f}", *shown, errors or 0]

    columns = ("CLIENTS", "REQUESTS", "PER SECOND", "P50 MS", "P90 MS", "P99 MS", "MAX MS", "ERRORS")
    output.table(columns, map(row, levels))


COMMANDS: dict[str, Command] = {"bench": bench}
