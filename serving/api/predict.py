"""The predict route: turn any accepted body into items, and outcomes into the answer."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from backends.messages import Item
from serving import json_text
from serving.api import bodies
from serving.api.file_schemas import FILE, form
from serving.api.manage.backends import BACKEND
from serving.api.request import HttpRequest
from serving.api.response import JsonSplicer, Response, json_response
from serving.api.routing import Routes
from serving.concurrency import LARGE, compute
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.pool.request import Request, too_many_inputs
from serving.predictions import Prediction, prediction_of
from serving.service import Service
from settings.checking import unknown_key

routes = Routes()

_USAGE = 'send {"input": X} or {"inputs": [X, ...]}'
_FIELDS = dict[str, Raw]
_MAX_PARAMETER_BYTES = 1 << 20
_CURL_DEFAULTS = ("", "application/x-www-form-urlencoded")
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_ENVELOPE = re.compile(rb'\s*\{\s*"(inputs?|parameters)"\s*:')


class Predict(Struct):
    """Give `input` or `inputs`."""

    input: Annotated[Any, Meta(description='Text, tensors by name, a handler\'s JSON, or {"b64"}.')] = UNSET
    inputs: Annotated[list[Any], Meta(description="Several, answered in order.")] | UnsetType = UNSET
    parameters: Annotated[dict[str, Any], Meta(description="Options, such as top_k.")] | UnsetType = UNSET


class _JustInput(Struct, forbid_unknown_fields=True):
    input: Raw


_JUST_INPUT = msgspec.json.Decoder(_JustInput)
_GIVES = {"application/json": Prediction}
TAKES = {"application/json": Predict, "multipart/form-data": form("parameters"), "*/*": FILE}


@routes(
    "POST", f"{BACKEND}/predict", access="predict", direct=True, described={"takes": TAKES, "gives": _GIVES}
)
async def predict(service: Service, http: HttpRequest, id: str) -> Response:
    """Run the model. A raw body is one item; query arguments are parameters."""
    backend = service.backend(id, http.caller)
    content = await bodies.read_body(http, backend.id)
    request = _plain_request(http, backend, content)
    if not request:
        request, _ = await parse_request(http, backend, content, Predict)
    del content  # The items are copies.
    answer = await backend.predict(request)
    if answer.size < LARGE:
        return json_response(prediction_of(answer, request.listed, http.started))
    splicer = JsonSplicer()
    return splicer.response(prediction_of(answer, request.listed, http.started, splicer.raw))


def _plain_request(http: HttpRequest, backend: Backend, content: bytes) -> Request | None:
    """A short cut for the usual request, a small `{"input": X}`. Any other, and any fault, gives None."""
    is_plain = http.headers.get(b"content-type") == b"application/json" and not http.query_string
    if not is_plain or len(content) >= LARGE or json_text.deeper_than(content, http.settings.max_json_depth):
        return None
    try:
        item = Item(bytes(_JUST_INPUT.decode(content).input), True)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return new_request(http, backend, [item], {}, False, "input")


async def parse_request(
    http: HttpRequest, backend: Backend, content: bytes, form: type[Predict]
) -> tuple[Request, Raw | None]:
    """The request in any of predict's forms. Also gives the body's `id`, if the form has that key."""
    max_items = backend.settings.max_queue
    parser = _Parser(http.settings.max_json_depth, max_items, form.__struct_fields__)
    media_type = http.media_type
    if media_type == "multipart/form-data":
        parsed = await compute(len(content), parser.multipart, content, http.header(b"content-type"))
    else:
        parsed = await compute(len(content), parser.single, content, media_type)
    items, listed, parameters = parsed
    if len(items) > max_items:
        raise too_many_inputs(max_items)
    if http.query_string:
        query = http.query()
        if "id" in form.__struct_fields__:
            query.pop("id", None)
        parameters = parser.parameters_from(query) | parameters
    return new_request(http, backend, items, parameters, listed, "inputs" if listed else "input"), parser.id


def new_request(
    http: HttpRequest,
    backend: Backend,
    items: list[Item],
    parameters: Mapping[str, Any],
    listed: bool,
    field_name: str,
) -> Request:
    """Admit a request whose body has been read. Every protocol's requests are made here."""
    permit = http.admit(backend.id)
    encoded = msgspec.json.encode(parameters) if parameters else b"{}"
    routing_key = http.header(b"x-routing-key") if b"x-routing-key" in http.headers else None
    return Request(http.id, items, encoded, listed, field_name, permit, routing_key, http.runs)


