"""grpc.health.v1.Health, which Kubernetes and load balancers ask. It needs no token."""

import asyncio

from grpc_health.v1 import health_pb2

from serving.api.grpc import inference
from serving.api.grpc.call import Call, Message
from serving.api.grpc.methods import Method, unary
from serving.api.request import HttpRequest
from serving.errors import ModelbayError
from serving.service import Service

_NAME = "grpc.health.v1.Health"
_LIVENESS = "liveness"
_SERVICES = ("", inference.NAME, _LIVENESS)
_WATCH_SECONDS = 0.25
_MAX_WATCHES = 1024


class HealthService:
    """Lives on the event loop. The server is serving while /health/ready says so, and `liveness` always."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._watches = 0

    def methods(self) -> dict[str, Method]:
        return {
            f"/{_NAME}/Check": unary(health_pb2.HealthCheckRequest, "open", self._check),
            f"/{_NAME}/Watch": Method("open", self._watch),
        }

    def _status(self, name: str) -> str:
        if name not in _SERVICES:
            return "SERVICE_UNKNOWN"
        return "SERVING" if name == _LIVENESS or self._service.ready else "NOT_SERVING"

    async def _check(self, http: HttpRequest, request: Message) -> Message:
        if request.service not in _SERVICES:
            message = f"there is no service {request.service[:200]!r}; name none, or {_LIVENESS}"
            raise ModelbayError("not_found", message)
        return health_pb2.HealthCheckResponse(status=self._status(request.service))

    async def _watch(self, call: Call, http: HttpRequest) -> None:
        name = (await call.read(http, health_pb2.HealthCheckRequest)).service[:200]
        http.release()
        if self._watches >= _MAX_WATCHES:
            raise ModelbayError("queue_full", f"{_MAX_WATCHES} clients are watching already; use Check")
        self._watches += 1
        try:
            sent = None
            while True:
                if (status := self._status(name)) != sent:
                    await call.write(health_pb2.HealthCheckResponse(status=status))
                    sent = status
                await asyncio.sleep(_WATCH_SECONDS)
        finally:
            self._watches -= 1
