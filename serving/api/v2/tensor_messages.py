"""The bodies of the Open Inference Protocol: JSON, and after it the bytes of the binary tensors."""

import asyncio
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from backends.messages import Tensor
from backends.tensors import datatypes
from serving import json_text
from serving.api import bodies
from serving.api.request import HttpRequest
from serving.api.response import JSON_TYPE, JsonSplicer, Response
from serving.api.v2.running import Result
from serving.api.v2.tensors import (
    MAX_AXES,
    MAX_NAME_LENGTH,
    MAX_TENSORS,
    NO_SHARED_MEMORY,
    check_input,
    check_names,
    invalid,
)
from serving.concurrency import LARGE, compute
from serving.lifecycle.backend import Backend
from serving.pool.request import Budget
from serving.worker.chunks import Buffer, Chunks

_LENGTH = "Inference-Header-Content-Length"
_LENGTH_KEY = _LENGTH.lower().encode()
_MAX_PLAIN_BYTES = 256
_SLICE = 1 << 16
_Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class InputParameters(Struct):
    """The protocol leaves a tensor's parameters open, so a client's own are ignored."""

    binary_data_size: _Count | None = None
    content_type: str | None = None
    """A hint that MLServer's clients add. The datatype says enough."""
    shared_memory_region: str | None = None
    """Refused."""

    def __post_init__(self) -> None:
        _refuse_shared_memory(self.shared_memory_region)


class InferInput(Struct, forbid_unknown_fields=True):
    """Has `data`, or else `parameters.binary_data_size`."""

    name: _Name
    shape: Annotated[tuple[_Count, ...], Meta(max_length=MAX_AXES)]
    datatype: str
    data: Raw = msgspec.field(default_factory=Raw)
    parameters: InputParameters | None = None

    def __post_init__(self) -> None:
        if len(self.data) == 4 and bytes(self.data) == b"null":  # KServe's client, for an empty tensor.
            self.data = Raw()


class OutputParameters(Struct):
    binary_data: bool | None = None
    content_type: str | None = None
    shared_memory_region: str | None = None
    """Refused."""
    classification: _Count | None = None
    """Give this many top classes, as `score:index:label`, in place of the scores."""

    def __post_init__(self) -> None:
        _refuse_shared_memory(self.shared_memory_region)


def _refuse_shared_memory(region: str | None) -> None:
    if region:
        raise ValueError(NO_SHARED_MEMORY)


class WantedOutput(Struct, forbid_unknown_fields=True):
    name: _Name
    parameters: OutputParameters | None = None


class Infer(Struct, forbid_unknown_fields=True):
    inputs: Annotated[list[InferInput], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[WantedOutput], Meta(max_length=MAX_TENSORS)] | None = None
    id: str | None = None
    parameters: Raw = msgspec.field(default_factory=Raw)
    """An object. For the model, apart from the protocol's own."""
    model_name: str | None = None
    """KServe's client sends it. As in KServe, the path decides."""


