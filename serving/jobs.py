"""Run stored requests when their backends have time. A job stays queued until its result is stored."""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import msgspec

from backends.messages import Item
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.pool.request import Progress, Request
from serving.predictions import prediction_of
from serving.translation import translate
from storage.errors import StoreFull, TooLarge
from storage.jobs import Job, JobStore

_PATIENCE = 1.0
_SWEEP_SECONDS = 60.0

log = logging.getLogger("modelbay")


class _Stored(msgspec.Struct):
    """Part of the storage format."""

    items: list[tuple[bytes, bool]]
    parameters: bytes
    listed: bool
    routing_key: str | None = None


class Jobs:
    def __init__(self, store: JobStore, find_backend: Callable[[str], Backend | None]) -> None:
        self._store, self._find_backend = store, find_backend
        self._lock = threading.Condition()
        self._taken: dict[int, tuple[Job, Progress]] = {}
        self._threads: Counter[str] = Counter()
        self._closing = threading.Event()

    def start(self) -> None:
        """Call once every backend is known."""
        for backend in self._store.backends():
            self._add_threads(backend)
        threading.Thread(target=self._sweep, name="jobs", daemon=True).start()

    def stop_taking(self) -> None:
        self._closing.set()

    def wait(self) -> None:
        """For the last results to be stored, once the backends have drained."""
        with self._lock:
            self._lock.wait_for(lambda: not self._taken, 5)

    def fail_queued(self, backend: str) -> None:
        """Fail the jobs left under an id that has no backend, so that its next backend cannot answer them.

        One that was answered during the drain gets a moment to store its result.
        """
        with self._lock:
            self._lock.wait_for(lambda: all(job.backend != backend for job, _ in self._taken.values()), 5)
            self._store.fail_queued(backend, _failure(_stopped(backend)))

    def submit(self, backend: Backend, id: str | None, request: Request) -> Job:
        items = [(item.content, item.is_json) for item in request.items]
        content = msgspec.msgpack.encode(
            _Stored(items, request.parameters, request.listed, request.routing_key)
        )
        self._expire()
        with self._lock:  # So that `fail_queued` sees every job that passes this check.
            if self._find_backend(backend.id) is not backend:
                raise _stopped(backend.id)
            job = self._store.add(id or uuid.uuid4().hex, backend.id, content)
        self._add_threads(backend.id)
        return self._shown(job)

    def get(self, id: str) -> Job:
        job = self._store.get(id)
        if job and job.expires < time.time():
            self._expire()
            job = self._store.get(id)
        if not job:
            raise ModelbayError(
                "not_found", f"there is no job {id[:200]!r}; it may have been deleted, or have expired"
            )
        return self._shown(job)

    def delete(self, id: str) -> Job:
        with self._lock:
            self._store.delete(job := self.get(id))
            if taken := self._taken.get(job.number):
                taken[1].cancel()
        return job

    def _shown(self, job: Job) -> Job:
        taken = self._taken.get(job.number)
        return (
            job._replace(status="running") if job.status == "queued" and taken and taken[1].started else job
        )

    def _add_threads(self, id: str) -> None:
        """One for each worker. They end when the backend has no more jobs."""
        backend = self._find_backend(id)
        with self._lock:
            for _ in range((backend.machine.pool.size if backend else 1) - self._threads[id]):
                self._threads[id] += 1
                threading.Thread(target=self._work, args=(id,), name=f"{id}-jobs", daemon=True).start()

    def _work(self, id: str) -> None:
        while True:
            try:
                with self._lock:  # Together, or the job could meet a later backend with the same id.
                    taken, backend = self._take(id), self._find_backend(id)
                if not taken:
                    return
                try:
                    has_ended = self._run(backend, *taken)
                finally:
                    with self._lock:
                        del self._taken[taken[0].number]
                        self._lock.notify_all()
                if not has_ended:
                    self._closing.wait(_PATIENCE)
            except Exception:
                log.exception("a job will be tried again", extra={"backend": id})
                self._closing.wait(_PATIENCE)

    def _take(self, backend: str) -> tuple[Job, Progress] | None:
        with self._lock:
            if job := None if self._closing.is_set() else self._store.next(backend, self._taken):
                return self._taken.setdefault(job.number, (job, Progress()))
            self._threads -= Counter([backend])
            return None

    def _run(self, backend: Backend | None, job: Job, progress: Progress) -> bool:
        """Run a job and store its result. False if it stays queued."""
        try:
            status, result = "done", self._predict(backend, job, progress)
        except ModelbayError as error:
            if error.code == "not_ready":  # The backend is in Error, or stopping.
                return False
            status, result = "failed", _failure(error)
        while True:
            try:
                self._store.finish(job, status, result)
                return True
            except (TooLarge, StoreFull) as error:
                status, result = (
                    "failed",
                    _failure(ModelbayError("too_large", f"the result was dropped: {error}")),
                )
            except OSError as error:  # It is not run again for that.
                log.error("the job %s is not stored yet: %s", job.id, translate(error))
                if self._closing.wait(_PATIENCE):
                    return False

    def _predict(self, backend: Backend | None, job: Job, progress: Progress) -> bytes:
        if not backend:
            raise _stopped(job.backend)
        stored = msgspec.msgpack.decode(job.content, type=_Stored)
        items, place = [Item(*each) for each in stored.items], "inputs" if stored.listed else "input"
        request = Request(
            job.id, items, stored.parameters, stored.listed, place, routing_key=stored.routing_key
        )
        request.purpose, request.admitted, request.progress = "job", True, progress
        return msgspec.json.encode(prediction_of(backend.predict(request), stored.listed, request.arrived))

    def _expire(self) -> None:
        never_ran = _failure(
            ModelbayError("deadline_exceeded", "the job had not run when it expired (job_ttl)")
        )
        with self._lock, suppress(OSError):  # A full disk is reported by whatever is stored next.
            now, started = time.time(), [number for number, (_, each) in self._taken.items() if each.started]
            self._store.expire(never_ran, started)
            for job, progress in self._taken.values():
                if job.expires < now and job.number not in started:
                    progress.cancel()

    def _sweep(self) -> None:
        while not self._closing.wait(_SWEEP_SECONDS):
            self._expire()


def _stopped(backend: str) -> ModelbayError:
    return ModelbayError("backend_not_found", f'the backend "{backend}" was stopped before the job ran')


def _failure(error: ModelbayError) -> bytes:
    return msgspec.json.encode(error.described())
