"""The recent requests of backends whose policy has `keep_sample`. They are not in backups."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from storage.disk import write_synced
from storage.folder import StorageFolder


class SampleStore:
    """A file for each backend, in a folder that only the server's user can open. Its methods block."""

    def __init__(self, folder: StorageFolder, backend_ids: Collection[str]) -> None:
        """Removes the files of all other backends."""
        self._root = folder.samples
        for path in set(self._root.glob("*")) - set(map(self._path, backend_ids)):
            path.unlink()

    def read(self, backend_id: str) -> bytes | None:
        path = self._path(backend_id)
        return path.read_bytes() if path.is_file() else None

    def write(self, backend_id: str, content: bytes) -> None:
        self._root.mkdir(mode=0o700, exist_ok=True)
        write_synced(self._path(backend_id), content)

    def delete(self, backend_id: str) -> None:
        self._path(backend_id).unlink(missing_ok=True)

    def _path(self, backend_id: str) -> Path:
        """Ids may differ only in case, which some file systems do not tell apart."""
        return self._root / hashlib.sha256(backend_id.encode()).hexdigest()[:32]
