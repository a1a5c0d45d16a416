"""The state machine: carry a backend from one revision to another, one operation at a time."""

import threading
from collections.abc import Callable

from backends.messages import Description
from serving.errors import ModelbayError
from serving.faults import translate
from serving.journal import Journal
from serving.operations import ROLLOUTS, Kind, Operation
from serving.output import WorkerOutput
from serving.pool import Pool, Site, unavailable
from serving.revisions import History, Revision, Strategy
from serving.states import State, advance
from serving.views import Rollout

_FIRST_RETRY, _LONGEST_RETRY = 10.0, 300.0


class Machine:
    """`pool` is where requests go. It is always replaced before it is retired, so that a request which a
    retired pool sends on finds the next one.
    """

    def __init__(self, backend: str, history: History, site: Site, journal: Journal) -> None:
        self.lock = threading.RLock()
        self.state = State.INITIALIZED
        self.history = history
        self.output = WorkerOutput(backend)
        self.operation: Operation | None = None
        self.description: Description | None = None
        """Of the model that ran last."""
        self.last_error: str | None = None
        self.rollout = Rollout()
        self.stopping = False
        self._backend, self._site, self._journal = backend, site, journal
        self._trusted = history[-1].ran  # Whether the active revision is worth falling back on.
        self._retry_after = _FIRST_RETRY
        self._timer: threading.Timer | None = None
        self._on_demand = False  # From falling asleep until running again, or failing to.
        self._pools: list[Pool] = []
        self.pool = self._new_pool(history[-1])  # Never loaded: requests wait in it for the first operation.
        journal.record(self.state, history[-1].model or "declared")

    @property
    def ready(self) -> bool:
        return self.pool.ready or (self._on_demand and not self.stopping)

    def pool_for_request(self) -> Pool:
        pool = self.pool
        pool.wanted = True
        if pool.asleep:
            self._check_pool()
        return pool

    def pools(self) -> list[Pool]:
        """Those that take requests or have workers, oldest first."""
        with self.lock:
            self._pools = [pool for pool in self._pools if not pool.gone]
            return self._pools

    def begin(self, kind: Kind, history: History, strategy: Strategy | None = None) -> Operation:
        """One that is still loading is cancelled for this one; one that has committed finishes first."""
        with self.lock:
            pool = self._new_pool(history[-1])
            operation = Operation(kind, history, pool, strategy or history[-1].strategy)
            if kind in ROLLOUTS:
                self.rollout = Rollout("in_progress", f"{kind} to {history[-1].model}")
            return self._run(operation, self._move)

    def stop(self, reason: str) -> Operation:
        with self.lock:
            self.stopping = True
            self.pool.cancel_load(reason)
            operation = Operation("stop", self.history, self.pool, committed=True)
            return self._run(operation, lambda _: self._exit(reason), cancel_reason=reason)

    def fail(self, reason: str) -> None:
        """Enter Error. A revision that has run before is tried again, at growing intervals."""
        self.pool.retire(unavailable(self._backend))
        with self.lock:
            self.last_error, self._trusted, self._on_demand = reason, False, False
            self._enter(State.ERROR, reason)
            if self.history[-1].ran:
                self._after(self._retry_after, self._retry)
                self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY)

    def _run(
        self, operation: Operation, work: Callable[[Operation], None], cancel_reason: str = ""
    ) -> Operation:
        earlier, self.operation = self.operation, operation
        if earlier and operation.can_follow(earlier):
            pass
        elif earlier and not earlier.committed:
            earlier.cancel(cancel_reason or f"cancelled by a {operation.kind}")
        elif earlier:  # A rollback or a stop must not wait for the old version's longest stream.
            for pool in self.pools():
                if pool not in (earlier.pool, operation.pool):
                    pool.queue.hurry(
                        ModelbayError("not_ready", f"the stream was ended by a {operation.kind}")
                    )
        if self._timer:
            self._timer.cancel()

        def run() -> None:
            if earlier:
                earlier.done.wait()
            try:
                work(operation)
            except Exception as error:
                operation.error = translate(error)
            with self.lock:
                if self.operation is operation:
                    self.operation = None
                self._check_pool()
            operation.done.set()

        threading.Thread(target=run, name=f"{self._backend}-{operation.kind}", daemon=True).start()
        return operation

    def _move(self, operation: Operation) -> None:
        old, new = self.pool, operation.pool
        what = f"{new.revision.model} ({operation.kind})"
        may_sleep = new.settings.lazy or new.settings.idle_timeout
        if (
            operation.kind not in ("restart", "wake")
            and old.suits(new.revision)
            and (old.serving or may_sleep)
        ):
            return self._adjust(operation, what)
        if new.settings.lazy and self.state is State.INITIALIZED and operation.kind in ("start", "restore"):
            return self._start_asleep(operation, what)
        was_serving, was_asleep = old.serving, old.asleep
        overlap = old.serving and operation.strategy == "overlap"
        try:
            if not overlap:
                self._make_room(old, operation)
            self._enter(State.LOADING, what)
            new.load()
            self._commit(operation)
        except Exception as error:
            raise self._recover(operation, translate(error), was_asleep) from None
        self._enter(State.LOADED, f"every worker has loaded {new.revision.model} and passed its examples")
        new.queue.open()
        self.pool, self.description = new, new.description
        if overlap:
            self._clean(old)
        self._retry_after, self.last_error, self._trusted = _FIRST_RETRY, None, True
        self._note_success(operation, what)
        self._enter(State.RUNNING, what)
        if new.settings.lazy and not (was_serving or new.wanted or operation.kind == "wake"):
            self._sleep("it is lazy, and was loaded only to be checked")
        return None

    def _start_asleep(self, operation: Operation, what: str) -> None:
        try:
            operation.pool.check_settings()
            self._commit(operation)
        except Exception as error:
            raise self._recover(operation, translate(error)) from None
        operation.pool.retire()
        self._trusted = True
        self._sleep(f"{what}; it is lazy")

    def _sleep(self, reason: str) -> None:
        """Free the workers. The pool that takes their place brings new ones when a request comes."""
        with self.lock:
            sleeping = self._new_pool(self.history[-1])
            sleeping.asleep = self._on_demand = True
            old, self.pool = self.pool, sleeping
        if old.serving:
            self._enter(State.CLEANING, reason)
        old.retire()
        self._enter(State.CLEANED, f"{reason}; the next request loads it")

    def _adjust(self, operation: Operation, what: str) -> None:
        """Change settings that need no new workers."""
        operation.pool.retire()
        unchanged = operation.history == self.history
        try:
            self._commit(operation)
        except Exception as error:
            self.rollout = Rollout("failed", str(error))
            raise
        self.pool.adopt(operation.pool.revision)
        self._note_success(operation, what)
        if not unchanged:
            self._enter(
                self.state, f"{what}, {'still asleep' if self.pool.asleep else 'on the same workers'}"
            )

    def _make_room(self, old: Pool, operation: Operation) -> None:
        if old.serving:  # Before giving up a model that works.
            operation.pool.verify()
            operation.raise_if_cancelled()
        self.pool = operation.pool
        if old.serving:
            self._clean(old)
        else:
            old.retire()

    def _clean(self, pool: Pool) -> None:
        self._enter(State.CLEANING, f"draining {pool.revision.model}")
        pool.retire()
        self._enter(State.CLEANED, f"the workers of {pool.revision.model} are gone")

    def _commit(self, operation: Operation) -> None:
        with self.lock:
            operation.raise_if_cancelled()
            if operation.kind != "wake":  # A full disk must not keep it asleep.
                self._journal.commit(operation.history)
            self.history, operation.committed = operation.history, True

    def _note_success(self, operation: Operation, reason: str) -> None:
        if operation.kind in ROLLOUTS:
            self.rollout = Rollout("rolled_back" if operation.kind == "rollback" else "succeeded", reason)

    def _recover(self, operation: Operation, cause: ModelbayError, was_asleep: bool = False) -> ModelbayError:
        """After a failed load, get back to the active revision if possible. Gives the caller's error."""
        failed = operation.pool
        self.last_error = reason = f"{failed.revision.model} did not load: {cause}"
        if operation.kind in ROLLOUTS:
            self.rollout = Rollout("rolled_back" if operation.cancelled else "failed", reason)
        if self.pool is not failed:
            failed.retire()
        if self.pool.serving:
            self._enter(State.RUNNING, reason)
        elif self.operation is not operation:
            pass  # The next operation takes over the requests that wait.
        elif was_asleep and operation.kind != "wake":
            self._sleep(reason)
        elif self._trusted and operation.kind not in ("restore", "wake"):
            self._fall_back(operation, reason)
        else:
            self.fail(reason)
        code = "load_failed" if cause.code == "model_not_found" else cause.code
        return ModelbayError(code, reason, cause.param)

    def _fall_back(self, operation: Operation, reason: str, *, last_try: bool = False) -> None:
        """Load the active revision again. It gets two tries, as an outage hangs on it."""
        with self.lock:
            if self.stopping:
                return
            failed, self.pool = self.pool, self._new_pool(self.history[-1])
        failed.retire()
        model = self.pool.revision.model
        self._enter(State.LOADING, f"going back to {model}, as {reason}")
        try:
            self.pool.load()
        except Exception as error:
            if self.operation is operation and last_try:
                self.fail(f"{reason}; then {model} did not load either: {translate(error)}")
            elif self.operation is operation:
                self._fall_back(operation, reason, last_try=True)
            return
        self._enter(State.LOADED, f"every worker has loaded {model} and passed its examples")
        self.description = self.pool.description
        self.pool.queue.open()
        self._enter(State.RUNNING, reason)

    def _exit(self, reason: str) -> None:
        self._enter(State.EXITING, reason)
        for pool in self.pools():
            pool.retire(ModelbayError("not_ready", f'the backend "{self._backend}" is not running: {reason}'))
        self._enter(State.EXITED, reason)

    def _retry(self) -> None:
        with self.lock:
            if self.state is State.ERROR and not self.operation:
                self.begin("retry", self.history)

    def _check_pool(self) -> None:
        """Notice a crash loop, idleness, or a request for a sleeping backend. While an operation runs,
        its end does the noticing.
        """
        with self.lock:
            pool, patience = self.pool, self.pool.settings.idle_timeout
            if self.operation or self.stopping:
                return
            if pool.asleep and pool.wanted and self.state is State.CLEANED:
                self.begin("wake", self.history)
            elif self.state is State.RUNNING and not pool.serving:
                self._run(
                    Operation("collapse", self.history, pool, committed=True), lambda _: self.fail(pool.fault)
                )
            elif (
                self.state is State.RUNNING and patience and (left := patience - pool.queue.idle_seconds) > 0
            ):
                self._after(max(left, 0.01), self._check_pool)
            elif self.state is State.RUNNING and patience:
                idle = Operation("sleep", self.history, pool, committed=True)
                self._run(idle, lambda _: self._sleep(f"idle for {patience:g} s"))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, action)
        self._timer.daemon = True
        self._timer.start()

    def _new_pool(self, revision: Revision) -> Pool:
        pool = Pool(self._backend, revision, self._site, self.output, self._check_pool)
        self._pools = [*self.pools(), pool]
        return pool

    def _enter(self, state: State, reason: str) -> None:
        with self.lock:
            self.state = advance(self.state, state)
            self._on_demand &= state is not State.RUNNING
            self._journal.record(state, reason)
