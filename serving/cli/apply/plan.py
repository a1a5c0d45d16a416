"""Work out the steps that make one server match the file. These are plain functions of values."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from serving.access.callers import Caller
from serving.cli.apply.targets import Source, Target, Unresolved, find_target
from serving.cli.output import ref
from serving.revisions import Strategy, same_setting
from settings.apply_file import WantedBackend
from settings.backend import BackendSettings

Json = dict[str, Any]
Action = Literal["import", "start", "switch", "change", "restart", "wait", "policy", "stop"]

_ADMIN_ACTIONS = {"policy": "setting the policy of", "stop": "stopping"}
_OLDER_DEFAULTS = {"max_queue": 4096}  # Those that differ on a server that has no `given_settings`.


@dataclass(frozen=True)
class ServerState:
    """What a server has. Statuses and versions are the API's JSON."""

    backends: Mapping[str, Json]
    versions: Sequence[Json]
    """Oldest first."""
    caller: Caller | None = None
    """None if the server does not say."""


@dataclass(frozen=True)
class Step:
    action: Action
    backend: str
    target: Target | None = None
    """What it imports, starts or switches to."""
    changes: Json = field(default_factory=dict)
    """Settings, or keys of the policy. None brings a default back."""
    before: Json = field(default_factory=dict)
    """The values that `changes` replaces."""
    strategy: Strategy | None = None
    """None for a step that replaces no workers."""


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """With any of these, no step may run."""
    notes: list[str] = field(default_factory=list)
    targets: dict[str, Target] = field(default_factory=dict)
    """By backend."""


def plan_server(
    wanted: Sequence[WantedBackend], sources: Mapping[str, Source], server: ServerState, *, prune: bool
) -> Plan:
    """Imports come first and stops last, so that a failure leaves as much as possible in service.

    An alias stays where it is until every version is in place, and then moves in two quick changes.
    `sources` are by backend.
    """
    plan = Plan()
    for backend in wanted:
        try:
            status = server.backends.get(backend.id)
            plan.targets[backend.id] = find_target(
                backend, sources, server.versions, status and status["model"]
            )
        except Unresolved as error:
            plan.problems.append(f"{backend.id}: {error}")
    if plan.problems:
        return plan

    holders = {name: id for id, status in server.backends.items() for name in (id, *_aliases(status))}
    claims = {name: backend.id for backend in wanted for name in (backend.id, *backend.aliases)}
    moving = {name for name, id in claims.items() if holders.get(name, id) != id}
    new_ids = moving & plan.targets.keys()
    undeclared = [id for id in server.backends if id not in plan.targets]
    if undeclared and not prune:
        plan.notes.append(f"not in the file, and left running without --prune: {', '.join(undeclared)}")
        plan.problems += [
            f'{claims[name]}: the name "{name}" belongs to "{holders[name]}", which is not in the file; '
            "declare that backend too, or stop it with --prune"
            for name in sorted(moving)
            if holders[name] in undeclared
        ]

    # An alias that becomes an id has to be free before that backend starts.
    held = {id: _aliases(status) for id, status in server.backends.items()}
    to_stop = undeclared if prune else []
    plan.steps += _imports(plan.targets)
    plan.steps += _free_names(new_ids, held, to_stop)
    for backend in wanted:
        aliases = [alias for alias in backend.aliases if alias not in moving]
        aliases += [alias for alias in held.get(backend.id, ()) if alias in moving]
        status = server.backends.get(backend.id)
        plan.steps += _backend_steps(
            backend, plan.targets[backend.id], status, held.get(backend.id, []), aliases
        )
        held[backend.id] = aliases
    plan.steps += _free_names(moving - new_ids, held, to_stop)
    for backend in wanted:
        if moving.intersection(backend.aliases):
            plan.steps.append(_alias_change(backend.id, held[backend.id], backend.aliases))
    plan.steps += [Step("stop", id) for id in to_stop if id in held]

    _check_backends(plan, server, sources)
    plan.problems += _strategy_conflicts(plan.steps, wanted, server)
    if server.caller:
        plan.problems += _missing_rights(plan.steps, wanted, server.caller)
    return plan


