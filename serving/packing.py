"""Write archives as streams of chunks, in constant memory."""

import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

Entries = Mapping[str, Path | bytes]

END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)

_CHUNK = 1 << 20
_FIXED_MTIME = 1_577_836_800  # Any fixed time makes equal content give equal archives.


def size_of(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def chunks_of(content: Path | bytes) -> Iterator[bytes]:
    """Yield the content in chunks. Raise if a file's size changes meanwhile."""
    remaining = size_of(content)
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        while chunk := file.read(_CHUNK):
            remaining -= len(chunk)
            yield chunk
    if remaining:
        raise OSError(0, "it changed while it was being read", str(content))


def tar(entries: Entries) -> Iterator[bytes]:
    for path, content in entries.items():
        yield from member(path, size_of(content), chunks_of(content))
    yield END_OF_TAR


def tar_size(entries: Entries) -> int:
    return sum(member_size(path, size_of(content)) for path, content in entries.items()) + len(END_OF_TAR)


def member(path: str, size: int, chunks: Iterable[bytes], mode: int = 0o644) -> Iterator[bytes]:
    yield header(path, size, mode=mode)
    yield from chunks
    yield bytes(-size % tarfile.BLOCKSIZE)


def member_size(path: str, size: int) -> int:
    return len(header(path, size)) + size + -size % tarfile.BLOCKSIZE


def header(path: str, size: int = 0, link_to: str = "", mode: int = 0o644) -> bytes:
    entry = tarfile.TarInfo(path)
    entry.size = size
    entry.mtime = _FIXED_MTIME
    entry.mode = mode
    if link_to:
        entry.type, entry.linkname = tarfile.LNKTYPE, link_to
    return entry.tobuf(tarfile.PAX_FORMAT, "utf-8")


def reference(path: str, sha256: str) -> bytes:
    """A tar entry of our own type, which stands for the file that the server has with this hash."""
    entry = tarfile.TarInfo(path)
    entry.type, entry.linkname = b"H", sha256
    return entry.tobuf(tarfile.PAX_FORMAT, "utf-8")


def gzipped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(level=1, wbits=31)  # Weights hardly compress, so favour speed.
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


class _DrainableBuffer(io.RawIOBase):
    """Collects what zipfile writes, so that `zipped`, which owns it, can yield it in chunks."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._written += data
        return len(data)

    def drain(self) -> bytes:
        data, self._written = bytes(self._written), bytearray()
        return data


def zipped(entries: Entries) -> Iterator[bytes]:
    buffer = _DrainableBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in entries.items():
            entry = zipfile.ZipInfo(path, (2020, 1, 1, 0, 0, 0))
            entry.file_size = size_of(content)
            entry.external_attr = 0o100644 << 16  # A regular file, rw-r--r--.
            with archive.open(entry, "w") as member:
                for chunk in chunks_of(content):
                    member.write(chunk)
                    yield buffer.drain()
    yield buffer.drain()
