"""ModelInferRequest and ModelInferResponse, from and to what the protocol's two transports share."""

import array
import functools
import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from tritonclient.grpc import service_pb2

from backends.messages import Tensor
from backends.tensors import datatypes
from serving.api.grpc.call import Message
from serving.api.request import HttpRequest
from serving.api.v2.running import Inference, Result
from serving.api.v2.tensors import (
    MAX_AXES,
    MAX_NAME_LENGTH,
    MAX_TENSORS,
    NO_SHARED_MEMORY,
    check_input,
    check_names,
    invalid,
)
from serving.concurrency import compute
from serving.errors import ModelbayError

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_MAX_PARAMETERS = 1024
_MAX_PARAMETER_BYTES = 1 << 20  # As over HTTP.
_HEAD_CACHE_SIZE = 256
_MAX_CACHED_HEAD_BYTES = 2048


async def read(http: HttpRequest, request: Message) -> Inference:
    """Check a request, and take its tensors' bytes out of it."""
    permit, raw = http.permit(), request.raw_input_contents
    if len(raw) > MAX_TENSORS:
        raise _too_many_tensors()
    contents = raw[:] or await compute(
        permit.size, _take_typed_contents, request, http.settings.max_body_size
    )
    content = b"".join(contents)
    permit.charge(len(content))

    id = request.id
    request.ClearField("raw_input_contents")
    request.ClearField("id")
    head, sizes = request.SerializeToString(), tuple(map(len, contents))
    if id:
        request.id = id
    # A client sends the same head again and again, and checking it takes longer than a small model does.
    if len(head) <= _MAX_CACHED_HEAD_BYTES:
        checked = _cached_head(head, sizes)
    else:
        checked = await compute(len(head), _read_head, head, sizes)
    return replace(checked, content=content, id=id or None)


def _read_head(head: bytes, sizes: tuple[int, ...]) -> Inference:
    """A request without its id and its tensors' bytes. Requests may share it, so none may change it."""
    request = service_pb2.ModelInferRequest.FromString(head)
    if max(len(request.inputs), len(request.outputs)) > MAX_TENSORS:
        raise _too_many_tensors()
    if len(sizes) != len(request.inputs):
        counts = f"there are {len(request.inputs)} inputs, and {len(sizes)} raw_input_contents"
        raise invalid(f"{counts}; give one for each")

    tensors = []
    for given, size in zip(request.inputs, sizes, strict=True):
        tensors.append(Tensor(given.name, given.datatype, _checked_shape(given), size))
        if given.contents.ListFields():
            raise invalid(f'input "{given.name}" has contents, and there are raw_input_contents too; use one')
    check_names(tensors)

    class_counts = {}
    for output in request.outputs:
        _check_name(output)
        if count := _parameters(output.parameters).get("classification"):
            if type(count) is not int or count < 0:
                raise invalid(f'output "{output.name}": classification must be a whole number')
            class_counts[output.name] = count
    wanted = tuple(output.name for output in request.outputs)
    parameters = _parameters(request.parameters)
    return Inference(
        tuple(tensors), b"", wanted, class_counts, parameters, None, request.model_version or None
    )


_cached_head = functools.lru_cache(_HEAD_CACHE_SIZE)(_read_head)


def _too_many_tensors() -> ModelbayError:
    return invalid(f"the request has more than {MAX_TENSORS} inputs or outputs")


def _checked_shape(given: Message) -> tuple[int, ...]:
    """Check an input's header, and give its shape."""
    _check_name(given)
    shape = tuple(given.shape[: MAX_AXES + 1])
    if len(shape) > MAX_AXES or min(shape, default=0) < 0:
        raise invalid(f'input "{given.name}" needs a shape of at most {MAX_AXES} sizes, none below 0')
    check_input(given.name, given.datatype, shape)
    return shape


def _check_name(tensor: Message) -> None:
    if len(tensor.name) > MAX_NAME_LENGTH:
        raise invalid(f"a tensor's name is longer than {MAX_NAME_LENGTH} characters")
    if "shared_memory_region" in tensor.parameters:
        raise invalid(NO_SHARED_MEMORY)


def _take_typed_contents(request: Message, max_bytes: int) -> list[bytes]:
    """Each input's raw bytes. `max_bytes` bounds them, as the message may hold them in far fewer."""
    if len(request.inputs) > MAX_TENSORS:
        raise _too_many_tensors()
    contents = []
    for given in request.inputs:
        contents.append(_from_contents(given, math.prod(_checked_shape(given)), max_bytes))
        max_bytes -= len(contents[-1])
        given.ClearField("contents")
    return contents


def _from_contents(given: Message, count: int, max_bytes: int) -> bytes:
    """The raw bytes of an input that has typed contents."""
    name, datatype = given.name, given.datatype
    if datatype not in _CONTENTS:
        raise invalid(f'input "{name}" is {datatype}, which can be sent only in raw_input_contents')
    values = getattr(given.contents, _CONTENTS[datatype])
    if len(values) != count:
        raise invalid(
            f'input "{name}" has shape {list(given.shape)}, which is {count} elements, '
            f"but its {_CONTENTS[datatype]} has {len(values)}"
        )
    if count * (datatypes.width(datatype) or 4) > max_bytes:
        raise ModelbayError("too_large", "the inputs are larger than max_body_size; send less, or raise that")
    if datatype == "BYTES":
        return datatypes.packed(values)
    try:
        return array.array(datatypes.DATATYPES[datatype][1].replace("?", "B"), values).tobytes()
    except OverflowError:
        raise invalid(f'input "{name}" has a number that {datatype} cannot hold') from None


def _parameters(given: Mapping[str, Message]) -> dict[str, Any]:
    if not given:
        return {}
    if (
        len(given) > _MAX_PARAMETERS
        or sum(len(key) + given[key].ByteSize() for key in given) > _MAX_PARAMETER_BYTES
    ):
        message = f"there are more than {_MAX_PARAMETERS} parameters, or 1 MiB of them; put data in an input"
        raise ModelbayError("too_large", message)
    return {key: value for key, parameter in given.items() for _, value in parameter.ListFields()}


def write(request: Message, result: Result) -> Message:
    """Outputs are always raw, as tritonclient reads no others."""
    parts = result.parts or ()
    head = _response_head(request.model_name, result.version, *[tensor for tensor, _ in parts])
    response = service_pb2.ModelInferResponse.FromString(head)
    response.raw_output_contents.extend([bytes(content) for _, content in parts])
    if id := request.id:
        response.id = id
    for key, value in result.parameters.items():
        setattr(response.parameters[key], _PARAMETER_FIELDS[type(value)], value)
    return response


@functools.lru_cache(_HEAD_CACHE_SIZE)
def _response_head(name: str, version: str, *tensors: Tensor) -> bytes:
    response = service_pb2.ModelInferResponse(model_name=name, model_version=version)
    for tensor in tensors:
        response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
    return bytes(response.SerializeToString())
