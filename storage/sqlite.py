"""One SQLite file, shared between threads. A write is on disk when it returns."""

import errno
import sqlite3
import threading
from pathlib import Path
from typing import Any

from storage.errors import StorageError


class Sqlite:
    def __init__(self, file: Path, schema: str) -> None:
        self._lock, self._name = threading.RLock(), file.name
        try:
            self._connection = sqlite3.connect(file, check_same_thread=False)
            self._connection.executescript(
                f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; BEGIN; {schema} COMMIT;"
            )
        except sqlite3.Error as error:
            raise StorageError(f"cannot open {file}: {error}") from None

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _run(self, statement: str, *values: Any) -> list[Any]:
        try:
            with self._lock, self._connection:
                return self._connection.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
            raise OSError(code, f"{self._name}: {error}") from error
