"""grpc.health.v1.Health, which Kubernetes and load balancers ask. It needs no token."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health_pb2

from serving.api.grpc import inference
from serving.api.grpc.calls import CallContext, Calls, Message, abort
from serving.api.request import HttpRequest
from serving.errors import ModelbayError
from serving.service import Service

NAME = "grpc.health.v1.Health"

_LIVENESS = "liveness"
_SERVICES = ("", inference.NAME, _LIVENESS)
_WATCH_SECONDS = 0.25


class HealthService:
    """Lives on the event loop. The server is serving while /health/ready says so, and `liveness` always."""

    def __init__(self, service: Service, calls: Calls) -> None:
        self._service = service
        self._calls = calls

    def handlers(self) -> dict[str, Any]:
        return {
            "Check": self._calls.unary("Check", health_pb2.HealthCheckRequest, "open", self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }

    def _status(self, name: str) -> str:
        if name not in _SERVICES:
            return "SERVICE_UNKNOWN"
        return "SERVING" if name == _LIVENESS or self._service.ready else "NOT_SERVING"

    async def _check(self, http: HttpRequest, asked: Message) -> Message:
        if asked.service not in _SERVICES:
            message = f"there is no service {asked.service[:200]!r}; name none, or {_LIVENESS}"
            raise ModelbayError("not_found", message)
        return health_pb2.HealthCheckResponse(status=self._status(asked.service))

    async def _watch(self, _: object, context: CallContext) -> None:
        http = self._calls.begin("Watch", context)
        try:
            name = (await self._calls.receive(http, context, health_pb2.HealthCheckRequest)).service[:200]
        except ModelbayError as error:
            await abort(http, context, error)
        finally:
            http.release()
        sent = None
        while True:
            if (status := self._status(name)) != sent:
                await context.write(health_pb2.HealthCheckResponse(status=status).SerializeToString())
                sent = status
            await asyncio.sleep(_WATCH_SECONDS)
