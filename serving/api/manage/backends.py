"""Routes that start, change and stop backends."""

from msgspec import Struct
from pydantic import Field, StrictFloat

from serving import schemas
from serving.api.health import Status
from serving.api.routing import Reply, Routes
from serving.errors import ModelbayError
from serving.examples import Examples, examples_of
from serving.lifecycle.backend import Backend
from serving.lifecycle.operations import Operation
from serving.lifecycle.status import status_of
from serving.revisions import Strategy
from serving.service import Service
from settings.backend import BackendId, BackendSettings
from settings.checking import Record
from settings.guards import LONGEST_PROBATION, Guards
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


class Promote(Record):
    probation: StrictFloat | None = Field(default=None, ge=0, le=LONGEST_PROBATION)
    """Seconds of probation to follow. Default: as the switch said."""
    force: bool = False
    """Promote a shadow that has been failing."""


class Restart(Record):
    strategy: Strategy | None = None
    """Default: the one that brought the active revision in."""


class Change(Restart, BackendSettings):
    pass


class Rollback(Restart):
    if_current: str | None = None
    """Roll back only from this name:version, which makes a retry safe."""
    if_target: str | None = None
    """Roll back only if this name:version will be the active one afterwards."""


def _outcome(backend: Backend, operation: Operation, query: Wait) -> Reply[schemas.Backend]:
    if query.wait:
        operation.wait()
    return Reply(status_of(backend), 200 if query.wait else 202)


@routes("GET", "/api/v1/backends")
def list_backends(service: Service) -> Backends:
    """Every backend."""
    return Backends(service.statuses())


@routes("POST", "/api/v1/backends", statuses=(201, 202))
def start_backend(service: Service, query: Wait, body: Start) -> Reply[schemas.Backend]:
    """Serve a version under a new backend id."""
    backend = service.start(body.id, body.model, body.digest, body.given(), wait=query.wait)
    return Reply(status_of(backend), 201 if query.wait else 202)


@routes("GET", BACKEND)
def read_backend(service: Service, id: str) -> schemas.Backend:
    """One backend."""
    return status_of(service.backend(id))


@routes("PATCH", BACKEND, statuses=(200, 202))
def change_backend(service: Service, id: str, query: Wait, body: Change) -> Reply[schemas.Backend]:
    """Change settings without dropping requests. Null brings a default back."""
    backend = service.backend(id)
    return _outcome(backend, service.change(id, body.changes(), body.strategy), query)


@routes("DELETE", BACKEND)
def stop_backend(service: Service, id: str) -> schemas.Backend:
    """Drain and stop a backend."""
    return status_of(service.stop(id))


@routes("POST", f"{BACKEND}/switch", statuses=(200, 202))
def switch_backend(service: Service, id: str, query: Wait, body: Switch) -> Reply[schemas.Backend]:
    """Change the version without dropping requests. If the new one fails, the old one stays."""
    operation = service.switch(id, body.model, body.digest, body.changes(), body.strategy, body)
    return _outcome(service.backend(id), operation, query)


@routes("POST", f"{BACKEND}/promote", statuses=(200, 202))
def promote_backend(service: Service, id: str, query: Wait, body: Promote) -> Reply[schemas.Backend]:
    """Make the canary or the shadow the active version, or end probation early."""
    backend = service.backend(id)
    return _outcome(backend, backend.promote(body.probation, force=body.force), query)


@routes("POST", f"{BACKEND}/rollback", statuses=(200, 202))
def rollback_backend(service: Service, id: str, query: Wait, body: Rollback) -> Reply[schemas.Backend]:
    """Drop the version that is loading or on trial, or else step back one revision."""
    backend = service.backend(id)
    return _outcome(backend, service.rollback(id, body.if_current, body.strategy, body.if_target), query)


@routes("POST", f"{BACKEND}/restart", statuses=(200, 202))
def restart_backend(service: Service, id: str, query: Wait, body: Restart) -> Reply[schemas.Backend]:
    """Replace the workers without dropping requests."""
    backend = service.backend(id)
    return _outcome(backend, backend.restart(body.strategy), query)


@routes("GET", f"{BACKEND}/ready", access="predict")
def backend_ready(service: Service, id: str) -> Status:
    """200 if the backend can answer now, or will load for the next request; else 503."""
    machine = service.backend(id).machine
    if not machine.ready:
        raise ModelbayError("not_ready", f'the backend "{id}" ({machine.state}) has no running worker')
    return Status("ok")


@routes("GET", f"{BACKEND}/examples", holds_thread=True)
def backend_examples(service: Service, id: str) -> Examples:
    """Requests to try: the bundle's examples, or else one made up for the task."""
    backend = service.backend(id)
    manifest = service.registry.resolve(backend.active.model).manifest
    if not manifest.declared.examples:
        backend.learn_task()
    return examples_of(service.registry, manifest, status_of(backend))


@routes("GET", f"{BACKEND}/events")
def backend_events(service: Service, id: str) -> Events:
    """The last 1,000 changes of state, oldest first."""
    return Events(service.backend(id).journal.events())


@routes("GET", f"{BACKEND}/logs")
def backend_logs(service: Service, id: str, query: LogsQuery) -> Logs:
    """The last 2,000 lines that the workers wrote."""
    return Logs(service.backend(id).machine.output.after(query.after))
