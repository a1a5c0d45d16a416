"""Commands for a server's backends."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer

from serving.cli import completing, output, reports
from serving.cli.models import Exclude, Meta, already_imported_message, upload
from serving.cli.options import (
    Command,
    Id,
    Probation,
    Reason,
    Remote,
    parse_changes,
    with_guards,
    with_limits,
    with_remote,
    with_settings,
)
from serving.cli.status import describe_progress, describe_trial
from serving.client.sources import is_source
from serving.errors import ModelbayError
from serving.load_warnings import load_warnings
from serving.revisions import Strategy

Target = Annotated[
    str,
    typer.Argument(
        help="name[:version] in the registry, or a SOURCE (path, hf:org/name or URL) to import first.",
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


def _resolve_model(
    remote: Remote,
    target: str,
    name: str | None,
    version: str | None,
    exclude: list[str] | None,
    meta: list[str] | None,
    reason: str | None,
) -> str:
    """Return the model to ask the server for, importing `target` first if it is a SOURCE.

    A word that is both a stored model and a path means the path: the user has just typed or completed it.
    """
    if is_source(target):
        found, is_new = upload(remote, target, name, version, exclude, reason, meta)
        if found["labels"] and not is_new:
            output.note(already_imported_message(found))
        return output.ref(found)
    if name or version:
        raise ModelbayError(
            "invalid_input", f"--name and --version are for a SOURCE, and there is no file {target}"
        )
    if exclude:
        raise ModelbayError("invalid_input", f"--exclude is for a SOURCE, and there is no folder {target}")
    if meta:
        raise ModelbayError("invalid_input", f"--meta is for a SOURCE; use `modelbay metadata {target}`")
    with suppress(ModelbayError):  # The operation that follows gives a better error.
        output.warn(remote.client.model(target).get("warnings", ()))
    return target


@contextmanager
def _showing_progress(remote: Remote, id: str, *, is_dry_run: bool = False) -> Iterator[None]:
    """Show the workers' progress meanwhile. Ctrl-C calls off an evaluation or a dry run on the server too."""
    finished = threading.Event()

    def watch(update: Callable[..., None]) -> None:
        while not finished.wait(0.2):
            with suppress(ModelbayError):
                status = remote.client.backend(id)
                if progress := status.get("progress"):
                    update(progress["done"], progress["total"], f"{id}: {describe_progress(progress)}")
                    continue
                states = ", ".join(worker["state"].lower() for worker in status["workers"])
                update(0, None, f"{id}: {status['state']}" + (f" (workers: {states})" if states else ""))

    with output.bar(id, in_bytes=False) as update:
        watcher = threading.Thread(target=watch, args=(update,), daemon=True)
        if sys.stderr.isatty():
            watcher.start()
        try:
            yield
        except KeyboardInterrupt:
            with suppress(ModelbayError):
                if is_dry_run or remote.client.backend(id).get("progress"):
                    remote.client.cancel(id)
                    output.note("cancelled")
            raise
        finally:
            finished.set()
            if watcher.is_alive():
                watcher.join(2)


def _run_with_progress(remote: Remote, id: str, operation: Callable[[], dict[str, Any]]) -> None:
    """Run an operation while showing the workers' progress, then print its outcome."""
    with _showing_progress(remote, id):
        status = operation()
    text = _describe_outcome(id, status)
    if not status["candidate"] and status["rollout"]["status"] != "in_progress":  # Else the facts are stale.
        reported = reports.warnings_of(status["rollout"])
        output.warn(warning for warning in load_warnings(status["facts"]) if warning not in reported)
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
    remote: Remote, id: str, operation: Callable[[], dict[str, Any]], expected: str | None
) -> dict[str, Any]:
    """Run a change and print its report, refused or not. With `expected`, see if that version stays."""
    try:
        status = operation()
    except ModelbayError as error:
        if error.code in ("replay_refused", "evaluation_refused"):
            with suppress(ModelbayError):
                reports.print_brief(remote.client.backend(id)["rollout"])
        raise
    reports.print_brief(status["rollout"] | {"trial": None})
    if not expected:
        return status
    if status["rollout"]["status"] == "probation":
        output.note(f"{output.ref(status['model'])} is {describe_trial(status)}")
    # Ask even if the probation is over: it may have ended in a rollback before the server replied.
    try:
        status = remote.client.await_verdict(id, expected)
    finally:
        _print_last_trial(remote, id)
    output.note(status["rollout"]["reason"])
    return status


def _print_last_trial(remote: Remote, id: str) -> None:
    """The status forgets a trial when it ends, but the events do not."""
    with suppress(ModelbayError):
        kept = [event["report"] for event in remote.client.events(id) if event.get("report")]
        if kept and kept[-1]["trial"] and kept[-1]["trial"]["mode"] == "probation":
            reports.print_brief({"trial": kept[-1]["trial"]})


def _has_policy_probation(status: dict[str, Any]) -> bool:
    return bool(status.get("policy", {}).get("probation"))


@with_remote
@with_settings
def start(
    remote: Remote,
    settings: dict[str, Any],
    id: Annotated[str, typer.Argument(help="An id for the new backend.")],
    model: Target,
    name: Name = None,
    version: Version = None,
    exclude: Exclude = None,
    meta: Meta = None,
    digest: Digest = None,
    wait: Wait = True,
    reason: Reason = None,
) -> None:
    """Serve a model under a new backend id."""
    ref = _resolve_model(remote, model, name, version, exclude, meta, reason)
    _run_with_progress(
        remote, id, lambda: remote.client.start(id, ref, digest=digest, wait=wait, reason=reason, **settings)
    )


