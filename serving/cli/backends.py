"""Commands for a server's backends."""

import json
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from serving.cli import output
from serving.cli.models import already_there, upload
from serving.cli.options import Command, Remote, pairs, value_of, with_remote, with_settings
from serving.errors import ModelbayError
from serving.revisions import Strategy
from serving.sources import is_source

Id = Annotated[str, typer.Argument(help="The backend's id.")]
Target = Annotated[str, typer.Argument(help="name[:version] in the registry, or a SOURCE to import first.")]
Name = Annotated[str | None, typer.Option(help="The name to import a SOURCE under.")]
Version = Annotated[str | None, typer.Option(help="The version to import a SOURCE as.")]
Digest = Annotated[str | None, typer.Option(help="Refuse other content.")]
Wait = Annotated[bool, typer.Option(help="Wait until it is done.")]
How = Annotated[Strategy | None, typer.Option(help="replace unloads first, for when two copies do not fit.")]


def _model(remote: Remote, target: str, name: str | None, version: str | None) -> str:
    """A word that is both a stored model and a path is the path: the user has just typed or completed it."""
    if is_source(target):
        found, is_new = upload(remote, target, name, version)
        if found["labels"] and not is_new:
            output.note(already_there(found))
        return output.ref(found)
    if name or version:
        raise ModelbayError(
            "invalid_input", f"--name and --version are for a SOURCE, and there is no file {target}"
        )
    return target


def _operate(remote: Remote, id: str, operation: Callable[[], dict[str, Any]]) -> None:
    """Run an operation, showing the workers' progress meanwhile."""
    finished = threading.Event()

    def watch(update: Callable[..., None]) -> None:
        while not finished.wait(0.2):
            with suppress(ModelbayError):
                status = remote.client.backend(id)
                states = ", ".join(worker["state"].lower() for worker in status["workers"])
                update(0, None, f"{id}: {status['state']}" + (f" (workers: {states})" if states else ""))

    with output.bar(id, in_bytes=False) as update:
        watcher = threading.Thread(target=watch, args=(update,), daemon=True)
        if sys.stderr.isatty():
            watcher.start()
        try:
            status = operation()
        finally:
            finished.set()
            if watcher.is_alive():
                watcher.join(2)
    model = output.ref(status["candidate"] or status["model"])
    settled = status["state"] == "Running" and not status["candidate"]
    text = f"{id} is running {model}" if settled else f"{id} is {status['state']}: {model}"
    if status["state"] == "Cleaned" and status["ready"] and not status["candidate"]:
        text = f"{id} will load {model} for the next request"
    remote.show(status, text)


@with_remote
@with_settings
def start(
    remote: Remote,
    settings: dict[str, Any],
    id: Id,
    model: Target,
    name: Name = None,
    version: Version = None,
    digest: Digest = None,
    wait: Wait = True,
) -> None:
    """Serve a model under a new backend id."""
    ref = _model(remote, model, name, version)
    _operate(remote, id, lambda: remote.client.start(id, ref, digest=digest, wait=wait, **settings))


@with_remote
@with_settings
def switch(
    remote: Remote,
    settings: dict[str, Any],
    id: Id,
    model: Target,
    strategy: How = None,
    name: Name = None,
    version: Version = None,
    digest: Digest = None,
    wait: Wait = True,
) -> None:
    """Change a backend's version without losing a request."""
    remote.client.backend(id)  # Before an upload, which may be long.
    ref, how = _model(remote, model, name, version), strategy or "overlap"
    _operate(
        remote, id, lambda: remote.client.switch(id, ref, strategy=how, digest=digest, wait=wait, **settings)
    )


@with_remote
def rollback(
    remote: Remote,
    id: Id,
    if_current: Annotated[str | None, typer.Option(help="Only from this name:version.")] = None,
    strategy: How = None,
    wait: Wait = True,
) -> None:
    """Drop the version that is loading, or else step back one revision."""
    _operate(
        remote, id, lambda: remote.client.rollback(id, if_current=if_current, strategy=strategy, wait=wait)
    )


