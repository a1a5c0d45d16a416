"""Collect an upload's files before anything is known about them.

Content lands under serial numbers and links are only noted, so no name from an archive touches the disk
until all names are known to be safe.
"""

import hashlib
import itertools
import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from storage.disk import link_or_copy
from storage.errors import InvalidBundle, TooLarge
from storage.names import is_junk, safe_path
from storage.records import File

CHUNK = 1 << 20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_ENTRIES_PER_FILE = 10  # Folders and junk are not stored, but their number is limited too.


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class Limits:
    """The maximum bytes and the maximum number of files in one bundle."""

    size: int
    files: int


@dataclass(frozen=True)
class Content:
    """One file's bytes, written under a serial number in the staging folder."""

    location: Path
    size: int
    sha256: str


class Staging:
    """The files and links of one upload so far. It belongs to the thread that runs the import."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self.folder = folder
        self.limits = limits
        self._contents: dict[str, Content] = {}
        self._links: dict[str, str] = {}
        self._serial = itertools.count()
        self._entries = 0
        self._size = 0

    def admit(self, entry: str, size: int) -> str | None:
        """Count an archive entry against the limits. Return its path, or None if it is skipped."""
        self._entries += 1
        self.count_bytes(size)
        self._check_count(self._entries // _ENTRIES_PER_FILE)
        path = safe_path(entry)
        return None if not path or is_junk(path) else path

    def count_bytes(self, size: int) -> None:
        self._size += size
        self.check_size(self._size)

    def check_size(self, size: int) -> None:
        if size > self.limits.size:
            raise TooLarge(f"the bundle is larger than max_bundle_size ({self.limits.size:,} bytes)")

    def _check_count(self, count: int) -> None:
        if count > self.limits.files:
            raise TooLarge(f"the bundle has more files than max_bundle_files ({self.limits.files:,})")

    def write(self, stream: Readable) -> Content:
        location = self.folder / str(next(self._serial))
        sha256 = hashlib.sha256()
        size = 0
        with location.open("xb") as file:
            while chunk := stream.read(CHUNK):
                size += len(chunk)
                self.check_size(size)
                sha256.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        location.chmod(0o444)
        return Content(location, size, sha256.hexdigest())

    def reuse(self, sha256: str) -> Content:
        """Take a file that the server has, in place of one that was sent."""
        raise InvalidBundle("the archive names a file by its hash; add ?incremental=true, or send the file")

    def add(self, path: str, content: Content) -> None:
        with content.location.open("rb") as file:
            if content.size < 1024 and file.read().startswith(_LFS_POINTER):
                raise InvalidBundle(
                    f'"{path}" is a Git LFS pointer, not the file itself; run `git lfs pull` and import again'
                )
        self._links.pop(path, None)
        self._contents[path] = content
        self._check_count(len(self._contents))

    def add_link(self, path: str, target: str, *, from_root: bool = False) -> None:
        """Note a link. It becomes a copy of what it points to."""
        resolved = posixpath.normpath(posixpath.join("" if from_root else posixpath.dirname(path), target))
        if resolved.split("/")[0] in ("", ".", ".."):
            raise _bad_link(path, target)
        self._contents.pop(path, None)
        self._links[path] = safe_path(resolved)

    def lay_out(self, tree: Path) -> tuple[dict[str, File], str | None]:
        """Build the bundle in `tree`. Return its files, and the name of any folder that wrapped them."""
        self._resolve_links()
        contents = self._contents
        wrapper = None
        if not contents:
            raise InvalidBundle("the bundle holds no files")
        while all("/" in path for path in contents) and len({path.split("/")[0] for path in contents}) == 1:
            wrapper = wrapper or next(iter(contents)).split("/")[0]
            contents = {path.split("/", 1)[1]: content for path, content in contents.items()}
        for path, content in contents.items():
            try:
                (tree / path).parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(content.location, tree / path)
            except (FileExistsError, NotADirectoryError):
                raise InvalidBundle(f'"{path}" clashes with another file or folder in the bundle') from None
        return {path: File(path, content.size, content.sha256) for path, content in contents.items()}, wrapper

    def _resolve_links(self) -> None:
        for _ in range(16):  # Each round resolves one step of a chain of links.
            unresolved = {folder for path in self._links for folder in _with_parents(path)}
            for path, target in list(self._links.items()):
                if target not in unresolved and self._copy(target, path):
                    del self._links[path]
        if self._links:
            path, target = next(iter(self._links.items()))
            raise _bad_link(path, target)

    def _copy(self, source: str, path: str) -> bool:
        """Copy the file or folder `source` to `path`. Return False if there is no such source."""
        if source in self._contents:
            copies = {path: self._contents[source]}
        else:
            inside = (file for file in self._contents if file.startswith(source + "/"))
            copies = {path + file[len(source) :]: self._contents[file] for file in inside}
        for copy, content in copies.items():
            self.admit(copy, content.size)
            self._contents[copy] = content
        self._check_count(len(self._contents))
        return bool(copies)


def _with_parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[: end + 1]) for end in range(len(parts))]


def _bad_link(path: str, target: str) -> InvalidBundle:
    return InvalidBundle(
        f"{path!r} is a link to {target!r}, which is not a file in the bundle; pack the real bytes "
        "(`tar -h`), or give the folder to `modelbay import`"
    )
