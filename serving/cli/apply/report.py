"""Put a plan, and where each server stands, into words and into JSON."""

import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from serving.cli import output
from serving.cli.apply.plan import Step
from serving.cli.apply.server import Server
from serving.errors import ModelbayError

Json = dict[str, Any]


def difference(server: Server) -> Iterator[str]:
    """The lines that show a server's plan."""
    plan = server.plan
    yield server.url
    for step in plan.steps:
        yield f"  {describe_step(server, step)}"
        for key, value in step.changes.items():
            before = "" if step.action == "start" else f"{_value(step.before[key])} -> "
            yield f"      {key}: {before}{_value(value)}"
    if not plan.steps and not plan.problems:
        yield "  nothing differs"
    yield from (f"  note: {note}" for note in plan.notes)
    yield from (f"  problem: {problem}" for problem in plan.problems)


def describe_step(server: Server, step: Step) -> str:
    status = server.state.backends.get(step.backend) if server.state else None
    active = output.ref(status and status["model"])
    target = step.target
    model = ""
    if target and target.source:
        source = target.source
        model = f"{source.name}:{source.version or '(new)'}" if source.name else source.shown
        if step.action == "import":
            stored_as = f" as {model}" if source.name else ""
            return f"import  {source.shown}{stored_as}, {target.digest}"
    elif target:
        model = str(target.ref)
    details = {
        "start": f": {model}",
        "switch": f": {active} -> {model}",
        "restart": ", which is in Error",
        "wait": f": {model} is on probation",
        "stop": f": {active}",
    }
    strategy = " (strategy: replace)" if step.strategy == "replace" else ""
    return f"{step.action:<7} {step.backend}{details.get(step.action, '')}{strategy}"


def summary(server: Server, *, has_run: bool) -> Json:
    """A server's part of the result. Once the apply `has_run` its plans, or a part, each is read again."""
    plan = server.plan
    statuses = server.state.backends if server.state else None
    if has_run:
        try:
            statuses = server.statuses()
        except ModelbayError:
            statuses = None
    steps = [_step(step, outcome or "not_run") for step, outcome in zip_longest(plan.steps, server.outcomes)]
    ids = dict.fromkeys([*plan.targets, *(step.backend for step in plan.steps)])
    return {
        "url": server.url,
        "reachable": statuses is not None,
        "problems": plan.problems,
        "notes": plan.notes,
        "steps": steps,
        "backends": [_backend(id, (statuses or {}).get(id)) for id in ids],
    }


def print_standing(summaries: Sequence[Json]) -> None:
    rows = []
    for server in summaries:
        for backend in server["backends"]:
            state = backend["state"] or ("absent" if server["reachable"] else "no answer")
            if backend["rollout"] in ("in_progress", "canary", "shadow", "probation"):
                state += f", {backend['rollout'].replace('_', ' ')}"
            steps = [step for step in server["steps"] if step["backend"] == backend["id"]]
            progress = ", ".join(f"{step['action']} {step['outcome'].replace('_', ' ')}" for step in steps)
            rows.append(
                (server["url"], backend["id"], backend["model"] or "-", state, progress or "none needed")
            )
    output.table(("SERVER", "BACKEND", "MODEL", "STATE", "STEPS"), rows)


def _step(step: Step, outcome: str) -> Json:
    target = step.target
    return {
        "action": step.action,
        "backend": step.backend,
        "model": target and target.ref,
        "source": target and target.source and target.source.shown,
        "digest": target and target.digest,
        "changes": {key: {"from": step.before.get(key), "to": value} for key, value in step.changes.items()},
        "strategy": step.strategy,
        "outcome": outcome,
    }


def _backend(id: str, status: Json | None) -> Json:
    return {
        "id": id,
        "model": output.ref(status["model"]) if status and status["model"] else None,
        "state": status and status["state"],
        "rollout": status and status["rollout"]["status"],
    }


def _value(value: Any) -> str:
    return "default" if value is None else json.dumps(value, ensure_ascii=False)
