"""What /predictions tells the TorchServe runtime beside an item, and how it sends other runtimes' outputs."""

import re
from contextlib import suppress

import msgspec

from backends.messages import Envelope, Item

_PROTOCOL = "torchserve"
_BYTES_START = re.compile(rb'\{\s*"b64"\s*:')


class _Bytes(msgspec.Struct, forbid_unknown_fields=True):
    b64: bytes


class Field(msgspec.Struct, frozen=True, array_like=True):
    """One key of the dict that a handler gets for a request: `body`, or a form's field."""

    name: str
    content_type: str
    """As the client wrote it, without its parameters. Empty for a form's plain field."""
    content: bytes | None
    """None if it is the item's own content."""


class HttpDetails(msgspec.Struct, frozen=True, array_like=True):
    headers: dict[str, str]
    """By their names in lower case."""
    url_path: str
    """What follows the version in the URL."""
    fields: list[Field]

    def as_envelope(self) -> Envelope:
        return Envelope(_PROTOCOL, msgspec.msgpack.encode(self))


def details_of(item: Item) -> HttpDetails | None:
    """None if the item came by another route."""
    if not item.envelope or item.envelope.protocol != _PROTOCOL:
        return None
    return msgspec.msgpack.decode(item.envelope.content, type=HttpDetails)


def render(output: bytes) -> tuple[bytes, bytes]:
    """The content type and body for a JSON output. As in TorchServe, text and bytes go as they are."""
    if output.startswith(b'"'):
        return b"text/plain; charset=utf-8", msgspec.json.decode(output, type=str).encode()
    if _BYTES_START.match(output):
        with suppress(msgspec.DecodeError):
            return b"application/octet-stream", msgspec.json.decode(output, type=_Bytes).b64
    return b"application/json", msgspec.json.format(output, indent=2)