class InferOutput(Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = UNSET
    parameters: dict[str, int] | UnsetType = UNSET


class Inferred(Struct):
    model_name: str
    model_version: str
    outputs: list[InferOutput]
    id: str | UnsetType = UNSET
    parameters: dict[str, Any] | UnsetType = UNSET


async def read(http: HttpRequest, backend: Backend) -> tuple[Infer, tuple[Tensor, ...], Any]:
    """The request, its tensors, and their bytes end to end. Binary ones stay where they are in the body."""
    body = await bodies.read_chunks(http, backend.id, backend.lease_for_body)
    given = http.headers.get(_LENGTH_KEY)
    if given is None:
        json_length = len(body)
    elif not (given.isdigit() and len(given) < 20 and (json_length := int(given)) <= len(body)):
        raise invalid(f"{_LENGTH} is {given[:50].decode('latin-1')!r}, and the body has {len(body)} bytes")
    return await compute(json_length, _parse, body, json_length, http.settings.max_json_depth)


def _parse(body: Chunks, json_length: int, max_depth: int) -> tuple[Infer, tuple[Tensor, ...], Any]:
    json, binary = body.split(json_length)
    request = json_text.parse_json(json, Infer, max_depth)
    tensors = tuple(map(_tensor, request.inputs))
    check_names(tensors)
    promised = sum(tensor.size for tensor in tensors if not tensor.is_json)
    if promised != len(binary):
        problem = f"binary_data_size adds up to {promised} bytes, and {len(binary)} follow the JSON"
        raise invalid(f"{problem}, whose length goes in {_LENGTH}")
    # The view keeps the JSON alive too, so only where that is small.
    if json_length < _SLICE and not any(tensor.is_json for tensor in tensors):
        return request, tensors, binary if len(binary) >= LARGE else bytes(binary)
    binary_tensors = [tensor for tensor in tensors if not tensor.is_json]
    sent = (part for _, part in datatypes.split(binary_tensors, bytes(binary)))
    return request, tensors, b"".join(given.data or next(sent) for given in request.inputs)


def _tensor(given: InferInput) -> Tensor:
    check_input(given.name, given.datatype, given.shape)
    size = given.parameters.binary_data_size if given.parameters else None
    if (size is None) != bool(given.data):
        raise invalid(f'input "{given.name}" needs either data or parameters.binary_data_size')
    return Tensor(given.name, given.datatype, given.shape, size or len(given.data), is_json=size is None)


async def write(request: Infer, name: str, result: Result, budget: Budget, *, binary: bool) -> Response:
    """`binary` is the default, for outputs that do not say. Their JSON is charged to the budget."""
    chosen = {
        output.name: output.parameters.binary_data for output in request.outputs or () if output.parameters
    }
    splicer = JsonSplicer()
    outputs, tail = [], []
    for tensor, content in result.parts or ():
        output = InferOutput(tensor.name, tensor.datatype, tensor.shape)
        if binary if chosen.get(tensor.name) is None else chosen[tensor.name]:
            output.parameters = {"binary_data_size": tensor.size}
            tail.append(content)
        elif tensor.datatype == "BYTES":
            budget.charge(tensor.size)
            output.data = splicer.raw(await compute(tensor.size, _texts_as_json, tensor, content))
        elif tensor.size <= _MAX_PLAIN_BYTES:
            output.data = datatypes.read(tensor, content)
        else:
            output.data = splicer.raw_parts(await _numbers_as_json(tensor, content, budget))
        outputs.append(output)

    id = UNSET if request.id is None else request.id
    head = splicer.encode(Inferred(name, result.version, outputs, id, result.parameters or UNSET))
    if not tail:
        return Response(200, [JSON_TYPE], head)
    headers = [
        (b"content-type", b"application/octet-stream"),
        (_LENGTH.encode(), b"%d" % sum(map(len, head))),
    ]
    return Response(200, headers, [*head, *tail])


def _texts_as_json(tensor: Tensor, content: Any) -> bytes:
    try:
        return msgspec.json.encode([text.decode() for text in datatypes.read(tensor, content)])
    except UnicodeError:
        raise invalid(f'output "{tensor.name}" is not UTF-8 text; ask for it with binary_data') from None


async def _numbers_as_json(tensor: Tensor, content: Any, budget: Budget) -> list[Buffer]:
    """A flat JSON list, in parts. It is made a slice at a time, so that other requests get their turn."""
    width = datatypes.width(tensor.datatype)
    parts: list[Buffer] = [b"["]
    for start in range(0, tensor.size, _SLICE):
        if start:
            parts.append(b",")
            await asyncio.sleep(0)
        numbers = content[start : start + _SLICE]
        flat = Tensor(tensor.name, tensor.datatype, (len(numbers) // width,), len(numbers))
        parts.append(msgspec.json.encode(datatypes.read(flat, numbers))[1:-1])
        budget.charge(len(parts[-1]))
    return [*parts, b"]"]
