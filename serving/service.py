"""Everything that a server is, apart from HTTP: a registry, plugins and backends."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import msgspec

from backends.messages import MediaLimits
from backends.plugins.catalog import Catalog
from serving import importer, schemas
from serving.client.sources import open_source
from serving.errors import ModelbayError
from serving.jobs import Jobs
from serving.launchers.base import Launcher
from serving.launchers.local import LocalLauncher
from serving.lifecycle.backend import Backend
from serving.lifecycle.journal import SHUTDOWN, Journal, Stored
from serving.lifecycle.operations import Operation
from serving.lifecycle.status import status_of
from serving.metrics import Metrics
from serving.pool.pool import Site
from serving.revisions import Revision, Strategy
from settings.backend import BackendSettings
from settings.guards import Guards
from settings.server import ServerSettings
from storage.bundle import StagedBundle
from storage.database import Database
from storage.folder import StorageFolder
from storage.jobs import JobStore
from storage.names import nearest
from storage.records import Manifest, Version
from storage.registry import Registry
from storage.staging import Limits
from storage.vault import Vault


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.catalog = Catalog()
        runtime_settings = self.catalog.checked_settings(settings.runtimes)
        self._folder = StorageFolder(settings.storage)
        self.database = Database(self._folder.database)
        limits = Limits(settings.max_bundle_size, settings.max_bundle_files)
        vault = Vault(settings.identity, settings.memory_folder, settings.storage)
        self.registry = Registry(self._folder, self.database, limits, vault)
        self.metrics = Metrics(self.statuses)
        self.started = threading.Event()
        """Set once every stored or declared backend has loaded, or failed to."""
        self.draining = False
        launcher = _launcher(settings, self._folder)
        media_limits = MediaLimits(settings.max_image_pixels, settings.max_audio_seconds)
        self._site = Site(self.registry, self.catalog, launcher, self.metrics, runtime_settings, media_limits)
        # One lock for the set of backends and for deletes, so that no version goes as a backend takes it up.
        self._lock = self.registry.no_deletes
        self.backends: dict[str, Backend] = {}  # Replaced, never edited, so that readers need no lock.
        self._job_store = JobStore(
            self._folder.jobs, settings.max_jobs, settings.max_jobs_size, settings.job_ttl
        )
        self.jobs = Jobs(self._job_store, lambda id: self.backends.get(id))
        for id, stored in self.database.all("backends").items():
            self._add(id, msgspec.convert(stored, Stored), keeps_jobs=True)

    def close(self) -> None:
        """Drain every backend. The stored state stays, for the next start."""
        with self._lock:
            self.draining = True
            self.jobs.stop_taking()
            stops = [
                each.machine.operation if each.machine.stopping else each.stop(SHUTDOWN, for_good=False)
                for each in self.backends.values()
            ]
        for operation in filter(None, stops):
            operation.done.wait()
        self.jobs.wait()
        self._site.launcher.close()

    def release(self) -> None:
        """Give up the storage folder."""
        self.database.close()
        self._job_store.close()
        self._folder.close()

    def staged(self, source: str) -> AbstractContextManager[StagedBundle]:
        upload = open_source(source)
        return importer.staged(
            self.registry, self.catalog, importer.ChunkReader(upload.chunks), upload.filename
        )

    def delete_version(self, address: str) -> Version:
        version = self.registry.delete(address, self._use_of)
        self.metrics.drop(model=version.manifest.name, version=version.manifest.version)
        return version

    def prune(self, model: str, keep: int) -> tuple[list[Version], list[Version]]:
        deleted, kept = self.registry.prune(model, keep, self._use_of)
        for version in deleted:
            self.metrics.drop(model=version.manifest.name, version=version.manifest.version)
        return deleted, kept

    def backend(self, id: str) -> Backend:
        if backend := self.backends.get(id):
            return backend
        if not self.started.is_set():
            raise ModelbayError("not_ready", f"the server is starting, and has no backend {id[:200]!r} yet")
        way_out = (
            f"start it, or {nearest(id[:200], sorted(self.backends))}" if self.backends else "start it first"
        )
        raise ModelbayError("backend_not_found", f"there is no backend {id[:200]!r}; {way_out}")

    def named(self, name: str) -> Backend | None:
        """The backend with this id, or else this alias."""
        aliased = (each for each in self.backends.values() if name in each.active.settings.get("aliases", ()))
        return self.backends.get(name) or next(aliased, None)

    def refuse_taken_names(self, id: str, aliases: Iterable[str] | None) -> None:
        for other in self.backends.values():
            if other.id != id and (taken := other.names() & {id, *(aliases or ())}):
                message = (
                    f'the name "{min(taken)}" belongs to the backend "{other.id}"; take it off there first'
                )
                raise ModelbayError("backend_exists", message, "aliases")

    def statuses(self) -> list[schemas.Backend]:
        return [status_of(backend) for _, backend in sorted(self.backends.items())]

    def add_backend(self, id: str, stored: Stored) -> Backend:
        """Add a declared backend that is not stored. If a restart cut its start short, it keeps its jobs."""
        return self._add(id, stored, keeps_jobs=Journal(self.database, id).was_starting())

    def _add(self, id: str, stored: Stored, *, keeps_jobs: bool) -> Backend:
        with self._lock:
            if self.draining:
                raise ModelbayError("not_ready", "the server is shutting down")
            if id in self.backends:
                raise ModelbayError(
                    "backend_exists", f'the backend "{id}" exists; use switch, or another id', "id"
                )
            if not keeps_jobs:  # A crash or a full disk may have left those of a stopped backend queued.
                self.jobs.fail_queued(id)
            backend = Backend(id, stored, self._site, Journal(self.database, id))
            self.backends = {**self.backends, id: backend}
            return backend

    def start(
        self, id: str | None, model: str, digest: str | None, changes: Mapping[str, Any], *, wait: bool
    ) -> Backend:
        given = BackendSettings().changed(changes).given()
        with self._lock:
            manifest = self._find(model, digest)
            self.refuse_taken_names(id or manifest.name, given.get("aliases"))
            untried = Stored((Revision(manifest.ref, manifest.digest, given, ran=False),))
            backend = self._add(id or manifest.name, untried, keeps_jobs=False)
            try:
                if not wait:  # Nobody is there to hear of a failure, so it has to be found later.
                    backend.journal.commit(untried)
            except OSError:
                self._remove(backend)
                raise
            operation = backend.switch(manifest, {}, "overlap", None)
        if wait:
            operation.done.wait()
            if operation.error and not backend.machine.stopping:
                backend.stop("the start failed", for_good=False).wait()
                self._remove(backend)
            operation.wait()
        return backend

    def switch(
        self,
        id: str,
        model: str,
        digest: str | None,
        changes: Mapping[str, Any],
        strategy: Strategy,
        guards: Guards,
    ) -> Operation:
        if strategy == "replace" and guards.needs_both:
            message = (
                "canary, shadow and probation run both versions at once, so they need the overlap strategy"
            )
            raise ModelbayError("invalid_input", message, "strategy")
        with self._lock:
            self.refuse_taken_names(id, changes.get("aliases"))
            return self.backend(id).switch(self._find(model, digest), changes, strategy, guards)

    def change(self, id: str, changes: Mapping[str, Any], strategy: Strategy | None) -> Operation:
        with self._lock:
            self.refuse_taken_names(id, changes.get("aliases"))
            return self.backend(id).change(changes, strategy)

    def rollback(
        self, id: str, if_current: str | None, strategy: Strategy | None, if_target: str | None = None
    ) -> Operation:
        def check(target: Revision) -> None:
            if expected not in (None, target.model):
                message = (
                    f'"{id}" would go back to {target.model}, not to {expected}, so nothing was rolled back'
                )
                raise ModelbayError("version_conflict", message, "if_target")
            self.refuse_taken_names(id, target.settings.get("aliases"))

        with self._lock:
            backend = self.backend(id)
            leaving = if_current and self._as_ref(if_current, backend)
            expected = if_target and self._as_ref(if_target, backend)
            return backend.rollback(leaving, strategy, check)

    def _as_ref(self, address: str, backend: Backend) -> str:
        """name:version for implhash:version, or for a bare version of the backend's own model."""
        model, colon, label = address.rpartition(":")
        named = self.registry.versions(model if colon else backend.active.model.partition(":")[0])
        return f"{named[0].manifest.name}:{label}" if named else address

    def stop(self, id: str) -> Backend:
        backend = self.backend(id)
        backend.stop("stopped on request", for_good=True).wait()
        self._remove(backend)
        return backend

    def _remove(self, backend: Backend) -> None:
        with self._lock:
            if self.backends.get(backend.id) is not backend:  # A failed start and a stop may both get here.
                return
            try:
                backend.journal.clear_events()
            finally:
                self.metrics.drop(backend=backend.id)
                self.backends = {id: each for id, each in self.backends.items() if each is not backend}
                with suppress(OSError):  # Then the jobs' own threads do it, or the id's next start.
                    self.jobs.fail_queued(backend.id)

    def _find(self, model: str, digest: str | None) -> Manifest:
        manifest = self.registry.resolve(model).manifest
        if digest is not None and digest.lower().removeprefix("sha256:") != manifest.digest.partition(":")[2]:
            message = f"{manifest.ref} has the digest {manifest.digest}, not {digest[:200]}"
            raise ModelbayError("digest_mismatch", message, "digest")
        return manifest

    def _use_of(self, manifest: Manifest) -> str | None:
        return next(filter(None, (backend.use_of(manifest) for backend in self.backends.values())), None)


def _launcher(settings: ServerSettings, folder: StorageFolder) -> Launcher:
    if not settings.cluster:
        return LocalLauncher(folder.temporary, settings.environments)
    from serving.launchers.ray.launcher import RayLauncher

    return RayLauncher(settings.cluster, settings.environments)
