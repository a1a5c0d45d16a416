"""Routes about the server itself."""

import flask
from msgspec import Struct

from backends.plugins.catalog import Availability
from serving import schemas
from serving.api.routing import Routes
from serving.errors import ModelbayError
from serving.service import Service

routes = Routes()


class Status(Struct):
    status: str


class BackendHealth(Struct):
    id: str
    state: str
    ready: bool
    model: str | None
    last_error: str | None
    queue: int
    batch_sizes: dict[int, int]
    """How often the workers ran a batch of each size, since they were loaded."""
    startup: schemas.Startup | None
    costs: dict[str, float] | None
    """What a forward pass was measured to cost, for models that plan their batches."""


class Health(Struct):
    """`status` is ok, degraded (a backend is in Error), starting or draining."""

    status: str
    ready: bool
    backends: list[BackendHealth]


class Plugins(Struct):
    runtimes: list[Availability]
    devices: list[Availability]


def _obstacle(service: Service) -> str | None:
    return "draining" if service.draining else None if service.started.is_set() else "starting"


@routes("GET", "/health/live", access="open")
def live(service: Service) -> Status:
    """Whether the process is up."""
    return Status("ok")


@routes("GET", "/health/ready", access="open")
def ready(service: Service) -> Status:
    """200 once start-up has finished and until the server drains; else 503."""
    if obstacle := _obstacle(service):
        raise ModelbayError("not_ready", f"the server is {obstacle}")
    return Status("ok")


@routes("GET", "/health")
def health(service: Service) -> Health:
    """The state of the server and of each backend."""
    backends = [
        BackendHealth(
            each.id,
            each.state,
            each.ready,
            f"{each.model.name}:{each.model.version}" if each.model else None,
            each.last_error,
            each.queue,
            each.batch_sizes,
            each.startup,
            each.facts.get("costs"),
        )
        for each in service.statuses()
    ]
    obstacle = _obstacle(service)
    verdict = "degraded" if any(each.state == "Error" for each in backends) else "ok"
    return Health(obstacle or verdict, not obstacle, backends)


@routes("GET", "/metrics", access="metrics", described={"gives": {"text/plain": str}})
def metrics(service: Service) -> flask.Response:
    """Prometheus metrics."""
    return flask.Response(service.metrics.render(), content_type="text/plain; version=0.0.4; charset=utf-8")


@routes("GET", "/api/v1/plugins")
def plugins(service: Service) -> Plugins:
    """The installed runtimes and devices, and why any cannot be used."""
    return Plugins(service.catalog.runtimes(), service.catalog.devices())
