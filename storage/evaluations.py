"""Backends' evaluation sets, and the answers that versions have given to them.

evaluations/<folder>/rows.jsonl is a set, and state.db says whose. Beside it, answers/ is only a cache.
"""

import hashlib
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from storage.disk import OWNER_ONLY, link_or_copy, sync
from storage.errors import Damaged, TooLarge
from storage.folder import StorageFolder

_ROWS = "rows.jsonl"
_ANSWERS_KEPT = 8


class StoredSet(msgspec.Struct, frozen=True):
    """What state.db has about a set."""

    folder: str
    digest: str
    rows: int
    size: int
    metric: str
    higher_is_better: bool
    labels: tuple[str, ...]
    """The labels that it expects, if its metric has labels and they are few enough to be a classifier's."""
    created: str


class EvaluationStore:
    """The files of all sets. One per server. Any thread may use it, and its methods block.

    A set's folder is whole before state.db names it, and is removed only once state.db no longer does.
    """

    def __init__(self, folder: StorageFolder, in_use: Collection[str]) -> None:
        """Removes the folders that are not `in_use`, which a crash may have left."""
        self._root = folder.evaluations
        self._temporary = folder.temporary
        self._removal_lock = threading.Lock()
        for path in self._root.glob("*"):
            if path.name not in in_use:
                self.remove(path.name)

    def scratch_file(self) -> BinaryIO:
        """A file that is gone once it is closed."""
        return tempfile.TemporaryFile(dir=self._temporary)

    def add(self, lines: Iterable[bytes], max_size: int) -> tuple[str, str, int]:
        """Store rows. Returns their folder, their digest and their size."""
        name, sha256 = uuid.uuid4().hex, hashlib.sha256()
        draft = self._temporary / name
        draft.mkdir(mode=0o700)
        try:
            (draft / _ROWS).touch(OWNER_ONLY)
            with (draft / _ROWS).open("wb") as file:
                for line in lines:
                    sha256.update(line)
                    file.write(line)
                    if file.tell() > max_size:
                        raise TooLarge(f"the set is larger than max_bundle_size ({max_size:,} bytes)")
                size = file.tell()
            sync(draft / _ROWS)
            sync(draft)
            self._root.mkdir(exist_ok=True)
            draft.rename(self._root / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        sync(self._root)
        sync(self._root.parent)
        return name, f"sha256:{sha256.hexdigest()}", size

    def remove(self, name: str) -> None:
        with self._removal_lock:
            shutil.rmtree(self._root / name, ignore_errors=True)

    def open_rows(self, stored: StoredSet) -> BinaryIO:
        """Raises `Damaged` unless the file is as it was stored."""
        path = self._root / stored.folder / _ROWS
        if path.is_file():
            file = path.open("rb")
            if f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}" == stored.digest:
                file.seek(0)
                return file
            file.close()
        raise Damaged("the stored evaluation set is damaged; upload it again with `modelbay evaluation`")

    def cached_answers(self, stored: StoredSet, key: str) -> Path | None:
        path = self._root / stored.folder / "answers" / key
        if not path.is_file():
            return None
        path.touch()
        return path

    def draft_answers(self) -> Path:
        """An empty file, to pass to `keep_answers` or to delete."""
        path = self._temporary / uuid.uuid4().hex
        path.touch(OWNER_ONLY)
        return path

    def keep_answers(self, stored: StoredSet, key: str, draft: Path) -> Path:
        """Move a draft into the cache, and drop the answers that were used longest ago."""
        cache = self._root / stored.folder / "answers"
        cache.mkdir(exist_ok=True)
        sync(draft)
        kept = draft.replace(cache / key)
        for path in sorted(cache.iterdir(), key=os.path.getmtime)[:-_ANSWERS_KEPT]:
            path.unlink()
        return kept

    @contextmanager
    def none_removed(self) -> Iterator[None]:
        """For a backup, which copies state.db and then the sets that it names."""
        with self._removal_lock:
            yield

    def copy_into(self, copy: Path) -> None:
        """Hard-link every set into a snapshot of the storage folder."""
        for file in self._root.glob(f"*/{_ROWS}"):
            target = copy / file.relative_to(self._root.parent)
            target.parent.mkdir(parents=True)
            link_or_copy(file, target)
