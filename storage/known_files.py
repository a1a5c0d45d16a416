"""The files that an upload need not send: the blobs, and what interrupted uploads have left."""

import hashlib
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from storage.disk import link_or_copy
from storage.errors import FileNotStored, InvalidValue
from storage.folder import StorageFolder
from storage.staging import Content, Limits

LEFTOVER_SECONDS = 24 * 3600

_SHA256 = re.compile(r"[0-9a-f]{64}")


class KnownFiles:
    """Finds files by their SHA-256. The registry owns it; any thread may use it.

    A file may go at any moment, and is hashed whenever it is used, so a damaged one counts as missing.
    """

    def __init__(self, folder: StorageFolder, limits: Limits) -> None:
        self._folder = folder
        self._limits = limits
        self._trim_lock = threading.Lock()
        self._expiry: threading.Timer | None = None
        self.trim_leftovers()

    def missing(self, hashes: Iterable[str]) -> list[str]:
        return [sha256 for sha256 in dict.fromkeys(hashes) if not any(map(_is_intact, self._places(sha256)))]

    @contextmanager
    def opened(self, sha256: str) -> Iterator[BinaryIO]:
        for place in self._places(sha256):
            try:
                file = place.open("rb")
            except FileNotFoundError:
                continue
            with file:
                if hashlib.file_digest(file, "sha256").hexdigest() == sha256:
                    file.seek(0)
                    yield file
                    return
        raise _not_stored(sha256)

    def link(self, sha256: str, folder: Path) -> Content:
        """Give a file a name in `folder`, so that deleting its versions no longer takes it away."""
        link = folder / sha256
        for place in self._places(sha256):
            with suppress(FileNotFoundError):
                link_or_copy(place, link)
                if _is_intact(link):
                    return Content(link, link.stat().st_size, sha256)
                link.unlink()
        raise _not_stored(sha256)

    def keep_leftover(self, content: Content) -> None:
        self._folder.uploads.mkdir(exist_ok=True)
        leftover = self._folder.uploads / content.sha256
        leftover.unlink(missing_ok=True)
        with suppress(FileExistsError):  # Another upload has just sent it too.
            link_or_copy(content.location, leftover)

    def discard_leftovers(self, hashes: Iterable[str]) -> None:
        for sha256 in hashes:
            (self._folder.uploads / sha256).unlink(missing_ok=True)

    def trim_leftovers(self) -> None:
        """Keep only the newest that would fit in one bundle, and run again when the first of them expires."""
        with self._trim_lock:
            if self._expiry:
                self._expiry.cancel()
            total_size = 0
            seconds_left = []
            for count, (received, size, leftover) in enumerate(self._leftovers_by_age(), start=1):
                total_size += size
                left = received + LEFTOVER_SECONDS - time.time()
                if left > 0 and total_size <= self._limits.size and count <= self._limits.files:
                    seconds_left.append(left)
                else:
                    leftover.unlink(missing_ok=True)
            if seconds_left:
                self._expiry = threading.Timer(min(seconds_left) + 1, self.trim_leftovers)
                self._expiry.daemon = True
                self._expiry.start()

    def _leftovers_by_age(self) -> list[tuple[float, int, Path]]:
        found = []
        for leftover in self._folder.uploads.glob("*"):
            if _SHA256.fullmatch(leftover.name):  # The folder may have been someone else's.
                with suppress(FileNotFoundError):
                    status = leftover.stat()
                    found.append((status.st_mtime, status.st_size, leftover))
        return sorted(found, reverse=True)

    def _places(self, sha256: str) -> tuple[Path, Path]:
        if not _SHA256.fullmatch(sha256):
            raise InvalidValue(f"{sha256[:100]!r} is not a SHA-256; write it as 64 lower-case hex digits")
        return self._folder.blobs / sha256, self._folder.uploads / sha256


def _is_intact(file: Path) -> bool:
    """Whether its content has the hash that it is named by."""
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == file.name
    except OSError:
        return False


def _not_stored(sha256: str) -> FileNotStored:
    return FileNotStored(f"the server has no intact file with the SHA-256 {sha256}; send the file itself")