def obstacle(status: Json) -> str | None:
    """Why a backend must not be changed now, if that is so."""
    id, rollout = status["id"], status["rollout"]
    if _is_busy(status):
        doing = rollout["reason"] if rollout["status"] == "in_progress" else status["state"]
        return f"it is busy: {doing}; apply again once that has ended"
    if rollout["status"] in ("canary", "shadow", "probation"):
        tried = ref(status["candidate"] or status["model"])
        return (
            f"{tried} is in a {rollout['status']}; end that with `modelbay promote {id}` or `rollback {id}`"
        )
    return None


def given_settings(status: Json, wanted: Collection[str] = ()) -> Json:
    """The settings that were spelt out. An older server shows only those in force, so they are guessed."""
    if "given_settings" in status:
        return dict(status["given_settings"])
    defaults = BackendSettings().model_dump() | _OLDER_DEFAULTS
    return {
        key: value for key, value in status["settings"].items() if key in wanted or value != defaults.get(key)
    }


def disagreements(targets_by_url: Mapping[str, Mapping[str, Target]]) -> list[str]:
    """The backends whose `model` is not the same content on every server."""
    problems = []
    for id in dict.fromkeys(id for targets in targets_by_url.values() for id in targets):
        found = {url: targets[id] for url, targets in targets_by_url.items() if id in targets}
        if len({target.digest for target in found.values()}) > 1:
            places = "; ".join(
                f"{target.ref} ({target.short_digest}) on {url}" for url, target in found.items()
            )
            problems.append(
                f"{id}: its model differs between the servers: {places}. Give name:version or a `digest`, "
                "and bring that version to each server with `modelbay copy`"
            )
    return problems


def _imports(targets: Mapping[str, Target]) -> list[Step]:
    """One for each missing version, however many backends want it."""
    steps: dict[Target, Step] = {}
    for id, target in targets.items():
        if not target.ref:
            steps.setdefault(target, Step("import", id, target))
    return list(steps.values())


def _free_names(names: set[str], held: dict[str, list[str]], to_stop: Collection[str]) -> list[Step]:
    """Take names from the backends that have them. This updates `held`, each backend's aliases."""
    stops, changes = [], []
    for id, aliases in list(held.items()):
        if id in to_stop and names & {id, *aliases}:
            stops.append(Step("stop", id))
            del held[id]
        elif names.intersection(aliases):
            held[id] = [alias for alias in aliases if alias not in names]
            changes.append(_alias_change(id, aliases, held[id]))
    return stops + changes


def _alias_change(id: str, before: list[str], after: list[str]) -> Step:
    return Step("change", id, changes={"aliases": after or None}, before={"aliases": before or None})


def _backend_steps(
    backend: WantedBackend, target: Target, status: Json | None, held: list[str], aliases: list[str]
) -> list[Step]:
    """Bring one backend to its version, settings and policy. Its aliases go from `held` to `aliases`."""
    id = backend.id
    settings = backend.given() | {"aliases": aliases or None}
    policy = _policy_steps(backend, (status or {}).get("policy", {}))
    if not status:
        changes = {key: value for key, value in settings.items() if value is not None}
        return [Step("start", id, target, changes), *policy]

    before = given_settings(status, settings) | {"aliases": held or None}
    changes = {
        key: settings.get(key)
        for key in before | settings
        if not same_setting(key, settings.get(key), before.get(key))
    }
    if sorted(aliases) == sorted(held):
        changes.pop("aliases", None)
    before = {key: before.get(key) for key in changes}
    is_failed = status["state"] == "Error"
    if ref(status["model"]) != target.ref:
        steps = [Step("switch", id, target, changes, before, backend.strategy)]
    elif changes:
        steps = [Step("change", id, None, changes, before, backend.strategy)]
    elif is_failed:
        steps = [Step("restart", id)]
    elif status["rollout"]["status"] == "probation":  # The next server must not get ahead of the verdict.
        steps = [Step("wait", id, target)]
    else:
        steps = []
    # The file's policy judges its switch. But a backend that has never run cannot be given one.
    has_run = not is_failed or status["previous"] or status.get("evaluation")
    return policy + steps if has_run else steps + policy


