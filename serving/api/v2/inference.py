"""The Open Inference Protocol's health, metadata and inference routes, for Triton's and KServe's clients."""

from collections.abc import Callable
from typing import Any

from serving.api import health
from serving.api.file_schemas import FILE
from serving.api.predict import read_parameters
from serving.api.request import HttpRequest
from serving.api.response import Response
from serving.api.routing import Routes, View
from serving.api.v2 import metadata, running, tensor_messages
from serving.api.v2.metadata import ModelConfig, ModelMetadata, ServerMetadata
from serving.api.v2.tensor_messages import Infer, Inferred
from serving.management import Management
from serving.service import Service

routes = Routes()


class ServerLive(health.Status):
    live: bool


class ServerReady(health.Status):
    ready: bool


class ModelReady(health.Status):
    name: str
    ready: bool


def _model_route(method: str, path: str, **details: Any) -> Callable[[View], View]:
    """Declare a view at a model's path, with and without a version."""

    def declare(view: View) -> View:
        for version in ("", "/versions/<version>"):
            routes(method, f"/v2/models/<name>{version}{path}", access="predict", **details)(view)
        return view

    return declare


@routes("GET", "/v2", access="predict")
def server_metadata(management: Management) -> ServerMetadata:
    """The server's name and version, and the protocol's extensions that it has."""
    return metadata.of_server()


@routes("GET", "/v2/health/live", access="open")
async def live(service: Service, http: HttpRequest) -> ServerLive:
    """Whether the process is up."""
    return ServerLive("ok", live=True)


@routes("GET", "/v2/health/ready", access="open")
async def ready(service: Service, http: HttpRequest) -> ServerReady:
    """200 once start-up has finished and until the server drains; else 503."""
    await health.ready(service, http)
    return ServerReady("ok", ready=True)


@_model_route("GET", "/ready")
async def model_ready(
    service: Service, http: HttpRequest, name: str, version: str | None = None
) -> ModelReady:
    """200 if the backend can answer."""
    health.check_ready(service.find_backend(name, http.caller, version))
    return ModelReady("ok", name, ready=True)


@_model_route("GET", "")
async def model_metadata(
    service: Service, http: HttpRequest, name: str, version: str | None = None
) -> ModelMetadata:
    """The tensors that a backend takes and gives. A lazy one loads for this."""
    return await metadata.of_model(service, http, name, version)


@_model_route("GET", "/config", described={"gives": {"application/json": ModelConfig}})
async def model_config(
    service: Service, http: HttpRequest, name: str, version: str | None = None
) -> dict[str, Any]:
    """The same, in the words of Triton's configuration. A Triton folder's model gives its own."""
    return await metadata.config_of_model(service, http, name, version)


@_model_route(
    "POST",
    "/infer",
    direct=True,
    described={
        "takes": {"application/json": Infer, "application/octet-stream": FILE},
        "gives": {"application/json": Inferred, "application/octet-stream": FILE},
    },
)
async def infer(service: Service, http: HttpRequest, name: str, version: str | None = None) -> Response:
    """Run the model on tensors."""
    backend = service.find_backend(name, http.caller)
    request, tensors, content = await tensor_messages.read(http, backend)
    parameters = read_parameters(bytes(request.parameters), service.settings.max_json_depth)
    wanted, class_counts = [], {}
    for output in request.outputs or ():
        wanted.append(output.name)
        if output.parameters and output.parameters.classification:
            class_counts[output.name] = output.parameters.classification

    inference = running.Inference(
        tensors, content, tuple(wanted), class_counts, parameters, request.id, version
    )
    result = await running.run(http, backend, inference)
    binary = parameters.get("binary_data_output") is True
    return await tensor_messages.write(request, name, result, http.permit(), binary=binary)
