"""ModelInferRequest and ModelInferResponse, from and to what the protocol's two transports share."""

import array
import math
from collections.abc import Mapping
from typing import Any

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


async def read(http: HttpRequest, asked: Message) -> Inference:
    """Check a request, and copy its tensors' bytes end to end."""
    parsed = await compute(http.permit().size, _read, asked, http.settings.max_body_size)
    http.permit().charge(len(parsed.content))
    return parsed


def _read(asked: Message, max_bytes: int) -> Inference:
    """`max_bytes` bounds the tensors, which typed contents may hold in fewer bytes."""
    inputs, outputs, raw = asked.inputs, asked.outputs, asked.raw_input_contents
    if max(len(inputs), len(outputs), len(raw)) > MAX_TENSORS:
        raise invalid(f"the request has more than {MAX_TENSORS} inputs or outputs")
    if raw and len(raw) != len(inputs):
        raise invalid(f"there are {len(inputs)} inputs, and {len(raw)} raw_input_contents; give one for each")

    tensors, contents = [], []
    for position, given in enumerate(inputs):
        name, datatype, shape = _checked_name(given), given.datatype, tuple(given.shape[: MAX_AXES + 1])
        if len(shape) > MAX_AXES or min(shape, default=0) < 0:
            raise invalid(f'input "{name}" needs a shape of at most {MAX_AXES} sizes, none below 0')
        check_input(name, datatype, shape)
        if raw and given.HasField("contents") and given.contents.ListFields():
            raise invalid(f'input "{name}" has contents, and the request has raw_input_contents; use one')
        content = raw[position] if raw else _from_contents(given, math.prod(shape), max_bytes)
        max_bytes -= len(content)
        tensors.append(Tensor(name, datatype, shape, len(content)))
        contents.append(content)
    check_names(tensors)

    wanted, class_counts = [], {}
    for output in outputs:
        wanted.append(_checked_name(output))
        if count := _parameters(output.parameters).get("classification"):
            if type(count) is not int or count < 0:
                raise invalid(f'output "{output.name}": classification must be a whole number')
            class_counts[output.name] = count
    return Inference(
        tuple(tensors),
        b"".join(contents),
        tuple(wanted),
        class_counts,
        _parameters(asked.parameters),
        asked.id or None,
        asked.model_version or None,
    )


def _checked_name(tensor: Message) -> str:
    name: str = tensor.name
    if len(name) > MAX_NAME_LENGTH:
        raise invalid(f"a tensor's name is longer than {MAX_NAME_LENGTH} characters")
    if "shared_memory_region" in tensor.parameters:
        raise invalid(NO_SHARED_MEMORY)
    return name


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


def write(asked: Message, result: Result) -> Message:
    """Outputs are always raw, as tritonclient reads no others."""
    response = service_pb2.ModelInferResponse(
        model_name=asked.model_name, model_version=result.version, id=asked.id
    )
    for tensor, content in result.parts or ():
        response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        response.raw_output_contents.append(bytes(content))
    for key, value in result.parameters.items():
        setattr(response.parameters[key], _PARAMETER_FIELDS[type(value)], value)
    return response
