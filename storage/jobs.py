"""jobs.db: queued requests and their results. It is separate, so its large writes do not block state.db."""

import hashlib
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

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
-- Not a column of jobs, which earlier releases fill by position.
CREATE TABLE IF NOT EXISTS job_owners (number INTEGER PRIMARY KEY, owner TEXT NOT NULL);
CREATE TRIGGER IF NOT EXISTS delete_job_owner AFTER DELETE ON jobs BEGIN
    DELETE FROM job_owners WHERE number = old.number;
END;

-- Running totals, so that no write has to count the jobs. They last as long as the connection.
CREATE TEMP TABLE totals (backend, status, jobs, bytes, finished, PRIMARY KEY (backend, status));
INSERT INTO totals SELECT backend, status, count(*), sum(size), 0 FROM jobs GROUP BY backend, status;
CREATE TEMP TRIGGER count_added AFTER INSERT ON jobs BEGIN
    INSERT INTO totals VALUES (new.backend, new.status, 1, new.size, 0)
    ON CONFLICT (backend, status) DO UPDATE SET jobs = jobs + 1, bytes = bytes + new.size;
END;
CREATE TEMP TRIGGER count_finished AFTER UPDATE ON jobs BEGIN
    UPDATE totals SET jobs = jobs - 1, bytes = bytes - old.size
    WHERE backend = old.backend AND status = old.status;
    INSERT INTO totals VALUES (new.backend, new.status, 1, new.size, 1)
    ON CONFLICT (backend, status) DO UPDATE
    SET jobs = jobs + 1, bytes = bytes + new.size, finished = finished + 1;
END;
CREATE TEMP TRIGGER count_deleted AFTER DELETE ON jobs BEGIN
    UPDATE totals SET jobs = jobs - 1, bytes = bytes - old.size
    WHERE backend = old.backend AND status = old.status;
END;
"""
_ROW_OVERHEAD = 1024  # More than the other columns of a job take.
_WITH_OWNERS = "jobs LEFT JOIN job_owners USING (number)"
_TOTALS = """
SELECT *, (
    SELECT created FROM jobs WHERE status = totals.status AND backend = totals.backend ORDER BY number LIMIT 1
) FROM totals
"""


class StoredJob(NamedTuple):
    number: int
    """Unique for all time, even if a job's id is reused."""
    id: str
    namespace: str
    """An id is unique within it. That of the empty name has all the jobs of earlier releases."""
    owner: str | None
    """None for a job that an earlier release stored."""
    backend: str
    status: str
    """queued, done or failed."""
    created: float
    expires: float
    size: int
    content: bytes
    """The request while it is queued; then the result. Empty in a list of jobs."""


class JobFilter(NamedTuple):
    """Each field that is not None narrows the choice."""

    id: str | None = None
    """In any namespace."""
    owner: str | None = None
    backend: str | None = None
    patterns: Sequence[str] | None = None
    """The backend's id must match one."""
    status: str | None = None
    among: Collection[int] | None = None
    excluding: Collection[int] = ()
    before: int | None = None
    """This, `among` and `excluding` go by the jobs' numbers."""


class Total(NamedTuple):
    """One backend's jobs of one status."""

    backend: str
    status: str
    jobs: int
    bytes: int
    finished: int
    """How many have ended with this status since the store was opened."""
    oldest: float | None
    """When the first of them was created."""


