"""Check a backup, and restore it.

A backup is a tar file of the folder, with its hard links. It ends with SHA256SUMS, as `sha256sum` writes it,
which lists every file that is not a link.
"""

import hashlib
import io
import os
import shutil
import tarfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

import msgspec

from storage.disk import OWNER_ONLY, link_or_copy, sync
from storage.errors import InvalidValue
from storage.folder import FORMAT, TEMPORARY, locked
from storage.records import Manifest
from storage.staging import CHUNK
from storage.version_store import MANIFEST

SUMS = "SHA256SUMS"
DATABASES = ("state.db", "jobs.db")

# Restored in this order. A server refuses blobs without a format file, so it never opens a partial restore.
_PARTS = ("blobs", "models", "evaluations", *DATABASES, "format")
_IGNORED_IN_TARGET = {"lock", TEMPORARY, "lost+found"}


@dataclass(frozen=True)
class Report:
    versions: int
    damaged: list[str]
    """The versions that were damaged already when the backup was made."""


def written_sums(sums: Mapping[str, str]) -> bytes:
    """Format hashes by path as `sha256sum` does, which marks a line with escapes by a leading backslash."""
    lines = []
    for path, sha256 in sums.items():
        escaped = path.replace("\\", "\\\\").replace("\n", "\\n")
        marker = "\\" if escaped != path else ""
        lines.append(f"{marker}{sha256}  {escaped}\n")
    return os.fsencode("".join(lines))


def is_private(path: str) -> bool:
    """Whether only the server's user may read this file, as it holds users' data."""
    return path in DATABASES or path.startswith("evaluations/")


def check(backup: Path) -> Report:
    """Read and verify a whole backup as a restore would, without writing anything."""
    return _read(backup, None)


def restore(backup: Path, root: Path) -> Report:
    """Restore a backup into the empty folder `root`. Nothing appears there until all of it is verified."""
    with backup.open("rb"):  # Fail on an unreadable backup before any folder is made.
        lock = locked(root)
    draft = root / TEMPORARY
    try:
        if found := sorted({path.name for path in root.iterdir()} - _IGNORED_IN_TARGET):
            raise InvalidValue(f'{root} already holds "{found[0]}"; move it away, or give another --storage')
        try:
            shutil.rmtree(draft, ignore_errors=True)
            report = _read(backup, draft)
            for path in draft.rglob("*"):
                sync(path)
            for part in _PARTS:
                if (draft / part).exists():
                    (draft / part).rename(root / part)
                    sync(root)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return report
    finally:
        lock.release()


def _read(backup: Path, into: Path | None) -> Report:
    """Verify a backup, and extract it to `into` if that is given."""
    sums: dict[str, str] = {}
    links: dict[str, str] = {}
    kept: dict[str, bytes] = {}
    try:
        with tarfile.open(backup, "r|*") as archive:
            for entry in archive:
                path = _checked_path(entry, backup)
                if entry.islnk() and entry.linkname in sums and path not in sums:
                    links[path] = entry.linkname
                    if into:
                        (into / path).parent.mkdir(parents=True, exist_ok=True)
                        link_or_copy(into / entry.linkname, into / path)
                elif entry.isreg() and path not in links and (member := archive.extractfile(entry)):
                    if path in (SUMS, "format") or _is_manifest(path):
                        kept[path] = member.read()
                        member = io.BytesIO(kept[path])
                    sums[path] = _store(member, into, path)
                else:
                    raise _not_a_backup(backup, path)
    except (tarfile.TarError, EOFError, zlib.error, FileExistsError, NotADirectoryError) as error:
        raise _damaged(backup, str(error)) from None
    if not sums.pop(SUMS, None):
        raise _damaged(backup, f"it does not end with {SUMS}")
    if kept[SUMS] != written_sums(sums):
        raise _damaged(backup, f"its files do not match {SUMS}")
    if (found := kept.get("format", b"").decode(errors="replace").strip()) != str(FORMAT):
        raise InvalidValue(f"{backup} has storage format {found[:20]!r}; upgrade modelbay")
    sums |= {path: sums[original] for path, original in links.items()}
    damage = [_damaged_version(path, content, sums) for path, content in kept.items() if _is_manifest(path)]
    return Report(len(damage), [version for version in damage if version])


def _checked_path(entry: tarfile.TarInfo, backup: Path) -> str:
    parts = entry.name.split("/")
    if parts[0] not in (*_PARTS, SUMS) or {"", ".", ".."} & {*parts}:
        raise _not_a_backup(backup, entry.name)
    return entry.name


def _store(member: IO[bytes], into: Path | None, path: str) -> str:
    """Copy one member to `into / path`, or discard it if `into` is None. Return its SHA-256."""
    sha256 = hashlib.sha256()
    target = into / path if into else Path(os.devnull)
    target.parent.mkdir(parents=True, exist_ok=True)
    mode = OWNER_ONLY if is_private(path) else 0o666
    with open(target, "xb" if into else "wb", opener=partial(os.open, mode=mode)) as file:
        while chunk := member.read(CHUNK):
            sha256.update(chunk)
            file.write(chunk)
    if into and "/" in path and not is_private(path):
        target.chmod(0o444)
    return sha256.hexdigest()


def _is_manifest(path: str) -> bool:
    return PurePosixPath("/", path).match(f"/models/*/*/{MANIFEST}")


def _damaged_version(path: str, content: bytes, sums: Mapping[str, str]) -> str | None:
    """Return the name:version of this manifest if its files are damaged, or its folder if it is itself."""
    folder = path.removesuffix(MANIFEST)
    try:
        manifest = msgspec.json.decode(content, type=Manifest)
    except msgspec.DecodeError:
        return folder
    return manifest.ref if any(sums.get(folder + f.path) != f.sha256 for f in manifest.files) else None


def _damaged(backup: Path, cause: str) -> InvalidValue:
    return InvalidValue(f"{backup} is cut short, damaged or not a backup ({cause})")


def _not_a_backup(backup: Path, path: str) -> InvalidValue:
    return InvalidValue(
        f"{backup} is no backup: it holds {path[:200]!r}. For an export, use `modelbay import`"
    )
