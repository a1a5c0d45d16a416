"""Stage an upload that names the files which the server has, and that can be resumed by file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from storage.errors import StorageError
from storage.known_files import KnownFiles
from storage.records import File
from storage.staging import Content, Limits, Readable, Staging


class IncrementalStaging(Staging):
    """Each file is a leftover as soon as it is whole, so that it outlasts even a killed server.

    It belongs to the thread that runs the import.
    """

    def __init__(self, folder: Path, limits: Limits, known: KnownFiles) -> None:
        super().__init__(folder, limits)
        self._known = known
        self._hashes: set[str] = set()
        self._reused: dict[str, Content] = {}
        self._has_all_files = False

    def write(self, stream: Readable) -> Content:
        content = super().write(stream)
        self._hashes.add(content.sha256)
        self._known.keep_leftover(content)
        return content

    def reuse(self, sha256: str) -> Content:
        if sha256 not in self._reused:
            self._reused[sha256] = self._known.link(sha256, self.folder)
            self._hashes.add(sha256)
        content = self._reused[sha256]
        self.count_bytes(content.size)
        return content

    def lay_out(self, tree: Path) -> tuple[dict[str, File], str | None]:
        self._has_all_files = True
        return super().lay_out(tree)

    @contextmanager
    def keeping_if_interrupted(self) -> Iterator[None]:
        """An upload that was stored or refused leaves nothing. Any other error is its stream's."""
        is_interrupted = False
        try:
            yield
        except BaseException as error:
            is_interrupted = not self._has_all_files and not isinstance(error, StorageError | OSError)
            raise
        finally:
            if not is_interrupted:
                self._known.discard_leftovers(self._hashes)
            self._known.trim_leftovers()
