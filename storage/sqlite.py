"""One SQLite file, shared between threads. A write is on disk when it returns."""

import errno
import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from storage.disk import OWNER_ONLY
from storage.errors import StorageError

_BUSY_SECONDS = 120
"""How long a write waits for another connection's. state.db has two, and a disk may stall for long."""

log = logging.getLogger("modelbay")


class Sqlite:
    """The base of the stores that use SQLite: one connection, which any thread may use, behind a lock."""

    def __init__(self, file: Path, schema: str) -> None:
        self._lock = threading.RLock()
        self._name = file.name
        try:
            _make_private(file.resolve())
            self._connection = sqlite3.connect(file, timeout=_BUSY_SECONDS, check_same_thread=False)
            self._connection.executescript(
                f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; BEGIN; {schema} COMMIT;"
            )
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"cannot open {file}: {error}") from None

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._transaction() as connection:
            return connection.execute(statement, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connection:
                yield self._connection
        except sqlite3.OperationalError as error:
            raise as_os_error(error, self._name) from error


def as_os_error(error: sqlite3.Error, file_name: str) -> OSError:
    """So that callers meet a full or a failing disk in one form."""
    code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
    return OSError(code, f"{file_name}: {error}")


def _make_private(database: Path) -> None:
    """Create the database for its owner alone, or restrict one that exists.

    SQLite gives new -wal and -shm files the database's mode, but reuses those that a killed server left.
    """
    if not database.exists():
        database.touch(OWNER_ONLY)
    for suffix in ("", "-wal", "-shm"):
        file = database.with_name(database.name + suffix)
        try:
            if file.is_file():
                file.chmod(OWNER_ONLY)
        except OSError as error:  # It is another user's, or the file system has no modes.
            log.warning("other users may be able to read %s; chmod 600 failed: %s", file, error.strerror)
