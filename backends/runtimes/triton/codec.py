"""Turn calls into the requests that a model takes, and its responses into outputs."""

from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from backends.errors import InputError
from backends.execution.failures import log_traceback
from backends.execution.outputs import has_non_finite, to_json
from backends.execution.pipeline import decode_item
from backends.messages import Call, Item, ReplyHead
from backends.plugins.encoded import Encoded
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec
from backends.runtimes.triton.api.errors import ErrorCode, TritonError, TritonModelException
from backends.runtimes.triton.api.inference import (
    SEQUENCE_END,
    SEQUENCE_START,
    InferenceRequest,
    InferenceResponse,
)
from backends.runtimes.triton.api.tensor import Tensor, element_bytes
from backends.tensors import binary
from backends.tensors.conversion import Tensors, as_text
from backends.tensors.grouping import positions_by
from backends.triton_folders.config import Config
from backends.triton_folders.signature import Signature

_ERROR_HEADS = {
    ErrorCode.UNKNOWN: ReplyHead(400, grpc_code="UNKNOWN"),
    ErrorCode.INTERNAL: ReplyHead(500, grpc_code="INTERNAL"),
    ErrorCode.NOT_FOUND: ReplyHead(404, grpc_code="NOT_FOUND"),
    ErrorCode.INVALID_ARG: ReplyHead(400, grpc_code="INVALID_ARGUMENT"),
    ErrorCode.UNAVAILABLE: ReplyHead(503, grpc_code="UNAVAILABLE"),
    ErrorCode.UNSUPPORTED: ReplyHead(501, grpc_code="UNIMPLEMENTED"),
    ErrorCode.ALREADY_EXISTS: ReplyHead(400, grpc_code="ALREADY_EXISTS"),
    ErrorCode.CANCELLED: ReplyHead(400, grpc_code="CANCELLED"),
}


class Codec:
    """What the config says of requests and responses. It never changes, so any thread may use it."""

    def __init__(self, config: Config) -> None:
        self.signature = Signature(config)
        self.is_batching = "dynamic_batching" in config and config["max_batch_size"] > 0
        self._ragged = {entry["name"] for entry in config["input"] if entry["allow_ragged_batch"]}

    def request(self, call: Call, parameters: dict[str, Any]) -> InferenceRequest:
        """Decode a call, and check it against the config."""
        for name in call.outputs or ():
            if name not in self.signature.outputs:
                raise InputError(unknown("output", name, self.signature.outputs))
        envelope = call.item.envelope
        request = InferenceRequest(
            envelope.content.decode(errors="replace") if envelope and envelope.protocol == "v2" else "",
            inputs=self._inputs(call.item),
            requested_output_names=call.outputs or self.signature.outputs,
        )
        if parameters:
            _set_parameters(request, parameters)
        return request

    def _inputs(self, item: Item) -> list[Tensor]:
        arrays = self.signature.checked_inputs(item, decode_item(item))
        tensors = []
        for name, array in arrays.items():
            datatype = self.signature.inputs[name].datatype
            tensors.append(Tensor._of(name, array, datatype) if datatype else Tensor(name, array))
        return tensors

    def batches(self, requests: Sequence[InferenceRequest]) -> list[list[int]]:
        """The positions of the requests that each `execute` gets."""
        if not self.is_batching or len(requests) == 1:
            return [[position] for position in range(len(requests))]
        batches: list[list[int]] = []
        for positions in positions_by(map(self._batch_key, requests)):
            free_rows = -1
            for position in positions:
                inputs = requests[position]._inputs
                rows = len(inputs[0]._data) if inputs else 1
                if rows > free_rows:
                    batches.append([])
                    free_rows = self.signature.max_batch_size
                batches[-1].append(position)
                free_rows -= rows
        return batches

    def _batch_key(self, request: InferenceRequest) -> Hashable:
        """Requests may share a batch if they have the same inputs, in the same shapes."""
        return frozenset(
            (tensor._name, None if tensor._name in self._ragged else tensor._data.shape[1:])
            for tensor in request._inputs
        )

    def encode(self, response: InferenceResponse, call: Call) -> Encoded:
        """Copy a response's data out, in the form that the call asks for. The model may then reuse it."""
        if response._error:
            return failure(response._error)
        if call.outputs is None:
            return self.as_json(response, call)
        declared = [
            TensorSpec(tensor._name, "bfloat16") for tensor in response._tensors if tensor._datatype == "BF16"
        ]
        arrays = self._outputs(response, call)
        tensors, content = binary.pack(arrays, declared)
        non_finite = any(map(has_non_finite, arrays.values()))
        return Encoded(content, tensors, non_finite=non_finite, head=_head(response))

    def as_json(self, response: InferenceResponse, call: Call) -> Encoded:
        """A response's outputs by name, as nested lists."""
        arrays = {name: as_text(name, array) for name, array in self._outputs(response, call).items()}
        content = to_json(arrays)
        return Encoded(content, non_finite=b"null" in content and has_non_finite(arrays))

    def _outputs(self, response: InferenceResponse, call: Call) -> Tensors:
        """The wanted outputs. As on Triton, they keep their datatypes, whatever the config says."""
        declared = self.signature.outputs
        wanted = call.outputs or declared
        return {
            tensor._name: declared[tensor._name].from_model(_array(tensor))
            for tensor in response._tensors
            if tensor._name in wanted
        }


def failure(error: TritonError) -> Encoded:
    return Encoded(error=error.message(), head=_ERROR_HEADS[error.code()])


def raised(error: BaseException, call: Call) -> Encoded | BaseException:
    """The result for an exception from `execute`. The message of Triton's own kind is left as it is."""
    if not isinstance(error, TritonModelException):
        return error
    log_traceback(call.request_id, error)
    return failure(TritonError(str(error)))


def _set_parameters(request: InferenceRequest, parameters: dict[str, Any]) -> None:
    """Triton takes the parameters of a sequence out, and tells the model of them in other ways."""
    request._parameters = rest = {**parameters}
    request._correlation_id = rest.pop("sequence_id", 0)
    if rest.pop("sequence_start", False):
        request._flags |= SEQUENCE_START
    if rest.pop("sequence_end", False):
        request._flags |= SEQUENCE_END


def _head(response: InferenceResponse) -> ReplyHead | None:
    return ReplyHead(parameters=msgspec.json.encode(response._parameters)) if response._parameters else None


def _array(tensor: Tensor) -> NDArray[Any]:
    array = tensor._on_host()
    if tensor._datatype != "BYTES":
        return array
    return np.array([*map(element_bytes, array.flat)], dtype=object).reshape(array.shape)
