"""Server-sent events, as OpenAI's streams have them."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from serving.api.failures import Failure
from serving.api.request import HttpRequest
from serving.translation import translate

_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)

log = logging.getLogger("modelbay")


@asynccontextmanager
async def event_stream(http: HttpRequest) -> AsyncIterator[None]:
    """End the response after the block. Once an event has been sent, a failure becomes the last event."""
    try:
        yield
    except Exception as cause:
        if not http.has_responded:
            raise
        error = translate(cause)
        http.error_code = error.code
        log.error("the stream broke off: %s", error, extra={"request_id": http.id})
        await send_events(http, [Failure.of(error)])
    await http.end_response()


async def send_events(http: HttpRequest, events: Iterable[Any]) -> None:
    lines = b"".join(b"data: " + msgspec.json.encode(event) + b"\n\n" for event in events)
    if not http.has_responded:  # Until the first event, a failure can still have its own status.
        await http.start_response(200, list(_HEADERS))
    await http.write(lines)
