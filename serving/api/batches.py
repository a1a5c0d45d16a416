"""The routes behind `modelbay batch`: what a backend takes, and many rows at once behind live traffic."""

from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field

from backends.messages import Item
from serving import json_text, schemas
from serving.api import bodies
from serving.api.manage.backends import BACKEND
from serving.api.predict import read_parameters
from serving.api.request import HttpRequest
from serving.api.response import JsonSplicer, Response
from serving.api.routing import Routes
from serving.concurrency import compute
from serving.errors import Error, ModelbayError
from serving.pool.request import Request
from serving.service import Service

routes = Routes()

_MAX_ROWS = 2000
_ENVELOPE_DEPTH = 2  # What a row's input is nested in, beyond predict's.


class BatchRow(Struct, forbid_unknown_fields=True):
    """What predict takes for one input."""

    input: Raw
    parameters: Raw = field(default_factory=Raw)


class Batch(Struct):
    """Up to 2,000 rows."""

    rows: list[BatchRow]


class _Body(Struct, forbid_unknown_fields=True):
    rows: Raw


class BatchResult(Struct):
    """Has `output` or `error`."""

    output: Any = UNSET
    error: Error | UnsetType = UNSET


class BatchResults(Struct):
    """A result for each row, in order, all from one version."""

    results: list[BatchResult]
    model: schemas.Identity


class Inputs(Struct):
    """If `handler` is true, the bundle's own code reads each input, and `inputs` is empty."""

    inputs: list[dict[str, Any]]
    handler: bool


@routes("GET", f"{BACKEND}/inputs", access="predict")
async def read_inputs(service: Service, http: HttpRequest, id: str) -> Inputs:
    """The columns or tensors that a backend takes by name. A lazy one loads for this."""
    backend = service.backend(id, http.caller)
    http.admit(backend.id)
    model = await backend.learn_description()
    impl = service.registry.resolve(backend.revision.model).manifest.declared.impl
    has_handler = impl == "python" or "preprocess" in model.hooks
    aliases = model.protocol_hints.input_aliases
    inputs = [
        spec | {"alias": aliases[spec["name"]]} if spec["name"] in aliases else spec for spec in model.inputs
    ]
    return Inputs([] if has_handler else inputs, has_handler)


_DESCRIBED = {"takes": {"application/json": Batch}, "gives": {"application/json": BatchResults}}


@routes("POST", f"{BACKEND}/batch", access="predict", described=_DESCRIBED)
async def predict_batch(service: Service, http: HttpRequest, id: str) -> Response:
    """Run rows behind live traffic, with no timeout. Nothing is stored, and a bad row fails alone."""
    backend = service.backend(id, http.caller)
    if http.query_string:
        raise ModelbayError("invalid_input", 'this route takes no query; give each row its "parameters"')
    http.use_batch_limits()
    content = await bodies.read_body(http, backend.id)
    items, parameters = await compute(len(content), _parse, content, http.settings.max_json_depth)
    del content  # The items are copies.
    request = Request(
        http.id,
        items,
        item_parameters=parameters,
        budget=http.admit(backend.id),
        runs=http.runs,
        purpose="job",
        items_fail_alone=True,
        admitted=True,
    )
    answer = await backend.predict_batch(request)

    splicer = JsonSplicer()
    results = [BatchResult(splicer.raw(outcome.output)) for outcome in answer.outcomes]
    for index, error in (answer.errors or {}).items():
        results[index] = BatchResult(error=error.described())
    return splicer.response(BatchResults(results, schemas.Identity.of(answer.version)))


def _parse(content: bytes, max_depth: int) -> tuple[list[Item], list[bytes]]:
    """Each row's input, and its parameters."""
    listed = bytes(json_text.parse_json(content, _Body, max_depth + _ENVELOPE_DEPTH).rows)
    if listed.startswith(b"[") and json_text.longer_than(listed, _MAX_ROWS):
        raise ModelbayError(
            "too_large", f"there are more than {_MAX_ROWS:,} rows; send fewer at once", "rows"
        )
    try:
        rows = msgspec.json.decode(listed, type=list[BatchRow])
    except (msgspec.DecodeError, UnicodeError) as error:
        message = f'"rows" must be a list of {{"input": X, "parameters": {{...}}}}: {error}'
        raise ModelbayError("invalid_input", message, "rows") from None
    if not rows:
        raise ModelbayError("invalid_input", '"rows" must have at least one row', "rows")
    items = [Item(bytes(row.input), is_json=True) for row in rows]
    return items, [msgspec.json.encode(read_parameters(bytes(row.parameters), max_depth)) for row in rows]
