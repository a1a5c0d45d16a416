"""Check an upload with the runtime plugins on its way into the registry."""

import io
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from backends.catalog import Catalog
from backends.errors import BundleError
from storage.bundle import StagedBundle
from storage.records import Declared
from storage.registry import Registry
from storage.staging import Readable


def staged(
    registry: Registry, catalog: Catalog, stream: Readable, filename: str
) -> AbstractContextManager[StagedBundle]:
    def describe(tree: Path, files: Collection[str], declared: Declared) -> Declared:
        try:
            impl, labels = catalog.identify(tree, files, declared.impl, declared.options)
        except (BundleError, OSError):
            raise
        except Exception as error:  # A plugin that meets a file which it did not expect.
            raise BundleError(f"the runtime could not read the bundle: {error!r}") from error
        return msgspec.structs.replace(declared, impl=impl, labels=declared.labels or labels)

    return registry.staged(stream, filename, describe)


class ChunkReader:
    """Chunks of bytes as a stream."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks: Iterator[bytes] = filter(None, chunks)
        self._current = io.BytesIO()

    def read(self, size: int, /) -> bytes:
        if data := self._current.read(size):
            return data
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.read(size)
