"""The files in an upload, each of which can be read by itself, and more than once."""

import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from serving import packing
from serving.errors import ModelbayError

_CHUNK = 1 << 20


@dataclass(frozen=True)
class UploadFile:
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
            raise unreadable(OSError(0, "it changed while it was being read", self.path or "the source"))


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
    """Empty unless it is a whole, uncompressed tar file of regular files, each with a name of its own."""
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
    are_distinct = len({Path(member.name) for member in members}) == len(members)
    return members if are_regular and are_distinct else []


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
        raise unreadable(error) from None


def unreadable(error: OSError) -> ModelbayError:
    hint = ""
    if isinstance(error, FileNotFoundError):
        hint = "; a model on the Hugging Face Hub is written hf:org/name"
    return ModelbayError("invalid_input", f"cannot read {error.filename}: {error.strerror}{hint}")
