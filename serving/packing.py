"""Write archives as streams of chunks, in constant memory."""

import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

Entries = Mapping[str, Path | bytes]

_CHUNK = 1 << 20
_END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
_MODIFIED = 1_577_836_800  # Any fixed time makes equal content give equal archives.


def size_of(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def chunks_of(content: Path | bytes) -> Iterator[bytes]:
    left = size_of(content)
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        while chunk := file.read(_CHUNK):
            left -= len(chunk)
            yield chunk
    if left:
        raise OSError(0, "it changed while it was being read", str(content))


def tar(entries: Entries) -> Iterator[bytes]:
    for path, content in entries.items():
        size = size_of(content)
        yield _header(path, size)
        yield from chunks_of(content)
        yield bytes(-size % tarfile.BLOCKSIZE)
    yield _END_OF_TAR


def tar_size(entries: Entries) -> int:
    sizes = {path: size_of(content) for path, content in entries.items()}
    members = (len(_header(path, size)) + size + -size % tarfile.BLOCKSIZE for path, size in sizes.items())
    return sum(members) + len(_END_OF_TAR)


def _header(path: str, size: int) -> bytes:
    header = tarfile.TarInfo(path)
    header.size, header.mtime = size, _MODIFIED
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8")


def gzipped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(level=1, wbits=31)  # Weights hardly compress, so be quick about it.
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


class _Spout(io.RawIOBase):
    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._written += data
        return len(data)

    def drain(self) -> bytes:
        data, self._written = bytes(self._written), bytearray()
        return data


def zipped(entries: Entries) -> Iterator[bytes]:
    spout = _Spout()
    with zipfile.ZipFile(spout, "w") as archive:
        for path, content in entries.items():
            entry = zipfile.ZipInfo(path, (2020, 1, 1, 0, 0, 0))
            entry.file_size, entry.external_attr = size_of(content), 0o100644 << 16
            with archive.open(entry, "w") as member:
                for chunk in chunks_of(content):
                    member.write(chunk)
                    yield spout.drain()
    yield spout.drain()
