"""Routes about the server itself."""

from msgspec import Struct

from backends.plugins.catalog import Availability
from serving import schemas
from serving.api.request import HttpRequest
from serving.api.response import Response
from serving.api.routing import Routes
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.management import Management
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
    problem: str | None
    """Why it is not answering as it should, if it is not."""


class MemoryHealth(Struct):
    budget: int
    """`memory_budget`, in bytes."""
    used: int
    """The bytes that all workers have, or that are reserved for those that load."""


class Health(Struct):
    """`status` is ok, degraded (a backend has a problem), starting or draining."""

    status: str
    ready: bool
    backends: list[BackendHealth]
    memory: MemoryHealth | None
    """Null unless the server has a `memory_budget`."""


class Plugins(Struct):
    runtimes: list[Availability]
    devices: list[Availability]
    metrics: list[Availability]


def _obstacle(service: Service) -> str | None:
    if service.draining:
        return "draining"
    return None if service.started else "starting"


@routes("GET", "/health/live", access="open")
async def live(service: Service, http: HttpRequest) -> Status:
    """Whether the process is up."""
    return Status("ok")


@routes("GET", "/health/ready", access="open")
async def ready(service: Service, http: HttpRequest) -> Status:
    """200 once start-up has finished and until the server drains; else 503."""
    if obstacle := _obstacle(service):
        raise ModelbayError("not_ready", f"the server is {obstacle}")
    return Status("ok")


@routes("GET", "/health", access="read")
async def health(service: Service, http: HttpRequest) -> Health:
    """The state of the server and of each backend."""
    backends = [
        BackendHealth(
            status.id,
            status.state,
            status.ready,
            f"{status.model.name}:{status.model.version}" if status.model else None,
            status.last_error,
            status.queue,
            status.batch_sizes,
            status.startup,
            status.facts.get("costs"),
            service.backends[status.id].problem(),
        )
        for status in service.statuses(http.caller)
    ]
    obstacle = _obstacle(service)
    verdict = "degraded" if any(backend.problem for backend in backends) else "ok"
    budget = service.memory_budget
    memory = MemoryHealth(budget.limit, budget.used()) if budget else None
    return Health(obstacle or verdict, not obstacle, backends, memory)


@routes("GET", "/metrics", access="metrics", described={"gives": {"text/plain": str}})
async def metrics(service: Service, http: HttpRequest) -> Response:
    """Prometheus metrics."""
    content_type = b"text/plain; version=0.0.4; charset=utf-8"
    return Response(200, [(b"content-type", content_type)], [await service.metrics.render(http.caller)])


@routes("GET", "/api/v1/plugins", access="read")
def plugins(management: Management) -> Plugins:
    """The installed runtimes, devices and metrics, and why any cannot be used."""
    catalog = management.catalog
    metrics = [Availability(name, True, None) for name in catalog.metrics()]
    return Plugins(catalog.runtimes(), catalog.devices(), metrics)


def check_ready(backend: Backend) -> None:
    if not backend.ready:
        raise ModelbayError(
            "not_ready", f'the backend "{backend.id}" ({backend.state}) has no running worker'
        )
