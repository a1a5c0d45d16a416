"""Commands for what a backend judges new versions by: its release policy and its evaluation set."""

import json
from pathlib import Path
from typing import Annotated

import typer

from serving.cli import output
from serving.cli.options import Command, Id, Reason, Remote, parse_changes, with_remote
from serving.cli.reports import describe_set
from serving.errors import ModelbayError


@with_remote
def policy(
    remote: Remote,
    id: Id,
    changes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Keys to change: min_agreement, max_latency_ratio, min_score, max_score_drop, probation, "
            "max_failures, require_evidence, keep_sample. The value `default` resets one.",
        ),
    ] = None,
    reason: Reason = None,
) -> None:
    """Show or change the rules that every switch of a backend must meet."""
    keys = parse_changes(changes)
    if "reason" in keys:
        raise ModelbayError("invalid_input", "reason is no key of a policy; give it as --reason")
    found = remote.client.set_policy(id, reason=reason, **keys) if keys else remote.client.policy(id)
    rows = [
        (key, "-" if value is None else json.dumps(value).removesuffix(".0")) for key, value in found.items()
    ]
    remote.show(found, lambda: output.table(("", ""), rows))


@with_remote
def evaluation(
    remote: Remote,
    id: Id,
    file: Annotated[
        Path | None,
        typer.Argument(help="JSON Lines, CSV, or a folder with a sub-folder of files for each label."),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(help="accuracy, f1, mae, wer, or a plugin's. Default: the present one, or accuracy."),
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the backend's set.")] = False,
    reason: Reason = None,
) -> None:
    """Show or set the labelled set that every switch of a backend is scored on."""
    if delete and (file or metric):
        raise ModelbayError("invalid_input", "give either --delete, or a FILE or a --metric")
    if delete:
        return remote.show(
            remote.client.delete_evaluation(id, reason=reason), f"Deleted the evaluation set of {id}"
        )
    if file:
        remote.client.backend(id)  # Fail on an unknown id before a long upload.
    if file or metric:
        with output.bar(str(file or metric), in_bytes=True) as update:
            found = remote.client.set_evaluation(id, file, metric=metric, progress=update, reason=reason)
    else:
        found = remote.client.evaluation(id)
    return remote.show(found, f"{id} is evaluated on {describe_set(found)}")


COMMANDS: dict[str, Command] = {"policy": policy, "evaluation": evaluation}
