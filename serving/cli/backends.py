"""Commands for a server's backends."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer

from serving.cli import completing, output
from serving.cli.models import already_imported_message, upload
from serving.cli.options import (
    Command,
    Id,
    Probation,
    Remote,
    parse_pairs,
    parse_value,
    with_guards,
    with_remote,
    with_settings,
)
from serving.cli.status import describe_replay, describe_trial
from serving.client.sources import is_source
from serving.errors import ModelbayError
from serving.load_warnings import load_warnings
from serving.revisions import Strategy

Target = Annotated[
    str,
    typer.Argument(
        help="name[:version] in the registry, or a SOURCE (path or hf:org/name) to import first.",
        autocompletion=completing.versions,
    ),
]
Name = Annotated[str | None, typer.Option(help="The name to import a SOURCE under.")]
Version = Annotated[str | None, typer.Option(help="The version to import a SOURCE as.")]
Digest = Annotated[str | None, typer.Option(help="Fail unless the version has this digest (sha256:...).")]
Wait = Annotated[bool, typer.Option(help="Wait for the operation to finish.")]
StrategyOption = Annotated[
    Strategy | None,
    typer.Option(
        help="overlap loads the new workers before it stops the old. "
        "replace stops the old first, for when two copies do not fit in memory."
    ),
]


def _resolve_model(remote: Remote, target: str, name: str | None, version: str | None) -> str:
    """Return the model to ask the server for, importing `target` first if it is a SOURCE.

    A word that is both a stored model and a path means the path: the user has just typed or completed it.
    """
    if is_source(target):
        found, is_new = upload(remote, target, name, version)
        if found["labels"] and not is_new:
            output.note(already_imported_message(found))
        return output.ref(found)
    if name or version:
        raise ModelbayError(
            "invalid_input", f"--name and --version are for a SOURCE, and there is no file {target}"
        )
    with suppress(ModelbayError):  # The operation that follows gives a better error.
        output.warn(remote.client.model(target).get("warnings", ()))
    return target


def _run_with_progress(remote: Remote, id: str, operation: Callable[[], dict[str, Any]]) -> None:
    """Run an operation while showing the workers' progress, then print its outcome."""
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
    text = _describe_outcome(id, status)
    if not status["candidate"] and status["rollout"]["status"] != "in_progress":  # Else the facts are stale.
        output.warn(load_warnings(status["facts"]))
    remote.show(status, text)


def _describe_outcome(id: str, status: dict[str, Any]) -> str:
    model = output.ref(status["candidate"] or status["model"])
    if status["rollout"]["status"] in ("canary", "shadow", "probation"):
        return f"{id} is running {output.ref(status['model'])}, {describe_trial(status)}"
    if status["state"] == "Cleaned" and status["ready"] and not status["candidate"]:
        return f"{id} will load {model} for the next request"
    if status["rollout"]["status"] == "in_progress":
        return f"{id} has begun to change to {model}; `modelbay status {id}` shows how that goes"
    if status["state"] == "Running" and not status["candidate"]:
        return f"{id} is running {model}"
    return f"{id} is {status['state']}: {model}"


def _run_rollout(
    remote: Remote,
    id: str,
    operation: Callable[[], dict[str, Any]],
    expected: str | None,
    *,
    verbose: bool = False,
) -> dict[str, Any]:
    """Run a switch or promotion and report its replay. With `expected`, wait to see if that version stays."""
    status = operation()
    replay = status["rollout"]["replay"]
    # For a plain switch run by a script, report the replay only if it has warnings.
    if replay and (verbose or replay["warnings"] or sys.stderr.isatty()):
        output.note(f"replay {describe_replay(replay)}")
    if expected and status["rollout"]["status"] == "probation":
        output.note(f"{output.ref(status['model'])} is {describe_trial(status)}")
    # Ask even if the probation is over: it may have ended in a rollback before the server replied.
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
    ref = _resolve_model(remote, model, name, version)
    _run_with_progress(remote, id, lambda: remote.client.start(id, ref, digest=digest, wait=wait, **settings))


@with_remote
@with_settings
@with_guards
def switch(
    remote: Remote,
    guards: dict[str, Any],
    settings: dict[str, Any],
    id: Id,
    model: Target,
    strategy: StrategyOption = None,
    name: Name = None,
    version: Version = None,
    digest: Digest = None,
    wait: Wait = True,
) -> None:
    """Change a backend's version without losing a request. With --probation, wait until that ends."""
    remote.client.backend(id)  # Fail on an unknown id before a long upload.
    ref = _resolve_model(remote, model, name, version)

    def request() -> dict[str, Any]:
        return remote.client.switch(
            id, ref, strategy=strategy or "overlap", digest=digest, wait=wait, **guards, **settings
        )

    awaits_verdict = wait and bool(guards.get("probation")) and not guards.keys() & {"canary", "shadow"}
    _run_with_progress(
        remote,
        id,
        lambda: _run_rollout(
            remote,
            id,
            request,
            expected=output.ref(remote.client.model(ref)) if awaits_verdict else None,
            verbose=bool(guards),
        ),
    )


@with_remote
def promote(
    remote: Remote,
    id: Id,
    probation: Probation = None,
    force: Annotated[
        bool, typer.Option("--force", help="Promote a shadow even if it has been failing.")
    ] = False,
    wait: Wait = True,
) -> None:
    """Make the canary or the shadow active, or end probation early."""
    before = remote.client.backend(id)
    expected = output.ref(before["candidate"] or before["model"]) if wait else None
    request = functools.partial(remote.client.promote, id, probation=probation, force=force, wait=wait)
    _run_with_progress(remote, id, lambda: _run_rollout(remote, id, request, expected))


@with_remote
def rollback(
    remote: Remote,
    id: Id,
    if_current: Annotated[
        str | None, typer.Option(help="Roll back only if the backend is on this name:version.")
    ] = None,
    strategy: StrategyOption = None,
    wait: Wait = True,
) -> None:
    """Cancel a switch, canary, shadow or probation, or else go back to the previous revision."""
    _run_with_progress(
        remote, id, lambda: remote.client.rollback(id, if_current=if_current, strategy=strategy, wait=wait)
    )


@with_remote
@with_settings
def set_(
    remote: Remote,
    settings: dict[str, Any],
    id: Id,
    changes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="Settings to change, such as workers=2. The flags do the same."
        ),
    ] = None,
    strategy: StrategyOption = None,
    wait: Wait = True,
) -> None:
    """Change a backend's settings without dropping requests."""
    typed = parse_pairs(changes, lambda text: None if text == "default" else parse_value(text))
    settings |= {key.replace("-", "_"): value for key, value in typed.items()}
    if not settings or settings.keys() & {"id", "strategy", "wait"}:
        raise ModelbayError("invalid_input", "name the settings to change, such as --workers 2")
    _run_with_progress(remote, id, lambda: remote.client.set(id, strategy=strategy, wait=wait, **settings))


@with_remote
def restart(remote: Remote, id: Id, strategy: StrategyOption = None, wait: Wait = True) -> None:
    """Replace a backend's workers without dropping requests."""
    _run_with_progress(remote, id, lambda: remote.client.restart(id, strategy=strategy, wait=wait))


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
