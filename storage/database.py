"""state.db: everything that changes after an import."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from storage.sqlite import Sqlite

Table = Literal[
    "distros",
    "counters",
    "backends",
    "declarations",
    "policies",
    "evaluations",
    "locks",
    "keys",
    "metadata",
    "footprints",
]

_EVENTS_KEPT = 1000
_SCHEMA = """
CREATE TABLE IF NOT EXISTS distros (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS counters (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS backends (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS declarations (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS policies (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS evaluations (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS locks (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS keys (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS metadata (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS footprints (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY,
    backend TEXT NOT NULL, time TEXT NOT NULL, state TEXT NOT NULL, reason TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS events_by_backend ON events (backend, id);
-- Not a column of events, which earlier releases fill by position.
CREATE TABLE IF NOT EXISTS event_kinds (id INTEGER PRIMARY KEY, kind TEXT NOT NULL);
CREATE TRIGGER IF NOT EXISTS delete_event_kind AFTER DELETE ON events BEGIN
    DELETE FROM event_kinds WHERE id = old.id;
END;
CREATE TABLE IF NOT EXISTS event_reports (id INTEGER PRIMARY KEY, report TEXT NOT NULL);
CREATE TRIGGER IF NOT EXISTS delete_event_report AFTER DELETE ON events BEGIN
    DELETE FROM event_reports WHERE id = old.id;
END;
"""


class Event(msgspec.Struct, frozen=True):
    """A change of state. `kind` is its cause: start, restore, switch, canary, shadow, promote, rollback,
    change, compare, restart, stop, sleep, wake, retry, resume, refused or failed. Older events have none.
    The last event of a change has its `report`: the replay, the evaluation and the trial that judged it.
    """

    time: str
    state: str
    reason: str
    kind: str | None = None
    report: dict[str, Any] | None = None


class Database(Sqlite):
    """JSON values by key in each `Table`, and backends' events. One per server; any thread may use it."""

    def __init__(self, file: Path) -> None:
        super().__init__(file, _SCHEMA)

    def all(self, table: Table) -> dict[str, Any]:
        rows = self._run(f"SELECT key, value FROM {table}")
        return {key: msgspec.json.decode(value) for key, value in rows}

    def get(self, table: Table, key: str) -> Any:
        rows = self._run(f"SELECT value FROM {table} WHERE key = ?", key)
        return msgspec.json.decode(rows[0][0]) if rows else None

    def put(self, table: Table, key: str, value: Any) -> None:
        self._run(f"REPLACE INTO {table} VALUES (?, ?)", key, msgspec.json.encode(value).decode())

    def delete(self, table: Table, key: str) -> None:
        self._run(f"DELETE FROM {table} WHERE key = ?", key)

    def events(self, backend: str, *, with_reports: bool = True) -> list[Event]:
        rows = self._run(
            "SELECT time, state, reason, kind, CASE WHEN ? THEN report END FROM events "
            "LEFT JOIN event_kinds USING (id) LEFT JOIN event_reports USING (id) "
            "WHERE backend = ? ORDER BY id",
            with_reports,
            backend,
        )
        return [
            Event(time, state, reason, kind, report and msgspec.json.decode(report))
            for time, state, reason, kind, report in rows
        ]

    def add_report(self, backend: str, report: Any) -> None:
        """Attach it to the backend's last event, unless that has one."""
        last = "SELECT id, ? FROM events WHERE backend = ? ORDER BY id DESC LIMIT 1"
        self._run(
            f"INSERT OR IGNORE INTO event_reports {last}", msgspec.json.encode(report).decode(), backend
        )

    def add_event(self, backend: str, event: Event) -> None:
        with self._transaction() as connection:
            row = (backend, event.time, event.state, event.reason)
            added = connection.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", row)
            if event.kind:
                connection.execute("REPLACE INTO event_kinds VALUES (?, ?)", (added.lastrowid, event.kind))
        self.trim_events(backend, _EVENTS_KEPT)

    def trim_events(self, backend: str, keep: int) -> None:
        older = "SELECT id FROM events WHERE backend = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
        self._run(f"DELETE FROM events WHERE id IN ({older})", backend, keep)
