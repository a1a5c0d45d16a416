"""The module that Triton's Python models import."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from backends.runtimes.triton.api import inference as _inference
from backends.runtimes.triton.api.errors import TritonError as TritonError
from backends.runtimes.triton.api.errors import TritonModelException as TritonModelException
from backends.runtimes.triton.api.inference import InferenceRequest as InferenceRequest
from backends.runtimes.triton.api.inference import InferenceResponse as InferenceResponse
from backends.runtimes.triton.api.logger import Logger as Logger
from backends.runtimes.triton.api.metrics import MetricFamily as MetricFamily
from backends.runtimes.triton.api.model_config import ModelConfig as ModelConfig
from backends.runtimes.triton.api.tensor import TYPE_NUMBERS as _TYPE_NUMBERS
from backends.runtimes.triton.api.tensor import Tensor as Tensor
from backends.runtimes.triton.api.tensor import element_bytes as _element_bytes
from backends.runtimes.triton.bls import refusal as _refusal
from backends.tensors import datatypes as _datatypes
from backends.triton_folders.config import Config as _Config
from backends.triton_folders.config import is_decoupled as _is_decoupled

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = _inference.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = _inference.SEQUENCE_END
TRITONSERVER_RESPONSE_COMPLETE_FINAL = _inference.RESPONSE_COMPLETE_FINAL
TRITONSERVER_REQUEST_RELEASE_ALL = _inference.RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = _inference.RELEASE_RESCHEDULE
TRITONSERVER_MEMORY_GPU = 0
TRITONSERVER_MEMORY_CPU = 1

_NUMPY_TYPES: dict[str, type] = {
    datatype: np.dtype(object if datatype == "BYTES" else dtype).type
    for datatype, (dtype, _) in _datatypes.DATATYPES.items()
    if datatype != "BF16"
}
TRITON_STRING_TO_NUMPY = {
    _datatypes.triton_config_type(datatype): kind for datatype, kind in _NUMPY_TYPES.items()
} | {"TYPE_BOOL": bool}

_MODEL_DIR_VARIABLE = "TRITON_MODEL_DIR"
"""In the environment, which the model's own processes inherit."""


class PreferredMemory(NamedTuple):
    preferred_memory_type: int
    preferred_device_id: int = 0


def get_model_dir() -> str:
    """The version's folder."""
    return os.environ[_MODEL_DIR_VARIABLE]


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(inference_response.output_tensors(), name)


def _tensor_named(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None


def get_input_config_by_name(model_config: _Config, name: str) -> _Config | None:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: _Config, name: str) -> _Config | None:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: _Config) -> bool:
    return _is_decoupled(model_config)


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return next((kind for name, kind in _NUMPY_TYPES.items() if _TYPE_NUMBERS[name] == data_type), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    kinds = (*_NUMPY_TYPES.items(), ("BYTES", np.bytes_))
    return next((_TYPE_NUMBERS[name] for name, kind in kinds if data_type == kind), None)


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes | None:
    """Each element as a 4-byte length and its bytes. None for an array of numbers."""
    if input_tensor.dtype.kind not in "OS":
        return None
    return _datatypes.packed([*map(_element_bytes, input_tensor.flat)])


def deserialize_bytes_tensor(encoded_tensor: bytes) -> NDArray[Any]:
    elements = []
    rest = memoryview(encoded_tensor)
    while rest:
        end = 4 + int.from_bytes(rest[:4], "little")
        elements.append(bytes(rest[4:end]))
        rest = rest[end:]
    return np.array(elements, dtype=object)


def load_model(model_name: str, config: str = "", files: object = None) -> NoReturn:
    raise TritonModelException(_refusal("load_model", model_name))


def unload_model(model_name: str, unload_dependents: bool = False) -> NoReturn:
    raise TritonModelException(_refusal("unload_model", model_name))


def is_model_ready(model_name: str, model_version: str = "") -> NoReturn:
    raise TritonModelException(_refusal("is_model_ready", model_name))
