"""Unpack an upload into staging. Its format is detected from its first bytes, not from its name."""

import bz2
import errno
import gzip
import io
import lzma
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from storage import torchserve
from storage.errors import InvalidBundle
from storage.names import base_name
from storage.staging import CHUNK, Readable, Staging

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_UNSUPPORTED = {b"7z\xbc\xaf": "7z", b"Rar!": "RAR", b"\x28\xb5\x2f\xfd": "zstd"}
# Every ONNX file opens with its IR version, and every frozen graph with a node, which opens with its name.
_MODEL_MAGIC = {
    rb"....TFL3": "model.tflite",
    rb"GGUF": "model.gguf",
    rb"RKNN": "model.rknn",
    rb"\x08": "model.onnx",
    rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n[\x01-\x7f][\w.]": "model.pb",
}
_ARCHIVE_NAME = re.compile(r".*\.(tar|tgz|gz|bz2|xz|zip|mar)", re.IGNORECASE)
_CORRUPTION_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    NotImplementedError,
)
_REFERENCE = b"H"  # Our own type of tar entry. Its link name is the SHA-256 of a file that the server has.
_HEADER_EXTENSIONS = {tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK}


def unpack(stream: Readable, filename: str, staging: Staging) -> None:
    try:
        _unpack(PeekableStream(stream), filename, staging)
    except (*_CORRUPTION_ERRORS, OSError) as error:
        # A corrupt gzip or bz2 gives no errno, and a corrupt zip can seek below 0 (EINVAL).
        # Any other errno is the disk's fault.
        if isinstance(error, OSError) and error.errno not in (None, 0, errno.EINVAL):
            raise
        raise _damaged(error) from None


def _damaged(cause: object) -> InvalidBundle:
    return InvalidBundle(f"the archive is cut short or damaged ({cause}); pack and send it again")


class PeekableStream:
    """A stream whose first bytes are in `head`, and whose reads are short only at its end.

    It belongs to the thread that runs the import.
    """

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self._unread = io.BytesIO()
        self.head = self.read(tarfile.BLOCKSIZE)
        self._unread = io.BytesIO(self.head)

    def read(self, size: int, /) -> bytes:
        data = self._unread.read(size)
        while len(data) < size and (more := self._stream.read(size - len(data))):
            data += more
        return data


def _unpack(stream: PeekableStream, filename: str, staging: Staging) -> None:
    if not stream.head:
        raise InvalidBundle("the upload is empty; send an archive or a model file as the body")
    if stream.head[257:262] == b"ustar" or not stream.head.strip(b"\0"):
        return _untar(stream, staging)
    is_pickle = filename.lower().endswith((".joblib", ".pkl", ".pickle"))  # joblib compresses its own files.
    for magic, decompress in _DECOMPRESSORS.items():
        if stream.head.startswith(magic) and not is_pickle:
            return _untar(decompress(stream), staging)
    for magic, kind in _UNSUPPORTED.items():
        if stream.head.startswith(magic):
            raise InvalidBundle(f"{kind} archives are not supported; send tar, tar.gz or zip")
    content = staging.write(stream)
    name = (
        _pytorch_file_name(content.location)
        if stream.head.startswith(b"PK")
        else _lone_file_name(stream.head, filename)
    )
    if name is None:
        _unzip(content.location, staging)
        content.location.unlink()
    elif path := staging.admit(name, content.size):
        staging.add(path, content)
    return None


def _lone_file_name(head: bytes, filename: str) -> str:
    """Choose the name to store a single uploaded file under, when it is not a zip."""
    name = base_name(filename)
    if not Path(name).suffix or _ARCHIVE_NAME.fullmatch(name) or name.endswith(".bin"):
        for magic, standard_name in _MODEL_MAGIC.items():
            if re.match(magic, head, re.DOTALL):
                return standard_name
    if _ARCHIVE_NAME.fullmatch(name):
        raise _damaged("it does not start like a tar, tar.gz or zip file")
    return name or "model"


def _pytorch_file_name(location: Path) -> str | None:
    """Return the name to store a zip under if it is a PyTorch model, or None if it is an archive."""
    with zipfile.ZipFile(location) as archive:
        inside = {name.partition("/")[2] for name in archive.namelist()} | set(archive.namelist())
    if torchserve.MANIFEST in inside:
        return None
    if inside & {"archive_format", "serialized_exported_program.json"}:
        return "model.pt2"
    if "data.pkl" in inside and inside & {"version", ".data/version"}:
        return "model.pt"
    return None


def _unzip(location: Path, staging: Staging) -> None:
    with zipfile.ZipFile(location) as archive:
        # A zip lists its entries up front, so a bad one is refused before any is expanded.
        entries = [(entry, staging.admit(_zip_name(entry), entry.file_size)) for entry in archive.infolist()]
        for entry, path in entries:
            if path is None or entry.filename.endswith(("/", "\\")):
                continue
            kind = stat.S_IFMT(entry.external_attr >> 16)
            if kind in (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFSOCK):
                raise _not_a_file(path)
            try:
                member = archive.open(entry)
            except RuntimeError as error:  # A password, or a compression method that Python lacks.
                raise InvalidBundle(f'"{path}" cannot be unzipped ({error}); send a tar file') from None
            with member:
                if kind == stat.S_IFLNK:
                    staging.add_link(path, member.read(4096).decode())
                else:
                    staging.add(path, staging.write(member))


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Decode an entry's name. macOS and Info-ZIP write UTF-8 without setting the flag that says so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


class _StrictHeader(tarfile.TarInfo):
    """A tar header that refuses damage.

    By default, tarfile takes a missing or broken header for the end of the archive, and reads a header
    extension of any size into memory.
    """

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise _damaged(error) from None
        except (ValueError, IndexError, RecursionError) as error:
            raise _damaged(error) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in _HEADER_EXTENSIONS and self.size > 16 * CHUNK):
            raise _damaged("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


def _untar(stream: Any, staging: Staging) -> None:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader, bufsize=1 << 16) as archive:
        for entry in archive:
            entry.pax_headers = {}  # tarfile keeps every entry, and these can be large.
            path = staging.admit(entry.name, entry.size)
            if path is None or entry.isdir():
                continue
            if entry.issym() or entry.islnk():
                staging.add_link(path, entry.linkname, from_root=entry.islnk())
            elif entry.type == _REFERENCE:
                staging.add(path, staging.reuse(entry.linkname))
            elif entry.isreg() and (member := archive.extractfile(entry)):
                staging.add(path, staging.write(member))
            else:
                raise _not_a_file(path)
    padding = 0
    while chunk := stream.read(CHUNK):  # A compressed stream's checksum is at its very end.
        padding += len(chunk)
        staging.check_size(padding)


def _not_a_file(path: str) -> InvalidBundle:
    return InvalidBundle(f"{path!r} is a device, pipe or socket; a bundle holds only files and folders")
