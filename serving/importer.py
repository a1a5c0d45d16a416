"""Check an upload with the runtime plugins on its way into the registry."""

import dataclasses
import io
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from backends.errors import BundleError
from backends.huggingface import trainer
from backends.plugins.base import ImportDefaults
from backends.plugins.catalog import Catalog
from backends.triton_folders import refusals
from serving import misnamed
from settings.backend import BackendSettings
from settings.checking import SettingsError
from storage.bundle import StagedBundle
from storage.names import label_from_text
from storage.records import Declared, Defaults
from storage.registry import Registry
from storage.staging import Readable

log = logging.getLogger("modelbay")


@contextmanager
def staged(
    registry: Registry, catalog: Catalog, stream: Readable, filename: str, *, incremental: bool = False
) -> Iterator[StagedBundle]:
    """Stage an upload with its runtime identified, and log the warnings about its files."""
    suggested = ImportDefaults()

    def describe(tree: Path, files: Collection[str], declared: Declared) -> Declared:
        nonlocal suggested
        try:
            impl, labels = catalog.identify(tree, files, declared.impl, declared.options)
            suggested = catalog.import_defaults(tree, files, impl, declared.options)
        except BundleError as error:
            if not declared.impl and (cause := refusals.cause_of(error, tree, files)):
                raise BundleError(cause) from None
            hints = "".join(f" ({warning}.)" for warning in misnamed.warnings_about(files, declared))
            raise BundleError(f"{error}{hints}") from None
        except OSError:
            raise
        except Exception as error:  # A plugin that meets a file which it did not expect.
            raise BundleError(f"the runtime could not read the bundle: {error!r}") from error
        return msgspec.structs.replace(declared, impl=impl, labels=declared.labels or labels)

    with registry.staged(stream, filename, describe, incremental=incremental) as unpacked:
        bundle = _with_defaults(unpacked, suggested)
        for warning in warnings_of(bundle):
            log.warning("%s: %s", bundle.name or "an upload", warning)
        yield bundle


def _with_defaults(bundle: StagedBundle, suggested: ImportDefaults) -> StagedBundle:
    try:
        settings = BackendSettings().changed(suggested.settings).given()
    except SettingsError as error:
        raise BundleError(f"the model's files ask for a setting that no backend can have: {error}") from None
    name = None if bundle.declares_name else label_from_text(suggested.name or "")
    return dataclasses.replace(
        bundle,
        name=name or bundle.name,
        preferred_version=label_from_text(suggested.version or ""),
        defaults=Defaults(suggested.version_alias, settings),
    )


def warnings_of(bundle: StagedBundle) -> list[str]:
    sizes = {file.path: file.size for file in bundle.files}
    return misnamed.warnings_about(sizes, bundle.declared) + trainer.warnings_about(sizes)


class ChunkReader:
    """Adapts an iterable of byte chunks to `read(size)`. It belongs to the thread that runs the import."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks: Iterator[bytes] = filter(None, chunks)
        self._current = io.BytesIO()

    def read(self, size: int, /) -> bytes:
        if data := self._current.read(size):
            return data
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.read(size)
