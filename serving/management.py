"""The one way from other threads to the service on the event loop."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

import uvloop
from msgspec.structs import replace

from serving import schemas
from serving.access.audit import Change
from serving.access.callers import SERVER, Caller
from serving.evaluation.sets import LabelledSet
from serving.lifecycle.backend import Backend
from serving.lifecycle.operations import Operation
from serving.pool.request import Answer, Request
from serving.revisions import Strategy
from serving.service import Service
from settings.backend import BackendSettings
from settings.guards import Guards
from settings.keys import KeySettings
from settings.policy import PolicyChanges
from settings.server import ServerSettings
from storage.audit import AuditEntry, AuditFilter
from storage.database import Event
from storage.evaluations import StoredSet
from storage.records import Manifest, Version

P = ParamSpec("P")
T = TypeVar("T")


def _on_loop(
    method: Callable[Concatenate["Management", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Management", P], T]:
    """Make an async method into one that blocks its thread while the method runs on the loop."""

    @functools.wraps(method)
    def blocking(self: "Management", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return asyncio.run_coroutine_threadsafe(method(self, *args, **kwargs), self.loop).result()

    return blocking


class Management:
    """The service as Flask's threads and the commands see it. Its methods block: never call them on the loop.

    They return snapshots, so no backend, pool or queue is ever seen from another thread. The registry and
    the catalog are safe on any thread, so an import or an export uses them directly.

    Each request has one of its own, which keeps to the backends that its caller may use. `change` is the
    request's entry in the audit trail.
    """

    def __init__(
        self,
        service: Service,
        loop: asyncio.AbstractEventLoop,
        caller: Caller = SERVER,
        change: Change | None = None,
    ) -> None:
        self.loop = loop
        self.caller = caller
        self._service = service
        self._change = change
        # These are safe on any thread.
        self.settings = service.settings
        self.catalog = service.catalog
        self.registry = service.registry
        self.evaluations = service.evaluations
        self.staged = service.staged

    @_on_loop
    async def describe_change(self, /, **details: Any) -> None:
        """Add to the request's entry in the audit trail. The keys are those of `AuditEntry`."""
        if self._change:
            self._change.describe(**details)

    @_on_loop
    async def audit(self, wanted: AuditFilter, limit: int) -> list[AuditEntry]:
        return await self._service.audit.read(wanted, self.caller, limit)

    @_on_loop
    async def keys(self) -> list[schemas.Key]:
        return self._service.keys.all()

    @_on_loop
    async def add_key(self, settings: KeySettings) -> schemas.NewKey:
        return await self._service.keys.add(settings)

    @_on_loop
    async def revoke_key(self, name: str) -> schemas.Key:
        return await self._service.keys.revoke(name)

    def delete_version(self, address: str) -> Version:
        deleted = self.registry.delete(address, self._unlist_if_unused)
        self._sweep_environments()
        return deleted

    def prune(self, model: str, keep: int) -> tuple[list[Version], list[Version]]:
        outcome = self.registry.prune(model, keep, self._unlist_if_unused)
        self._sweep_environments()
        return outcome

    @_on_loop
    async def _sweep_environments(self) -> None:
        await self._service.sweep_environments()

    @_on_loop
    async def _unlist_if_unused(self, manifest: Manifest, unlist: Callable[[], None]) -> str | None:
        return self._service.unlist_if_unused(manifest, unlist)

    @_on_loop
    async def statuses(self) -> list[schemas.Backend]:
        return self._service.statuses(self.caller)

    @_on_loop
    async def status(self, id: str) -> schemas.Backend:
        return self._backend(id).status()

    @_on_loop
    async def named(self, name: str) -> schemas.Backend | None:
        """The backend with this id, or else this alias."""
        backend = self._service.named(name, self.caller)
        return backend.status() if backend else None

    @_on_loop
    async def events(self, id: str, *, with_reports: bool = True) -> list[Event]:
        return await self._backend(id).events(with_reports=with_reports)

    @_on_loop
    async def logs(self, id: str, after: int) -> list[schemas.LogLine]:
        return self._backend(id).logs(after)

    @_on_loop
    async def predict(self, id: str, request: Request) -> Answer:
        return await self._backend(id).predict(request)

    @_on_loop
    async def start(
        self, id: str | None, model: str, digest: str | None, changes: Mapping[str, Any], *, wait: bool
    ) -> schemas.Backend:
        id = id or self.registry.resolve(model).manifest.name
        if self._change:
            self._change.describe(backend=id)
        for name in (id, *(changes.get("aliases") or ())):
            self.caller.require_backend(name)
        backend = await self._service.start(id, model, digest, changes, wait=wait, change=self._change)
        return backend.status()

    @_on_loop
    async def stop(self, id: str) -> schemas.Backend:
        backend = self._backend(id)
        if self._change:
            self._change.describe(backend=id, model=backend.revision.model, digest=backend.revision.digest)
        await self._service.stop(id)
        return backend.status()

    @_on_loop
    async def switch(
        self,
        id: str,
        model: str,
        digest: str | None,
        changes: Mapping[str, Any],
        strategy: Strategy,
        guards: Guards,
        *,
        wait: bool,
    ) -> schemas.Backend:
        backend = self._to_change(id, changes, force=guards.force)
        operation = self._service.switch(id, model, digest, changes, strategy, guards)
        return await self._status_after(backend, operation, wait)

    @_on_loop
    async def change(
        self,
        id: str,
        changes: Mapping[str, Any],
        strategy: Strategy | None,
        *,
        force: bool = False,
        wait: bool,
    ) -> schemas.Backend:
        backend = self._to_change(id, changes, force=force)
        return await self._status_after(
            backend, self._service.change(id, changes, strategy, force=force), wait
        )

    @_on_loop
    async def compare(
        self, id: str, model: str, digest: str | None, changes: Mapping[str, Any], guards: Guards
    ) -> schemas.Backend:
        """The backend's status, with the comparison as its `rollout`. Raises only if there is no verdict."""
        if self._change:
            self._change.describe(action="compare")
        backend = self._to_change(id, {}, force=guards.force)
        operation = self._service.compare(id, model, digest, changes, guards)
        operation.report_to(self._change)
        await operation.done.wait()
        error = operation.error
        if error and (operation.cancelled or error.status != 422):
            raise error
        return replace(backend.status(), rollout=operation.rollout())

    @_on_loop
    async def cancel(self, id: str) -> schemas.Backend:
        backend = self._backend(id)
        operation = await backend.cancel()
        await operation.done.wait()
        return backend.status()

    @_on_loop
    async def change_policy(self, id: str, changes: PolicyChanges, *, replaces: bool) -> schemas.Policy:
        backend = self._backend(id)
        await backend.change_policy(changes, replaces=replaces)
        return backend.status().policy

    @_on_loop
    async def labelled_set(self, id: str) -> LabelledSet | None:
        return self._backend(id).safeguards.labelled

    @_on_loop
    async def change_set(
        self, id: str, stored: StoredSet | None, instead_of: LabelledSet | None = None
    ) -> None:
        await self._backend(id).change_set(stored, instead_of)

    @_on_loop
    async def promote(self, id: str, probation: float | None, *, force: bool, wait: bool) -> schemas.Backend:
        backend = self._to_change(id, {}, force=force)
        return await self._status_after(backend, backend.promote(probation, force=force), wait)

    @_on_loop
    async def rollback(
        self, id: str, if_current: str | None, if_target: str | None, strategy: Strategy | None, *, wait: bool
    ) -> schemas.Backend:
        backend = self._backend(id)
        operation = await self._service.rollback(id, if_current, strategy, if_target)
        return await self._status_after(backend, operation, wait)

    @_on_loop
    async def restart(self, id: str, strategy: Strategy | None, *, wait: bool) -> schemas.Backend:
        backend = self._backend(id)
        return await self._status_after(backend, backend.restart(strategy), wait)

    def _backend(self, id: str) -> Backend:
        return self._service.backend(id, self.caller)

    def _to_change(self, id: str, changes: Mapping[str, Any], *, force: bool) -> Backend:
        """The backend, if the caller may do this to it. A new alias could take a name from another team."""
        backend = self._backend(id)
        if force:
            self.caller.require_role("admin", "force")
        if "sample_size" in changes and _sample_size(changes) < backend.settings.sample_size:
            self.caller.require_role("admin", "a lower sample_size, which leaves the guards less to replay,")
        for alias in {*(changes.get("aliases") or ())} - backend.names():
            self.caller.require_backend(alias)
        return backend

    async def _status_after(self, backend: Backend, operation: Operation, wait: bool) -> schemas.Backend:
        operation.report_to(self._change)
        if wait:
            await operation.wait()
        return backend.status()


def _sample_size(changes: Mapping[str, Any]) -> int:
    """What it will be. Null brings the default back."""
    return BackendSettings.parse({"sample_size": changes["sample_size"]}).sample_size


@contextmanager
def embedded(settings: ServerSettings) -> Iterator[Management]:
    """A service without HTTP, whose loop runs in a background thread for as long as this lasts."""

    async def open_service() -> Service:
        return Service(settings)

    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="loop", daemon=True)
    thread.start()
    try:
        service = asyncio.run_coroutine_threadsafe(open_service(), loop).result()
        try:
            yield Management(service, loop)
        finally:
            asyncio.run_coroutine_threadsafe(service.drain(), loop).result()
            service.close()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
