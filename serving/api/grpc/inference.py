"""The methods of inference.GRPCInferenceService. Each calls what the /v2 route of its meaning calls."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
from google.protobuf import json_format
from tritonclient.grpc import service_pb2

from serving.api import auditing
from serving.api.grpc import tensor_messages
from serving.api.grpc.call import Call, Message
from serving.api.grpc.methods import Method, UnaryHandler, unary
from serving.api.grpc.streams import InferenceStream
from serving.api.request import HttpRequest
from serving.api.routing import Access
from serving.api.v2 import metadata, repository, running
from serving.concurrency import run_blocking
from serving.errors import ModelbayError
from serving.management import Management
from serving.service import Service
from serving.translation import translate

if TYPE_CHECKING:
    from serving.api.tracing import Tracer

NAME = "inference.GRPCInferenceService"
MODEL_INFER = f"/{NAME}/ModelInfer"
_ACTIONS = {"RepositoryModelLoad": "load", "RepositoryModelUnload": "unload"}


class InferenceService:
    """Lives on the event loop. The repository's methods run in a thread, as their routes do."""

    def __init__(self, service: Service, tracer: "Tracer | None") -> None:
        self._service = service
        self._tracer = tracer

    def methods(self) -> dict[str, Method]:
        """By their paths."""
        unaries: dict[str, tuple[Access, UnaryHandler]] = {
            "ServerLive": ("open", self._server_live),
            "ServerReady": ("open", self._server_ready),
            "ServerMetadata": ("predict", self._server_metadata),
            "ModelReady": ("predict", self._model_ready),
            "ModelMetadata": ("predict", self._model_metadata),
            "ModelConfig": ("predict", self._model_config),
            "ModelInfer": ("predict", self._model_infer),
            "RepositoryIndex": ("read", self._repository_index),
            "RepositoryModelLoad": ("deploy", self._repository_load),
            "RepositoryModelUnload": ("admin", self._repository_unload),
        }
        methods = {
            f"/{NAME}/ModelStreamInfer": Method("predict", self._model_stream_infer, checks_each_message=True)
        }
        for name, (access, handler) in unaries.items():
            kind = getattr(service_pb2, f"{name}Request")
            methods[f"/{NAME}/{name}"] = unary(kind, access, handler, _ACTIONS.get(name))
        return methods

    async def _server_live(self, http: HttpRequest, request: Message) -> Message:
        return service_pb2.ServerLiveResponse(live=True)

    async def _server_ready(self, http: HttpRequest, request: Message) -> Message:
        return service_pb2.ServerReadyResponse(ready=self._service.ready)

    async def _server_metadata(self, http: HttpRequest, request: Message) -> Message:
        server = await run_blocking(metadata.of_server)
        return service_pb2.ServerMetadataResponse(**msgspec.to_builtins(server))

    async def _model_ready(self, http: HttpRequest, request: Message) -> Message:
        """As in Triton, an unknown model is just not ready."""
        try:
            backend = self._service.find_backend(request.name, http.caller, request.version or None)
        except ModelbayError as error:
            if error.code == "forbidden":
                raise
            return service_pb2.ModelReadyResponse(ready=False)
        return service_pb2.ModelReadyResponse(ready=backend.ready)

    async def _model_metadata(self, http: HttpRequest, request: Message) -> Message:
        model = await metadata.of_model(self._service, http, request.name, request.version or None)
        return service_pb2.ModelMetadataResponse(**msgspec.to_builtins(model))

    async def _model_config(self, http: HttpRequest, request: Message) -> Message:
        config = await metadata.config_of_model(self._service, http, request.name, request.version or None)
        response = service_pb2.ModelConfigResponse()
        return json_format.ParseDict(
            {"config": msgspec.to_builtins(config)}, response, ignore_unknown_fields=True
        )

    async def _model_infer(self, http: HttpRequest, request: Message) -> Message:
        backend = self._service.find_backend(request.model_name, http.caller)
        result = await running.run(http, backend, await tensor_messages.read(http, request))
        return tensor_messages.write(request, result)

    async def _model_stream_infer(self, call: Call, http: HttpRequest) -> None:
        await InferenceStream(self._service, call, self._tracer).serve()

    async def _repository_index(self, http: HttpRequest, request: Message) -> Message:
        body = repository.Index(ready=request.ready)
        index = await run_blocking(repository.repository_index, self._management(http), body)
        return service_pb2.RepositoryIndexResponse(models=msgspec.to_builtins(index))

    async def _repository_load(self, http: HttpRequest, request: Message) -> Message:
        body = repository.Load(parameters=dict.fromkeys(request.parameters))
        await self._change(http, repository.repository_load, request.model_name, body)
        return service_pb2.RepositoryModelLoadResponse()

    async def _repository_unload(self, http: HttpRequest, request: Message) -> Message:
        await self._change(http, repository.repository_unload, request.model_name, repository.Load())
        return service_pb2.RepositoryModelUnloadResponse()

    async def _change(
        self,
        http: HttpRequest,
        view: Callable[[Management, str, repository.Load], object],
        name: str,
        body: repository.Load,
    ) -> None:
        """The thread goes on if the client leaves, so the entry in the audit trail waits for it too."""

        async def run() -> None:
            assert http.change
            http.change.describe(backend=name)
            await auditing.begin(http, self._service.audit)
            try:
                await run_blocking(view, self._management(http), name, body)
            except Exception as cause:
                error = translate(cause)
                auditing.failed(http, self._service.audit, error)
                raise error from None
            auditing.end(http)

        await asyncio.shield(run())

    def _management(self, http: HttpRequest) -> Management:
        return Management(self._service, asyncio.get_running_loop(), http.caller, http.change)
