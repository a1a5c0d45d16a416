"""Word outputs and errors as TorchServe does."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from backends.messages import Outcome, ReplyHead
from backends.runtimes.torchserve import protocol
from serving.api.failures import TorchServeFailure
from serving.api.response import JSON_TYPE, Headers, Response
from serving.errors import ModelbayError
from serving.pool.request import ModelRefusal
from serving.worker.chunks import Buffer, parts_of

WITHOUT_BODY = (204, 205, 304)
"""The statuses after which a client reads no body."""

_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9a-z]{1,200}")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f]+")
_SERVERS_HEADERS = {
    *("connection", "content-length", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding"),
    *("upgrade", "date", "x-request-id", "x-content-type-options"),
}


def headers_of(head: ReplyHead) -> Headers:
    """A handler's headers, without those that the server sets, and without what could end a line."""
    by_name = {name.lower(): value for name, value in head.headers}
    return [
        (name.encode(), _CONTROL_CHARACTERS.sub(" ", value).strip().encode("latin-1", "replace"))
        for name, value in by_name.items()
        if _HEADER_NAME.fullmatch(name) and name not in _SERVERS_HEADERS
    ]


def raw_response(outcome: Outcome) -> Response:
    """A TorchServe handler's own answer."""
    head = outcome.head or ReplyHead()
    body: Sequence[Buffer] = [] if head.status in WITHOUT_BODY else parts_of(outcome.output)
    return Response(head.status, headers_of(head), body)


def rendered_response(output: bytes) -> Response:
    """Another runtime's answer."""
    content_type, body = protocol.render(output)
    return Response(200, [(b"content-type", content_type)], [body])


def json_response(content: Any, status: int) -> Response:
    return Response(status, [JSON_TYPE], [msgspec.json.format(msgspec.json.encode(content), indent=2), b"\n"])


def error_response(error: ModelbayError) -> Response:
    if isinstance(error, ModelRefusal) and error.outcome.is_raw:
        return raw_response(error.outcome)
    failure = TorchServeFailure.of(error)
    return json_response(failure, failure.code)
