"""All that a server is, apart from HTTP: a registry, plugins, backends, jobs, keys and an audit trail."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

import msgspec

from backends.messages import MediaLimits
from backends.plugins.catalog import Catalog
from serving import importer, schemas
from serving.access.audit import AuditTrail, Change
from serving.access.callers import SERVER, Caller
from serving.access.keys import Keys
from serving.client.sources import open_source
from serving.concurrency import run_blocking
from serving.environments import Environments
from serving.errors import ModelbayError
from serving.jobs import Jobs
from serving.launchers.base import Launcher
from serving.launchers.local import LocalLauncher
from serving.lifecycle.backend import Backend
from serving.lifecycle.journal import SHUTDOWN, Journal, Stored
from serving.lifecycle.memory.budget import MemoryBudget
from serving.lifecycle.memory.footprints import Footprints
from serving.lifecycle.memory_series import MemorySeries
from serving.lifecycle.operations import Operation
from serving.lifecycle.safeguards import Safeguards, Stores
from serving.metrics import Metrics
from serving.pool.pool import Dependencies
from serving.revisions import Revision, Strategy
from settings.backend import BackendSettings
from settings.guards import Guards
from settings.server import ServerSettings
from storage.audit import AuditStore
from storage.bundle import StagedBundle
from storage.database import Database
from storage.evaluations import EvaluationStore
from storage.folder import StorageFolder
from storage.jobs import JobStore
from storage.names import nearest
from storage.records import Manifest
from storage.registry import Registry
from storage.samples import SampleStore
from storage.staging import Limits
from storage.vault import Vault


class Service:
    """Owns the storage folder, the backends and the jobs. Lives on the event loop, and is made there.

    Other threads go through `Management`. Only `settings`, `catalog`, `registry`, `database`,
    `evaluations` and `staged` are safe on any thread.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.catalog = Catalog()
        runtime_settings = self.catalog.checked_settings(settings.runtimes)
        self._folder = StorageFolder(settings.storage)
        self.database = Database(self._folder.database)
        limits = Limits(settings.max_bundle_size, settings.max_bundle_files)
        vault = Vault(settings.identity, settings.memory_folder, settings.storage)
        self.registry = Registry(self._folder, self.database, limits, vault)
        self.metrics = Metrics(lambda: self.statuses(SERVER), lambda: self.keys.all())
        self.backends: dict[str, Backend] = {}
        self.started = False
        """True once every stored or declared backend has loaded, or failed to."""
        self.draining = False

        self._journal_writer = ThreadPoolExecutor(1, "journal")
        self._audit_store = AuditStore(self._folder.database)
        self.audit = AuditTrail(self._audit_store, self._journal_writer)
        self.keys = Keys(self.database, settings)
        self._environments = Environments(settings, self._folder, self.database, self.registry)
        self._dependencies = Dependencies(
            registry=self.registry,
            catalog=self.catalog,
            launcher=_launcher(settings, self._folder),
            environments=self._environments,
            metrics=self.metrics,
            runtime_settings=runtime_settings,
            media_limits=MediaLimits(
                settings.max_image_pixels,
                settings.max_audio_seconds,
                settings.max_video_seconds,
                settings.max_video_frames,
            ),
        )
        self.memory_budget = self._open_memory_budget()
        self.metrics.register(MemorySeries(self.backends, self.memory_budget))
        job_store = JobStore(self._folder.jobs, settings.max_jobs, settings.max_jobs_size, settings.job_ttl)
        self.jobs = Jobs(job_store, settings.max_jobs_size, self.backends, self.metrics)
        stored_backends = self.database.all("backends")
        self._stores = self._open_stores(stored_backends.keys())
        self.evaluations = self._stores.evaluations
        for id, stored in stored_backends.items():
            self.add_backend(id, msgspec.convert(stored, Stored), is_stored=True)

    def _open_memory_budget(self) -> MemoryBudget | None:
        if not self.settings.memory_budget:
            return None
        footprints = Footprints(self.database, self._journal_writer, self.registry, self.catalog)
        return MemoryBudget(int(self.settings.memory_budget), footprints)

    def _open_stores(self, ids: Collection[str]) -> Stores:
        """Removes what a crash in the middle of a stop has left of other backends."""
        for table in ("policies", "evaluations"):
            for id in self.database.all(table).keys() - ids:
                self.database.delete(table, id)
        sets = {stored["folder"] for stored in self.database.all("evaluations").values()}
        evaluations, samples = EvaluationStore(self._folder, sets), SampleStore(self._folder, ids)
        return Stores(self.database, evaluations, samples, self.catalog, self.settings.policy)

    @property
    def ready(self) -> bool:
        return self.started and not self.draining

    def mark_started(self) -> None:
        self.started = True

    async def drain(self) -> None:
        """Stop every backend. The stored state stays, for the next start."""
        self.draining = True
        self.jobs.stop_taking()
        backends = list(self.backends.values())
        for backend in backends:
            with suppress(ModelbayError):  # It is being stopped already.
                await backend.stop(SHUTDOWN, forget=False)
        for backend in backends:
            await backend.settled()
            await backend.safeguards.close(forget=False)
        await self.jobs.wait()
        await run_blocking(self._dependencies.launcher.close)

    def close(self) -> None:
        """Give up the storage folder, after `drain`."""
        self._journal_writer.shutdown()
        self.jobs.close()
        self._audit_store.close()
        self.database.close()
        self._folder.close()

    @contextmanager
    def staged(self, source: str) -> Iterator[StagedBundle]:
        """Unpack and check a folder, a file, a Hub name or a URL. This blocks."""
        with closing(open_source(source)) as upload:
            stream = importer.ChunkReader(upload.chunks)
            with importer.staged(self.registry, self.catalog, stream, upload.filename) as bundle:
                yield bundle

    def unlist_if_unused(self, manifest: Manifest, unlist: Callable[[], None]) -> str | None:
        """The part of deleting a version that must happen on the loop. Returns why it is in use, if it is."""
        for backend in self.backends.values():
            if use := backend.use_of(manifest):
                return use
        unlist()
        self.metrics.drop(model=manifest.name, version=manifest.version)
        return None

    async def sweep_environments(self) -> None:
        """Remove unused environments. Those that a backend runs, tries or would roll back to are kept."""
        in_use = {
            revision.digest
            for backend in self.backends.values()
            for revision in (backend.revision, backend.candidate(), backend.previous())
            if revision
        }
        await run_blocking(self._environments.sweep, in_use)

    # Finding backends. Whether one exists outside a caller's scope is not for that caller to know.

    def visible_backends(self, caller: Caller) -> list[Backend]:
        """In the order of their ids."""
        return [backend for id, backend in sorted(self.backends.items()) if caller.sees(id)]

    def backend(self, id: str, caller: Caller) -> Backend:
        caller.require_backend(id)
        if backend := self.backends.get(id):
            return backend
        if not self.started:
            raise ModelbayError("not_ready", f"the server is starting, and has no backend {id[:200]!r} yet")
        ids = [backend.id for backend in self.visible_backends(caller)]
        way_out = f"start it, or {nearest(id[:200], ids)}" if ids else "start it first"
        raise ModelbayError("backend_not_found", f"there is no backend {id[:200]!r}; {way_out}")

    def named(self, name: str, caller: Caller) -> Backend | None:
        """The backend with this id, or else this alias."""
        if backend := self.backends.get(name):
            return backend if caller.sees(name) else None
        aliased = (
            backend
            for backend in self.backends.values()
            if name in backend.revision.settings.get("aliases", ()) and caller.sees(backend.id)
        )
        return next(aliased, None)

    def find_backend(self, name: str, caller: Caller, version: str | None = None) -> Backend:
        """The backend with this id or alias. Raises if there is none, or if it is not on that version."""
        backend = self.named(name, caller) or self.backend(name, caller)
        if version is not None:
            backend.check_version(version)
        return backend

    def refuse_taken_names(self, id: str, aliases: Iterable[str] | None) -> None:
        for other in self.backends.values():
            if other.id != id and (taken := other.names() & {id, *(aliases or ())}):
                message = (
                    f'the name "{min(taken)}" belongs to the backend "{other.id}"; take it off there first'
                )
                raise ModelbayError("backend_exists", message, "aliases")

    def statuses(self, caller: Caller) -> list[schemas.Backend]:
        return [backend.status() for backend in self.visible_backends(caller)]

    # Adding and removing backends

    def add_backend(self, id: str, stored: Stored, *, is_stored: bool = False) -> Backend:
        """Add a backend that has not loaded. Unless it is stored, deal with its id's old jobs first."""
        self._refuse_to_add(id)
        safeguards = Safeguards(id, self._stores, is_stored=is_stored)
        backend = Backend(id, stored, self._dependencies, self._journal(id), safeguards, self.memory_budget)
        self.backends[id] = backend
        return backend

    def untried(self, manifest: Manifest, settings: dict[str, Any]) -> Stored:
        """The state of a new backend, before its first load."""
        defaults = self._environments.usable_defaults(manifest)
        return Stored((Revision(manifest.ref, manifest.digest, settings, ran=False, defaults=defaults),))

    async def fail_jobs_unless_starting(self, id: str) -> None:
        """A declared backend that is not stored keeps its jobs only if a restart cut its start short."""
        if not await self._journal(id).was_starting():
            await self.jobs.fail_queued(id)

    async def start(
        self,
        id: str | None,
        model: str,
        digest: str | None,
        changes: Mapping[str, Any],
        *,
        wait: bool,
        change: Change | None = None,
    ) -> Backend:
        """Serve a version under a new id. If the caller waits and it fails, nothing of it stays."""
        settings = BackendSettings().changed(changes).given()
        id = id or self._find(model, digest).name

        def checked_manifest() -> Manifest:
            manifest = self._find(model, digest)
            self.refuse_taken_names(id, settings.get("aliases"))
            self._refuse_to_add(id)
            return manifest

        checked_manifest()
        await self.jobs.fail_queued(id)  # A crash or a full disk may have left those of a stopped backend.
        manifest = checked_manifest()  # Again, as anything may have changed meanwhile.

        backend = self.add_backend(id, self.untried(manifest, settings))
        operation = backend.start(manifest, {})
        operation.report_to(change)
        try:
            if wait:
                await operation.wait()
            else:  # Nobody is there to hear of a failure, so it has to be found later.
                await backend.store()
        except Exception:
            with suppress(ModelbayError):  # Someone else is stopping it.
                await self._stop(backend, "the start failed", forget=False)
            raise
        return backend

    async def stop(self, id: str) -> Backend:
        backend = self.backend(id, SERVER)
        await self._stop(backend, "stopped on request", forget=True)
        return backend

    async def _stop(self, backend: Backend, reason: str, *, forget: bool) -> None:
        operation = await backend.stop(reason, forget=forget)
        await operation.wait()
        with suppress(OSError):  # Then the server's next start does it.
            await backend.safeguards.close(forget=True)
        del self.backends[backend.id]
        self.metrics.drop(backend=backend.id)
        try:
            await self._journal(backend.id).clear_events()
        finally:
            with suppress(OSError):  # Then the jobs' own runners do it, or the id's next start.
                await self.jobs.fail_queued(backend.id)
        await self.sweep_environments()

    def _refuse_to_add(self, id: str) -> None:
        if self.draining:
            raise ModelbayError("not_ready", "the server is shutting down")
        if id in self.backends:
            raise ModelbayError(
                "backend_exists", f'the backend "{id}" exists; use switch, or another id', "id"
            )

    def _journal(self, id: str) -> Journal:
        return Journal(self.database, self._journal_writer, self.audit, id)

    # Changing backends, where that concerns the registry or other backends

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
        self.refuse_taken_names(id, changes.get("aliases"))
        return self.backend(id, SERVER).switch(self._find(model, digest), changes, strategy, guards)

    def compare(
        self, id: str, model: str, digest: str | None, changes: Mapping[str, Any], guards: Guards
    ) -> Operation:
        return self.backend(id, SERVER).compare(self._find(model, digest), changes, guards)

    def change(
        self, id: str, changes: Mapping[str, Any], strategy: Strategy | None, *, force: bool = False
    ) -> Operation:
        self.refuse_taken_names(id, changes.get("aliases"))
        return self.backend(id, SERVER).change(changes, strategy, force=force)

    async def rollback(
        self, id: str, if_current: str | None, strategy: Strategy | None, if_target: str | None = None
    ) -> Operation:
        backend = self.backend(id, SERVER)
        leaving = if_current and self._as_ref(if_current, backend)
        expected = if_target and self._as_ref(if_target, backend)

        def check(target: Revision) -> None:
            if expected not in (None, target.model):
                message = (
                    f'"{id}" would go back to {target.model}, not to {expected}, so nothing was rolled back'
                )
                raise ModelbayError("version_conflict", message, "if_target")
            self.refuse_taken_names(id, target.settings.get("aliases"))

        return await backend.rollback(leaving, strategy, check)

    def _as_ref(self, address: str, backend: Backend) -> str:
        """name:version for implhash:version, or for a bare version of the backend's own model."""
        model, colon, label = address.rpartition(":")
        named = self.registry.versions(model if colon else backend.revision.model.partition(":")[0])
        return f"{named[0].manifest.name}:{label}" if named else address

    def _find(self, model: str, digest: str | None) -> Manifest:
        manifest = self.registry.resolve(model).manifest
        if digest is not None and digest.lower().removeprefix("sha256:") != manifest.digest.partition(":")[2]:
            message = f"{manifest.ref} has the digest {manifest.digest}, not {digest[:200]}"
            raise ModelbayError("digest_mismatch", message, "digest")
        return manifest


def _launcher(settings: ServerSettings, folder: StorageFolder) -> Launcher:
    if not settings.cluster:
        return LocalLauncher(folder.temporary, settings.environments)
    from serving.launchers.ray.launcher import RayLauncher

    return RayLauncher(settings.cluster, settings.environments)