def read_parameters(content: bytes, max_depth: int) -> dict[str, Any]:
    if content in (b"", b"null"):
        return {}
    if len(content) > _MAX_PARAMETER_BYTES:  # They are parsed here, and sent along with each item.
        raise ModelbayError(
            "too_large", '"parameters" is larger than 1 MiB; put data in the input', "parameters"
        )
    return json_text.parse_json(content, dict[str, Any], max_depth, '"parameters"')


_Parsed = tuple[list[Item], bool, dict[str, Any]]
"""The items, whether they came as a list, and the parameters."""


class _Parser:
    """Parses one body. A large one is parsed in a thread, so this touches nothing else."""

    def __init__(self, max_depth: int, max_items: int, keys: Sequence[str]) -> None:
        self.id: Raw | None = None
        self._keys = keys
        self._max_depth = max_depth
        self._max_items = max_items

    def single(self, content: bytes, media_type: str) -> _Parsed:
        """A JSON envelope, or else one raw item."""
        if not content:
            raise ModelbayError("invalid_input", f"the body is empty; {_USAGE}")
        if not _is_json(content, media_type):
            return [Item(content, is_json=False)], False, {}
        try:
            fields = json_text.parse_json(content, _FIELDS, self._max_depth)
        except ModelbayError as error:
            hint = ", or give a raw body its Content-Type" if media_type in _CURL_DEFAULTS else ""
            raise ModelbayError(error.code, f"{error}; {_USAGE}{hint}") from None
        if unknown := [key for key in fields if key not in self._keys]:
            raise ModelbayError("invalid_input", f"{unknown_key(unknown[0][:200], self._keys)} ({_USAGE})")
        if "id" in fields:
            self.id = fields["id"].copy()
        if ("input" in fields) == ("inputs" in fields):
            raise ModelbayError("invalid_input", f'give either "input" or "inputs": {_USAGE}', "input")
        parameters = read_parameters(bytes(fields.get("parameters", b"")), self._max_depth)
        if "input" in fields:
            return [Item(bytes(fields["input"]), is_json=True)], False, parameters
        listed = bytes(fields["inputs"])
        is_list = listed.startswith(b"[")
        if is_list and json_text.longer_than(listed, self._max_items):
            raise too_many_inputs(self._max_items)
        values = msgspec.json.decode(listed, type=list[Raw]) if is_list else []
        if not values:
            raise ModelbayError("invalid_input", '"inputs" must be a list of at least one item', "inputs")
        return [Item(bytes(value), is_json=True) for value in values], True, parameters

    def multipart(self, content: bytes, content_type: str) -> _Parsed:
        """Each file is an item. Other fields are parameters, unless they are called input or inputs."""
        fields, files = bodies.parse_multipart(io.BytesIO(content), content_type, io.BytesIO, len(content))
        texts = [text for key in ("input", "inputs") for text in fields.poplist(key)]
        if "id" in self._keys and "id" in fields:
            self.id = Raw(msgspec.json.encode(fields.pop("id")))
        given = (
            files.pop("parameters").read() if "parameters" in files else fields.pop("parameters", "").encode()
        )
        items = [Item(file.read(), is_json=False) for _, file in files.items(multi=True)]
        if items and texts:
            raise ModelbayError("invalid_input", "send files or text as the inputs, not both")
        items = items or [Item(msgspec.json.encode(text), is_json=True) for text in texts]
        if not items:
            raise ModelbayError(
                "invalid_input", "the multipart body has no file; with curl, use -F file=@NAME"
            )
        return (
            items,
            len(items) > 1 or "inputs" in files,
            self.parameters_from(fields) | read_parameters(given, self._max_depth),
        )

    def parameters_from(self, given: Mapping[str, str]) -> dict[str, Any]:
        """Parameters from a query or a form: JSON where they read as JSON, else text."""
        parameters: dict[str, Any] = {}
        for key, text in given.items():
            if key == "parameters":
                parameters |= read_parameters(text.encode(), self._max_depth)
                continue
            try:
                parameters[key] = json_text.parse_json(text.encode(), Any, self._max_depth)
            except ModelbayError:
                parameters[key] = text
        return parameters


def _is_json(content: bytes, media_type: str) -> bool:
    if media_type.endswith(("/json", "+json")):
        return True
    start = json_text.as_utf8(content)[:1024]
    if media_type in _CURL_DEFAULTS:
        return start.lstrip().startswith(b"{") or not _BINARY.search(start)
    return media_type == "text/plain" and bool(_ENVELOPE.match(start))  # What fetch() sends by default.
