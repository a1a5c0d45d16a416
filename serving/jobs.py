"""Run stored requests when their backends have time. A job stays queued until its result is stored."""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from backends.messages import Item
from serving.concurrency import compute, spawn, wait_for_event
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.metrics import Metrics
from serving.pool.request import FixedBudget, Request
from serving.predictions import prediction_of
from serving.translation import translate
from storage.errors import StoreFull, TooLarge
from storage.jobs import JobStore, StoredJob

T = TypeVar("T")

_RETRY_DELAY = 1.0
_SWEEP_INTERVAL = 60.0
_RESULT_GRACE = 5.0  # How long a stop waits for results to be stored.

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
        self._find_backend = backends.get
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, "jobs")
        self._lock = asyncio.Condition()
        self._runs: dict[int, _Run] = {}
        """By the job's number."""
        self._runners: Counter[str] = Counter()
        self._closing = asyncio.Event()

    async def start(self) -> None:
        """Call once every backend is known."""
        for backend_id in await self._in_store(self._store.backends):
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
            if not self._find_backend(backend_id):
                await self._in_store(self._store.fail_queued, backend_id, _failure(_stopped(backend_id)))

    async def submit(self, backend: Backend, id: str | None, request: Request) -> StoredJob:
        """Store a job. Once begun, that is finished even if the caller leaves."""
        return await _uninterrupted(self._submit(backend, id or uuid.uuid4().hex, request))

    async def get(self, id: str) -> StoredJob:
        job = await self._in_store(self._store.get, id)
        if job and job.expires < time.time():
            await _uninterrupted(self._expire())
            job = await self._in_store(self._store.get, id)
        if not job:
            message = f"there is no job {id[:200]!r}; it may have been deleted, or have expired"
            raise ModelbayError("not_found", message)
        return self._with_status(job)

    async def delete(self, job: StoredJob) -> None:
        await _uninterrupted(self._delete(job))

    async def _submit(self, backend: Backend, id: str, request: Request) -> StoredJob:
        items = [(item.content, item.is_json) for item in request.items]
        stored = _StoredRequest(items, request.parameters, request.listed, request.routing_key)
        content = await compute(request.size, msgspec.msgpack.encode, stored)
        await self._expire()
        async with self._lock:  # So that `fail_queued` sees every job that passes this check.
            if self._find_backend(backend.id) is not backend:
                raise _stopped(backend.id)
            job = await self._in_store(self._store.add, id, backend.id, content)
        self._add_runners(backend.id)
        return self._with_status(job)

    async def _delete(self, job: StoredJob) -> None:
        async with self._lock:
            await self._in_store(self._store.delete, job)
            if run := self._runs.get(job.number):
                run.cancel()

    def _with_status(self, job: StoredJob) -> StoredJob:
        """The store does not know that a job is running."""
        run = self._runs.get(job.number)
        return job._replace(status="running") if job.status == "queued" and run and run.started else job

    def _add_runners(self, backend_id: str) -> None:
        backend = self._find_backend(backend_id)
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
            backend = self._find_backend(backend_id)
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
                await self._in_store(self._store.finish, job, status, result)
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
            started = [number for number, run in self._runs.items() if run.started]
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


def _uninterrupted(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Run to the end even if the caller is cancelled: the store's thread would go on in any case."""
    return asyncio.shield(asyncio.create_task(coroutine))


def _decode(content: bytes) -> _StoredRequest:
    return msgspec.msgpack.decode(content, type=_StoredRequest)


def _stopped(backend_id: str) -> ModelbayError:
    return ModelbayError("backend_not_found", f'the backend "{backend_id}" was stopped before the job ran')


def _failure(error: ModelbayError) -> bytes:
    return msgspec.json.encode(error.described())
