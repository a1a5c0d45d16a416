"""jobs.db: queued requests and their results. It is separate, so its large writes do not block state.db."""

import hashlib
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from storage.errors import JobConflict, StoreFull, TooLarge
from storage.sqlite import Sqlite

_SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, backend TEXT NOT NULL,
    status TEXT NOT NULL, created REAL NOT NULL, expires REAL NOT NULL, request_sha256 TEXT NOT NULL,
    size INTEGER NOT NULL, content BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS jobs_in_order ON jobs (status, backend, number);
CREATE INDEX IF NOT EXISTS jobs_by_expiry ON jobs (expires, size);
"""
_COLUMNS = "number, id, backend, status, created, expires, content"


class StoredJob(NamedTuple):
    number: int
    """Unique for all time, even if a job's id is reused."""
    id: str
    backend: str
    status: str
    """queued, done or failed."""
    created: float
    expires: float
    content: bytes
    """The request while it is queued; then the result."""


class JobStore(Sqlite):
    """The table of jobs, bounded in count and bytes. One per server; any thread may use it."""

    def __init__(self, file: Path, max_jobs: int, max_bytes: int, lifetime: float) -> None:
        super().__init__(file, _SCHEMA)
        self._max_jobs = max_jobs
        self._max_bytes = max_bytes
        self._lifetime = lifetime

    def add(self, id: str, backend: str, request: bytes) -> StoredJob:
        """Queue a job. If one with this id and request exists, this is a retry: return that one."""
        sha256 = hashlib.sha256(request).hexdigest()
        now = time.time()
        with self._lock:
            earlier = self._run("SELECT backend, request_sha256 FROM jobs WHERE id = ?", id)
            if earlier and earlier[0] != (backend, sha256):
                raise JobConflict(f'the job "{id}" exists with another request; give a new id, or delete it')
            if not earlier:
                self._check_capacity(len(request), jobs=1)
                row = (id, backend, now, now + self._lifetime, sha256, len(request), request)
                self._run("INSERT INTO jobs VALUES (NULL, ?, ?, 'queued', ?, ?, ?, ?, ?)", *row)
            return self._find("id = ?", id)[0]

    def get(self, id: str) -> StoredJob | None:
        return next(iter(self._find("id = ?", id)), None)

    def next(self, backend: str, excluding: Collection[int]) -> StoredJob | None:
        """Return the backend's oldest queued job whose number is not in `excluding`."""
        wanted = f"status = 'queued' AND backend = ? AND number NOT IN ({','.join('?' * len(excluding))})"
        return next(iter(self._find(f"{wanted} ORDER BY number LIMIT 1", backend, *excluding)), None)

    def backends(self) -> list[str]:
        """Return the ids of the backends that have queued jobs."""
        return [
            backend for (backend,) in self._run("SELECT DISTINCT backend FROM jobs WHERE status = 'queued'")
        ]

    def finish(self, job: StoredJob, status: str, result: bytes) -> None:
        with self._lock:
            if status == "done":  # An error is small, and must always fit.
                self._check_capacity(len(result) - len(job.content), jobs=0)
            values = (status, time.time() + self._lifetime, len(result), result, job.number)
            self._run(
                "UPDATE jobs SET status = ?, expires = ?, size = ?, content = ? "
                "WHERE number = ? AND status = 'queued'",
                *values,
            )

    def fail_queued(self, backend: str, error: bytes) -> None:
        self._run(
            "UPDATE jobs SET status = 'failed', expires = ?, size = ?, content = ? "
            "WHERE status = 'queued' AND backend = ?",
            *(time.time() + self._lifetime, len(error), error, backend),
        )

    def delete(self, job: StoredJob) -> None:
        self._run("DELETE FROM jobs WHERE number = ?", job.number)

    def expire(self, expired_error: bytes, excluding: Collection[int]) -> None:
        """Delete expired results, and fail expired queued jobs whose numbers are not in `excluding`.

        Those jobs get `expired_error` as their result, so that their owners can find out.
        """
        with self._lock:
            now = time.time()
            self._run("DELETE FROM jobs WHERE expires < ? AND status != 'queued'", now)
            self._run(
                "UPDATE jobs SET status = 'failed', expires = ?, size = ?, content = ? "
                f"WHERE expires < ? AND number NOT IN ({','.join('?' * len(excluding))})",
                *(now + self._lifetime, len(expired_error), expired_error, now, *excluding),
            )

    def _find(self, condition: str, *values: object) -> list[StoredJob]:
        return [
            StoredJob(*row) for row in self._run(f"SELECT {_COLUMNS} FROM jobs WHERE {condition}", *values)
        ]

    def _check_capacity(self, size: int, jobs: int) -> None:
        [(count, stored_bytes)] = self._run("SELECT count(*), total(size) FROM jobs")
        if size > self._max_bytes:
            raise TooLarge(f"the job is larger than max_jobs_size ({self._max_bytes:,} bytes)")
        if (jobs and count >= self._max_jobs) or (size > 0 and stored_bytes + size > self._max_bytes):
            limits = f"max_jobs is {self._max_jobs:,}, max_jobs_size {self._max_bytes:,} bytes"
            raise StoreFull(f"the job store is full ({limits}); delete the jobs whose results you have")
