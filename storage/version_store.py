"""Versions on disk: each appears and disappears by one rename."""

import glob
import logging
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from storage import records
from storage.blobs import Blobs, Stamp, check_file, file_stamp
from storage.disk import sync, write_synced
from storage.folder import StorageFolder
from storage.records import Manifest

MANIFEST = ".manifest.json"

_CODE_SUFFIXES = (".py", ".so")

log = logging.getLogger("modelbay")


class VersionStore:
    """The version folders and their blobs. `Registry` owns it, and makes one change at a time."""

    def __init__(self, folder: StorageFolder) -> None:
        self._folder = folder
        self._blobs = Blobs(folder)
        self.release_unused()

    def path(self, manifest: Manifest) -> Path:
        return self._folder.models / manifest.implhash / manifest.version

    def manifests(self) -> Iterator[Manifest]:
        decoder = msgspec.json.Decoder(Manifest)
        for name in glob.iglob(f"*/*/{MANIFEST}", root_dir=self._folder.models):  # noqa: PTH207 (quicker)
            file = self._folder.models / name
            try:
                manifest = decoder.decode(file.read_bytes())
                if name != f"{manifest.implhash}/{manifest.version}/{MANIFEST}":
                    raise ValueError("it belongs in another folder")
                yield manifest
            except (OSError, ValueError, msgspec.DecodeError) as error:
                log.error("%s is damaged (%s); import that version again", file, error)

    def place(self, manifest: Manifest, tree: Path, others: Iterable[Manifest]) -> None:
        """Move a staged tree in. Its files also repair the other versions that hold them."""
        self.repair(manifest, tree, others)
        for file in manifest.files:
            self._blobs.link(file, tree / file.path)
        _write_manifest(tree, manifest)
        for folder in (tree, *(path for path in tree.rglob("*") if path.is_dir())):
            sync(folder)
        target = self.path(manifest)
        if target.exists():  # A version whose manifest could not be read.
            self._discard(target)
        target.parent.mkdir(exist_ok=True)
        tree.rename(target)
        sync(target.parent)
        sync(self._folder.models)

    def repair(self, good: Manifest, tree: Path, stored: Iterable[Manifest]) -> None:
        """Repair every stored copy of the files in `tree`."""
        unique = {file.sha256: file for file in good.files}
        for file in unique.values():
            self._blobs.adopt(tree / file.path, file)
        self._blobs.sync()
        for manifest in stored:
            folder = self.path(manifest)
            for file in manifest.files:
                if file.sha256 in unique and self._blobs.link(file, folder / file.path):
                    sync((folder / file.path).parent)
            if manifest.ref == good.ref:
                _write_manifest(folder, good)
                for path in self._stray_code(good):
                    (folder / path).unlink()

    def remove(self, manifest: Manifest) -> None:
        with suppress(FileNotFoundError):
            self._discard(self.path(manifest))
        with suppress(OSError):  # Other versions are still in it.
            self.path(manifest).parent.rmdir()
        self.release(manifest)

    def release(self, manifest: Manifest) -> None:
        """Free those of its blobs that no version links to."""
        self._blobs.release(file.sha256 for file in manifest.files)

    def release_unused(self) -> None:
        """Free the blobs that a failed or interrupted import or delete left."""
        self._blobs.release_all()

    def problems(self, manifest: Manifest, verified: dict[str, Stamp]) -> list[str]:
        """Describe each fault in a version's files.

        Files unchanged since they were recorded in `verified` are skipped, and intact ones are added to it.
        """
        folder = self.path(manifest)
        found = []
        for file in manifest.files:
            stamp = file_stamp(folder / file.path)
            if stamp and stamp == verified.get(file.path):
                continue
            if problem := check_file(folder / file.path, file):
                found.append(f'"{file.path}" {problem}')
            elif stamp:
                verified[file.path] = stamp
        found += [f'"{path}" is code that was not imported' for path in self._stray_code(manifest)]
        if not manifest.sealed and records.digest(manifest.files, manifest.declared) != manifest.digest:
            found.append("the manifest does not match its digest")
        return found

    def _stray_code(self, manifest: Manifest) -> list[str]:
        """List code files that are not in the manifest, since a worker might run them.

        Other added files, such as a cache that a handler wrote, do no harm.
        """
        folder = self.path(manifest)
        code = {
            path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.suffix in _CODE_SUFFIXES
        }
        return sorted(path for path in code - {f.path for f in manifest.files} if (folder / path).is_file())

    def _discard(self, folder: Path) -> None:
        discarded = folder.rename(self._folder.temporary / uuid.uuid4().hex)
        sync(folder.parent)
        shutil.rmtree(discarded, ignore_errors=True)


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    write_synced(folder / MANIFEST, msgspec.json.encode(manifest))
    (folder / MANIFEST).chmod(0o444)
