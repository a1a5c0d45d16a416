"""Turn the body of a request on /predictions into an item that any runtime can take.

What only a TorchServe handler needs goes into the envelope, so a request can be replayed on any version.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import msgspec
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from backends.messages import Item
from backends.runtimes.torchserve.protocol import Field, HttpDetails
from serving import json_text
from serving.errors import ModelbayError

_MAX_FIELDS = 10_000
_FORM_TYPE = "application/x-www-form-urlencoded"
_FORM_START = re.compile(rb"[\w%][\w%+.*~&\[\]-]*=")
_JSON_START = re.compile(rb"\s*[{\[]")
# Tokens are not for a model's code, and the body has been decompressed.
_WITHHELD_HEADERS = (b"authorization", b"proxy-authorization", b"content-encoding")


class _Part(NamedTuple):
    name: str
    content_type: str
    content: bytes
    is_plain_field: bool = False
    """Whether it is a form's value, rather than a file or a whole body."""


def item_of(body: bytes, headers: dict[bytes, bytes], url_path: str, max_depth: int) -> Item:
    """A large body is parsed in a thread, so this touches nothing else."""
    content_type = headers.get(b"content-type", b"").decode("latin-1")
    media_type = _without_parameters(content_type)
    if media_type.lower() == "multipart/form-data":
        parts = _by_name(_multipart_parts(body, content_type))
    elif media_type.lower() == _FORM_TYPE:
        parts = _by_name(_form_parts(body))
    else:
        parts = {"body": _Part("body", media_type, body)}

    if media_type.lower() == _FORM_TYPE and not _FORM_START.match(body):
        # It is no form: `curl -d` only calls it one.
        item = _as_json(body, max_depth) or _value_of(_Part("", "", body, is_plain_field=True), max_depth)
    elif not media_type and _JSON_START.match(json_text.as_utf8(body)):  # `curl -T input.json`
        item = _as_json(body, max_depth) or Item(body, is_json=False)
    elif main := _main_part(parts):
        item = _value_of(main, max_depth)
    else:
        values = {name: _as_member(_value_of(part, max_depth)) for name, part in parts.items()}
        item = Item(msgspec.json.encode(values), is_json=True)

    fields = [
        Field(part.name, part.content_type, None if part.content == item.content else part.content)
        for part in parts.values()
    ]
    passed_on = {
        name.decode("latin-1"): value.decode("latin-1")
        for name, value in headers.items()
        if name not in _WITHHELD_HEADERS
    }
    return msgspec.structs.replace(item, envelope=HttpDetails(passed_on, url_path, fields).as_envelope())


def _without_parameters(content_type: str) -> str:
    return content_type.partition(";")[0].strip()


def _by_name(parts: Iterator[_Part]) -> dict[str, _Part]:
    """Of a name that is given twice, the last counts, as in TorchServe."""
    listed = list(islice(parts, _MAX_FIELDS + 1))
    if len(listed) > _MAX_FIELDS:
        raise _too_many_fields()
    return {part.name: part for part in listed}


def _too_many_fields() -> ModelbayError:
    return ModelbayError(
        "too_large", f"the form has more than {_MAX_FIELDS:,} fields; if it is no form, set its Content-Type"
    )


def _form_parts(body: bytes) -> Iterator[_Part]:
    """Values stay bytes. Like TorchServe, this drops what follows the last & unless it has an =."""
    pairs = body.replace(b"+", b" ").split(b"&", _MAX_FIELDS)
    if len(pairs) > _MAX_FIELDS:
        raise _too_many_fields()
    if b"=" not in pairs[-1]:
        pairs.pop()
    for pair in filter(None, pairs):
        name, _, value = pair.partition(b"=")
        yield _Part(unquote_to_bytes(name).decode(errors="replace"), "", unquote_to_bytes(value), True)


def _multipart_parts(body: bytes, content_type: str) -> Iterator[_Part]:
    """werkzeug's form parser would decode the plain fields, which may hold any bytes."""
    if not (boundary := parse_options_header(content_type)[1].get("boundary")):
        raise ModelbayError("invalid_input", "the multipart body's Content-Type has no boundary; add it")
    decoder = multipart.MultipartDecoder(boundary.encode("latin-1", "replace"))
    decoder.receive_data(body)
    decoder.receive_data(None)
    part = _Part("", "", b"")
    try:
        while not isinstance(event := decoder.next_event(), multipart.Epilogue | multipart.NeedData):
            if isinstance(event, multipart.File):
                given = event.headers.get("content-type", "application/octet-stream")
                part = _Part(event.name or "", _without_parameters(given), b"")
            elif isinstance(event, multipart.Field):
                part = _Part(event.name or "", "", b"", is_plain_field=True)
            elif isinstance(event, multipart.Data):
                part = part._replace(content=part.content + event.data)
                if not event.more_data:
                    yield part
    except ValueError as error:
        raise ModelbayError(
            "invalid_input", f"the multipart body is cut short or malformed: {error}"
        ) from None


def _main_part(parts: dict[str, _Part]) -> _Part | None:
    if len(parts) == 1:
        return next(iter(parts.values()))
    return parts.get("data") or parts.get("body")


def _value_of(part: _Part, max_depth: int) -> Item:
    """Its JSON value or its text, if its type says so and it is valid. Else its bytes."""
    media_type = part.content_type.lower()
    if media_type.endswith(("/json", "+json")) and (item := _as_json(part.content, max_depth)):
        return item
    # A table model takes CSV as bytes, and a string for one value.
    if part.is_plain_field or (media_type.startswith("text/") and media_type != "text/csv"):
        try:
            return Item(msgspec.json.encode(json_text.as_utf8(part.content).decode()), is_json=True)
        except UnicodeError:
            pass
    return Item(part.content, is_json=False)


def _as_json(content: bytes, max_depth: int) -> Item | None:
    content = json_text.as_utf8(content)
    if json_text.deeper_than(content, max_depth):
        raise ModelbayError("invalid_input", f"the body is nested deeper than max_json_depth ({max_depth})")
    try:
        content.decode()
        msgspec.json.decode(content, type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return Item(content, is_json=True)


def _as_member(value: Item) -> msgspec.Raw | dict[str, bytes]:
    return msgspec.Raw(value.content) if value.is_json else {"b64": value.content}
