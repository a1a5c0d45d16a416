"""What is written down about one backend: its history, trial and events, and its last declaration."""

import logging
from typing import Any

import msgspec

from serving.lifecycle.states import State
from serving.revisions import History, Plan
from serving.schemas import Rollout, now
from storage.database import Database, Event

SHUTDOWN = "the server is shutting down"
"""The reason in the events of a backend that stops only because the server does. Part of what is stored."""

log = logging.getLogger("modelbay")


class Stored(msgspec.Struct, omit_defaults=True):
    history: History
    plan: Plan | None = None
    rollout: Rollout = Rollout()


class Journal:
    def __init__(self, database: Database, backend: str) -> None:
        self._database = database
        self._backend = backend
        self.declaration: Any = None
        """A declaration counts as applied once it commits, or once a user's own change has overruled it."""

    def commit(self, stored: Stored) -> None:
        self._database.put("backends", self._backend, stored)
        self._settle_declaration()

    def forget(self) -> None:
        self._database.delete("backends", self._backend)
        self._settle_declaration()

    def record(self, state: State, reason: str) -> None:
        level = logging.ERROR if state is State.ERROR else logging.INFO
        log.log(level, "%s: %s", state, reason, extra={"backend": self._backend})
        try:
            self._database.add_event(self._backend, Event(now(), state.value, reason))
        except OSError as error:  # A full disk must not stop a backend halfway through a change.
            log.error("the event was not stored: %s", error, extra={"backend": self._backend})

    def events(self) -> list[Event]:
        return self._database.events(self._backend)

    def was_starting(self) -> bool:
        """Whether the last server ended while this backend had neither run yet, nor been stopped.

        Such a backend is not stored, and nor is a stopped one. Only their events tell them apart.
        """
        for event in reversed(self.events()):
            if event.state == State.INITIALIZED:
                return True
            has_run = event.state in (State.LOADED, State.RUNNING, State.CLEANED)
            if has_run or (event.state == State.EXITING and event.reason != SHUTDOWN):
                return False
        return False

    def clear_events(self) -> None:
        self._database.trim_events(self._backend, 0)

    def _settle_declaration(self) -> None:
        if self.declaration is not None:
            self._database.put("declarations", self._backend, self.declaration)
            self.declaration = None
