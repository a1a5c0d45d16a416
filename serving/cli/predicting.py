"""Commands that send inputs, now or as jobs."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from serving.cli import output
from serving.cli.options import Command, Id, Remote, parse_pairs, parse_value, with_remote
from serving.errors import ModelbayError

AsText = Annotated[
    bool, typer.Option("--text", help="Send INPUT as text, even if it looks like JSON or a file name.")
]
Parameters = Annotated[
    list[str] | None,
    typer.Option(
        "--parameter", "--param", "-p", metavar="KEY=VALUE", help="A request parameter; repeatable."
    ),
]


@with_remote
def predict(
    remote: Remote,
    id: Id,
    input: Annotated[str, typer.Argument(help="Text, JSON, a file (or @FILE), or - for standard input.")],
    parameter: Parameters = None,
    text: AsText = False,
    later: Annotated[
        bool, typer.Option("--later", help="Queue the request as a job, and print the job's id.")
    ] = False,
    job: Annotated[str | None, typer.Option(help="Like --later, with a job id that you choose.")] = None,
) -> None:
    """Send one input, and print the output."""
    request: Any = request_of(input if text else read_input(input), parse_pairs(parameter))
    if later or job:
        submit = remote.client.submit_many if "inputs" in request else remote.client.submit
        accepted = submit(
            id, request.get("inputs", request.get("input")), parameters=request["parameters"], job=job
        )
        return remote.show(accepted, accepted["id"])
    answer = send_request(remote, id, request)
    return output.as_json(answer if remote.json else answer.get("outputs", answer.get("output")))


def send_request(remote: Remote, id: str, request: dict[str, Any]) -> dict[str, Any]:
    if "inputs" in request:
        return remote.client.predict_many(id, request["inputs"], parameters=request["parameters"])
    return remote.client.predict(id, request["input"], parameters=request["parameters"])


def request_of(item: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """Build a predict body from one input, or from a whole body. `parameters` override the body's own."""
    is_request = isinstance(item, dict) and item.keys() - {"parameters"} in ({"input"}, {"inputs"})
    request: dict[str, Any] = item if is_request else {"input": item}
    if not isinstance(own := request.get("parameters") or {}, dict):
        raise ModelbayError("invalid_input", '"parameters" must be an object')
    return request | {"parameters": own | parameters}


def read_input(argument: str) -> Any:
    """Turn an INPUT argument into a value: a file's or standard input's content, JSON, or text."""
    file = Path(argument.removeprefix("@"))
    with suppress(OSError, ValueError):  # Long text is no valid path.
        if argument == "-" or file.is_file():
            content = sys.stdin.buffer.read() if argument == "-" else file.read_bytes()
            with suppress(ValueError, RecursionError):
                if argument == "-" or file.suffix.lower() == ".json":
                    return json.loads(content)
            return content
    if file.suffix.lower() in _FILE_SUFFIXES and not any(map(str.isspace, argument)):
        raise ModelbayError(
            "invalid_input", f"there is no readable file {file}; to send it as text, add --text"
        )
    return parse_value(argument)


_FILE_SUFFIXES = {".json", ".txt", ".jpg", ".jpeg", ".png", ".webp", ".wav", ".mp3", ".flac", ".ogg"}


@with_remote
def job(
    remote: Remote,
    id: Annotated[str, typer.Argument(help="The id that `predict --later` printed.")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the job has finished.")] = False,
    delete: Annotated[
        bool, typer.Option("--delete", help="After printing, cancel the job or delete its result.")
    ] = False,
    owner: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="For an admin: the key that made the job, if it is another."),
    ] = None,
) -> None:
    """Print a job's output, or its status while it has none."""
    found = remote.client.job(id, wait=wait, owner=owner)
    if remote.json or found["status"] == "done":
        output.as_json(found if remote.json else found.get("outputs", found.get("output")))
    elif found["status"] != "failed":
        output.say(f"{id} {'was' if delete else 'is'} {found['status']}")
    if delete:
        remote.client.delete_job(id, owner=owner)
    if error := found.get("error"):
        raise ModelbayError(error["code"], error["message"])


COMMANDS: dict[str, Command] = {"predict": predict, "job": job}
