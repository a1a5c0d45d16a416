"""An answer that is ready to send, and ways to build one without copying large outputs."""

from collections.abc import Sequence
from typing import Any

import msgspec

from serving.worker.chunks import Buffer

Headers = list[tuple[bytes, bytes]]

JSON_TYPE = (b"content-type", b"application/json")

_MAX_COPIED_BYTES = 1024
_PLACEHOLDER = b"\0"  # JSON has this byte nowhere, not even in a string.
_encode = msgspec.json.Encoder().encode


class Response(msgspec.Struct):
    status: int
    headers: Headers
    body: Sequence[Buffer]
    """In parts, which are sent one after another."""


def json_response(content: Any, status: int = 200) -> Response:
    return Response(status, [JSON_TYPE], [_encode(content), b"\n"])


class JsonSplicer:
    """Encodes one value in parts, so that the large JSON texts inside it are sent from where they are."""

    def __init__(self) -> None:
        self._spliced: list[Sequence[Buffer]] = []

    def raw(self, text: Buffer) -> msgspec.Raw:
        """Put this in the value in place of a JSON text. Call it in the order in which the texts appear."""
        if len(text) <= _MAX_COPIED_BYTES:
            return msgspec.Raw(text)
        return self.raw_parts([text])

    def raw_parts(self, parts: Sequence[Buffer]) -> msgspec.Raw:
        """The same, for a text in several parts."""
        self._spliced.append(parts)
        return msgspec.Raw(_PLACEHOLDER)

    def encode(self, value: Any) -> list[Buffer]:
        encoded = _encode(value)
        if not self._spliced:
            return [encoded]
        first, *others = encoded.split(_PLACEHOLDER)
        parts: list[Buffer] = [first]
        for spliced, following in zip(self._spliced, others, strict=True):
            parts += (*spliced, following)
        return parts

    def response(self, value: Any, status: int = 200) -> Response:
        return Response(status, [JSON_TYPE], [*self.encode(value), b"\n"])
