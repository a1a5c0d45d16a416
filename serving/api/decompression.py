"""Undo a body's Content-Encoding, a bounded amount at a time."""

import zlib
from collections.abc import Callable
from typing import Any

import zstandard

from serving.errors import ModelbayError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_OUTPUT_BYTES = 256 << 10

_FORMATS: dict[str, tuple[Callable[[], Any], int]] = {
    "gzip": (lambda: zlib.decompressobj(_GZIP_OR_ZLIB), 8192),
    "deflate": (lambda: zlib.decompressobj(_GZIP_OR_ZLIB), 8192),
    "zstd": (lambda: zstandard.ZstdDecompressor().decompressobj(), 256),
}
"""Each format's decompressor, and how many bytes it is given at once: as many as can make 8 MiB."""
_FORMATS["x-gzip"] = _FORMATS["gzip"]

ENCODINGS = _FORMATS.keys()


class Decompressor:
    """For one body, on the event loop. Each `read` takes a few milliseconds at most."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._new_stream, self._input_bytes = _FORMATS[encoding]
        self._stream: Any = None
        self._input = memoryview(b"")

    @property
    def has_input(self) -> bool:
        return bool(self._input)

    def feed(self, compressed: bytes) -> None:
        """Call when `has_input` is false."""
        self._input = memoryview(compressed)

    def read(self) -> bytes:
        """Decompress some of the input. The result may be empty."""
        output = bytearray()
        while self._input and len(output) < _OUTPUT_BYTES:
            if self._stream is None or self._stream.eof:  # Several streams may follow each other.
                self._stream = self._new_stream()
            given = self._input[: self._input_bytes]
            try:
                output += self._stream.decompress(given)
            except (zlib.error, zstandard.ZstdError) as error:
                message = f"the body is not valid {self._encoding}: {error}"
                raise ModelbayError("invalid_input", message) from None
            self._input = self._input[len(given) - len(self._stream.unused_data) :]
        return bytes(output)

    def check_complete(self) -> None:
        if self._stream is not None and not self._stream.eof:
            message = f"the body is not valid {self._encoding}: it is cut off; send it again"
            raise ModelbayError("invalid_input", message)
