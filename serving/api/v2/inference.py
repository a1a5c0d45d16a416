"""The Open Inference Protocol's health, metadata and inference routes, for Triton's and KServe's clients."""

import importlib.metadata
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from backends.messages import Description
from backends.tensors.datatypes import DATATYPE_OF, INPUT, OUTPUT, triton_config_type
from serving.api import health
from serving.api.file_schemas import FILE
from serving.api.predict import read_parameters
from serving.api.request import HttpRequest
from serving.api.response import Response
from serving.api.routing import Routes, View
from serving.api.v2 import running, tensor_forms, tensor_messages
from serving.api.v2.tensor_messages import Infer, Inferred
from serving.management import Management
from serving.service import Service

routes = Routes()


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


class ServerLive(health.Status):
    live: bool


class ServerReady(health.Status):
    ready: bool


class ModelReady(health.Status):
    name: str
    ready: bool


class TensorMetadata(Struct):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(Struct):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(Struct):
    """Without a Triton config, `max_batch_size` is 0, which tells a client that `dims` are whole shapes."""

    name: str
    platform: str
    max_batch_size: int
    input: list[TensorConfig]
    output: list[TensorConfig]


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
    extensions = [
        "binary_tensor_data",
        "classification",
        "model_configuration",
        "model_repository",
        "parameters",
    ]
    return ServerMetadata("modelbay", importlib.metadata.version("modelbay"), extensions)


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
    backend = service.find_backend(name, http.caller, version)
    http.admit(backend.id)
    model = await backend.learn_description()
    manifest = service.registry.resolve(backend.revision.model).manifest
    return ModelMetadata(name, [manifest.version], manifest.declared.impl, *_tensors(model))


@_model_route("GET", "/config", described={"gives": {"application/json": ModelConfig}})
async def model_config(
    service: Service, http: HttpRequest, name: str, version: str | None = None
) -> dict[str, Any]:
    """The same, in the words of Triton's configuration. A Triton folder's model gives its own."""
    model = await model_metadata(service, http, name, version)
    backend = service.find_backend(name, http.caller)
    if own := (await backend.learn_description()).protocol_hints.config:
        config: dict[str, Any] = msgspec.json.decode(own) | {"name": name}
        is_sealed = service.registry.resolve(backend.revision.model).manifest.sealed
        return config | {"parameters": {}} if is_sealed else config
    inputs, outputs = (
        [TensorConfig(tensor.name, triton_config_type(tensor.datatype), tensor.shape) for tensor in side]
        for side in (model.inputs, model.outputs)
    )
    return msgspec.structs.asdict(ModelConfig(name, model.platform, 0, inputs, outputs))


def _tensors(model: Description) -> list[list[TensorMetadata]]:
    """The inputs and the outputs, as this protocol's clients have to send and read them."""
    if tensor_forms.takes_tokens(model):
        sides = (tensor_forms.TOKEN_INPUTS, tensor_forms.TOKEN_OUTPUTS)
        return [[TensorMetadata(name, *form) for name, form in side.items()] for side in sides]
    # An input that names no type takes any numbers.
    inputs = [_declared(spec, "FP32") for spec in tensor_forms.declared_inputs(model)]
    if not inputs and ("preprocess" in model.hooks or not tensor_forms.gives_own_tensors(model)):
        inputs = [TensorMetadata(INPUT, "BYTES", [-1])]
    if "postprocess" in model.hooks:
        return [inputs, [TensorMetadata(OUTPUT, "BYTES", [-1])]]
    width = model.facts.get("dimensions")
    usual = TensorMetadata(OUTPUT, "FP32", [-1, width]) if width else TensorMetadata(OUTPUT, "BYTES", [-1])
    return [inputs, [*map(_declared, model.outputs)] if tensor_forms.gives_own_tensors(model) else [usual]]


def _declared(spec: dict[str, Any], otherwise: str = "INVALID") -> TensorMetadata:
    shape = (
        [-1] if spec["shape"] is None else [-1 if isinstance(size, str) else size for size in spec["shape"]]
    )
    return TensorMetadata(spec["name"], DATATYPE_OF.get(spec["dtype"], otherwise), shape)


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
