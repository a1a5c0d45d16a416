"""The storage folder: its layout, its format number and its lock."""

import shutil
from pathlib import Path

import filelock

from storage.disk import sync, write_synced
from storage.errors import StorageError

FORMAT = 1
TEMPORARY = ".modelbay-tmp"


def locked(root: Path) -> filelock.BaseFileLock:
    """Create `root` if needed, and take the lock that keeps other servers out. The caller releases it."""
    root.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(root / "lock", thread_local=False)
    try:
        lock.acquire(timeout=2)  # A server that was just killed takes a moment to exit.
    except filelock.Timeout:
        raise StorageError(f"another server is using {root}; stop it, or give --storage") from None
    return lock


class StorageFolder:
    """The paths in a storage folder, and its lock, which the server holds until `close`.

    The paths never change, so any thread may read them.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.models = root / "models"
        self.blobs = root / "blobs"
        self.uploads = root / "uploads"
        self.database = root / "state.db"
        self.jobs = root / "jobs.db"
        self.evaluations = root / "evaluations"
        self.samples = root / "samples"
        self.environments = root / "environments"
        self.temporary = root / TEMPORARY
        self._lock = locked(root)
        try:
            self._check_format()
        except BaseException:
            self.close()
            raise
        shutil.rmtree(self.temporary, ignore_errors=True)
        for folder in (self.models, self.blobs, self.temporary):
            folder.mkdir(exist_ok=True)
        sync(root)

    def close(self) -> None:
        self._lock.release()

    def _check_format(self) -> None:
        marker = self.root / "format"
        if not marker.exists():
            if any(self.blobs.glob("*")):  # They may be someone else's, and unused blobs get deleted.
                raise StorageError(
                    f"{self.root} has a blobs folder but no format file; give another --storage"
                )
            write_synced(marker, b"%d\n" % FORMAT)
        found = marker.read_text(errors="replace").strip()
        if found != str(FORMAT):
            raise StorageError(
                f"{self.root} has storage format {found[:20]!r}, and this modelbay knows only up to "
                f"{FORMAT}; upgrade modelbay, or give another --storage"
            )
