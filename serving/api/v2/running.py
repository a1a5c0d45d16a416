"""Run one request of the Open Inference Protocol, whether it came over HTTP or gRPC."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from backends.errors import InputError
from backends.messages import Envelope, Outcome, Tensor
from backends.tensors import datatypes
from serving.api.predict import new_request
from serving.api.request import HttpRequest
from serving.api.v2 import classification, tensor_forms
from serving.api.v2.tensors import Part, invalid
from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.pool.request import Budget, Piece
from storage.records import Version

# Triton too ignores priority and timeout unless a model is set up for them. The last is MLServer's hint.
_PROTOCOL_PARAMETERS = (
    *("binary_data_output", "triton_enable_empty_final_response"),
    *("priority", "timeout", "content_type"),
)


class Inference(Struct):
    """A request, parsed."""

    tensors: tuple[Tensor, ...]
    content: Any
    """The tensors' bytes, end to end."""
    wanted: tuple[str, ...]
    class_counts: Mapping[str, int]
    """For the outputs that are wanted as their top classes."""
    parameters: Mapping[str, Any]
    id: str | None
    version: str | None


class Result(Struct):
    """One response, ready to be rendered."""

    version: str
    parts: Sequence[Part] | None
    """None marks the end of a decoupled model's responses."""
    parameters: dict[str, Any]
    """Those that a Triton model has set."""


OnResult = Callable[[Result], Awaitable[None]]


async def run(
    http: HttpRequest, backend: Backend, inference: Inference, on_result: OnResult | None = None
) -> Result:
    """Give the response. A decoupled model's go to `on_result` as they come."""
    parameters = inference.parameters
    if parameters:
        parameters = {key: value for key, value in parameters.items() if key not in _PROTOCOL_PARAMETERS}
    request = new_request(http, backend, [], parameters, False, "inputs")
    form_type = tensor_forms.Whole
    if tensor_forms.depends_on_model(inference.tensors):
        form_type = tensor_forms.form_for(await backend.learn_description(), inference.tensors)
    form = form_type(inference.tensors, inference.content, inference.wanted, backend.settings.max_queue)
    try:
        await form.fill(request, parameters)
    except InputError as error:
        raise ModelbayError("invalid_input", str(error)) from None
    if inference.id and form_type is tensor_forms.Whole:
        request.items = [replace(request.items[0], envelope=Envelope("v2", inference.id.encode()))]

    if backend.is_decoupled:
        if not on_result:
            raise _needs_stream(backend)
        request.on_pieces = functools.partial(_pass_on, backend, inference, request.budget, on_result)

    answer = await backend.predict(request, inference.version)
    if backend.hints_of(answer.version).is_decoupled:
        if not request.on_pieces:
            raise _needs_stream(backend)
        return Result(inference.version or answer.version.manifest.version, None, {})
    parts = await form.outputs(answer, request.budget)
    return await _result(backend, inference, answer.version, answer.outcomes[0], parts, request.budget)


async def _pass_on(
    backend: Backend, inference: Inference, budget: Budget, on_result: OnResult, pieces: list[Piece]
) -> None:
    for piece in pieces:
        if backend.hints_of(piece.version).is_decoupled:
            parts = [*datatypes.split(piece.outcome.tensors, piece.outcome.output)]
            await on_result(await _result(backend, inference, piece.version, piece.outcome, parts, budget))


async def _result(
    backend: Backend,
    inference: Inference,
    version: Version,
    outcome: Outcome,
    parts: Sequence[Part],
    budget: Budget,
) -> Result:
    if inference.class_counts:
        size = sum(tensor.size for tensor, _ in parts)
        hints, labels = backend.hints_of(version), version.manifest.declared.labels
        parts = await compute(size, classification.top_classes, parts, inference.class_counts, hints, labels)
        budget.charge(sum(tensor.size for tensor, _ in parts if tensor.name in inference.class_counts))
    parameters = msgspec.json.decode(outcome.head.parameters) if outcome.head else {}
    return Result(inference.version or version.manifest.version, parts, parameters)


def _needs_stream(backend: Backend) -> ModelbayError:
    return invalid(
        f'"{backend.id}" is a decoupled model, which gives any number of responses; use the gRPC stream, or '
        "get them all at once from its /predict"
    )
