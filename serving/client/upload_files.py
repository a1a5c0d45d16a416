"""The files in an upload, each of which can be read by itself, and more than once."""

import hashlib
import tarfile
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from serving import packing
from serving.errors import ModelbayError

_CHUNK = 1 << 20


@dataclass(frozen=True)
class UploadFile:
    """One file of an upload. Each call of `chunks` reads it anew."""

    path: str
    """Empty for a file that is the whole upload."""
    size: int
    chunks: Callable[[], Iterator[bytes]]

    def read(self) -> Iterator[bytes]:
        size = 0
        for chunk in with_read_errors(self.chunks()):
            size += len(chunk)
            if size > self.size:
                break
            yield chunk
        if size != self.size:
            raise self._changed()

    def sha256(self) -> str:
        hashed = hashlib.sha256()
        for chunk in self.read():
            hashed.update(chunk)
        return hashed.hexdigest()

    def read_unchanged(self, sha256: str) -> Iterator[bytes]:
        """Hold the last chunk back until the hash is known to match, so that no server gets a torn file."""
        hashed = hashlib.sha256()
        held = b""
        for chunk in self.read():
            yield held
            hashed.update(chunk)
            held = chunk
        if hashed.hexdigest() != sha256:
            raise self._changed()
        yield held

    def _changed(self) -> ModelbayError:
        return _unreadable(OSError(0, "it changed while it was being read", self.path or "the source"))


def of_entries(entries: packing.Entries) -> list[UploadFile]:
    with read_errors():
        return [
            UploadFile(path, packing.size_of(content), partial(packing.chunks_of, content))
            for path, content in entries.items()
        ]


def of_file(file: Path) -> list[UploadFile]:
    """The members of a plain tar file. Anything else is one piece, which only the server looks into."""
    with read_errors():
        members = _plain_members(file)
    return [
        UploadFile(member.name, member.size, partial(_read_range, file, member.offset_data, member.size))
        for member in members
    ] or of_entries({"": file})


def _plain_members(file: Path) -> list[tarfile.TarInfo]:
    """Empty unless it is a whole, uncompressed tar file of regular files."""
    with file.open("rb") as stream:
        if stream.read(tarfile.BLOCKSIZE)[257:262] != b"ustar":
            return []
        stream.seek(0)
        try:
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                members = [member for member in archive if not member.isdir()]
                stream.seek(archive.offset)
        except (tarfile.TarError, ValueError):
            return []
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes damage for the end.
            return []
    are_regular = all(member.name and member.isreg() and not member.issparse() for member in members)
    return members if are_regular else []


def have_distinct_paths(files: Collection[UploadFile]) -> bool:
    """As the server reads them. Of two files with one path the later wins, so their order matters."""
    paths = {PurePosixPath(unicodedata.normalize("NFC", file.path.replace("\\", "/"))) for file in files}
    return len(paths) == len(files)


def _read_range(file: Path, offset: int, size: int) -> Iterator[bytes]:
    with file.open("rb") as stream:
        stream.seek(offset)
        while chunk := stream.read(min(size, _CHUNK)):
            size -= len(chunk)
            yield chunk


def with_read_errors(chunks: Iterator[bytes]) -> Iterator[bytes]:
    with read_errors():
        yield from filter(None, chunks)


@contextmanager
def read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> ModelbayError:
    hint = ""
    if isinstance(error, FileNotFoundError):
        hint = "; a model on the Hugging Face Hub is written hf:org/name"
    return ModelbayError("invalid_input", f"cannot read {error.filename}: {error.strerror}{hint}")
