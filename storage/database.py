"""state.db: everything that changes after an import. A write is on disk when it returns."""

import errno
import sqlite3
import threading
from pathlib import Path
from typing import Any, Literal

import msgspec

from storage.errors import StorageError

Table = Literal["distros", "counters", "backends", "declarations"]

_EVENTS_KEPT = 1000
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
BEGIN;
CREATE TABLE IF NOT EXISTS distros (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS counters (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS backends (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS declarations (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY,
    backend TEXT NOT NULL, time TEXT NOT NULL, state TEXT NOT NULL, reason TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS events_by_backend ON events (backend, id);
COMMIT;
"""


class Event(msgspec.Struct, frozen=True):
    time: str
    state: str
    reason: str


class Database:
    """JSON values by key in each `Table`, and each backend's events."""

    def __init__(self, file: Path) -> None:
        self._lock = threading.Lock()
        try:
            self._connection = sqlite3.connect(file, check_same_thread=False)
            self._connection.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise StorageError(f"cannot open {file}: {error}") from None

    def close(self) -> None:
        with self._lock:
            self._connection.close()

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

    def events(self, backend: str) -> list[Event]:
        rows = self._run("SELECT time, state, reason FROM events WHERE backend = ? ORDER BY id", backend)
        return [Event(*row) for row in rows]

    def add_event(self, backend: str, event: Event) -> None:
        self._run("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", backend, *msgspec.structs.astuple(event))
        self.trim_events(backend, _EVENTS_KEPT)

    def trim_events(self, backend: str, keep: int) -> None:
        older = "SELECT id FROM events WHERE backend = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
        self._run(f"DELETE FROM events WHERE id IN ({older})", backend, keep)

    def _run(self, statement: str, *values: Any) -> list[Any]:
        try:
            with self._lock, self._connection:
                return self._connection.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
            raise OSError(code, f"state.db: {error}") from error