@with_remote
@with_settings
def set_(
    remote: Remote,
    settings: dict[str, Any],
    id: Id,
    changes: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The flags' other form.")
    ] = None,
    strategy: How = None,
    wait: Wait = True,
) -> None:
    """Change a backend's settings without dropping requests."""
    typed = pairs(changes, lambda text: None if text == "default" else value_of(text))
    settings |= {key.replace("-", "_"): value for key, value in typed.items()}
    if not settings or settings.keys() & {"id", "strategy", "wait"}:
        raise ModelbayError("invalid_input", "name the settings to change, such as --workers 2")
    _operate(remote, id, lambda: remote.client.set(id, strategy=strategy, wait=wait, **settings))


@with_remote
def restart(remote: Remote, id: Id, strategy: How = None, wait: Wait = True) -> None:
    """Replace a backend's workers without dropping requests."""
    _operate(remote, id, lambda: remote.client.restart(id, strategy=strategy, wait=wait))


@with_remote
def stop(remote: Remote, id: Id) -> None:
    """Drain and stop a backend."""
    remote.show(remote.client.stop(id), f"Stopped {id}")


@with_remote
def status(remote: Remote, id: Annotated[str | None, typer.Argument(help="Default: all.")] = None) -> None:
    """Show the backends, or one in detail."""
    if id is not None:
        found = remote.client.backend(id)
        return remote.show(found, lambda: _details(found, remote.client.events(id)))
    every = remote.client.backends()
    rows = [
        (
            each["id"],
            each["state"],
            output.ref(each["model"]),
            len(each["workers"]),
            each["device"] or "-",
            each["queue"],
        )
        for each in every
    ]
    columns = ("ID", "STATE", "MODEL", "WORKERS", "DEVICE", "QUEUE")
    return remote.show({"backends": every}, lambda: output.table(columns, rows))


def _details(backend: dict[str, Any], events: list[dict[str, Any]]) -> None:
    facts = {
        key: backend[key] for key in ("id", "state", "task", "device", "device_reason", "queue", "last_error")
    }
    facts |= {key: backend[key] and output.ref(backend[key]) for key in ("model", "candidate", "previous")}
    facts["workers"] = ", ".join(f"{each['pid']} ({each['state']})" for each in backend["workers"])
    facts["settings"] = " ".join(f"{key}={json.dumps(value)}" for key, value in backend["settings"].items())
    output.table(("", ""), [(key, value) for key, value in facts.items() if value not in (None, "")])
    print()
    output.table(
        ("TIME", "STATE", "REASON"),
        [(each["time"][:19], each["state"], each["reason"]) for each in events[-10:]],
    )


@with_remote
def logs(
    remote: Remote,
    id: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
) -> None:
    """Print what a backend's workers wrote."""
    lines = remote.client.logs(id)
    if remote.json and not follow:
        return output.as_json({"lines": lines})
    seen = 0
    while True:
        for line in lines:
            output.say(
                json.dumps(line) if remote.json else f"{line['time'][:19]} [{line['pid']}] {line['text']}"
            )
            seen = line["seq"]
        if not follow:
            return None
        time.sleep(0.3)
        lines = remote.client.logs(id, after=seen)


@with_remote
def predict(
    remote: Remote,
    id: Id,
    input: Annotated[str, typer.Argument(help="Text, JSON, a file (or @FILE), or - for standard input.")],
    parameter: Annotated[
        list[str] | None, typer.Option("--parameter", "-p", metavar="KEY=VALUE", help="Repeatable.")
    ] = None,
    text: Annotated[bool, typer.Option("--text", help="Send INPUT as text, whatever it looks like.")] = False,
) -> None:
    """Send one input, and print the output."""
    item, parameters = input if text else _item(input), pairs(parameter)
    whole_request = isinstance(item, dict) and item.keys() - {"parameters"} in ({"input"}, {"inputs"})
    request: Any = item if whole_request else {"input": item}
    parameters = (request.get("parameters") or {}) | parameters
    if "inputs" in request:
        answer = remote.client.predict_many(id, request["inputs"], parameters=parameters)
    else:
        answer = remote.client.predict(id, request["input"], parameters=parameters)
    output.as_json(answer if remote.json else answer.get("outputs", answer.get("output")))


def _item(typed: str) -> Any:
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

COMMANDS: dict[str, Command] = {
    "start": start,
    "switch": switch,
    "rollback": rollback,
    "set": set_,
    "restart": restart,
    "stop": stop,
    "status": status,
    "logs": logs,
    "predict": predict,
}
