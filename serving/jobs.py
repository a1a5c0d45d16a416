"""Run stored requests when their backends have time. A job stays queued until its result is stored."""

import asyncio
import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from backends.messages import Item
from serving.access.callers import ANONYMOUS, Caller
from serving.concurrency import compute, spawn, wait_for_event
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.metrics import Metrics
from serving.pool.request import FixedBudget, Request
from serving.predictions import prediction_of
from serving.translation import translate
from storage.errors import StoreFull, TooLarge
from storage.jobs import JobFilter, JobStore, StoredJob, Total

T = TypeVar("T")

_RETRY_DELAY = 1.0
_SWEEP_INTERVAL = 60.0
_RESULT_GRACE = 5.0  # How long a stop waits for results to be stored.
_SHARING_CALLERS = ("admin", "predict", ANONYMOUS.name)
"""Those without a named key. They have one namespace of ids, and each can read its jobs by their ids."""

log = logging.getLogger("modelbay")


class _StoredRequest(msgspec.Struct):
    """Part of the storage format."""

    items: list[tuple[bytes, bool]]
    parameters: bytes
    listed: bool
    routing_key: str | None = None


@dataclass
class _Run:
    """A job that has been taken from the store."""

    job: StoredJob
    request: Request | None = None
    prediction: asyncio.Task[bytes] | None = None

    @property
    def started(self) -> bool:
        return bool(self.request and self.request.started)

    def cancel(self) -> None:
        if self.prediction:
            self.prediction.cancel()


