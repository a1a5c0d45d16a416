"""What the /predictions route tells the TorchServe runtime about a request, beside its item."""

import msgspec

from backends.messages import Envelope, Item

_PROTOCOL = "torchserve"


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