def _policy_steps(backend: WantedBackend, present: Json) -> list[Step]:
    wanted = backend.policy.model_dump(exclude_unset=True)
    changes = {key: value for key, value in wanted.items() if value != present.get(key)}
    before = {key: present.get(key) for key in changes}
    return [Step("policy", backend.id, None, changes, before)] if changes else []


def _check_backends(plan: Plan, server: ServerState, sources: Mapping[str, Source]) -> None:
    """Add what stands in the way of the steps, and what they will leave unlike the file."""
    changed = {step.backend for step in plan.steps if step.action in ("switch", "change", "restart")}
    for id, target in plan.targets.items():
        status = server.backends.get(id)
        if status and (cause := obstacle(status)):
            if id in changed or _is_busy(status):
                plan.problems.append(f"{id}: {cause}")
            elif status["candidate"]:
                trial = f"{status['rollout']['status']} of {ref(status['candidate'])}"
                plan.notes.append(f"{id}: its {trial} is left running")
        stored = next((version for version in server.versions if ref(version) == target.ref), None)
        distro = sources[id].distro if id in sources else {}
        if stored and any(stored[key] != value for key, value in distro.items()):
            plan.notes.append(
                f"{id}: {target.ref} keeps its threshold and mapping, which are not the source's; "
                "see `modelbay distro`"
            )


def _strategy_conflicts(
    steps: Sequence[Step], wanted: Sequence[WantedBackend], server: ServerState
) -> list[str]:
    """The server would refuse these too, but only after the steps before them."""
    policies = {backend.id: backend.policy.model_dump(exclude_unset=True) for backend in wanted}
    problems = []
    for step in steps:
        if step.strategy == "replace" and (step.action == "switch" or "options" in step.changes):
            policy = server.backends[step.backend].get("policy", {}) | policies[step.backend]
            if policy.get("probation"):
                problems.append(
                    f"{step.backend}: its policy's probation runs both versions at once, which the strategy "
                    "replace does not; use overlap, or set probation to 0"
                )
    return problems


def _missing_rights(steps: Sequence[Step], wanted: Sequence[WantedBackend], caller: Caller) -> list[str]:
    """A backend outside the key's scope is hidden, so it would pass for one that has to be started."""
    key = f'the key "{caller.name}"'
    names = [backend.id for backend in wanted]
    for step in steps:
        names += {*(step.changes.get("aliases") or ())} - {*(step.before.get("aliases") or ())}
    scope = ", ".join(caller.patterns or ())
    problems = [
        f'{key} is for the backends {scope}, and not for "{name}"' for name in names if not caller.sees(name)
    ]
    if not caller.has_role("admin"):
        for step in steps:
            if doing := _ADMIN_ACTIONS.get(step.action):
                problems.append(f'{doing} "{step.backend}" needs the role admin, and {key} has {caller.role}')
    if not caller.has_role("deploy") and any(step.action != "wait" for step in steps):
        problems.append(f"changing a backend needs the role deploy, and {key} has {caller.role}")
    return problems


def _is_busy(status: Json) -> bool:
    is_starting = status["state"] in ("Initialized", "Loading", "Loaded") and not status["ready"]
    return is_starting or status["state"] == "Exiting" or status["rollout"]["status"] == "in_progress"


def _aliases(status: Json) -> list[str]:
    return list(status["settings"]["aliases"])
