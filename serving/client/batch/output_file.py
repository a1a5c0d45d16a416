"""The file that a batch writes, and the checkpoint beside it from which a run resumes."""

import os
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import msgspec
from msgspec import Struct

from serving.client.atomic_file import replacing
from serving.client.batch.formats import Format
from serving.client.batch.rows import Row
from serving.errors import ModelbayError

_CHECKPOINT_SECONDS = 1.0
_READ_BYTES = 1 << 20
_WAY_OUT = "choose another output, or add --overwrite to start again"


class Run(Struct, frozen=True):
    """What must be the same for one run to continue another."""

    backend: str
    input: str
    """Its digest."""
    parameters: dict[str, Any]
    columns: list[Any]


class Checkpoint(Struct, frozen=True):
    """The output's first `size` bytes are on disk, and hold `rows` whole rows."""

    run: Run
    size: int = 0
    crc: int = 0
    rows: int = 0
    failed: int = 0
    models: dict[str, int] = {}
    """How many rows each version has had."""


class OutputFile:
    """Appends rows, and saves a checkpoint each second. Only the command's main thread uses it.

    A checkpoint is saved after the bytes that it counts. Whatever follows them is written again by the next
    run, so it never has to parse a line that was cut off.
    """

    def __init__(self, path: Path, file: BinaryIO, format: Format, run: Run) -> None:
        self.written = Checkpoint(run)
        self._path = path
        self._checkpoint_path = _beside(path, "batch")
        self._file = file
        self._format = format
        self._saved_at = 0.0

    def start(self) -> None:
        """Empty the file first: with an empty one, no checkpoint counts, so a kill here does no harm."""
        self._file.truncate(0)
        self.save()

    def resume(self) -> None:
        """Raise unless the file is what an earlier start of this run has left."""
        try:
            saved = msgspec.json.decode(self._checkpoint_path.read_bytes(), type=Checkpoint)
        except (FileNotFoundError, msgspec.DecodeError):
            raise _refusal(f"{self._path} exists, and has no checkpoint to resume from") from None
        for field, what in (
            ("backend", f'another backend, "{saved.run.backend}"'),
            ("input", "another input, or one that has changed since"),
            ("parameters", f"other parameters, {msgspec.json.encode(saved.run.parameters).decode()}"),
            ("columns", "another choice of columns"),
        ):
            if _as_json(getattr(saved.run, field)) != _as_json(getattr(self.written.run, field)):
                raise _refusal(f"{self._path} is from a run with {what}")
        if not self._holds(saved):
            raise _refusal(f"{self._path} has been changed since the batch wrote it")
        self._file.truncate(saved.size)
        self.written = saved

    def write(self, rows: Sequence[Row]) -> None:
        before = self.written
        content = self._format.encode(rows, before.rows + 1)
        if not before.size:
            content = self._format.header + content
        with _writing(self._path):
            self._file.write(content)
            self._file.flush()
        self.written = Checkpoint(
            before.run,
            before.size + len(content),
            zlib.crc32(content, before.crc),
            before.rows + len(rows),
            before.failed + sum(row.error is not None for row in rows),
            dict(Counter(before.models) + Counter(row.model for row in rows if row.model)),
        )
        if time.monotonic() - self._saved_at >= _CHECKPOINT_SECONDS:
            self.save()

    def save(self) -> None:
        with _writing(self._path):
            os.fsync(self._file.fileno())
        with replacing(self._checkpoint_path) as draft:
            draft.write_bytes(msgspec.json.encode(self.written))
        self._saved_at = time.monotonic()

    def _holds(self, saved: Checkpoint) -> bool:
        """Whether the file has the checkpoint's bytes, and after them at most what the run wrote next."""
        self._file.seek(0)
        crc, left = 0, saved.size
        while left and (chunk := self._file.read(min(left, _READ_BYTES))):
            crc = zlib.crc32(chunk, crc)
            left -= len(chunk)
        following = (b"" if saved.size else self._format.header) + self._format.start_of(saved.rows + 1)
        found = self._file.read(len(following)).rstrip(b"\0")  # A power cut may leave zeros.
        return not left and crc == saved.crc and following.startswith(found)


@contextmanager
def open_output(path: Path, format: Format, run: Run, *, overwrite: bool) -> Iterator[OutputFile]:
    """Start the file, or resume it. However the block ends, what it has written is kept."""
    with ExitStack() as opened:
        with _writing(path):
            if path.exists() and not path.is_file():
                raise OSError(0, "it is not a regular file")
            file = path.open("a+b")
            opened.callback(_close, file)
            _lock(path, opened)
            output = OutputFile(path, file, format, run)
            if overwrite or not path.stat().st_size:
                output.start()
            else:
                output.resume()
        try:
            yield output
        finally:
            output.save()


def _as_json(value: Any) -> bytes:
    """For comparing, as Python takes true, 1 and 1.0 for the same."""
    return msgspec.json.encode(value, order="sorted")


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # Every write is flushed, so this could only repeat the error of one.
        file.close()


def _lock(path: Path, opened: ExitStack) -> None:
    lock = _beside(path, "lock")
    try:
        opened.enter_context(filelock.FileLock(lock, timeout=0))
    except filelock.Timeout:
        raise ModelbayError("in_use", f"another batch is writing {path}; wait for it, or end it") from None

    @opened.callback
    def remove() -> None:
        with suppress(OSError):
            lock.unlink()


def _beside(path: Path, suffix: str) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.{suffix}")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelbayError("invalid_input", f"cannot write {path}: {error.strerror}") from None


def _refusal(fault: str) -> ModelbayError:
    return ModelbayError("invalid_input", f"{fault}; {_WAY_OUT}")
