"""The predict route: turn any accepted body into items, and outcomes into the answer."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from backends.messages import Item
from serving.api import bodies, exchange, json_text
from serving.api.manage.backends import BACKEND
from serving.api.openapi import FILE, form
from serving.api.routing import Routes
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.pool.request import Request, too_many_inputs
from serving.predictions import Prediction, prediction_of
from serving.service import Service
from settings.checking import unknown_key

routes = Routes()

_USAGE = 'send {"input": X} or {"inputs": [X, ...]}'
_FIELDS = dict[str, Raw]
_MOST_PARAMETER_BYTES = 1 << 20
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
TAKES = {"application/json": Predict, "multipart/form-data": form("parameters"), "*/*": FILE}


@routes(
    "POST", f"{BACKEND}/predict", access="predict", holds_thread=True, direct=True, described={"takes": TAKES}
)
def predict(service: Service, id: str) -> Prediction:
    """Run the model. A raw body is one item; query arguments are parameters."""
    backend = service.backend(id)
    request, _ = read_request(service, backend, Predict)
    return prediction_of(backend.predict(request), request.listed, exchange.current().started)


def read_request(service: Service, backend: Backend, form: type[Predict]) -> tuple[Request, dict[str, Raw]]:
    """Also gives a JSON body's fields."""
    settings, current, most_items = service.settings, exchange.current(), backend.settings.max_queue
    reader = _Reader(settings.max_json_depth, most_items, form.__struct_fields__)
    media_type = current.media_type
    if media_type == "multipart/form-data":
        parts = bodies.message(settings).parts(io.BytesIO, settings.max_body_size)
        items, listed, parameters = reader.multipart(*parts)
    else:
        items, listed, parameters = reader.whole(bodies.whole(settings), media_type)
    if len(items) > most_items:
        raise too_many_inputs(most_items)
    if query := current.query:
        if "id" in form.__struct_fields__:
            query.pop("id", None)
        parameters = reader.texts(query) | parameters
    return new_request(items, parameters, listed, "inputs" if listed else "input"), reader.fields


def new_request(items: list[Item], parameters: Mapping[str, Any], listed: bool, place: str) -> Request:
    current = exchange.current()
    key = current.environ.get("HTTP_X_ROUTING_KEY")
    return Request(current.id, items, msgspec.json.encode(parameters), listed, place, routing_key=key)


def read_parameters(content: bytes, most_depth: int) -> dict[str, Any]:
    if content in (b"", b"null"):
        return {}
    if len(content) > _MOST_PARAMETER_BYTES:  # They are parsed here, and sent along with each item.
        raise ModelbayError(
            "too_large", '"parameters" is larger than 1 MiB; put data in the input', "parameters"
        )
    return json_text.parse_json(content, dict[str, Any], most_depth, '"parameters"')


_Parsed = tuple[list[Item], bool, dict[str, Any]]
"""The items, whether they came as a list, and the parameters."""


class _Reader:
    def __init__(self, most_depth: int, most_items: int, keys: Sequence[str]) -> None:
        self.fields: dict[str, Raw] = {}
        self._keys = keys
        self._depth = most_depth
        self._most_items = most_items

    def whole(self, content: bytes, media_type: str) -> _Parsed:
        if media_type == "application/json" and not json_text.deeper_than(content, self._depth):
            try:  # The usual request. Any other, and any fault, takes the long way.
                return [Item(bytes(_JUST_INPUT.decode(content).input), True)], False, {}
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                pass
        if not content:
            raise ModelbayError("invalid_input", f"the body is empty; {_USAGE}")
        if not _is_json(content, media_type):
            return [Item(content, is_json=False)], False, {}
        try:
            self.fields = fields = json_text.parse_json(content, _FIELDS, self._depth)
        except ModelbayError as error:
            raw = ", or give a raw body its Content-Type" * (media_type in _CURL_DEFAULTS)
            raise ModelbayError(error.code, f"{error}; {_USAGE}{raw}") from None
        for key in fields.keys() - self._keys:
            raise ModelbayError("invalid_input", f"{unknown_key(key[:200], self._keys)} ({_USAGE})")
        if ("input" in fields) == ("inputs" in fields):
            raise ModelbayError("invalid_input", f'give either "input" or "inputs": {_USAGE}', "input")
        parameters = read_parameters(bytes(fields.get("parameters", b"")), self._depth)
        if "input" in fields:
            return [Item(bytes(fields["input"]), is_json=True)], False, parameters
        listed = bytes(fields["inputs"])
        is_list = listed.startswith(b"[")
        if is_list and json_text.longer_than(listed, self._most_items):
            raise too_many_inputs(self._most_items)
        values = msgspec.json.decode(listed, type=list[Raw]) if is_list else []
        if not values:
            raise ModelbayError("invalid_input", '"inputs" must be a list of at least one item', "inputs")
        return [Item(bytes(value), is_json=True) for value in values], True, parameters

    def multipart(self, fields: Any, files: Any) -> _Parsed:
        """Each file is an item. Other fields are parameters, unless they are called input or inputs."""
        texts = [text for key in ("input", "inputs") for text in fields.poplist(key)]
        if "id" in self._keys and "id" in fields:
            self.fields["id"] = Raw(msgspec.json.encode(fields.pop("id")))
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
            self.texts(fields) | read_parameters(given, self._depth),
        )

    def texts(self, given: Mapping[str, str]) -> dict[str, Any]:
        """Parameters from a query or a form: JSON where they read as JSON, else text."""
        parameters: dict[str, Any] = {}
        for key, text in given.items():
            if key == "parameters":
                parameters |= read_parameters(text.encode(), self._depth)
                continue
            try:
                parameters[key] = json_text.parse_json(text.encode(), Any, self._depth)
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
