"""Routes that start, change and stop backends."""

from msgspec import Struct
from pydantic import Field, StrictFloat

from serving import schemas
from serving.api.health import Status, check_ready
from serving.api.request import HttpRequest
from serving.api.routing import Reply, Routes
from serving.concurrency import run_blocking
from serving.errors import ModelbayError
from serving.examples import Examples, examples_of
from serving.management import Management
from serving.revisions import Strategy
from serving.service import Service
from settings.backend import BackendId, BackendSettings
from settings.checking import Record
from settings.guards import Guards
from settings.policy import MAX_PROBATION
from storage.database import Event

routes = Routes()

BACKEND = "/api/v1/backends/<id>"


class Backends(Struct):
    backends: list[schemas.Backend]


class Events(Struct):
    events: list[Event]


class Logs(Struct):
    lines: list[schemas.LogLine]


class Wait(Record):
    wait: bool = True
    """False answers at once, with 202."""


class EventsQuery(Record):
    reports: bool = True
    """False leaves the reports out."""


class LogsQuery(Record):
    after: int = Field(default=0, ge=0)
    """Only lines with a higher `seq`."""


class _Target(BackendSettings):
    model: str
    """name:version, implhash:version, or a name for its last added version."""
    digest: str | None = None
    """Refuse other content."""


class Start(_Target):
    id: BackendId | None = None
    """Default: the model's name."""


class Switch(_Target, Guards):
    strategy: Strategy = "overlap"
    """`replace` unloads the old version first, for when two copies do not fit."""
    dry_run: bool = False
    """Load, check and report, but move no traffic. `rollout` in the answer has the verdict."""


class Promote(Record):
    probation: StrictFloat | None = Field(default=None, ge=0, le=MAX_PROBATION)
    """Seconds of probation to follow. Default: as the switch said."""
    force: bool = False
    """Promote a shadow that has been failing, or against the backend's policy."""


class Restart(Record):
    strategy: Strategy | None = None
    """Default: the one that brought the active revision in."""


class Change(Restart, BackendSettings):
    force: bool = False
    """Change `options` without the checks of the backend's policy and evaluation set."""


class Rollback(Restart):
    if_current: str | None = None
    """Roll back only from this name:version, which makes a retry safe."""
    if_target: str | None = None
    """Roll back only if this name:version will be the active one afterwards."""


def _reply(status: schemas.Backend, query: Wait) -> Reply[schemas.Backend]:
    return Reply(status, 200 if query.wait else 202)


@routes("GET", "/api/v1/backends", access="read")
def list_backends(management: Management) -> Backends:
    """Every backend."""
    return Backends(management.statuses())


@routes("POST", "/api/v1/backends", statuses=(201, 202), access="deploy", action="start")
def start_backend(management: Management, query: Wait, body: Start) -> Reply[schemas.Backend]:
    """Serve a version under a new backend id."""
    status = management.start(body.id, body.model, body.digest, body.given(), wait=query.wait)
    return Reply(status, 201 if query.wait else 202)


@routes("GET", BACKEND, access="read")
def read_backend(management: Management, id: str) -> schemas.Backend:
    """One backend."""
    return management.status(id)


@routes("PATCH", BACKEND, statuses=(200, 202), access="deploy", action="change")
def change_backend(management: Management, id: str, query: Wait, body: Change) -> Reply[schemas.Backend]:
    """Change settings without dropping requests. Null brings a default back."""
    return _reply(
        management.change(id, body.changes(), body.strategy, force=body.force, wait=query.wait), query
    )


@routes("DELETE", BACKEND, access="admin", action="stop")
def stop_backend(management: Management, id: str) -> schemas.Backend:
    """Drain and stop a backend."""
    return management.stop(id)


@routes("POST", f"{BACKEND}/switch", statuses=(200, 202), access="deploy", action="switch")
def switch_backend(management: Management, id: str, query: Wait, body: Switch) -> Reply[schemas.Backend]:
    """Change the version without dropping requests. If the new one fails, the old one stays."""
    if body.dry_run:
        _check_dry_run(query, body)
        return Reply(management.compare(id, body.model, body.digest, body.changes(), body), 200)
    status = management.switch(
        id, body.model, body.digest, body.changes(), body.strategy, body, wait=query.wait
    )
    return _reply(status, query)


def _check_dry_run(query: Wait, body: Switch) -> None:
    if not query.wait:
        raise ModelbayError(
            "invalid_input", "a dry run's report is in its answer, so it needs wait=true", "wait"
        )
    if body.strategy == "replace":
        message = "a dry run loads both versions at once, so it needs the overlap strategy"
        raise ModelbayError("invalid_input", message, "strategy")


@routes("POST", f"{BACKEND}/cancel", access="deploy", action="cancel")
def cancel_operation(management: Management, id: str) -> schemas.Backend:
    """Call off a switch, a dry run or a change that is still loading or checking its version."""
    return management.cancel(id)


@routes("POST", f"{BACKEND}/promote", statuses=(200, 202), access="deploy", action="promote")
def promote_backend(management: Management, id: str, query: Wait, body: Promote) -> Reply[schemas.Backend]:
    """Make the canary or the shadow the active version, or end probation early."""
    return _reply(management.promote(id, body.probation, force=body.force, wait=query.wait), query)


@routes("POST", f"{BACKEND}/rollback", statuses=(200, 202), access="deploy", action="rollback")
def rollback_backend(management: Management, id: str, query: Wait, body: Rollback) -> Reply[schemas.Backend]:
    """Drop the version that is loading or on trial, or else step back one revision."""
    status = management.rollback(id, body.if_current, body.if_target, body.strategy, wait=query.wait)
    return _reply(status, query)


@routes("POST", f"{BACKEND}/restart", statuses=(200, 202), access="deploy", action="restart")
def restart_backend(management: Management, id: str, query: Wait, body: Restart) -> Reply[schemas.Backend]:
    """Replace the workers without dropping requests."""
    return _reply(management.restart(id, body.strategy, wait=query.wait), query)


@routes("GET", f"{BACKEND}/ready", access="predict")
async def backend_ready(service: Service, http: HttpRequest, id: str) -> Status:
    """200 if the backend can answer now, or will load for the next request; else 503."""
    check_ready(service.backend(id, http.caller))
    return Status("ok")


@routes("GET", f"{BACKEND}/examples", access="read")
async def backend_examples(service: Service, http: HttpRequest, id: str) -> Examples:
    """Requests to try: the bundle's examples, or else one made up for the task."""
    backend = service.backend(id, http.caller)
    http.admit(id)
    manifest = service.registry.resolve(backend.revision.model).manifest
    if not manifest.declared.examples:
        await backend.learn_task()
    return await run_blocking(examples_of, service.registry, manifest, backend.status())


@routes("GET", f"{BACKEND}/events", access="read")
def backend_events(management: Management, id: str, query: EventsQuery) -> Events:
    """The last 1,000 changes of state, oldest first."""
    return Events(management.events(id, with_reports=query.reports))


@routes("GET", f"{BACKEND}/logs", access="read")
def backend_logs(management: Management, id: str, query: LogsQuery) -> Logs:
    """The last 2,000 lines that the workers wrote."""
    return Logs(management.logs(id, query.after))