class Jobs:
    """Stores, runs and expires jobs. Owned by the service, on the event loop.

    A backend with jobs has one runner task for each worker.
    One thread does all the work on the store. `_lock` is held where `_runs` and the store must agree.
    """

    def __init__(
        self, store: JobStore, max_size: int, backends: Mapping[str, Backend], metrics: Metrics
    ) -> None:
        self._store = store
        self._max_size = max_size
        self._backends = backends
        self._thread = ThreadPoolExecutor(1, "jobs")
        self._lock = asyncio.Condition()
        self._runs: dict[int, _Run] = {}
        """By the job's number."""
        self._runners: Counter[str] = Counter()
        self._closing = asyncio.Event()
        metrics.register(_JobMetrics(store, backends, self._runs))

    async def start(self) -> None:
        """Call once every backend is known."""
        for backend_id in self._store.backends():
            self._add_runners(backend_id)
        spawn(self._sweep())

    def stop_taking(self) -> None:
        self._closing.set()

    async def wait(self) -> None:
        """Wait for the last results to be stored, once the backends have drained."""
        async with self._lock:
            await self._wait_for_results(lambda: not self._runs)

    def close(self) -> None:
        self._thread.shutdown()
        self._store.close()

    async def fail_queued(self, backend_id: str) -> None:
        """Fail the jobs left under an id that has no backend, so that its next backend cannot answer them."""

        def has_no_runs() -> bool:
            return all(run.job.backend != backend_id for run in self._runs.values())

        async with self._lock:
            await self._wait_for_results(has_no_runs)
            if not self._backends.get(backend_id):
                await self._in_store(self._store.fail_queued, backend_id, _failure(_stopped(backend_id)))

    async def submit(self, backend: Backend, id: str | None, request: Request, caller: Caller) -> StoredJob:
        """Store a job. Once begun, that is finished even if the caller leaves."""
        return await _uninterrupted(self._submit(backend, id or uuid.uuid4().hex, request, caller))

    async def get(self, id: str, caller: Caller, owner: str | None = None) -> StoredJob:
        """The caller's job with this id. An admin gets another key's by naming its `owner`."""
        wanted = JobFilter(id=id, owner=owner, patterns=caller.patterns)
        namesakes = await self._in_store(self._store.find, wanted)
        if any(job.expires < time.time() for job in namesakes):
            await _uninterrupted(self._expire())
            namesakes = await self._in_store(self._store.find, wanted)
        chosen = _choose(namesakes, caller, names_owner=owner is not None)
        job = await self._in_store(self._store.get, chosen.number) if chosen else None
        if not job:
            message = f"there is no job {id[:200]!r}; it may have been deleted, or have expired"
            raise ModelbayError("not_found", message)
        return _with_status(job, self._started())

    async def delete(self, job: StoredJob) -> None:
        await _uninterrupted(self._delete(JobFilter(among=[job.number])))

    async def find(self, wanted: JobFilter, caller: Caller, limit: int) -> list[StoredJob]:
        """Newest first, without their content. Below the role read, only the caller's own."""
        await _uninterrupted(self._expire())
        wanted = _restricted(wanted, caller, only_own=not caller.has_role("read"))
        started = self._started()
        found = await self._in_store(self._store.find, _for_store(wanted, started), limit)
        return [_with_status(job, started) for job in found]

    async def clear(self, wanted: JobFilter, caller: Caller) -> int:
        """Delete jobs, and say how many. Below the role admin, only the caller's own."""
        wanted = _restricted(wanted, caller, only_own=not caller.has_role("admin"))
        return await _uninterrupted(self._delete(wanted))

    async def _submit(self, backend: Backend, id: str, request: Request, caller: Caller) -> StoredJob:
        items = [(item.content, item.is_json) for item in request.items]
        stored = _StoredRequest(items, request.parameters, request.listed, request.routing_key)
        content = await compute(request.size, msgspec.msgpack.encode, stored)
        await self._expire()
        async with self._lock:  # So that `fail_queued` sees every job that passes this check.
            if self._backends.get(backend.id) is not backend:
                raise _stopped(backend.id)
            job = await self._in_store(
                self._store.add, id, backend.id, content, len(self._backends), caller.name, _namespace(caller)
            )
        self._add_runners(backend.id)
        return _with_status(job, self._started())

    async def _delete(self, wanted: JobFilter) -> int:
        async with self._lock:
            deleted = await self._in_store(self._store.delete, _for_store(wanted, self._started()))
            for number in self._runs.keys() & deleted:
                self._runs[number].cancel()
        return len(deleted)

    def _started(self) -> set[int]:
        """The numbers of the running jobs, which the store has as queued."""
        return {number for number, run in self._runs.items() if run.started}

    def _add_runners(self, backend_id: str) -> None:
        backend = self._backends.get(backend_id)
        while self._runners[backend_id] < (backend.worker_count if backend else 1):
            self._runners[backend_id] += 1
            spawn(self._run_jobs(backend_id))

    async def _run_jobs(self, backend_id: str) -> None:
        """Run one job after another, until the backend has none left."""
        while True:
            try:
                run = await self._take(backend_id)
                if not run:
                    return
                is_finished = await self._finish(run)
            except Exception:
                log.exception("a job will be tried again", extra={"backend": backend_id})
                is_finished = False
            if not is_finished:
                await wait_for_event(self._closing, _RETRY_DELAY)

    async def _take(self, backend_id: str) -> _Run | None:
        """Begin the backend's next job. If there is none, the runner that asked is counted out."""
        async with self._lock:
            # Under the lock, or it could be a later backend with the same id.
            backend = self._backends.get(backend_id)
            job = None
            if not self._closing.is_set():
                job = await self._in_store(self._store.next, backend_id, list(self._runs))
            if not job:
                self._runners -= Counter([backend_id])
                return None
            run = self._runs[job.number] = _Run(job)
            run.prediction = asyncio.create_task(self._predict(backend, run))
            return run

    async def _predict(self, backend: Backend | None, run: _Run) -> bytes:
        if not backend:
            raise _stopped(run.job.backend)
        stored = await compute(len(run.job.content), _decode, run.job.content)
        too_large = f"the result was dropped: the job is larger than max_jobs_size ({self._max_size:,} bytes)"
        run.request = Request(
            id=run.job.id,
            items=[Item(content, is_json) for content, is_json in stored.items],
            parameters=stored.parameters,
            listed=stored.listed,
            field_name="inputs" if stored.listed else "input",
            budget=FixedBudget(self._max_size, too_large),
            routing_key=stored.routing_key,
            purpose="job",
            admitted=True,
        )
        answer = await backend.predict(run.request)
        prediction = prediction_of(answer, stored.listed, run.request.arrived)
        return await compute(answer.size, msgspec.json.encode, prediction)

    async def _finish(self, run: _Run) -> bool:
        """Wait for a job's result, and store it. False if the job stays queued."""
        assert run.prediction
        try:
            await asyncio.wait([run.prediction])
            if run.prediction.cancelled():  # It was deleted, or has expired.
                return True
            try:
                result = run.prediction.result()
            except ModelbayError as error:
                if error.code == "not_ready":  # The backend is in Error, or stopping.
                    return False
                return await self._store_result(run.job, "failed", _failure(error))
            return await self._store_result(run.job, "done", result)
        finally:
            async with self._lock:
                del self._runs[run.job.number]
                self._lock.notify_all()

    async def _store_result(self, job: StoredJob, status: str, result: bytes) -> bool:
        """After a disk error, keep trying: that is no reason to run the job again."""
        while True:
            try:
                await self._in_store(self._store.finish, job, status, result, len(self._backends))
                return True
            except (TooLarge, StoreFull) as error:
                status = "failed"
                result = _failure(ModelbayError("too_large", f"the result was dropped: {error}"))
            except OSError as error:
                log.error("the job %s is not stored yet: %s", job.id, translate(error))
                if await wait_for_event(self._closing, _RETRY_DELAY):
                    return False

    async def _expire(self) -> None:
        error = ModelbayError("deadline_exceeded", "the job had not run when it expired (job_ttl)")
        async with self._lock:
            now = time.time()
            started = self._started()
            with suppress(OSError):  # A full disk is reported by whatever is stored next.
                await self._in_store(self._store.expire, _failure(error), started)
                for number, run in self._runs.items():
                    if run.job.expires < now and number not in started:
                        run.cancel()

    async def _sweep(self) -> None:
        while not await wait_for_event(self._closing, _SWEEP_INTERVAL):
            await self._expire()

    async def _wait_for_results(self, are_stored: Callable[[], bool]) -> None:
        """Call with the lock held."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESULT_GRACE):
                await self._lock.wait_for(are_stored)

    def _in_store(self, method: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, method, *arguments)


class _JobMetrics(Collector):
    """The series of jobs. A scrape reads them on the event loop, from memory alone."""

    def __init__(self, store: JobStore, backends: Mapping[str, Backend], runs: Mapping[int, _Run]) -> None:
        self._store = store
        self._backends = backends
        self._runs = runs

    def collect(self) -> Iterator[Metric]:
        jobs = GaugeMetricFamily("modelbay_jobs", "Jobs in the store.", labels=("backend", "status"))
        size = GaugeMetricFamily("modelbay_jobs_bytes", "Stored requests and results.", labels=("backend",))
        age = GaugeMetricFamily(
            "modelbay_jobs_oldest_queued_seconds",
            "Age of the oldest job that has no result yet, or 0.",
            labels=("backend",),
        )
        finished = CounterMetricFamily(
            "modelbay_jobs_finished", "Jobs that were done, or failed.", labels=("backend", "status")
        )
        totals: defaultdict[str, dict[str, Total]] = defaultdict(dict)
        for total in self._store.totals:
            if total.jobs or total.backend in self._backends:
                totals[total.backend][total.status] = total
        started = Counter(run.job.backend for run in self._runs.values() if run.started)
        for id in sorted({*self._backends, *totals}):
            own = totals[id]
            counts = Counter({status: total.jobs for status, total in own.items()})
            counts["running"] = min(started[id], counts["queued"])  # A run outlasts its row by a moment.
            counts["queued"] -= counts["running"]
            for status in ("queued", "running", "done", "failed"):
                jobs.add_metric((id, status), counts[status])
            for status in ("done", "failed"):
                finished.add_metric((id, status), own[status].finished if status in own else 0)
            size.add_metric((id,), sum(total.bytes for total in own.values()))
            oldest = own["queued"].oldest if "queued" in own else None
            age.add_metric((id,), max(0, time.time() - oldest) if oldest else 0)
        meaning = "Share of max_jobs or of max_jobs_size in use, whichever is more. Reserves take it past 1."
        used = GaugeMetricFamily("modelbay_job_store_used_ratio", meaning, self._store.used_ratio)
        yield from (jobs, size, age, finished, used)


def _namespace(caller: Caller) -> str:
    return "" if caller.name in _SHARING_CALLERS else caller.name


def _choose(namesakes: list[StoredJob], caller: Caller, *, names_owner: bool) -> StoredJob | None:
    """Of the jobs that have one id, the one that the caller means and may read.

    An admin must name another's job's owner, or a repeated delete of its own would take a namesake.
    """
    for job in namesakes:
        if job.namespace == _namespace(caller):
            return job
    if not namesakes or not caller.has_role("admin"):
        return None
    for job in namesakes:
        if names_owner or not job.owner:
            return job
    owners = ", ".join(sorted(str(job.owner) for job in namesakes))
    message = f"you have no job {namesakes[0].id!r}; for another key's ({owners}), name it as the owner"
    raise ModelbayError("not_found", message)


def _restricted(wanted: JobFilter, caller: Caller, *, only_own: bool) -> JobFilter:
    if wanted.backend is not None:
        caller.require_backend(wanted.backend)
    return wanted._replace(patterns=caller.patterns, owner=caller.name if only_own else wanted.owner)


def _for_store(wanted: JobFilter, started: set[int]) -> JobFilter:
    """Tell queued jobs from running ones by their numbers."""
    if wanted.status == "running":
        return wanted._replace(status="queued", among=started)
    return wanted._replace(excluding=started) if wanted.status == "queued" else wanted


def _with_status(job: StoredJob, started: set[int]) -> StoredJob:
    return job._replace(status="running") if job.status == "queued" and job.number in started else job


def _uninterrupted(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Run to the end even if the caller is cancelled: the store's thread would go on in any case."""
    return asyncio.shield(asyncio.create_task(coroutine))


def _decode(content: bytes) -> _StoredRequest:
    return msgspec.msgpack.decode(content, type=_StoredRequest)


def _stopped(backend_id: str) -> ModelbayError:
    return ModelbayError("backend_not_found", f'the backend "{backend_id}" was stopped before the job ran')


def _failure(error: ModelbayError) -> bytes:
    return msgspec.json.encode(error.described())
