"""Store equal files once: each file of a version is a hard link to a blob named by its SHA-256."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from storage.disk import link_or_copy, sync
from storage.folder import StorageFolder
from storage.records import File

Stamp = tuple[int, int, int, int]
"""A file's inode, size and change times. Any write changes it."""


def file_stamp(location: Path) -> Stamp | None:
    try:
        found = location.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def check_file(location: Path, file: File) -> str | None:
    """Hash a stored copy of `file`. Return what is wrong with it, or None if it is intact."""
    try:
        with location.open("rb") as stream:
            intact = hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return None if intact else "has changed"


class Blobs:
    """The blobs folder. `VersionStore` owns it, and calls it only under the registry's write lock."""

    def __init__(self, folder: StorageFolder) -> None:
        self._folder = folder

    def adopt(self, good_copy: Path, file: File) -> None:
        """Create the blob for `file` from `good_copy`, unless an intact one exists."""
        blob = self._folder.blobs / file.sha256
        with suppress(FileNotFoundError):
            if good_copy.samefile(blob):
                return
        if check_file(blob, file):
            self._replace(blob, good_copy)

    def link(self, file: File, location: Path) -> bool:
        """Make `location` a hard link to the blob. Return False if it already was one."""
        blob = self._folder.blobs / file.sha256
        with suppress(FileNotFoundError):
            if location.samefile(blob):
                return False
        location.parent.mkdir(parents=True, exist_ok=True)
        self._replace(location, blob)
        return True

    def sync(self) -> None:
        sync(self._folder.blobs)

    def release(self, hashes: Iterable[str]) -> None:
        """Delete those blobs that no version links to."""
        for sha256 in hashes:
            with suppress(FileNotFoundError):
                if (blob := self._folder.blobs / sha256).stat().st_nlink == 1:
                    blob.unlink()

    def release_all(self) -> None:
        with os.scandir(self._folder.blobs) as blobs:
            unused = [blob.name for blob in blobs if len(blob.name) == 64 and blob.stat().st_nlink == 1]
        self.release(unused)

    def _replace(self, target: Path, source: Path) -> None:
        draft = self._folder.temporary / uuid.uuid4().hex
        link_or_copy(source, draft)
        draft.replace(target)
