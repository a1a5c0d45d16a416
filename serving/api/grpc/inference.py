"""The methods of inference.GRPCInferenceService. Each calls what the /v2 route of its meaning calls."""

import asyncio

import msgspec
from google.protobuf import json_format
from tritonclient.grpc import service_pb2

from serving.api.grpc import tensor_messages
from serving.api.grpc.call import Call, Message
from serving.api.grpc.methods import Method, UnaryHandler, unary
from serving.api.grpc.streams import InferenceStream
from serving.api.request import HttpRequest
from serving.api.routing import Access
from serving.api.v2 import inference, repository, running
from serving.concurrency import run_blocking
from serving.errors import ModelbayError
from serving.management import Management
from serving.service import Service

NAME = "inference.GRPCInferenceService"


class InferenceService:
    """Lives on the event loop. The repository's methods run in a thread, as their routes do."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._management = Management(service, asyncio.get_running_loop())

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
            "RepositoryIndex": ("admin", self._repository_index),
            "RepositoryModelLoad": ("admin", self._repository_load),
            "RepositoryModelUnload": ("admin", self._repository_unload),
        }
        methods = {f"/{NAME}/ModelStreamInfer": Method("predict", self._model_stream_infer)}
        for name, (access, handler) in unaries.items():
            kind = getattr(service_pb2, f"{name}Request")
            is_change = name in ("RepositoryModelLoad", "RepositoryModelUnload")
            methods[f"/{NAME}/{name}"] = unary(kind, access, handler, is_change=is_change)
        return methods

    async def _server_live(self, http: HttpRequest, request: Message) -> Message:
        return service_pb2.ServerLiveResponse(live=True)

    async def _server_ready(self, http: HttpRequest, request: Message) -> Message:
        return service_pb2.ServerReadyResponse(ready=self._service.ready)

    async def _server_metadata(self, http: HttpRequest, request: Message) -> Message:
        metadata = await run_blocking(inference.server_metadata, self._management)
        return service_pb2.ServerMetadataResponse(**msgspec.to_builtins(metadata))

    async def _model_ready(self, http: HttpRequest, request: Message) -> Message:
        """As in Triton, an unknown model is just not ready."""
        try:
            await inference.model_ready(self._service, http, request.name, request.version or None)
        except ModelbayError:
            return service_pb2.ModelReadyResponse(ready=False)
        return service_pb2.ModelReadyResponse(ready=True)

    async def _model_metadata(self, http: HttpRequest, request: Message) -> Message:
        metadata = await inference.model_metadata(self._service, http, request.name, request.version or None)
        return service_pb2.ModelMetadataResponse(**msgspec.to_builtins(metadata))

    async def _model_config(self, http: HttpRequest, request: Message) -> Message:
        config = await inference.model_config(self._service, http, request.name, request.version or None)
        response = service_pb2.ModelConfigResponse()
        return json_format.ParseDict(
            {"config": msgspec.to_builtins(config)}, response, ignore_unknown_fields=True
        )

    async def _model_infer(self, http: HttpRequest, request: Message) -> Message:
        backend = self._service.find_backend(request.model_name)
        result = await running.run(http, backend, await tensor_messages.read(http, request))
        return tensor_messages.write(request, result)

    async def _model_stream_infer(self, call: Call, http: HttpRequest) -> None:
        await InferenceStream(self._service, call).serve()

    async def _repository_index(self, http: HttpRequest, request: Message) -> Message:
        body = repository.Index(ready=request.ready)
        index = await run_blocking(repository.repository_index, self._management, body)
        return service_pb2.RepositoryIndexResponse(models=msgspec.to_builtins(index))

    async def _repository_load(self, http: HttpRequest, request: Message) -> Message:
        body = repository.Load(parameters=dict.fromkeys(request.parameters))
        await run_blocking(repository.repository_load, self._management, request.model_name, body)
        return service_pb2.RepositoryModelLoadResponse()

    async def _repository_unload(self, http: HttpRequest, request: Message) -> Message:
        await run_blocking(
            repository.repository_unload, self._management, request.model_name, repository.Load()
        )
        return service_pb2.RepositoryModelUnloadResponse()