class JobStore(Sqlite):
    """The table of jobs, bounded in count and bytes. One per server; any thread may use it.

    The methods that take room are told the number of the server's `backends`, which sets each one's reserve.
    """

    def __init__(self, file: Path, max_jobs: int, max_bytes: int, lifetime: float) -> None:
        super().__init__(file, _SCHEMA)
        self._max_jobs = max_jobs
        self._max_bytes = max_bytes
        self._lifetime = lifetime
        self.totals = [Total(*row) for row in self._run(_TOTALS)]
        """Replaced after each write, so that it can be read without waiting for the disk."""

    @property
    def used_ratio(self) -> float:
        """Of whichever limit is nearer. This does not block."""
        count, size = _held(self.totals)
        return max(count / self._max_jobs, size / self._max_bytes)

    def add(
        self,
        id: str,
        backend: str,
        request: bytes,
        backends: int = 1,
        owner: str | None = None,
        namespace: str = "",
    ) -> StoredJob:
        """Queue a job. If one with this id and request exists, this is a retry: return that one."""
        sha256 = hashlib.sha256(request).hexdigest()
        key = f"{id}/{namespace}" if namespace else id  # No id has a slash.
        now = time.time()
        with self._lock:
            earlier = self._run("SELECT backend, request_sha256 FROM jobs WHERE id = ?", key)
            if earlier and earlier[0] != (backend, sha256):
                raise JobConflict(f'the job "{id}" exists with another request; give a new id, or delete it')
            if not earlier:
                self._check_row_size(len(request))
                self._check_capacity(backend, backends, len(request), is_new=True)
                row = (key, backend, now, now + self._lifetime, sha256, len(request), request)
                with self._writing() as database:
                    added = database.execute(
                        "INSERT INTO jobs VALUES (NULL, ?, ?, 'queued', ?, ?, ?, ?, ?)", row
                    )
                    if owner:
                        database.execute("REPLACE INTO job_owners VALUES (?, ?)", (added.lastrowid, owner))
            return self._select("id = ?", key)[0]

    def get(self, number: int) -> StoredJob | None:
        return next(iter(self._select("number = ?", number)), None)

    def find(self, wanted: JobFilter, limit: int = -1) -> list[StoredJob]:
        """Newest first, and without their content."""
        condition, values = _condition(wanted)
        return self._select(f"{condition} ORDER BY number DESC LIMIT ?", *values, limit, with_content=False)

    def next(self, backend: str, excluding: Collection[int]) -> StoredJob | None:
        """Return the backend's oldest queued job whose number is not in `excluding`."""
        condition, values = _condition(JobFilter(backend=backend, status="queued", excluding=excluding))
        return next(iter(self._select(f"{condition} ORDER BY number LIMIT 1", *values)), None)

    def backends(self) -> list[str]:
        """Return the ids of the backends that have queued jobs. This does not block."""
        return [total.backend for total in self.totals if total.status == "queued" and total.jobs]

    def finish(self, job: StoredJob, status: str, result: bytes, backends: int) -> None:
        with self._lock:
            if status == "done":  # An error is small, and must always fit.
                self._check_row_size(len(result))
                self._check_capacity(job.backend, backends, len(result) - job.size, is_new=False)
            self._finish(status, result, "number = ?", job.number)

    def fail_queued(self, backend: str, error: bytes) -> None:
        self._finish("failed", error, "backend = ?", backend)

    def delete(self, wanted: JobFilter) -> list[int]:
        """Return the numbers of the jobs that were deleted."""
        condition, values = _condition(wanted)
        chosen = f"SELECT number FROM {_WITH_OWNERS} WHERE {condition}"
        with self._writing() as database:
            numbers = [number for (number,) in database.execute(chosen, values)]
            database.execute(f"DELETE FROM jobs WHERE number IN ({chosen})", values)
        return numbers

    def expire(self, expired_error: bytes, excluding: Collection[int]) -> None:
        """Delete expired results, and fail expired queued jobs whose numbers are not in `excluding`.

        Those jobs get `expired_error` as their result, so that their owners can find out.
        """
        with self._lock:
            now = time.time()
            if not self._run("SELECT 1 FROM jobs WHERE expires < ? LIMIT 1", now):
                return
            with self._writing() as database:
                database.execute("DELETE FROM jobs WHERE expires < ? AND status != 'queued'", (now,))
            self._finish("failed", expired_error, f"expires < ? AND number NOT IN {_list(excluding)}", now)

    def _finish(self, status: str, result: bytes, condition: str, *values: object) -> None:
        with self._writing() as database:
            database.execute(
                "UPDATE jobs SET status = ?, expires = ?, size = ?, content = ? "
                f"WHERE status = 'queued' AND {condition}",
                (status, time.time() + self._lifetime, len(result), result, *values),
            )

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction that also brings `totals` up to date."""
        with self._lock:
            with self._transaction() as database:
                yield database
                totals = [Total(*row) for row in database.execute(_TOTALS)]
            self.totals = totals

    def _select(self, condition: str, *values: object, with_content: bool = True) -> list[StoredJob]:
        columns = "number, id, owner, backend, status, created, expires, size"
        content = "content" if with_content else "x''"
        rows = self._run(f"SELECT {columns}, {content} FROM {_WITH_OWNERS} WHERE {condition}", *values)
        jobs = []
        for number, key, *rest in rows:
            id, _, namespace = key.partition("/")
            jobs.append(StoredJob(number, id, namespace, *rest))
        return jobs

    def _check_row_size(self, size: int) -> None:
        """SQLite takes no row above a billion bytes, which is less than the default `max_jobs_size`."""
        limit = self._connection.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) - _ROW_OVERHEAD
        if size > limit:
            raise TooLarge(f"one job can hold at most {limit:,} bytes; give each job fewer inputs")

    def _check_capacity(self, backend: str, backends: int, size: int, *, is_new: bool) -> None:
        if size > self._max_bytes:
            raise TooLarge(f"the job is larger than max_jobs_size ({self._max_bytes:,} bytes)")
        count, stored_bytes = _held(self.totals)
        own_count, own_bytes = _held([total for total in self.totals if total.backend == backend])
        count_fits = not is_new or _fits(self._max_jobs, count + 1, own_count + 1, backends)
        size_fits = size <= 0 or _fits(self._max_bytes, stored_bytes + size, own_bytes + size, backends)
        if not (count_fits and size_fits):
            raise StoreFull(
                f"the job store is full (max_jobs is {self._max_jobs:,}, max_jobs_size {self._max_bytes:,} "
                f'bytes), and "{backend}" has {own_count:,} jobs of {own_bytes:,} bytes in it; '
                "delete the jobs whose results you have"
            )


def _fits(limit: int, total: int, own: int, backends: int) -> bool:
    """Whether a backend may hold `own`: within the limit, or else within its reserve, which lies beyond it.

    The reserves add up to half the limit. The ceiling is for when backends come and go and leave jobs behind.
    """
    reserve = max(1, limit // (2 * max(1, backends)))
    return total <= limit or (own <= reserve and total <= 2 * limit)


def _held(totals: Sequence[Total]) -> tuple[int, int]:
    """Jobs and bytes."""
    return sum(total.jobs for total in totals), sum(total.bytes for total in totals)


def _condition(wanted: JobFilter) -> tuple[str, list[Any]]:
    conditions = [f"number NOT IN {_list(wanted.excluding)}"]
    values: list[Any] = []
    comparisons = {
        "owner = ?": wanted.owner,
        "backend = ?": wanted.backend,
        "status = ?": wanted.status,
        "number < ?": wanted.before,
    }
    for comparison, value in comparisons.items():
        if value is not None:
            conditions.append(comparison)
            values.append(value)
    if wanted.id is not None:  # "0" follows "/", so the range is all that begins with "id/".
        conditions.append("(id = ? OR (id > ? AND id < ?))")
        values += [wanted.id, f"{wanted.id}/", f"{wanted.id}0"]
    if wanted.patterns is not None:
        conditions.append(f"({' OR '.join(['FALSE', *('backend GLOB ?' for _ in wanted.patterns)])})")
        values += wanted.patterns
    if wanted.among is not None:
        conditions.append(f"number IN {_list(wanted.among)}")
    return " AND ".join(conditions), values


def _list(numbers: Collection[int]) -> str:
    return f"({','.join(map(str, numbers))})"
