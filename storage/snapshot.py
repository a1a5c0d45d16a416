"""Copy a storage folder while its server runs."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import msgspec

from storage.disk import OWNER_ONLY, link_or_copy
from storage.folder import StorageFolder
from storage.records import Manifest
from storage.sqlite import as_os_error
from storage.version_store import MANIFEST


def copy_database(file: Path, folder: Path) -> None:
    """Copy a database into `folder`, on a new connection so that the server's writes do not wait."""
    (folder / file.name).touch(OWNER_ONLY)
    try:
        with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(folder / file.name)) as copy:
            source.backup(copy)
    except sqlite3.Error as error:
        raise as_os_error(error, file.name) from error


def copy_versions(folder: StorageFolder, versions: Mapping[Path, Manifest], copy: Path) -> None:
    """Hard-link the versions and the blobs into `copy`.

    Only files in a manifest are taken, as a handler may be writing a file of its own in the version's folder.
    """
    files = [folder.root / "format", *folder.blobs.iterdir()]
    for version_folder, manifest in versions.items():
        files += [version_folder / file.path for file in manifest.files]
        (target := copy / version_folder.relative_to(folder.root)).mkdir(parents=True)
        (target / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    for file in filter(Path.is_file, files):  # Reading the backup shows which are missing.
        target = copy / file.relative_to(folder.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(file.resolve(), target)


def contents(copy: Path) -> tuple[dict[str, Path], dict[str, str]]:
    """List a snapshot as (files by relative path, the original's path for each further hard link)."""
    files: dict[str, Path] = {}
    links: dict[str, str] = {}
    first_by_inode: dict[int, str] = {}
    for file in sorted(filter(Path.is_file, copy.rglob("*"))):
        path = file.relative_to(copy).as_posix()
        if (original := first_by_inode.setdefault(file.stat().st_ino, path)) == path:
            files[path] = file
        else:
            links[path] = original
    return files, links
