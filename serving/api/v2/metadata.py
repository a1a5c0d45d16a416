"""What the Open Inference Protocol says of the server and of a model, over HTTP or gRPC."""

import importlib.metadata
from typing import Any

import msgspec
from msgspec import Struct

from backends.messages import Description
from backends.tensors.datatypes import DATATYPE_OF, INPUT, OUTPUT, triton_config_type
from serving.api.request import HttpRequest
from serving.api.v2 import tensor_forms
from serving.service import Service
from storage.records import Manifest

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
)


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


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


def of_server() -> ServerMetadata:
    """This reads the disk."""
    return ServerMetadata("modelbay", importlib.metadata.version("modelbay"), list(_EXTENSIONS))


async def of_model(service: Service, http: HttpRequest, name: str, version: str | None) -> ModelMetadata:
    model, manifest = await _describe(service, http, name, version)
    return ModelMetadata(name, [manifest.version], manifest.declared.impl, *_tensors(model))


async def config_of_model(
    service: Service, http: HttpRequest, name: str, version: str | None
) -> dict[str, Any]:
    """A Triton folder's own config, or else a `ModelConfig`."""
    model, manifest = await _describe(service, http, name, version)
    if own := model.protocol_hints.config:
        config: dict[str, Any] = msgspec.json.decode(own) | {"name": name}
        return config | {"parameters": {}} if manifest.sealed else config
    inputs, outputs = (
        [TensorConfig(tensor.name, triton_config_type(tensor.datatype), tensor.shape) for tensor in side]
        for side in _tensors(model)
    )
    return msgspec.structs.asdict(ModelConfig(name, manifest.declared.impl, 0, inputs, outputs))


async def _describe(
    service: Service, http: HttpRequest, name: str, version: str | None
) -> tuple[Description, Manifest]:
    """A lazy backend loads for this."""
    backend = service.find_backend(name, http.caller, version)
    http.admit(backend.id)
    model = await backend.learn_description()
    return model, service.registry.resolve(backend.revision.model).manifest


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