@with_remote
@with_settings
@with_limits
@with_guards
def switch(
    remote: Remote,
    limits: dict[str, Any],
    guards: dict[str, Any],
    settings: dict[str, Any],
    id: Id,
    model: Target,
    strategy: StrategyOption = None,
    name: Name = None,
    version: Version = None,
    exclude: Exclude = None,
    meta: Meta = None,
    digest: Digest = None,
    wait: Wait = True,
    reason: Reason = None,
) -> None:
    """Change a backend's version without losing a request. If it has a probation, wait until that ends."""
    before = remote.client.backend(id)  # Fail on an unknown id before a long upload.
    ref = _resolve_model(remote, model, name, version, exclude, meta, reason)

    def request() -> dict[str, Any]:
        return remote.client.switch(
            id,
            ref,
            strategy=strategy or "overlap",
            digest=digest,
            wait=wait,
            reason=reason,
            **limits,
            **guards,
            **settings,
        )

    has_probation = guards.get("probation") or (_has_policy_probation(before) and not guards.get("force"))
    awaits_verdict = wait and has_probation and not guards.keys() & {"canary", "shadow"}
    expected = output.ref(remote.client.model(ref)) if awaits_verdict else None
    _run_with_progress(remote, id, lambda: _run_rollout(remote, id, request, expected))


@with_remote
@with_settings
@with_limits
def compare(
    remote: Remote,
    limits: dict[str, Any],
    settings: dict[str, Any],
    id: Id,
    model: Target,
    name: Name = None,
    version: Version = None,
    exclude: Exclude = None,
    meta: Meta = None,
    digest: Digest = None,
    reason: Reason = None,
) -> None:
    """Compare a version with the active one, with no switch. Exits with 1 if it would be refused."""
    before = remote.client.backend(id)
    ref = _resolve_model(remote, model, name, version, exclude, meta, reason)
    with _showing_progress(remote, id, is_dry_run=True):
        report = remote.client.compare(id, ref, digest=digest, reason=reason, **limits, **settings)

    def print_report() -> None:
        reports.print_whole(report)
        old = before["previous" if before["rollout"]["status"] == "probation" else "model"]
        verdict = f"{ref} would pass, compared with {output.ref(old)}"
        output.say("")
        output.say(verdict if report["status"] == "passed" else report["reason"])

    remote.show(report, print_report)
    if report["status"] != "passed":
        raise typer.Exit(1)


@with_remote
def promote(
    remote: Remote,
    id: Id,
    probation: Probation = None,
    force: Annotated[
        bool, typer.Option("--force", help="Promote it even if it has been failing, or against the policy.")
    ] = False,
    wait: Wait = True,
    reason: Reason = None,
) -> None:
    """Make the canary or the shadow active, or end probation early."""
    before = remote.client.backend(id)
    expected = output.ref(before["candidate"] or before["model"]) if wait else None

    def request() -> dict[str, Any]:
        status = remote.client.promote(id, probation=probation, force=force, wait=wait, reason=reason)
        if before["candidate"]:  # A probation's report comes at its end.
            reports.print_brief({"trial": before["rollout"]["trial"]})
        return status

    _run_with_progress(remote, id, lambda: _run_rollout(remote, id, request, expected))


@with_remote
def cancel(remote: Remote, id: Id, reason: Reason = None) -> None:
    """Call off a switch or a comparison that is still loading or scoring its version."""
    _run_with_progress(remote, id, lambda: remote.client.cancel(id, reason=reason))


@with_remote
def rollback(
    remote: Remote,
    id: Id,
    if_current: Annotated[
        str | None, typer.Option(help="Roll back only if the backend is on this name:version.")
    ] = None,
    strategy: StrategyOption = None,
    wait: Wait = True,
    reason: Reason = None,
) -> None:
    """Cancel a switch, canary, shadow or probation, or else go back to the previous revision."""
    _run_with_progress(
        remote,
        id,
        lambda: remote.client.rollback(
            id, if_current=if_current, strategy=strategy, wait=wait, reason=reason
        ),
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
    force: Annotated[
        bool, typer.Option("--force", help="Change options without the backend's policy and evaluation.")
    ] = False,
    wait: Wait = True,
    reason: Reason = None,
) -> None:
    """Change a backend's settings without dropping requests."""
    settings |= parse_changes(changes)
    if not settings or settings.keys() & {"id", "strategy", "wait", "reason"}:
        raise ModelbayError("invalid_input", "name the settings to change, such as --workers 2")
    if force:
        settings["force"] = True
    expected = None
    if wait and "options" in settings and not force:
        before = remote.client.backend(id)
        if _has_policy_probation(before) and not before["rollout"]["trial"]:
            expected = output.ref(before["model"])
    request = functools.partial(
        remote.client.set, id, strategy=strategy, wait=wait, reason=reason, **settings
    )
    _run_with_progress(remote, id, lambda: _run_rollout(remote, id, request, expected))


@with_remote
def restart(
    remote: Remote, id: Id, strategy: StrategyOption = None, wait: Wait = True, reason: Reason = None
) -> None:
    """Replace a backend's workers without dropping requests."""
    _run_with_progress(
        remote, id, lambda: remote.client.restart(id, strategy=strategy, wait=wait, reason=reason)
    )


@with_remote
def stop(remote: Remote, id: Id, reason: Reason = None) -> None:
    """Drain and stop a backend."""
    remote.show(remote.client.stop(id, reason=reason), f"Stopped {id}")


COMMANDS: dict[str, Command] = {
    "start": start,
    "switch": switch,
    "compare": compare,
    "promote": promote,
    "cancel": cancel,
    "rollback": rollback,
    "set": set_,
    "restart": restart,
    "stop": stop,
}
