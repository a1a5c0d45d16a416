"""Read request bodies within their limits, and to their end."""

import io
from collections.abc import Callable
from typing import IO, Any

from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import FormDataParser
from werkzeug.http import parse_options_header

from serving.api.decompression import ENCODINGS, Decompressor
from serving.api.json_text import parse_json
from serving.api.request import HttpRequest
from serving.concurrency import LARGE, compute
from serving.errors import ModelbayError

_MAX_FORM_PARTS = 10_000


class BodyReader:
    """One request's body, decompressed. The limit holds for it both as it was sent and as it is read."""

    def __init__(self, http: HttpRequest, limit: int, setting: str) -> None:
        self._http = http
        self._limit = limit
        self._setting = setting
        self._sent_bytes = 0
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
                chunk = await compute(LARGE, decompressor.read)  # Few bytes may make many.
            elif self._http.body_ended:
                if decompressor:
                    decompressor.check_complete()
                return b""
            else:
                chunk = await self._http.next_chunk()
                self._sent_bytes += len(chunk)
                self._check_size(self._sent_bytes)
                if decompressor:
                    decompressor.feed(chunk)
                    chunk = b""
        self._read_bytes += len(chunk)
        self._check_size(self._read_bytes)
        return chunk

    def _check_size(self, size: int) -> None:
        _check_size(size, self._limit, self._setting)


def _check_size(size: int, limit: int, setting: str) -> None:
    if size > limit:
        raise ModelbayError("too_large", f"the body is larger than {setting} ({limit:,} bytes)")


async def read_body(http: HttpRequest, backend_id: str | None = None) -> bytes:
    """The body of any request but an import. Its bytes are charged to the request's permit as they come."""
    permit = http.permit(backend_id)
    limit = http.settings.max_body_size
    if b"content-encoding" in http.headers:
        encoding = _encoding_of(http)
        if encoding not in ("identity", *ENCODINGS):
            message = f"Content-Encoding {encoding[:50]!r} is not read; use gzip, deflate, zstd, or none"
            raise ModelbayError("invalid_input", message)
    elif (whole := http.stream.take_whole_body()) is not None:  # Most bodies come with their head.
        _check_size(len(whole), limit, "max_body_size")
        permit.charge(len(whole))
        return whole

    reader = BodyReader(http, limit, "max_body_size")
    body = io.BytesIO()
    while chunk := await reader.read():
        permit.charge(len(chunk))
        body.write(chunk)
    return body.getvalue()


async def read_object(http: HttpRequest) -> dict[str, Any]:
    """The JSON object in the body, whatever the content type says. No body is an empty object."""
    content = await read_body(http)
    if not content or content.isspace():
        return {}
    return await compute(len(content), parse_json, content, dict[str, Any], http.settings.max_json_depth)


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
