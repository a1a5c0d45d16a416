"""Commands that send inputs, now or as jobs."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from serving.cli import output
from serving.cli.options import Command, Id, Remote, pairs, value_of, with_remote
from serving.errors import ModelbayError

AsText = Annotated[bool, typer.Option("--text", help="Send INPUT as text, whatever it looks like.")]
Parameters = Annotated[
    list[str] | None, typer.Option("--parameter", "-p", metavar="KEY=VALUE", help="Repeatable.")
]


@with_remote
def predict(
    remote: Remote,
    id: Id,
    input: Annotated[str, typer.Argument(help="Text, JSON, a file (or @FILE), or - for standard input.")],
    parameter: Parameters = None,
    text: AsText = False,
    later: Annotated[
        bool, typer.Option("--later", help="Store it as a job, and print the job's id.")
    ] = False,
    job: Annotated[str | None, typer.Option(help="The same, with an id of your own.")] = None,
) -> None:
    """Send one input, and print the output."""
    request: Any = request_of(input if text else item_of(input), pairs(parameter))
    if later or job:
        submit = remote.client.submit_many if "inputs" in request else remote.client.submit
        accepted = submit(
            id, request.get("inputs", request.get("input")), parameters=request["parameters"], job=job
        )
        return remote.show(accepted, accepted["id"])
    answer = ask(remote, id, request)
    return output.as_json(answer if remote.json else answer.get("outputs", answer.get("output")))


def ask(remote: Remote, id: str, request: dict[str, Any]) -> dict[str, Any]:
    if "inputs" in request:
        return remote.client.predict_many(id, request["inputs"], parameters=request["parameters"])
    return remote.client.predict(id, request["input"], parameters=request["parameters"])


def request_of(item: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """The item may be a whole request."""
    is_whole = isinstance(item, dict) and item.keys() - {"parameters"} in ({"input"}, {"inputs"})
    request: dict[str, Any] = item if is_whole else {"input": item}
    if not isinstance(own := request.get("parameters") or {}, dict):
        raise ModelbayError("invalid_input", '"parameters" must be an object')
    return request | {"parameters": own | parameters}


def item_of(typed: str) -> Any:
    file = Path(typed.removeprefix("@"))
    with suppress(OSError, ValueError):  # Long text is no valid path.
        if typed == "-" or file.is_file():
            content = sys.stdin.buffer.read() if typed == "-" else file.read_bytes()
            with suppress(ValueError, RecursionError):
                if typed == "-" or file.suffix.lower() == ".json":
                    return json.loads(content)
            return content
    if file.suffix.lower() in _FILE_SUFFIXES and not any(map(str.isspace, typed)):
        raise ModelbayError(
            "invalid_input", f"there is no readable file {file}; to send the words, add --text"
        )
    return value_of(typed)


_FILE_SUFFIXES = {".json", ".txt", ".jpg", ".jpeg", ".png", ".webp", ".wav", ".mp3", ".flac", ".ogg"}


@with_remote
def job(
    remote: Remote,
    id: Annotated[str, typer.Argument(help="The id that `predict --later` printed.")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait for its result.")] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Then cancel it, or drop its result.")] = False,
) -> None:
    """Print a job's output, or its status while it has none."""
    found = remote.client.job(id, wait=wait)
    if remote.json or found["status"] == "done":
        output.as_json(found if remote.json else found.get("outputs", found.get("output")))
    elif found["status"] != "failed":
        output.say(f"{id} {'was' if delete else 'is'} {found['status']}")
    if delete:
        remote.client.delete_job(id)
    if error := found.get("error"):
        raise ModelbayError(error["code"], error["message"])


COMMANDS: dict[str, Command] = {"predict": predict, "job": job}
