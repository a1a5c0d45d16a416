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

_BLOB_TTL_SECONDS = 7 * 24 * 3600


class Cache:
    """One worker's view of the node's cache. Its `Host` owns it, and calls it one method at a time.

    File locks coordinate it with the other workers on the node.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        name = uuid.uuid4().hex
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for part in ("blobs", "locks", "workers"):
            (root / part).mkdir(exist_ok=True)
        self._worker_lock = self._lock(name)
        self._worker_lock.acquire()
        self.bundle = root / "workers" / name / "bundle"
        self.bundle.mkdir(parents=True)
        self._draft = self.bundle.with_name("draft")
        self._sweep()

    def lacks(self, path: str, size: int, sha256: str) -> bool:
        """Return True if the node lacks this file. Otherwise link it into the bundle.

        After True, the whole file must be passed to `receive` next. Other workers that want it wait
        meanwhile.
        """
        self._blob = self._root / "blobs" / sha256
        self._target = self.bundle / path
        self._size = size
        self._blob_lock = self._lock(sha256[:2])
        self._blob_lock.acquire()
        if not _has_hash(self._blob, sha256):
            self._draft.write_bytes(b"")
            return True
        self._link()
        return False

    def receive(self, chunk: bytes) -> None:
        """Append a chunk of the missing file. After the last one, verify the file and link it in."""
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
        self._worker_lock.release()

    def _link(self) -> None:
        self._target.parent.mkdir(parents=True, exist_ok=True)
        self._target.hardlink_to(self._blob)
        self._blob_lock.release()

    def _lock(self, name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self._root / "locks" / name, thread_local=False)

    def _remove(self, worker: Path) -> None:
        shutil.rmtree(worker, ignore_errors=True)
        (self._root / "locks" / worker.name).unlink(missing_ok=True)

    def _sweep(self) -> None:
        """Delete the folders of killed actors, and blobs that have long been unused.

        A blob's ctime says when it was last used, since making or removing a link sets it.
        """
        for worker in {*(self._root / "workers").iterdir()} - {self.bundle.parent}:
            with suppress(filelock.Timeout), self._lock(worker.name).acquire(blocking=False):
                self._remove(worker)
        for blob in (self._root / "blobs").iterdir():
            with suppress(OSError), self._lock(blob.name[:2]).acquire(blocking=False):
                if (found := blob.stat()).st_nlink == 1 and found.st_ctime < time.time() - _BLOB_TTL_SECONDS:
                    blob.unlink()


def _has_hash(file: Path, sha256: str) -> bool:
    with suppress(FileNotFoundError), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == sha256
    return False
