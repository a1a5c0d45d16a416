"""Commands for a server's backends."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer

from serving.cli import completing, output
from serving.cli.models import already_there, upload
from serving.cli.options import (
    Command,
    Id,
    Probation,
    Remote,
    pairs,
    value_of,
    with_guards,
    with_remote,
    with_settings,
)
from serving.cli.status import replay_in_words, trial_in_words
from serving.client.sources import is_source
from serving.errors import ModelbayError
from serving.load_warnings import load_warnings
from serving.revisions import Strategy

Target = Annotated[
    str,
    typer.Argument(
        help="name[:version] in the registry, or a SOURCE to import first.",
        autocompletion=completing.versions,
    ),
]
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
    with suppress(ModelbayError):  # The operation itself says best what is wrong.
        output.warn(remote.client.model(target).get("warnings", ()))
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
    if status["rollout"]["status"] == "in_progress":
        text = f"{id} has begun to change to {model}; `modelbay status {id}` shows how that goes"
    if status["state"] == "Cleaned" and status["ready"] and not status["candidate"]:
        text = f"{id} will load {model} for the next request"
    if status["rollout"]["status"] in ("canary", "shadow", "probation"):
        text = f"{id} is running {output.ref(status['model'])}, {trial_in_words(status)}"
    if not status["candidate"] and status["rollout"]["status"] != "in_progress":  # Else the facts are stale.
        output.warn(load_warnings(status["facts"]))
    remote.show(status, text)


def _guarded(
    remote: Remote,
    id: str,
    operation: Callable[[], dict[str, Any]],
    expected: str | None,
    *,
    verbose: bool = False,
) -> dict[str, Any]:
    """Report the replay, and wait until it is known whether the `expected` version stays."""
    status = operation()
    replay = status["rollout"]["replay"]
    # A script that runs a plain switch hears only of warnings.
    if replay and (verbose or replay["warnings"] or sys.stderr.isatty()):
        output.note(f"replay {replay_in_words(replay)}")
    if expected and status["rollout"]["status"] == "probation":
        output.note(f"{output.ref(status['model'])} is {trial_in_words(status)}")
    # Even where it is over already: the verdict may have come before the answer did.
    if expected:
        status = remote.client.await_verdict(id, expected)
        output.note(status["rollout"]["reason"])
    return status


@with_remote
@with_settings
def start(
    remote: Remote,
    settings: dict[str, Any],
    id: Annotated[str, typer.Argument(help="An id for the new backend.")],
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
@with_guards
def switch(
    remote: Remote,
    guards: dict[str, Any],
    settings: dict[str, Any],
    id: Id,
    model: Target,
    strategy: How = None,
    name: Name = None,
    version: Version = None,
    digest: Digest = None,
    wait: Wait = True,
) -> None:
    """Change a backend's version without losing a request. With --probation, wait for the verdict."""
    remote.client.backend(id)  # Before an upload, which may be long.
    ref, how = _model(remote, model, name, version), strategy or "overlap"

    def ask() -> dict[str, Any]:
        return remote.client.switch(id, ref, strategy=how, digest=digest, wait=wait, **guards, **settings)

    waits = wait and bool(guards.get("probation")) and not guards.keys() & {"canary", "shadow"}
    _operate(
        remote,
        id,
        lambda: _guarded(
            remote,
            id,
            ask,
            expected=output.ref(remote.client.model(ref)) if waits else None,
            verbose=bool(guards),
        ),
    )


@with_remote
def promote(
    remote: Remote,
    id: Id,
    probation: Probation = None,
    force: Annotated[bool, typer.Option("--force", help="Even a shadow that has been failing.")] = False,
    wait: Wait = True,
) -> None:
    """Make the canary or the shadow active, or end probation early."""
    before = remote.client.backend(id)
    expected = output.ref(before["candidate"] or before["model"]) if wait else None
    ask = functools.partial(remote.client.promote, id, probation=probation, force=force, wait=wait)
    _operate(remote, id, lambda: _guarded(remote, id, ask, expected))


@with_remote
def rollback(
    remote: Remote,
    id: Id,
    if_current: Annotated[str | None, typer.Option(help="Only from this name:version.")] = None,
    strategy: How = None,
    wait: Wait = True,
) -> None:
    """Drop the version that is loading or on trial, or else step back one revision."""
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


COMMANDS: dict[str, Command] = {
    "start": start,
    "switch": switch,
    "promote": promote,
    "rollback": rollback,
    "set": set_,
    "restart": restart,
    "stop": stop,
}
