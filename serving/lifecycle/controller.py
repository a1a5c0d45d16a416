"""The state machine: what a backend runs, and the one operation at a time that changes it."""

import logging
import threading
from collections.abc import Callable

from backends.messages import Description
from serving.errors import ModelbayError
from serving.lifecycle import moves
from serving.lifecycle.journal import Journal, Stored
from serving.lifecycle.operations import ROLLOUTS, Kind, Operation
from serving.lifecycle.states import State, advance
from serving.lifecycle.upkeep import Upkeep
from serving.pool.pool import Pool, Site, unavailable
from serving.pool.worker_log import WorkerOutput
from serving.revisions import History, Plan, Revision, Strategy
from serving.rollout.replay import Replay
from serving.rollout.replay_buffer import Sample
from serving.rollout.trial import Trial
from serving.schemas import Rollout
from serving.translation import translate

_STORE_AGAIN_AFTER = 5.0

log = logging.getLogger("modelbay")


class Machine:
    """`pool` is where requests go, unless `trial` says otherwise. Each is replaced before its pool is
    retired, so that a request which a retired pool sends on finds the next one.
    """

    def __init__(self, backend: str, stored: Stored, site: Site, journal: Journal) -> None:
        self.lock = threading.RLock()
        self.state = State.INITIALIZED
        self.history, self.plan, self.rollout = stored.history, stored.plan, stored.rollout
        self.trial: Trial | None = None
        """The plan's pools. Without them, the plan waits to be resumed."""
        self.sample = Sample()
        self.output = WorkerOutput(backend)
        self.operation: Operation | None = None
        self.description: Description | None = None
        """Of the model that ran last."""
        self.last_error: str | None = None
        self.trusted = self.history[-1].ran
        """Whether the active revision is worth falling back on."""
        self.stopping = False
        self._backend, self._site, self._journal = backend, site, journal
        self._upkeep = Upkeep(self)
        self._on_demand = False  # From falling asleep until running again, or failing to.
        self._pools: list[Pool] = []
        self.pool = self.new_pool(self.history[-1])  # Never loaded: requests wait for the first operation.
        journal.record(self.state, self.history[-1].model or "declared")

    @property
    def ready(self) -> bool:
        return self.pool.ready or (self._on_demand and not self.stopping)

    def pool_for_request(self) -> Pool:
        pool = self.pool
        pool.wanted = True
        if pool.asleep:
            self._upkeep.check()
        return pool

    def pools(self) -> list[Pool]:
        """Those that take requests or have workers, oldest first."""
        with self.lock:
            self._pools = [pool for pool in self._pools if not pool.gone]
            return self._pools

    def begin(
        self,
        kind: Kind,
        history: History,
        plan: Plan | None,
        strategy: Strategy | None = None,
        replay: Replay | None = None,
    ) -> Operation:
        """One that is still loading is cancelled for this one; one that has committed finishes first."""
        with self.lock:
            candidate = plan.candidate if plan and kind == "switch" else None
            pool = self.new_pool(candidate or history[-1])
            operation = Operation(kind, history, plan, pool, strategy or history[-1].strategy, replay)
            operation.stored = kind == "wake"  # A full disk must not keep it asleep.
            return self._run(operation, moves.add_candidate if candidate else moves.activate)

    def conclude(self, kind: Kind, history: History, cause: str) -> None:
        """End the trial. Going back must not depend on the disk, nor on the old version loading."""
        operation = Operation(kind, history, None, self.new_pool(history[-1]), cause=cause, stored=True)
        # From here on the promotion has happened, and cancelling it would not undo it. A rollback may have to
        # load, and a stop must be able to cancel that.
        operation.committed = kind == "promote"
        self.drop_plan(history, operation.rollout())
        self._run(operation, moves.activate)

    def drop_plan(self, history: History, rollout: Rollout) -> None:
        with self.lock:
            self.history, self.plan, self.rollout = history, None, rollout
            self._store()

    def resume_trial(self) -> None:
        if not self.trial:
            self.serve_from(self.pool)
        assert self.trial
        if self.trial.other.queue.closed:  # Its workers kept crashing.
            self.do("collapse", self.pause_trial)
        else:
            self._run(Operation("resume", self.history, self.plan, self.trial.other), moves.resume)

    def do(self, kind: Kind, work: Callable[[], None], cancel_reason: str = "") -> Operation:
        """An operation that loads nothing, and cannot be cancelled."""
        operation = Operation(kind, self.history, self.plan, self.pool, committed=True)
        return self._run(operation, lambda *_: work(), cancel_reason)

    def stop(self, reason: str) -> Operation:
        with self.lock:
            self.stopping = True
            self.pool.cancel_load(reason)
            return self.do("stop", lambda: self._exit(reason), cancel_reason=reason)

    def fail(self, reason: str) -> None:
        self.pool.retire(unavailable(self._backend))
        self.pause_trial()
        with self.lock:
            self.last_error, self.trusted, self._on_demand = reason, False, False
            self.enter(State.ERROR, reason)

    def sleep(self, reason: str) -> None:
        """Free the workers. The pool that takes their place brings new ones when a request comes."""
        with self.lock:
            sleeping = self.new_pool(self.history[-1])
            sleeping.asleep = self._on_demand = True
            old, self.pool = self.pool, sleeping
        if old.serving:
            self.enter(State.CLEANING, reason)
        old.retire()
        self.enter(State.CLEANED, f"{reason}; the next request loads it")

    def serve_from(self, pool: Pool, other: Pool | None = None) -> None:
        """Send requests to this loaded pool. If there is a plan, `other` or a new pool stands beside it."""
        with self.lock:
            plan, trial = self.plan, self.trial
            if not plan:
                trial = None
            elif trial and (trial.active, trial.other, trial.plan.mode) == (pool, other, plan.mode):
                trial.plan = plan
            else:
                self.trial = trial = Trial(plan, pool, other or self.new_pool(plan.other), self._upkeep.check)
            pool.may_shrink = not trial  # In a trial, either may get all the traffic at any moment.
            pool.queue.open()
            self.pool, self.description = pool, pool.description
            self.trial = trial
            if trial:
                trial.other.may_shrink = False

    def pause_trial(self) -> None:
        """Free the other pool. The plan stays."""
        with self.lock:
            trial, self.trial = self.trial, None
        if trial and trial.other is not self.pool:
            trial.other.retire()

    def commit(self, operation: Operation) -> None:
        with self.lock:
            operation.raise_if_cancelled()
            if not operation.stored:
                rollout = operation.rollout() if operation.kind in ROLLOUTS else self.rollout
                self._journal.commit(Stored(operation.history, operation.plan, rollout))
            self.history, self.plan, operation.committed = operation.history, operation.plan, True
        self.sample.trim(operation.pool.settings.sample_size)

    def new_pool(self, revision: Revision) -> Pool:
        with self.lock:
            pool = Pool(self._backend, revision, self._site, self.output, self._upkeep.check)
            pool.size = pool.fitting(
                max((len(each.running()) for each in self.pools() if each.serving), default=0)
            )
            self._pools = [*self.pools(), pool]
            return pool

    def enter(self, state: State, reason: str) -> None:
        with self.lock:
            self.state = advance(self.state, state)
            self._on_demand &= state is not State.RUNNING
            self._journal.record(state, reason)

    def _run(
        self, operation: Operation, work: Callable[["Machine", Operation], None], cancel_reason: str = ""
    ) -> Operation:
        earlier, self.operation = self.operation, operation
        if earlier and not earlier.committed and not operation.can_follow(earlier):
            earlier.cancel(cancel_reason or f"cancelled by a {operation.kind}")
        if earlier and (operation.kind in ("rollback", "stop") or earlier.kind == "collapse"):
            # These must not wait for the longest stream of a pool that the earlier operation drains.
            error = ModelbayError("not_ready", f"the stream was ended by a {operation.kind}")
            for pool in self.pools():
                pool.queue.hurry(error, until=earlier.done)
        self._upkeep.pause()

        def run(earlier: Operation | None) -> None:
            if earlier:
                earlier.done.wait()
            try:
                work(self, operation)
            except Exception as error:
                operation.error = translate(error)
            with self.lock:
                if operation.kind in ROLLOUTS:
                    self.rollout = operation.outcome()
                if self.operation is operation:
                    self.operation = None
                self._upkeep.check()
            operation.done.set()

        threading.Thread(
            target=run, args=(earlier,), name=f"{self._backend}-{operation.kind}", daemon=True
        ).start()
        return operation

    def _store(self) -> None:
        """Until it works."""
        with self.lock:
            try:
                if not self.stopping:
                    self._journal.commit(Stored(self.history, self.plan, self.rollout))
            except OSError as error:
                log.error(
                    "the end of the trial is not stored yet: %s", error, extra={"backend": self._backend}
                )
                timer = threading.Timer(_STORE_AGAIN_AFTER, self._store)
                timer.daemon = True
                timer.start()

    def _exit(self, reason: str) -> None:
        self.enter(State.EXITING, reason)
        guarded = self.trial and self.trial.new  # It goes first, while the old version can still step in.
        for pool in sorted(self.pools(), key=lambda each: each is not guarded):
            pool.retire(ModelbayError("not_ready", f'the backend "{self._backend}" is not running: {reason}'))
        self.enter(State.EXITED, reason)
