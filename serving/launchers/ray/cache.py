"""A node's copies of files, by their SHA-256, and one worker's bundle made of hard links to them.

blobs/<sha256>   verified before each use, and deleted once no worker has linked it for a week
locks/           one for each worker, and for each first two digits of a hash
workers/<name>/  bundle/ and scratch/
"""

import hashlib
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

import filelock

from serving.errors import ModelbayError

_KEPT_FOR = 7 * 24 * 3600


class Cache:
    def __init__(self, root: Path) -> None:
        self._root, name = root, uuid.uuid4().hex
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for part in ("blobs", "locks", "workers"):
            (root / part).mkdir(exist_ok=True)
        self._living = self._lock(name)
        self._living.acquire()
        self.bundle = root / "workers" / name / "bundle"
        self.bundle.mkdir(parents=True)
        self._draft = self.bundle.with_name("draft")
        self._sweep()

    def lacks(self, path: str, size: int, sha256: str) -> bool:
        """If so, `receive` must get all of it next. Other workers that want it wait meanwhile."""
        self._blob, self._target, self._size = self._root / "blobs" / sha256, self.bundle / path, size
        self._fetching = self._lock(sha256[:2])
        self._fetching.acquire()
        if not _has_hash(self._blob, sha256):
            self._draft.write_bytes(b"")
            return True
        self._link()
        return False

    def receive(self, chunk: bytes) -> None:
        with self._draft.open("ab") as file:
            file.write(chunk)
            if chunk and file.tell() < self._size:
                return
        if not _has_hash(self._draft, self._blob.name):
            raise ModelbayError("digest_mismatch", f'"{self._target.name}" did not arrive as it was imported')
        self._draft.chmod(0o444)
        self._draft.replace(self._blob)
        self._link()

    def close(self) -> None:
        self._remove(self.bundle.parent)
        self._living.release()

    def _link(self) -> None:
        self._target.parent.mkdir(parents=True, exist_ok=True)
        self._target.hardlink_to(self._blob)
        self._fetching.release()

    def _lock(self, name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self._root / "locks" / name, thread_local=False)

    def _remove(self, worker: Path) -> None:
        shutil.rmtree(worker, ignore_errors=True)
        (self._root / "locks" / worker.name).unlink(missing_ok=True)

    def _sweep(self) -> None:
        """What killed actors have left, and old blobs. Making or removing a link sets a file's ctime."""
        for worker in {*(self._root / "workers").iterdir()} - {self.bundle.parent}:
            with suppress(filelock.Timeout), self._lock(worker.name).acquire(blocking=False):
                self._remove(worker)
        for blob in (self._root / "blobs").iterdir():
            with suppress(OSError), self._lock(blob.name[:2]).acquire(blocking=False):
                if (found := blob.stat()).st_nlink == 1 and found.st_ctime < time.time() - _KEPT_FOR:
                    blob.unlink()


def _has_hash(file: Path, sha256: str) -> bool:
    with suppress(FileNotFoundError), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == sha256
    return False
