"""Read request bodies within their limits, and to their end."""

import asyncio
from collections.abc import Callable, Sequence
from typing import IO, Any, TypeVar

from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import FormDataParser
from werkzeug.http import parse_options_header

from serving.api.decompression import ENCODINGS, Decompressor
from serving.api.request import HttpRequest
from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.json_text import count_values, parse_json
from serving.worker.chunks import Buffer, Chunks
from serving.worker.shared_buffer import Lease
from settings.checking import Record

R = TypeVar("R", bound=Record)

_MIN_PART_BYTES = 32 << 10
_JOIN_SPEED = 32  # Times that of parsing.
_MAX_VALUES = 4_000_000
_BYTES_PER_VALUE = 48
_MAX_UNCOUNTED_BYTES = 2048
_MAX_FORM_PARTS = 10_000


class BodyReader:
    """Reads one request's body on the event loop, and decompresses it. The limit holds for both sizes."""

    def __init__(self, http: HttpRequest, limit: int, setting: str) -> None:
        self._http = http
        self._limit = limit
        self._setting = setting
        self._read_bytes = 0
        encoding = _encoding_of(http)
        self._decompressor = Decompressor(encoding) if encoding in ENCODINGS else None
        self._check_size(http.content_length or 0)

    async def read(self) -> bytes:
        """The next bytes. Empty at the end, and only if the body is whole."""
        decompressor = self._decompressor
        chunk = b""
        while not chunk:
            if decompressor and decompressor.has_input:
                chunk = decompressor.read()
                await asyncio.sleep(0)  # Few bytes may make many, so let other requests run.
            elif self._http.body_ended:
                if decompressor:
                    decompressor.check_complete()
                return b""
            else:
                chunk = await self._http.next_chunk()
                self._check_size(self._http.body_bytes)
                if decompressor:
                    decompressor.feed(chunk)
                    chunk = b""
        self._read_bytes += len(chunk)
        self._check_size(self._read_bytes)
        return chunk

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise _too_large(self._limit, self._setting)


def _too_large(limit: int, setting: str) -> ModelbayError:
    return ModelbayError(
        "too_large", f"the body is larger than {setting} ({limit:,} bytes); send less, or raise that"
    )


async def read_body(http: HttpRequest, backend_id: str | None = None) -> bytes:
    """The body of any request but an import. Its bytes are charged to the request's permit as they come."""
    parts = _take_arrived(http, backend_id) or await _read_arriving(http, backend_id)
    if len(parts) == 1:
        return bytes(parts[0])
    return await compute(sum(map(len, parts)) // _JOIN_SPEED, b"".join, parts)


async def read_chunks(http: HttpRequest, backend_id: str, lease_for: Callable[[int], Lease | None]) -> Chunks:
    """Read a body as `read_body` does, but without joining it. A large one goes into a lease, if it can."""
    if parts := _take_arrived(http, backend_id):
        return Chunks(parts)
    size = http.content_length or 0
    is_plain = b"content-encoding" not in http.headers
    can_lease = http.stream.can_read_into and is_plain and size <= http.settings.max_body_size
    if can_lease and (lease := lease_for(size)):
        await _read_into(lease.view, http, backend_id)
        return Chunks([lease.view], lease)
    return Chunks(await _read_arriving(http, backend_id))


async def _read_into(memory: memoryview, http: HttpRequest, backend_id: str) -> None:
    permit = http.permit(backend_id)
    http.stream.read_into(memory)
    try:
        while not http.body_ended:
            permit.charge(len(await http.next_chunk()))
    finally:
        http.stream.stop_reading_into()  # After an error, the memory is soon another request's.


async def _read_arriving(http: HttpRequest, backend_id: str | None) -> Sequence[Buffer]:
    encoding = _encoding_of(http)
    if encoding not in ("identity", *ENCODINGS):
        message = f"Content-Encoding {encoding[:50]!r} is not read; use gzip, deflate, zstd, or none"
        raise ModelbayError("invalid_input", message)

    permit = http.permit(backend_id)
    reader = BodyReader(http, http.settings.max_body_size, "max_body_size")
    parts: list[Buffer] = []
    while chunk := await reader.read():
        permit.charge(len(chunk))
        if parts and len(parts[-1]) < _MIN_PART_BYTES:
            parts[-1] = b"".join((parts[-1], chunk))
        else:
            parts.append(chunk)
    return parts


def _take_arrived(http: HttpRequest, backend_id: str | None) -> list[bytes] | None:
    """Take the body without waiting, if it is plain and has all arrived, as most have."""
    parts = None if b"content-encoding" in http.headers else http.stream.take_whole_body()
    if parts:
        size = sum(map(len, parts))
        if size > http.settings.max_body_size:
            raise _too_large(http.settings.max_body_size, "max_body_size")
        http.permit(backend_id).charge(size)
    return parts


async def read_record(http: HttpRequest, kind: type[R]) -> R:
    content = await _read_json_text(http)
    return await compute(
        len(content), lambda: kind.parse(_parse_object(content, http.settings.max_json_depth))
    )


async def read_object(http: HttpRequest) -> dict[str, Any]:
    content = await _read_json_text(http)
    return await compute(len(content), _parse_object, content, http.settings.max_json_depth)


async def _read_json_text(http: HttpRequest) -> bytes:
    """The JSON object in the body, whatever the content type says. Except in a PUT, no body is `{}`.

    It is parsed here in the server, so the objects that this makes are charged to the request too.
    """
    content = await read_body(http)
    if http.method == "PUT" and not content.strip():  # An empty file must not wipe out what is stored.
        raise ModelbayError("invalid_input", "the body is empty; send {} to reset every key")
    if len(content) > _MAX_UNCOUNTED_BYTES:
        values = await compute(len(content), count_values, content)
        if values > _MAX_VALUES:
            message = f"the body has more than {_MAX_VALUES:,} JSON values; send fewer inputs at once"
            raise ModelbayError("too_large", message)
        http.permit().charge(values * _BYTES_PER_VALUE)
    return content


def _parse_object(content: bytes, max_depth: int) -> dict[str, Any]:
    if not content or content.isspace():
        return {}
    return parse_json(content, dict[str, Any], max_depth)


def parse_multipart(
    stream: Any, content_type: str, new_file: Callable[[], IO[bytes]], max_field_bytes: int
) -> tuple[MultiDict[str, str], MultiDict[str, FileStorage]]:
    """The fields and files of a multipart body. `stream` needs only `read`."""
    parser = FormDataParser(
        lambda *_, **__: new_file(),
        max_form_memory_size=max_field_bytes,
        silent=False,
        max_form_parts=_MAX_FORM_PARTS,
    )
    try:
        _, fields, files = parser.parse(
            stream, "multipart/form-data", None, parse_options_header(content_type)[1]
        )
    except RequestEntityTooLarge:
        message = "a multipart field is too large, or there are too many; send files with a filename"
        raise ModelbayError("too_large", message) from None
    except ValueError as error:
        raise ModelbayError(
            "invalid_input", f"the multipart body is cut short or malformed: {error}"
        ) from None
    return fields, files


def _encoding_of(http: HttpRequest) -> str:
    return (http.header(b"content-encoding") or "identity").lower()
