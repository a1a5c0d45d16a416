"""Turn an item into the data and the headers that TorchServe gives a handler."""

import json
from typing import Any

from ts.context import RequestProcessor

from backends.errors import InputError
from backends.execution.pipeline import decode_item
from backends.messages import Item
from backends.runtimes.torchserve.protocol import HttpDetails

_JSON_TYPE = "application/json"


class _Headers(dict[str, Any]):
    """One request's headers, owned by its handler. A lookup that fails is tried again in any case.

    The server does not keep a name as its client spelt it, and that spelling is what handlers ask for.
    """

    def _stored_name(self, name: Any) -> Any:
        if super().__contains__(name) or not isinstance(name, str):
            return name
        return next((stored for stored in self if stored.lower() == name.lower()), name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._stored_name(name))

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._stored_name(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._stored_name(name), default)


class _Processor(RequestProcessor):  # type: ignore[misc]
    """One request's headers and status, owned by its handler.

    A frame gives the length of the phrase and of the content type in characters, so both are kept to ASCII.
    """

    def report_status(self, code: int, reason_phrase: str | None = None) -> None:
        super().report_status(code, reason_phrase and _ascii(reason_phrase))

    def add_response_property(self, key: str, value: str) -> None:
        super().add_response_property(key, _ascii(value) if key == "content-type" else str(value))


def _ascii(value: object) -> str:
    return str(value).encode("ascii", "replace").decode()


def from_predictions(item: Item, details: HttpDetails) -> tuple[dict[str, Any], RequestProcessor]:
    """For a request on /predictions. The data is the handler's own copy."""
    data: dict[str, Any] = {}
    headers = _Headers()
    for field in details.fields:
        content = item.content if field.content is None else field.content
        data[field.name] = _decoded(bytearray(content), field.content_type)
        headers[field.name] = {"content-type": field.content_type}
    for name, value in details.headers.items():
        if name not in ("explain", "url_path"):
            headers[name if "_" in name else name.title()] = value
    headers.update(explain="False", url_path=details.url_path)
    return data, _Processor(headers)


def from_other_route(item: Item) -> tuple[dict[str, Any], RequestProcessor]:
    """The item is the request's `body`."""
    if item.tensors:
        raise InputError('this model takes one BYTES tensor, called "input"')
    body = decode_item(item)
    content_type = _JSON_TYPE
    if isinstance(body, bytes | bytearray | memoryview):
        body = bytearray(body)
        content_type = "application/octet-stream"
    headers = _Headers({"body": {"content-type": content_type}, "Content-Type": content_type})
    headers.update(explain="False", url_path="")
    return {"body": body}, _Processor(headers)


def _decoded(content: bytearray, content_type: str) -> Any:
    """As in TorchServe, what is not valid for its type stays bytes."""
    try:
        if content_type == _JSON_TYPE:
            return json.loads(content.decode())
        return content.decode() if content_type.startswith("text") else content
    except (ValueError, RecursionError):
        return content
