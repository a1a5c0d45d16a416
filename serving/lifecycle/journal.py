"""What is stored about one backend: its history, trial and events, and its last declaration."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal, TypeVar

import msgspec

from serving.access.audit import AuditTrail, Change
from serving.access.callers import SERVER
from serving.revisions import History, Plan
from serving.schemas import Report, Rollout, State, now
from storage.database import Database, Event

T = TypeVar("T")

SHUTDOWN = "the server is shutting down"
"""The reason in the events of a backend that stops only because the server does. Part of what is stored."""

log = logging.getLogger("modelbay")


class Stored(msgspec.Struct, omit_defaults=True):
    history: History
    plan: Plan | None = None
    rollout: Rollout = Rollout()
    last_restart: Rollout | None = None


class Journal:
    """Used on the event loop. All its reads and writes run on `writer`, one thread that keeps the order."""

    def __init__(self, database: Database, writer: Executor, audit: AuditTrail, backend_id: str) -> None:
        self._database = database
        self._writer = writer
        self._audit = audit
        self._backend_id = backend_id
        self._declaration: Any = None

    def expect_declaration(self, declaration: Any) -> None:
        """It counts as applied at the next commit: its own, or that of a user's change which overrules it."""
        self._declaration = declaration

    async def commit(self, stored: Stored) -> None:
        """Return once it is on disk."""
        await self._run(self._database.put, "backends", self._backend_id, stored)
        await self._store_declaration()

    async def forget(self) -> None:
        await self._run(self._database.delete, "backends", self._backend_id)
        await self._store_declaration()

    def record(self, state: State, reason: str, kind: str) -> None:
        """Log an event, and store it in the background."""
        level = logging.ERROR if state is State.ERROR else logging.INFO
        log.log(level, "%s: %s", state, reason, extra={"backend": self._backend_id})
        self._writer.submit(
            self._store_or_log, self._database.add_event, Event(now(), state.value, reason, kind)
        )

    def record_report(self, report: Report) -> None:
        """Store it in the background, with the last event."""
        self._writer.submit(self._store_or_log, self._database.add_report, report)

    def record_outcome(self, field: Literal["rollout", "last_restart"], outcome: Rollout) -> None:
        """Update only this field of what is stored, in the background."""

        def update(backend_id: str, value: Rollout) -> None:
            if stored := self._database.get("backends", backend_id):
                self._database.put("backends", backend_id, stored | {field: value})

        self._writer.submit(self._store_or_log, update, outcome)

    def automatic_change(self, action: str, reason: str) -> Change:
        """The audit trail's entry for a change that nobody asked for."""
        return self._audit.change(SERVER.name, action, backend=self._backend_id, reason=reason)

    async def flush(self) -> None:
        """Return once the events so far are stored."""
        await self._run(lambda: None)

    async def events(self, *, with_reports: bool = False) -> list[Event]:
        return await self._run(lambda: self._database.events(self._backend_id, with_reports=with_reports))

    async def clear_events(self) -> None:
        await self._run(self._database.trim_events, self._backend_id, 0)

    async def was_starting(self) -> bool:
        """Whether the last server ended while this backend had neither run yet, nor been stopped.

        Such a backend is not stored, and nor is a stopped one. Only their events tell them apart.
        """
        for event in reversed(await self.events()):
            if event.state == State.INITIALIZED:
                return True
            has_run = event.state in (State.LOADED, State.RUNNING, State.CLEANED)
            if has_run or (event.state == State.EXITING and event.reason != SHUTDOWN):
                return False
        return False

    async def _store_declaration(self) -> None:
        if self._declaration is not None:
            await self._run(self._database.put, "declarations", self._backend_id, self._declaration)
            self._declaration = None

    def _store_or_log(self, store: Callable[[str, T], None], value: T) -> None:
        try:
            store(self._backend_id, value)
        except OSError as error:  # A full disk must not stop a backend halfway through a change.
            log.error("the event was not stored: %s", error, extra={"backend": self._backend_id})

    def _run(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._writer, function, *arguments)
