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
    """Make a decorator that replaces a command's `name` parameter with the parameters of `gather`.

    Typer shows those as flags. The command receives what `gather` returns for their values.
    """
    flags = inspect.signature(gather).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def expanded(**values: Any) -> None:
            gathered = gather(**{flag: values.pop(flag) for flag in flags})
            command(**values, **{name: gathered})

        own = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != name
        ]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *flags.values())]
        expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return expanded

    return decorate


@dataclass(frozen=True)
class Remote:
    """One command's connection to the server, and whether that command prints JSON."""

    client: "Client"
    json: bool
    token: str
    ca_file: Path | None

    def show(self, content: Any, for_people: Callable[[], None] | str) -> None:
        """Print `content` under --json. Otherwise print the text `for_people`, or call it to print."""
        if self.json:
            output.as_json(content)
        elif isinstance(for_people, str):
            output.say(for_people)
        else:
            for_people()


Id = Annotated[str, typer.Argument(help="The backend's id.", autocompletion=completing.backends)]
Reason = Annotated[str | None, typer.Option(help="Why, for the audit trail.", metavar="TEXT")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _remote(
    url: Annotated[
        str | None,
        typer.Option(envvar="MODELBAY_URL", help="The server's address. Default: http://127.0.0.1:8080."),
    ] = None,
    token: Annotated[
        str | None, typer.Option(envvar="MODELBAY_TOKEN", help="Token to authenticate with.")
    ] = None,
    ca_file: Annotated[
        Path | None,
        typer.Option(envvar="MODELBAY_CA_FILE", help="PEM file of certificates to trust for HTTPS."),
    ] = None,
    json: JsonFlag = False,
) -> Remote:
    from serving.client.client import Client

    return Remote(Client(url, token, ca_file=ca_file), json, (token or "").strip(), ca_file)


def _setting(help_text: str, metavar: str, *names: str) -> Any:
    return typer.Option(
        *names, help=help_text, metavar=metavar, rich_help_panel="Settings (`default` resets one)"
    )


def _settings(
    workers: Annotated[str | None, _setting("Number of worker processes.", "N")] = None,
    min_workers: Annotated[str | None, _setting("Minimum workers when scaling down.", "N")] = None,
    max_workers: Annotated[str | None, _setting("Maximum workers when scaling up under load.", "N")] = None,
    scale_up_wait: Annotated[
        str | None, _setting("Add workers when requests wait this long in the queue.", "SECONDS")
    ] = None,
    scale_down_after: Annotated[
        str | None, _setting("Stop a worker that has not been needed for this long.", "SECONDS")
    ] = None,
    cpus: Annotated[str | None, _setting("CPUs that each worker reserves on a cluster.", "N")] = None,
    gpus: Annotated[str | None, _setting("GPUs that each worker reserves on a cluster.", "N")] = None,
    resources: Annotated[
        list[str] | None,
        _setting("Custom cluster resource that each worker reserves; repeatable.", "NAME=N", "--resource"),
    ] = None,
    threads: Annotated[str | None, _setting("Threads per worker.", "N")] = None,
    device: Annotated[
        str | None, _setting("Device to run on: auto, cpu, cuda, cuda:1, rocm, ...", "NAME")
    ] = None,
    memory_limit: Annotated[str | None, _setting("Memory limit per worker, such as 8GiB.", "SIZE")] = None,
    strict_math: Annotated[
        bool | None, _setting("Disable TF32 and the attention fast path on a GPU.", "")
    ] = None,
    environment: Annotated[
        str | None,
        _setting(
            "Where the workers run: `bundle`, built from its requirements, or one of the server's.", "NAME"
        ),
    ] = None,
    hub_access: Annotated[
        bool | None, _setting("Let the model's own code download from the Hugging Face Hub.", "")
    ] = None,
    lazy: Annotated[bool | None, _setting("Load the model on the first request.", "")] = None,
    idle_timeout: Annotated[
        str | None, _setting("Stop the workers after this long without a request.", "SECONDS")
    ] = None,
    max_batch_size: Annotated[str | None, _setting("Maximum items in one batch.", "N")] = None,
    max_queue: Annotated[
        str | None, _setting("Maximum queued items; beyond it, requests get 429.", "N")
    ] = None,
    timeout: Annotated[
        str | None, _setting("Time limit for a request, including its time in the queue.", "SECONDS")
    ] = None,
    worker_timeout: Annotated[
        str | None, _setting("Replace a worker that makes no progress for this long.", "SECONDS")
    ] = None,
    load_timeout: Annotated[
        str | None, _setting("Time limit for a worker to load the model.", "SECONDS")
    ] = None,
    drain_timeout: Annotated[
        str | None, _setting("Time that outgoing workers get to finish their requests.", "SECONDS")
    ] = None,
    sample_size: Annotated[
        str | None, _setting("Recent requests kept to replay on a new version; 0 for none.", "N")
    ] = None,
    aliases: Annotated[
        list[str] | None,
        _setting(
            "Another model name for the backend, for other servers' clients; repeatable.", "NAME", "--alias"
        ),
    ] = None,
    options: Annotated[
        list[str] | None,
        _setting("Runtime option, overriding the bundle's; repeatable.", "KEY=VALUE", "--option"),
    ] = None,
) -> dict[str, Any]:
    given = {key: text for key, text in locals().items() if isinstance(text, str | bool)}
    settings = {key: _setting_value(key, text) for key, text in given.items()}
    if aliases:
        settings["aliases"] = None if aliases == ["default"] else aliases
    for key, texts in (("options", options), ("resources", resources)):
        if texts:
            settings[key] = None if texts == ["default"] else parse_pairs(texts)
    return settings


def _setting_value(key: str, text: str | bool) -> Any:
    """Parse the value of one settings flag. None resets the setting to its default."""
    if text == "default":
        return None
    if isinstance(text, bool) or key == "environment":
        return text
    return parse_value(text)


def _guard(help_text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, rich_help_panel="Guards")


Probation = Annotated[
    float | None,
    _guard("Keep the old version loaded this long, and roll back if the new one fails.", metavar="SECONDS"),
]


def _limits(
    min_agreement: Annotated[
        float | None,
        _guard("Minimum share of replayed outputs that must match the active version.", metavar="0..1"),
    ] = None,
    max_latency_ratio: Annotated[
        float | None,
        _guard("How many times as long as the active version the new one may take.", metavar="N"),
    ] = None,
    min_score: Annotated[
        float | None, _guard("The worst score on the evaluation set that may ship.", metavar="SCORE")
    ] = None,
    max_score_drop: Annotated[
        float | None, _guard("How much worse than the active version's the score may be.", metavar="DROP")
    ] = None,
) -> dict[str, Any]:
    return {key: value for key, value in locals().items() if value is not None}


def _guards(
    force: Annotated[
        bool, _guard("Switch without the replay, the evaluation and the backend's policy.", "--force")
    ] = False,
    canary: Annotated[
        float | None, _guard("Send this percentage of requests to the new version.", metavar="PERCENT")
    ] = None,
    shadow: Annotated[
        bool, _guard("Send copies of requests to the new version; the old one answers.", "--shadow")
    ] = False,
    probation: Probation = None,
    max_failures: Annotated[
        int | None,
        _guard("Roll back when the new version fails N of its last 100 requests. Default: 5.", metavar="N"),
    ] = None,
) -> dict[str, Any]:
    return {key: value for key, value in locals().items() if value is not None and value is not False}


def parse_value(text: str) -> Any:
    """Parse `text` as JSON, or return it unchanged if it is not JSON."""
    try:
        return json.loads(text, parse_constant=int)  # int() raises, so NaN and Infinity stay text.
    except (ValueError, RecursionError):
        return text


def parse_pairs(texts: list[str] | None, read: Callable[[str], Any] = parse_value) -> dict[str, Any]:
    """Parse KEY=VALUE arguments into a dict, converting each value with `read`."""
    for text in texts or ():
        if "=" not in text:
            raise ModelbayError("invalid_input", f"{text!r} must be written KEY=VALUE")
    return {key: read(value) for key, _, value in (text.partition("=") for text in texts or ())}


def parse_changes(texts: list[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE changes. Keys may have dashes, and the value `default` becomes None."""
    pairs = parse_pairs(texts, lambda text: None if text == "default" else parse_value(text))
    return {key.replace("-", "_"): value for key, value in pairs.items()}


with_remote = _expand("remote", _remote)
with_limits = _expand("limits", _limits)
with_guards = _expand("guards", _guards)
with_settings = _expand("settings", _settings)
