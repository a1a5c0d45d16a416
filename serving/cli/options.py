"""Flags that many commands share. Each decorator swaps one parameter of a command for a set of flags."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serving.cli import completing, output
from serving.errors import ModelbayError

if TYPE_CHECKING:
    from serving.client.client import Client

Command = Callable[..., None]


def _expand(name: str, gather: Callable[..., Any]) -> Callable[[Command], Command]:
    flags = inspect.signature(gather).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def expanded(**values: Any) -> None:
            gathered = gather(**{flag: values.pop(flag) for flag in flags})
            command(**values, **{name: gathered})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *flags.values())]
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {each.name: each.annotation for each in parameters}
        return expanded

    return decorate


@dataclass(frozen=True)
class Remote:
    client: "Client"
    json: bool
    token: str
    ca_file: Path | None

    def show(self, content: Any, for_people: Callable[[], None] | str) -> None:
        if self.json:
            output.as_json(content)
        elif isinstance(for_people, str):
            output.say(for_people)
        else:
            for_people()


Id = Annotated[str, typer.Argument(help="The backend's id.", autocompletion=completing.backends)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _remote(
    url: Annotated[
        str | None, typer.Option(envvar="MODELBAY_URL", help="Default: http://127.0.0.1:8080.")
    ] = None,
    token: Annotated[str | None, typer.Option(envvar="MODELBAY_TOKEN", help="The server's token.")] = None,
    ca_file: Annotated[
        Path | None, typer.Option(envvar="MODELBAY_CA_FILE", help="Certificates to trust for HTTPS.")
    ] = None,
    json: JsonFlag = False,
) -> Remote:
    from serving.client.client import Client

    return Remote(Client(url, token, ca_file=ca_file), json, (token or "").strip(), ca_file)


def _setting(meaning: str, metavar: str, *names: str) -> Any:
    return typer.Option(
        *names, help=meaning, metavar=metavar, rich_help_panel="Settings (`default` resets one)"
    )


def _settings(
    workers: Annotated[str | None, _setting("Inference subprocesses.", "N")] = None,
    min_workers: Annotated[str | None, _setting("The fewest to shrink to.", "N")] = None,
    max_workers: Annotated[str | None, _setting("The most to grow to, while requests wait.", "N")] = None,
    scale_up_wait: Annotated[str | None, _setting("The wait that adds workers.", "SECONDS")] = None,
    scale_down_after: Annotated[str | None, _setting("Before a spare worker ends.", "SECONDS")] = None,
    cpus: Annotated[str | None, _setting("For each worker, on a cluster.", "N")] = None,
    gpus: Annotated[str | None, _setting("For each worker, on a cluster.", "N")] = None,
    resources: Annotated[
        list[str] | None, _setting("A cluster's custom resource; repeatable.", "NAME=N", "--resource")
    ] = None,
    threads: Annotated[str | None, _setting("Threads per worker.", "N")] = None,
    device: Annotated[str | None, _setting("auto, cpu, cuda, cuda:1, rocm, ...", "NAME")] = None,
    memory_limit: Annotated[str | None, _setting("For each worker, such as 8GiB.", "SIZE")] = None,
    strict_math: Annotated[bool | None, _setting("No TF32 or attention fast path on a GPU.", "")] = None,
    environment: Annotated[str | None, _setting("One of the server's environments.", "NAME")] = None,
    lazy: Annotated[bool | None, _setting("Load on the first request.", "")] = None,
    idle_timeout: Annotated[str | None, _setting("Before idle workers end.", "SECONDS")] = None,
    max_batch_size: Annotated[str | None, _setting("Most items in one batch.", "N")] = None,
    max_queue: Annotated[str | None, _setting("Most items that may wait.", "N")] = None,
    timeout: Annotated[str | None, _setting("For a request, waiting included.", "SECONDS")] = None,
    worker_timeout: Annotated[str | None, _setting("Before a silent worker is replaced.", "SECONDS")] = None,
    load_timeout: Annotated[str | None, _setting("For a worker to load.", "SECONDS")] = None,
    drain_timeout: Annotated[str | None, _setting("For outgoing workers to finish.", "SECONDS")] = None,
    sample_size: Annotated[str | None, _setting("Requests kept for replay; 0 for none.", "N")] = None,
    aliases: Annotated[
        list[str] | None, _setting("Another name on the /v1 routes; repeatable.", "NAME", "--alias")
    ] = None,
    options: Annotated[
        list[str] | None, _setting("A runtime option; repeatable.", "KEY=VALUE", "--option")
    ] = None,
) -> dict[str, Any]:
    given = {key: text for key, text in locals().items() if isinstance(text, str | bool)}
    settings = {
        key: None
        if text == "default"
        else text
        if isinstance(text, bool) or key == "environment"
        else value_of(text)
        for key, text in given.items()
    }
    if aliases:
        settings["aliases"] = None if aliases == ["default"] else aliases
    for key, texts in (("options", options), ("resources", resources)):
        if texts:
            settings[key] = None if texts == ["default"] else pairs(texts)
    return settings


def _guard(meaning: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=meaning, metavar=metavar, rich_help_panel="Guards")


Probation = Annotated[float | None, _guard("Keep the old version ready to step in.", metavar="SECONDS")]


def _guards(
    force: Annotated[bool, _guard("Skip the replay of recent requests.", "--force")] = False,
    min_agreement: Annotated[float | None, _guard("Of the replayed outputs.", metavar="0..1")] = None,
    canary: Annotated[float | None, _guard("Give it this share of the requests.", metavar="PERCENT")] = None,
    shadow: Annotated[bool, _guard("Give it copies of the requests.", "--shadow")] = False,
    probation: Probation = None,
    max_failures: Annotated[
        int | None, _guard("In 100 requests, before a rollback. Default: 5.", metavar="N")
    ] = None,
) -> dict[str, Any]:
    return {key: value for key, value in locals().items() if value is not None and value is not False}


def value_of(text: str) -> Any:
    """JSON where it reads as JSON, else the text itself."""
    try:
        return json.loads(text, parse_constant=int)  # NaN and Infinity are words here.
    except (ValueError, RecursionError):
        return text


def pairs(texts: list[str] | None, read: Callable[[str], Any] = value_of) -> dict[str, Any]:
    for text in texts or ():
        if "=" not in text:
            raise ModelbayError("invalid_input", f"{text!r} must be written KEY=VALUE")
    return {key: read(value) for key, _, value in (text.partition("=") for text in texts or ())}


with_remote = _expand("remote", _remote)
with_guards = _expand("guards", _guards)
with_settings = _expand("settings", _settings)
