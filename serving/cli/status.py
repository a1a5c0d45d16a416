"""Commands that show what backends are doing."""

import json
import time
from typing import Annotated, Any

import typer

from serving.cli import completing, output, reports
from serving.cli.options import Command, Id, Remote, with_remote
from serving.load_warnings import load_warnings

_MAX_LISTED = 30


@with_remote
def status(
    remote: Remote,
    id: Annotated[
        str | None,
        typer.Argument(
            help="The backend to show in detail. Default: list them all.", autocompletion=completing.backends
        ),
    ] = None,
) -> None:
    """Show the backends, or one in detail."""
    if id is not None:
        found = remote.client.backend(id)
        output.warn(load_warnings(found["facts"]))
        return remote.show(found, lambda: _print_details(found, remote.client.events(id)))
    statuses = remote.client.backends()
    for backend in statuses:
        output.warn(f"{backend['id']}: {warning}" for warning in load_warnings(backend["facts"]))
    return remote.show({"backends": statuses}, lambda: _print_list(statuses, remote.client.health()))


def _print_list(statuses: list[dict[str, Any]], health: dict[str, Any]) -> None:
    columns = ["ID", "STATE", "MODEL", "WORKERS", "DEVICE", "QUEUE"]
    rows = [
        [
            backend["id"],
            backend["state"],
            output.ref(backend["model"]),
            len(backend["workers"]),
            backend["device"] or "-",
            backend["queue"],
        ]
        for backend in statuses
    ]
    if health.get("memory"):  # Only with a budget, as scripts take QUEUE for the last column.
        columns.append("MEMORY")
        for row, backend in zip(rows, statuses, strict=True):
            row.append(_describe_memory(backend["workers"]) or "-")
    output.table(columns, rows)


def _print_details(backend: dict[str, Any], events: list[dict[str, Any]]) -> None:
    facts = {
        key: backend[key] for key in ("id", "state", "task", "device", "device_reason", "queue", "last_error")
    }
    facts |= {key: backend[key] and output.ref(backend[key]) for key in ("model", "candidate", "previous")}
    facts["workers"] = ", ".join(map(_describe_worker, backend["workers"]))
    facts["memory"] = " + ".join(filter(None, (_describe_memory([worker]) for worker in backend["workers"])))
    facts |= {key: backend["facts"].get(key) for key in ("engine", "engine_reason")}
    facts["pictures"] = _describe_pictures(backend["facts"].get("image"))
    if "columns" in backend["facts"]:
        facts["columns"] = _describe_columns(backend["inputs"])
    else:
        facts |= {key: _first_of([*map(_describe_tensor, backend[key])]) for key in ("inputs", "outputs")}
    facts["labels"] = _first_of(backend["facts"].get("labels"))
    rollout = backend["rollout"]
    facts["rollout"] = rollout["reason"] and f"{rollout['status']}: {rollout['reason']}"
    facts["replay"] = rollout["replay"] and reports.describe_replay(rollout["replay"])
    facts["evaluation"] = rollout.get("evaluation") and reports.describe_evaluation(rollout["evaluation"])
    shown = load_warnings(backend["facts"])
    facts["warnings"] = "; ".join(warning for warning in reports.warnings_of(rollout) if warning not in shown)
    if progress := backend.get("progress"):
        facts["progress"] = describe_progress(progress)
    if trial := rollout["trial"]:
        facts["trial"] = f"{describe_trial(backend)}, {reports.describe_evidence(trial)}"
        for side in ("old", "new"):
            template = "{model}: {requests} requests, {errors} errors"
            if trial[side]["median_ms"]:
                template += ", median {median_ms:g} ms, p95 {p95_ms:g} ms"
            facts[side] = template.format(**trial[side])
    facts["evaluation set"] = backend.get("evaluation") and reports.describe_set(backend["evaluation"])
    facts["policy"] = " ".join(
        f"{key}={json.dumps(value)}" for key, value in backend.get("policy", {}).items() if value
    )
    facts["settings"] = " ".join(f"{key}={json.dumps(value)}" for key, value in backend["settings"].items())
    output.table(("", ""), [(key, value) for key, value in facts.items() if value not in (None, "")])
    print()
    output.table(
        ("TIME", "STATE", "REASON"),
        [(event["time"][:19], event["state"], event["reason"]) for event in events[-10:]],
    )


def _describe_pictures(applied: Any) -> str | None:
    """Show `options.image` as the model applies it. A plugin's own fact of that name may be anything."""
    if not isinstance(applied, dict):
        return None
    return " ".join(f"{key}={json.dumps(value)}" for key, value in applied.items() if value is not None)


def _describe_columns(inputs: list[dict[str, Any]]) -> str | None:
    if len(inputs) == 1 and len(shape := inputs[0]["shape"] or []) == 2:
        return f"{shape[1]}, without names"
    return _first_of([f"{spec['name']} ({spec['dtype']})" for spec in inputs])


def _describe_tensor(spec: dict[str, Any]) -> str:
    shape = None if spec["shape"] is None else f"[{', '.join(map(str, spec['shape']))}]"
    details = " ".join(filter(None, (spec["dtype"], shape)))
    return f"{spec['name']} ({details})" if details else str(spec["name"])


def _first_of(values: Any) -> str | None:
    if not isinstance(values, list):
        return None
    more = f" and {len(values) - _MAX_LISTED} more" if len(values) > _MAX_LISTED else ""
    return ", ".join(map(str, values[:_MAX_LISTED])) + more


def _describe_worker(worker: dict[str, Any]) -> str:
    node = f" on {worker['node']}" if worker.get("node") else ""
    return f"{worker['pid']}{node} ({worker['state']})"


def _describe_memory(workers: list[dict[str, Any]]) -> str | None:
    """Their total. An older server does not give it, and nor does a cluster."""
    total = sum(worker.get("memory") or 0 for worker in workers)
    return f"{total / (1 << 20):,.0f} MiB" if total else None


@with_remote
def logs(
    remote: Remote,
    id: Id,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines as they arrive.")
    ] = False,
) -> None:
    """Print the output of a backend's workers."""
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


def describe_progress(progress: dict[str, Any]) -> str:
    return f"scoring {progress['model']}: {progress['done']:,} of {progress['total']:,} rows"


def describe_trial(status: dict[str, Any]) -> str:
    mode = status["rollout"]["status"]
    trial = status["rollout"]["trial"] or {}
    if mode == "probation":
        return "on probation" + (f" for {trial['seconds_left']:.0f} s more" if trial else "")
    share = f" at {trial['percent']:g}%" if trial.get("percent") else ""
    return f"with {output.ref(status['candidate'])} as a {mode}{share}"


COMMANDS: dict[str, Command] = {"status": status, "logs": logs}
