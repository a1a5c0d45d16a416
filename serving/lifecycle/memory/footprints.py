"""How much memory one worker of a revision takes: as it was measured last time, or else as a guess."""

import logging
from concurrent.futures import Executor

import msgspec

from backends.errors import BundleError
from backends.plugins.base import Runtime
from backends.plugins.catalog import Catalog
from serving.pool.pool import settings_of
from serving.revisions import Revision
from storage.database import Database
from storage.records import Manifest, canonical_hash
from storage.registry import Registry

_CHANGE_WORTH_STORING = 0.05

log = logging.getLogger("modelbay")


class Footprint(msgspec.Struct, frozen=True):
    """One worker's resident bytes."""

    loaded: int
    """Once it has passed its examples."""
    peak: int
    """The most that it has had, in its load or since."""


class Footprints:
    """The measurements, which outlast the server. Owned by the budget, on the event loop.

    Backends that run the same files in the same way share one. Writes go to `writer`'s thread.
    """

    def __init__(self, database: Database, writer: Executor, registry: Registry, catalog: Catalog) -> None:
        """Forgets the versions that have been deleted."""
        self._registry = registry
        self._catalog = catalog
        self._database = database
        self._writer = writer
        self._measured: dict[str, Footprint] = {}
        digests = {version.manifest.digest for version in registry.versions()}
        for key, stored in database.all("footprints").items():
            if key.partition(" ")[0] in digests:
                self._measured[key] = msgspec.convert(stored, Footprint)
            else:
                writer.submit(self._store, key, None)
        self._stored = dict(self._measured)

    def measured(self, revision: Revision) -> Footprint | None:
        return self._measured.get(_key(revision))

    def estimate(self, revision: Revision, active: Revision) -> Footprint:
        """`active` is the revision that the same backend has now."""
        footprint = self.measured(revision) or self._guess_from(active, revision)
        if limit := settings_of(revision).memory_limit:
            return Footprint(min(footprint.loaded, int(limit)), min(footprint.peak, int(limit)))
        return footprint

    def _guess_from(self, active: Revision, revision: Revision) -> Footprint:
        """What the active revision has measured, if it has, corrected for the difference in size."""
        manifest = self._registry.resolve(revision.model).manifest
        footprint = self._guess(revision, manifest)
        old, old_version = self.measured(active), self._registry.get(active.model)
        if old and old_version and old_version.manifest.declared.impl == manifest.declared.impl:
            old_guess = self._guess(active, old_version.manifest)
            footprint = Footprint(
                max(old.loaded + footprint.loaded - old_guess.loaded, self._base(manifest) // 2),
                max(old.peak + footprint.peak - old_guess.peak, self._base(manifest) // 2),
            )
        return footprint

    def _guess(self, revision: Revision, manifest: Manifest) -> Footprint:
        base, size = self._base(manifest), sum(file.size for file in manifest.files)
        if settings_of(revision).device not in ("auto", "cpu"):  # The weights only pass through.
            return Footprint(base, base + size)
        return Footprint(base + size, base + size + size // 2)

    def _base(self, manifest: Manifest) -> int:
        try:
            return self._catalog.runtime(manifest.declared.impl)._base_memory
        except BundleError:  # Its plugin is not installed here. The load will say so.
            return Runtime._base_memory

    def record(self, revision: Revision, footprint: Footprint) -> None:
        key = _key(revision)
        self._measured[key] = footprint
        stored = self._stored.get(key)
        if not stored or _differ(stored.loaded, footprint.loaded) or _differ(stored.peak, footprint.peak):
            self._stored[key] = footprint
            self._writer.submit(self._store, key, footprint)

    def _store(self, key: str, footprint: Footprint | None) -> None:
        try:
            if footprint:
                self._database.put("footprints", key, footprint)
            else:
                self._database.delete("footprints", key)
        except OSError as error:  # It only costs the next start a guess.
            log.warning("a worker's measured memory was not stored: %s", error)


def _key(revision: Revision) -> str:
    settings = settings_of(revision)
    way = canonical_hash([settings.options, settings.device, settings.environment])
    return f"{revision.digest} {way[:16]}"


def _differ(old: int, new: int) -> bool:
    return abs(new - old) > _CHANGE_WORTH_STORING * old
