"""Keep a backend's pools in line with what was asked for. `planner` chooses the steps; this takes them."""

import asyncio
import logging
import time
from collections import deque

from msgspec.structs import replace

from backends.messages import Description
from serving import revisions
from serving.concurrency import spawn, wait_for_event
from serving.errors import ModelbayError
from serving.lifecycle.journal import Journal, Stored
from serving.lifecycle.memory.budget import MemoryBudget
from serving.lifecycle.memory.refusals import NoRoom, NoRoomInTime, cannot_wake
from serving.lifecycle.operations import ROLLOUT_KINDS, Operation
from serving.lifecycle.planner import PoolView, Situation, Step, may_sleep, next_step
from serving.lifecycle.safeguards import Safeguards
from serving.lifecycle.states import TRANSITIONS, advance
from serving.pool.pool import Dependencies, Pool, PoolState, same_workers, settings_of, unavailable
from serving.pool.worker_log import WorkerLog
from serving.revisions import Revision
from serving.rollout.trial import Trial
from serving.schemas import Report, Rollout, State, now
from serving.translation import translate

_TRIES_TO_LOAD_ACTIVE = 2  # After a failed change or a sleep, the backend is down until it loads.
_FIRST_RETRY_DELAY = 10.0
_MAX_RETRY_DELAY = 300.0
_STORE_RETRY_DELAY = 5.0

log = logging.getLogger("modelbay")


class Controller:
    """The state machine of one backend. Its `Backend` owns it, on the event loop.

    One task, `_reconcile`, takes every step, so no two steps overlap. That task is never cancelled: an
    operation is called off by failing its load. Other tasks on the loop use the public methods, read the
    public fields, and use `safeguards`.

    Requests go to `active`, unless `trial` says otherwise. A pool is replaced before it is retired, so a
    request that it hands back finds its successor.
    """

    def __init__(
        self,
        backend_id: str,
        stored: Stored,
        dependencies: Dependencies,
        journal: Journal,
        safeguards: Safeguards,
        budget: MemoryBudget | None,
    ) -> None:
        self.state = State.INITIALIZED
        self.history = stored.history
        self.plan = stored.plan
        self.rollout = stored.rollout
        self.last_restart = stored.last_restart
        self.trial: Trial | None = None
        """The plan's pools. Without them, the plan waits for its other version to be loaded."""
        self.description: Description | None = None
        """Of the model that ran last."""
        self.last_error: str | None = None
        self.stopping = False
        self.is_evicted = False
        """Whether the memory budget has told it to sleep, and it has not begun to."""
        self.evictions = 0
        self.was_refused_wake = False
        """Whether the last event says that there is no room to wake it."""
        self.safeguards = safeguards
        self.worker_log = WorkerLog(backend_id)
        self.commit_lock = asyncio.Lock()
        """Held while the journal is written. Whoever may cancel an operation takes it first, and so meets
        that operation either before its commit or after it."""

        self._backend_id = backend_id
        self._dependencies = dependencies
        self._journal = journal
        self._budget = budget
        self._plan_report = Report(stored.rollout.replay, stored.rollout.evaluation)
        """Of the checks that the version on trial has passed. `rollout` may be a later, refused switch's."""
        self._operations: deque[Operation] = deque()
        self._current: Operation | None = None
        """The operation that the present step is for."""
        self._pools: list[Pool] = []
        self._loading: Pool | None = None
        self._is_loading_active = False
        self._draining_fully: Pool | None = None
        self._changed = asyncio.Event()
        self._settled = asyncio.Event()
        # See `Situation`.
        self._tries_left = _TRIES_TO_LOAD_ACTIVE if self.history[-1].ran else 0
        self._on_demand = False
        self._demanded = False
        self._retry_delay = _FIRST_RETRY_DELAY
        self._retry_at: float | None = None

        self.active = self._new_pool(self.history[-1])
        journal.record(self.state, self.history[-1].model or "declared", "start")
        spawn(self._reconcile())

    @property
    def operation(self) -> Operation | None:
        """The latest that is not done."""
        return self._operations[-1] if self._operations else None

    @property
    def ready(self) -> bool:
        """Whether it can answer now, or will load for the next request."""
        return self.active.ready or (self._on_demand and not self.stopping)

    @property
    def may_sleep(self) -> bool:
        return may_sleep(self.active.settings, self.plan)

    @property
    def is_changing(self) -> bool:
        return bool(self._operations)

    def current_pools(self) -> list[Pool]:
        """The active one, and a trial's other one."""
        return [self.active, self.trial.other] if self.trial else [self.active]

    def pools(self) -> list[Pool]:
        """Those that take requests or have workers, oldest first."""
        return [pool for pool in self._pools if pool.state is not PoolState.CLOSED]

    def pool_for_request(self) -> Pool:
        """The active pool. If the backend is asleep, this wakes it."""
        if not self._demanded:
            self._demanded = True
            self._wake_task()
        return self.active

    def submit(self, operation: Operation) -> Operation:
        """Queue an operation. One before it is cancelled, unless it has committed: then it finishes first."""
        is_stop = operation.kind == "stop"
        reason = operation.cause if is_stop else f"cancelled by a {operation.kind}"
        for earlier in self._operations:
            earlier.cancel(reason)
        if self._loading and not self._may_finish_loading(self._loading, operation):
            self._loading.cancel_load(reason)

        if (operation.begins_trial or operation.kind == "compare") and self.history[-1].ran:
            self._tries_left = _TRIES_TO_LOAD_ACTIVE  # A trial needs the active revision, even from Error.
        self.stopping = is_stop
        self.is_evicted = False
        if self._draining_fully:
            self._draining_fully.limit_drain()
        self._operations.append(operation)
        for pool in self.pools():
            if pool.state is PoolState.DRAINING:
                self._cut_streams_if_awaited(pool)
        self._wake_task()
        return operation

    def cancel(self, operation: Operation, reason: str) -> None:
        """Call off an operation that has not committed. Hold `commit_lock`."""
        operation.cancel(reason)
        if self._loading and operation is self._current and not self._is_loading_active:
            self._loading.cancel_load(reason)
        self._wake_task()

    def evict(self) -> None:
        """Sleep, to free memory. Only for a backend that is serving, may sleep, and has no operation."""
        self.is_evicted = True
        self._wake_task()

    def trial_report(self) -> Report:
        """What the present trial has shown, and the switch that began it."""
        return replace(self._plan_report, trial=self.trial.status() if self.trial else None)

    async def settled(self) -> None:
        """Return once no operation or load is under way."""
        await self._settled.wait()

    async def store(self) -> None:
        """Write the history and the plan as they are, unless the backend is stopping."""
        async with self.commit_lock:
            if not self.stopping:
                await self._journal.commit(Stored(self.history, self.plan, self.rollout, self.last_restart))

    def give_up(self, reason: str) -> None:
        """Put a backend that has nothing to load into Error."""
        self.last_error = reason
        self.active.queue.close(unavailable(self._backend_id))
        self.active.cancel_load(reason)
        self._enter(State.ERROR, reason, "failed")

    # The loop

    async def _reconcile(self) -> None:
        steps = {
            Step.KEEP_WORKERS: self._keep_workers,
            Step.SWAP_POOLS: self._swap_pools,
            Step.START_ASLEEP: self._start_asleep,
            Step.LOAD_BESIDE: self._load_beside,
            Step.LOAD_IN_PLACE: self._load_in_place,
            Step.COMPARE: self._compare,
            Step.REFUSE_TRIAL: self._refuse_trial,
            Step.FINISH: self._finish,
            Step.EXIT: self._exit,
            Step.LOAD_ACTIVE: self._load_active,
            Step.LOAD_OTHER: self._load_other,
            Step.UNLOAD_OTHER: self._unload_other,
            Step.END_TRIAL: self._end_trial,
            Step.SLEEP: self._go_to_sleep,
            Step.FAIL: self._fail,
        }
        while self.state is not State.EXITED or self._operations:
            self._changed.clear()
            self._current = operation = self._operations[0] if self._operations else None
            try:
                if step := next_step(self._situation()):
                    self._settled.clear()
                    await steps[step]()
                    if self._budget:
                        self._budget.review_soon()
                else:
                    self._settled.set()
                    await wait_for_event(self._changed, self._seconds_until_due())
            except Exception as cause:  # A full disk, an operation that was called off, or a bug.
                error = translate(cause)
                if operation and not operation.error:
                    operation.error = error
                elif not (operation and operation.cancelled and error is operation.error):
                    await asyncio.sleep(1)  # A bug must not take the whole loop.
        self._settled.set()

    def _wake_task(self) -> None:
        if self.state is not State.EXITED:
            self._settled.clear()
            self._changed.set()

    def _situation(self) -> Situation:
        other = self.trial.other if self.trial else None
        idle_timeout = self.active.settings.idle_timeout
        return Situation(
            state=self.state,
            active=PoolView(self.active.revision, self.active.state),
            other=PoolView(other.revision, other.state) if other else None,
            plan=self.plan,
            operation=self._current,
            superseded=len(self._operations) > 1,
            tries_left=self._tries_left,
            on_demand=self._on_demand,
            demanded=self._demanded,
            has_verdict=bool(self.plan and self.trial and self.trial.verdict()),
            idle_too_long=bool(idle_timeout and self.active.queue.idle_seconds >= idle_timeout),
            retry_due=self._retry_at is not None and time.monotonic() >= self._retry_at,
            has_memory_budget=self._budget is not None,
            evicted=self.is_evicted,
        )

    def _seconds_until_due(self) -> float | None:
        """When time alone may change the situation."""
        if self.state is State.ERROR and self._retry_at is not None:
            seconds = self._retry_at - time.monotonic()
        elif self.trial and self.trial.seconds_left is not None:
            seconds = self.trial.seconds_left or 0.1  # At 0, it waits for open requests to end.
        elif self.active.serving and not self.plan and self.active.settings.idle_timeout:
            seconds = self.active.settings.idle_timeout - self.active.queue.idle_seconds
        else:
            return None
        return max(seconds, 0.01)

    # Steps for an operation

    async def _keep_workers(self) -> None:
        await self._commit_without_loading(self.active)

    async def _swap_pools(self) -> None:
        assert self.trial
        await self._commit_without_loading(self.trial.other)

    async def _commit_without_loading(self, active: Pool) -> None:
        operation, trial = self._operations[0], self.trial
        changes_anything = (
            trial or operation.cause or (operation.history, operation.plan) != (self.history, self.plan)
        )
        if operation.checks and trial and _serves(trial.other, operation.target):
            try:
                await self._prepare_checks(operation)
                await self._run_checks(operation, trial.other)
                _raise_if_trial_failed(operation, trial)
            except Exception as error:
                self._record_failure(operation, error)
                return
        await self._commit(operation)
        active.change_revision(self.history[-1])

        is_asleep = active.state is PoolState.PENDING
        if not is_asleep:
            await self._hand_over(active, operation.event_kind)
        operation.applied = True
        if changes_anything and is_asleep:
            self._enter(State.CLEANED, f"{operation.summary}, still asleep", operation.event_kind)
        elif changes_anything:
            note = "" if trial else ", on the same workers"
            self._enter(State.RUNNING, operation.summary + note, operation.event_kind)

    async def _start_asleep(self) -> None:
        operation = self._operations[0]
        try:
            await self._make_active(self._pending_pool(operation.target), operation.event_kind)
            await self.active.check_settings()
            await self._commit(operation)
        except Exception as error:
            self._record_failure(operation, error)
            return
        operation.applied = True
        self._on_demand = True
        self._tries_left = _TRIES_TO_LOAD_ACTIVE
        why = "it is lazy" if self.active.settings.lazy else "the server has a memory_budget"
        self._enter(State.CLEANED, f"{operation.summary}; {why}; the next request loads it", "sleep")

    async def _load_beside(self) -> None:
        operation = self._operations[0]
        pool = self._new_pool(operation.target)
        try:
            await self._prepare_checks(operation)
            await self._load_and_commit(operation, pool, self._running_workers())
        except Exception as error:
            self._record_failure(operation, error)
            await self._retire(pool)
            return
        if operation.adds_candidate:
            pool.serve()
            self._serve_from(self.active, other=pool)
        else:
            await self._hand_over(pool, operation.event_kind)
        self._record_success(operation)

    async def _load_in_place(self) -> None:
        operation = self._operations[0]
        was_serving = self.active.serving
        workers = self._running_workers()
        pool = self._pending_pool(operation.target)
        try:
            await self._prepare_checks(operation, unloads_old=True)
            if was_serving and not operation.committed:  # Before giving up a model that works.
                await pool.verify()
                operation.raise_if_cancelled()
                await self._reserve_in_place(pool, workers)
                operation.raise_if_cancelled()
            await self._make_active(pool, operation.event_kind)
            await self._load_and_commit(operation, pool, workers)
        except Exception as error:
            self._record_failure(operation, error)
            if pool is self.active:
                pool.cancel_load(str(error))  # Its requests wait on, for whatever the next step loads.
            else:
                await self._retire(pool)
            return
        self._serve_from(pool)
        self._record_success(operation)
        if pool.settings.lazy and not (was_serving or self.plan or self._demanded):
            await self._sleep("it is lazy, and was loaded only to be checked")

    async def _compare(self) -> None:
        operation = self._operations[0]
        is_loaded = (
            self.trial and self.plan and self.plan.candidate and _serves(self.trial.other, operation.target)
        )
        pool = self.trial.other if self.trial and is_loaded else self._new_pool(operation.target)
        try:
            await self._prepare_checks(operation)
            await self._load_and_check(operation, pool, workers_before=0)
        except Exception as error:
            operation.fail(error)
        else:
            operation.applied = True
        if not is_loaded:
            await self._retire(pool)
        self._enter(State.RUNNING, str(operation.error or f"{operation.summary} passed"), "compare")

    async def _refuse_trial(self) -> None:
        operation = self._operations[0]
        if operation.trial_is_optional:
            operation.plan = None
        elif operation.kind == "compare":
            operation.fail(ModelbayError("not_ready", "there is no running version to compare it with"))
        else:
            message = "a trial needs a running version beside it; switch without one"
            self._record_failure(operation, ModelbayError("load_failed", message))

    async def _finish(self) -> None:
        operation = self._operations[0]
        report = operation.report()
        if report.replay:  # Clients' requests are not for storing.
            report = replace(report, replay=replace(report.replay, differences=[]))
        if report != Report():
            self._journal.record_report(report)
        operation.end_audit_entry(None if report == Report() else report)
        if operation.error:
            self._store_failure(operation)
        if not self.stopping:  # The caller of a stop flushes instead, so that a shutdown can time out.
            await self._journal.flush()
        self._operations.popleft()
        if operation.kind in ROLLOUT_KINDS:
            self.rollout = operation.rollout()
        elif operation.kind == "restart":
            self.last_restart = operation.rollout()
        if outcome := operation.rollout_outcome:
            self._dependencies.metrics.rollout_ended(self._backend_id, outcome)
        operation.done.set()

    async def _exit(self) -> None:
        operation = self._operations[0]
        self._enter(State.EXITING, operation.cause, "stop")
        message = f'the backend "{self._backend_id}" is not running: {operation.cause}'
        # A version on trial goes first, while the old one can still step in for it.
        on_trial = self.trial.new if self.trial else None
        for pool in sorted(self.pools(), key=lambda pool: pool is not on_trial):
            await pool.retire(ModelbayError("not_ready", message))
        self._enter(State.EXITED, operation.cause, "stop")
        operation.applied = True

    # Steps for what has been committed

    async def _load_active(self) -> None:
        """Load the active revision: to wake, to retry, or to go back to it after a failed operation."""
        operation = self._current
        model = self.history[-1].model
        if operation:
            kind = "refused" if operation.error else "wake"
            reason = str(operation.error or f"a {operation.kind} needs it")
            intent = f"going back to {model}, as {reason}"
        else:
            kind = "retry" if self.state is State.ERROR else "wake"
            reason = intent = f"{model} ({kind})"
        if kind == "retry":
            self._tries_left = 1
            self._retry_delay = min(2 * self._retry_delay, _MAX_RETRY_DELAY)

        pool = self._pending_pool(self.history[-1])
        self._loading = pool
        self._is_loading_active = True
        try:
            await self._make_active(pool, kind)
            if self._budget and self._on_demand and self.state is State.CLEANED:
                self._budget.raise_if_cannot_fit(self, pool)  # Or each refused request would make two events.
            self._enter(State.LOADING, intent, kind)
            await self._load(pool, workers_before=0, overcommit=self._has_kept_room())
        except Exception as cause:
            error = translate(cause)
            if operation and isinstance(error, NoRoom) and not operation.error:
                operation.fail(NoRoom(f"{model} must run for that, and {error}"))
            if isinstance(error, NoRoom) and self.may_sleep:
                await self._stay_asleep(error)
                return
            if self.operation is not operation:  # It was cancelled for a later one.
                return
            self._tries_left -= 1
            if self._on_demand and not operation and not pool.died_loading:
                self._tries_left = 0  # A wake's requests should hear of an error or a timeout at once.
            self.last_error = f"{model} did not load: {error}"
            if operation and operation.error:
                self.last_error = f"{reason}; then {model} did not load either: {error}"
            return
        finally:
            self._loading = None
            self._is_loading_active = False

        self._enter(State.LOADED, _loaded(pool), kind)
        self._serve_from(pool)
        self.last_error = str(operation.error) if operation and operation.error else None
        self._enter(State.RUNNING, reason, kind)

    async def _load_other(self) -> None:
        """Load a plan's other version again: after a restart of the server, or of its own workers."""
        self._serve_from(self.active, other=self.trial.other if self.trial else None)
        assert self.trial
        pool, plan = self.trial.other, self.trial.plan
        self._enter(State.LOADING, f"{pool.revision.model} (for the {plan})", "resume")
        self._loading = pool
        try:
            await self._load(pool, self._running_workers())
        except Exception as error:
            self._loading = None
            reason = f"{pool.revision.model} did not load for the {plan}: {translate(error)}"
            if not self._operations:  # Else it was only cancelled, and the plan stays.
                self.last_error = reason
                self.plan = None
                self.rollout = Rollout("failed", reason, started=now())
                self._dependencies.metrics.rollout_ended(self._backend_id, "failed")
                self._journal.automatic_change("end_trial", reason).end()
                await self._store_with_retries()
            self._serve_from(self.active)  # Requests that need the other version wait in a new pool.
            await self._retire(pool)
            self._enter(State.RUNNING, reason, "refused")
            return
        self._loading = None
        self._enter(State.LOADED, _loaded(pool), "resume")
        pool.serve()
        self._enter(State.RUNNING, f"the {plan} goes on", "resume")

    async def _unload_other(self) -> None:
        """Free the trial's second pool. The plan stays."""
        trial, self.trial = self.trial, None
        if trial:
            await self._retire(trial.other)

    async def _end_trial(self) -> None:
        """Act on a verdict, or on a version in probation that cannot load. It counts at once, disk or not."""
        assert self.plan
        verdict = self.trial.verdict() if self.trial else None
        if verdict and verdict.action == "promote":
            operation = Operation("promote", self.history, None, cause=verdict.reason, committed=True)
        else:
            history = revisions.without_trial(self.history, self.plan)
            cause = verdict.reason if verdict else str(self.last_error)
            # If the old version has no workers, requests wait for it, and do not go to the new one.
            operation = Operation("rollback", history, None, "replace", cause=cause, committed=True)
            self._tries_left = _TRIES_TO_LOAD_ACTIVE
        operation.earlier = self.trial_report()
        operation.report_to(self._journal.automatic_change(operation.kind, operation.cause))
        self.history = operation.history
        self.plan = None
        self.rollout = operation.rollout()
        self._operations.append(operation)
        await self._store_with_retries()

    async def _go_to_sleep(self) -> None:
        """Sleep to free memory, after idling, or after an operation on a sleeping backend has failed."""
        if self.is_evicted:
            self.evictions += 1
            await self._sleep("least recently used, when memory_budget was short", drains_fully=True)
        elif self.active.serving:
            await self._sleep(f"idle for {self.active.settings.idle_timeout:g} s")
        else:
            await self._sleep(str(self.last_error))

    async def _fail(self) -> None:
        reason = self.active.fault if self.active.state is PoolState.CRASHED else None
        self.last_error = reason = reason or self.last_error or self.active.fault
        await self._retire(self.active, unavailable(self._backend_id))
        self.trial = None
        self._tries_left = 0
        self._on_demand = self._demanded = False
        # A revision that has run before is tried again, at growing intervals.
        self._retry_at = time.monotonic() + self._retry_delay if self.history[-1].ran else None
        self._enter(State.ERROR, reason, "failed")
        for pool in self.pools():
            await self._retire(pool)

    # Parts of steps

    async def _sleep(self, reason: str, *, drains_fully: bool = False) -> None:
        """Free the workers. With `drains_fully`, only an operation makes requests in hand start again."""
        old = self._replace_by_sleeping_pool()
        if old.serving:
            self._enter(State.CLEANING, reason, "sleep")
        self._draining_fully = old if drains_fully else None
        self._cut_streams_if_awaited(old)
        await old.retire(drains_fully=drains_fully)
        self._draining_fully = None
        self._enter(State.CLEANED, f"{reason}; the next request loads it", "sleep")

    async def _stay_asleep(self, refusal: NoRoom) -> None:
        """There is no room to wake. The requests that wait are refused, and the next one tries again."""
        old = self._replace_by_sleeping_pool()
        self.last_error = f"{old.revision.model} cannot wake: {refusal}"
        await self._retire(old, None if isinstance(refusal, NoRoomInTime) else cannot_wake(self._backend_id))
        if not self.was_refused_wake:
            self._enter(State.CLEANED, self.last_error, "sleep")
            self.was_refused_wake = True

    def _replace_by_sleeping_pool(self) -> Pool:
        """The new pool holds requests, and is loaded when one comes. Returns the old one."""
        old, self.active = self.active, self._new_pool(self.history[-1])
        self._on_demand = True
        self._demanded = False
        self._tries_left = _TRIES_TO_LOAD_ACTIVE
        return old

    async def _load(self, pool: Pool, workers_before: int, *, overcommit: bool = False) -> None:
        """Every load goes through here, and so through the memory budget. Set `_loading` first."""
        size = pool.starting_size(workers_before)
        if not self._budget:
            await pool.load(size)
            return
        await pool.load(await self._budget.reserve(self, pool, size, overcommit=overcommit))
        self._budget.accept(pool, overcommit=overcommit)

    async def _reserve_in_place(self, pool: Pool, workers_before: int) -> None:
        """Make sure of room for a pool before the running one is unloaded for it."""
        if self._budget:
            self._loading = pool
            try:
                await self._budget.reserve(self, pool, pool.starting_size(workers_before), replaces=True)
            finally:
                self._loading = None

    def _has_kept_room(self) -> bool:
        return self._budget is not None and self._budget.keeps_room_for(self._backend_id)

    async def _prepare_checks(self, operation: Operation, *, unloads_old: bool = False) -> None:
        if operation.checks:
            old = self.trial.old if self.trial else self.active  # Not a version that is itself on probation.
            model = old.description or self.description
            await operation.unless_cancelled(operation.checks.prepare(old, model, unloads_old=unloads_old))

    async def _run_checks(self, operation: Operation, candidate: Pool) -> None:
        if operation.checks:
            await operation.unless_cancelled(operation.checks.run(candidate))
            if operation.plan and operation.checks.has_passed_set:
                operation.plan = replace(operation.plan, evaluated=True)

    async def _load_and_check(self, operation: Operation, pool: Pool, workers_before: int) -> None:
        self._enter(State.LOADING, operation.summary, operation.event_kind)
        operation.raise_if_cancelled()
        if self.stopping:  # Only an operation that has committed gets here.
            raise ModelbayError("load_failed", "the backend is stopping")
        self._loading = pool
        try:
            if not pool.serving:
                if self._budget:  # Nobody should sleep for a version that cannot start.
                    await pool.verify()
                goes_back = operation.committed or (
                    self._has_kept_room() and operation.history == self.history
                )
                await self._load(pool, workers_before, overcommit=goes_back)
            await self._run_checks(operation, pool)
        finally:
            self._loading = None
        pool.raise_if_failed()

    async def _load_and_commit(self, operation: Operation, pool: Pool, workers_before: int) -> None:
        await self._load_and_check(operation, pool, workers_before)
        await self._commit(operation)
        if operation.checks and operation.checks.force:  # Earlier requests may mean nothing to this version.
            self.safeguards.sample.trim(0)
        checked = operation.checks.summary if operation.checks else ""
        self._enter(State.LOADED, _loaded(pool) + checked, operation.event_kind)

    async def _commit(self, operation: Operation) -> None:
        """Store the operation's history and plan, and only then put them in force."""
        async with self.commit_lock:
            operation.raise_if_cancelled()
            if not operation.committed:
                rollout = operation.rollout() if operation.kind in ROLLOUT_KINDS else self.rollout
                restart = operation.rollout() if operation.kind == "restart" else self.last_restart
                await self._journal.commit(Stored(operation.history, operation.plan, rollout, restart))
            self.history, self.plan = operation.history, operation.plan
            operation.committed = True
        if operation.plan and (report := operation.report()).replay:
            self._plan_report = report
        self.safeguards.sample.trim(settings_of(operation.target).sample_size)

    def _store_failure(self, operation: Operation) -> None:
        """Store a failed operation's outcome, but never over that of a trial, whether running or ended."""
        has_ended_trial = any(
            later.committed and later.kind in ROLLOUT_KINDS for later in list(self._operations)[1:]
        )
        if operation.kind == "restart":
            self._journal.record_outcome("last_restart", operation.rollout())
        elif operation.kind in ROLLOUT_KINDS and not (self.plan or has_ended_trial):
            self._journal.record_outcome("rollout", operation.rollout())

    async def _store_with_retries(self) -> None:
        """Store what is already in force. After a disk error, keep trying in the background."""
        try:
            await self.store()
        except OSError as error:
            log.error(
                "the end of the trial is not stored yet: %s", error, extra={"backend": self._backend_id}
            )
            asyncio.get_running_loop().call_later(
                _STORE_RETRY_DELAY, lambda: spawn(self._store_with_retries())
            )

    def _record_success(self, operation: Operation) -> None:
        operation.applied = True
        self.last_error = None
        self._enter(State.RUNNING, operation.summary, operation.event_kind)

    def _record_failure(self, operation: Operation, exception: Exception) -> None:
        """Give the operation its error. If no pool is serving, the next steps see to that."""
        operation.fail(exception)
        if operation.kind == "restore" and not operation.cancelled:  # That was the active revision itself.
            self._tries_left = 0
        self.last_error = str(operation.error)
        if self.active.serving:
            self._enter(State.RUNNING, self.last_error, "refused")

    # Pools

    def _new_pool(self, revision: Revision) -> Pool:
        spare_workers = self._budget.spare_workers if self._budget else None
        pool = Pool(
            self._backend_id, revision, self._dependencies, self.worker_log, self._wake_task, spare_workers
        )
        self._pools = [*self.pools(), pool]
        return pool

    def _pending_pool(self, revision: Revision) -> Pool:
        """A pool to load this revision in: the active one if it is only waiting for that, else a new one."""
        if self.active.state is PoolState.PENDING and self.active.revision.model == revision.model:
            self.active.change_revision(revision)
            return self.active
        return self._new_pool(revision)

    async def _make_active(self, pool: Pool, kind: str) -> None:
        """Let requests wait in a pool that has not loaded, and unload all others."""
        self.active, self.trial = pool, None
        await self._clean([other for other in self.pools() if other is not pool], kind)

    async def _hand_over(self, active: Pool, kind: str) -> None:
        """Serve from this pool. Of the others, keep the one that the plan needs, and drain the rest."""
        # The active one comes first: the old version has to be there until that has drained.
        spare = [pool for pool in self.current_pools() if pool is not active]
        kept = None
        if self.plan:
            suitable = [pool for pool in spare if _serves(pool, self.plan.other)]
            if suitable:
                kept = suitable[-1]
                kept.change_revision(self.plan.other)
        self._serve_from(active, other=kept)
        await self._clean([pool for pool in spare if pool is not kept], kind)

    def _serve_from(self, active: Pool, other: Pool | None = None) -> None:
        """Send requests to this loaded pool. If there is a plan, `other` or a new pool stands beside it."""
        trial = self.trial
        if not self.plan:
            self.trial = None
        elif trial and (trial.active, trial.other, trial.plan.mode) == (active, other, self.plan.mode):
            trial.change_terms(self.plan)
        else:
            other = other or self._new_pool(self.plan.other)
            self.trial = Trial(self.plan, active, other, lambda: self.safeguards.policy, self._wake_task)

        active.allow_shrinking(not self.trial)  # In a trial, either may get all the traffic at any moment.
        if self.trial:
            self.trial.other.allow_shrinking(False)
        active.serve()
        self.active = active
        self.description = active.description
        self._tries_left = _TRIES_TO_LOAD_ACTIVE
        self._retry_delay = _FIRST_RETRY_DELAY

    async def _clean(self, pools: list[Pool], kind: str) -> None:
        """Retire pools. After a failed load there is no Cleaning state for that."""
        models = " and ".join(pool.revision.model for pool in pools if pool.serving)
        is_announced = models and State.CLEANING in TRANSITIONS[self.state]
        if is_announced:
            self._enter(State.CLEANING, f"draining {models}", kind)
        for pool in pools:
            await self._retire(pool)
        if is_announced:
            self._enter(State.CLEANED, f"the workers of {models} are gone", kind)

    async def _retire(self, pool: Pool, error: ModelbayError | None = None) -> None:
        self._cut_streams_if_awaited(pool)
        await pool.retire(error)

    def _cut_streams_if_awaited(self, pool: Pool) -> None:
        """Limit a drain to `drain_timeout` if a rollback or a stop is queued, which no stream may hold up."""
        for waiting in self._operations:
            if waiting is not self._current and waiting.kind in ("rollback", "stop"):
                error = ModelbayError("not_ready", f"the stream was ended by a {waiting.kind}")
                pool.queue.cut_streams_short(error)

    def _may_finish_loading(self, pool: Pool, operation: Operation) -> bool:
        """Whether a load goes on despite a new operation: only one of the active revision that it can use."""
        if not self._is_loading_active or operation.kind in ("restart", "stop"):
            return False
        return same_workers(pool.revision, operation.history[-1])

    def _running_workers(self) -> int:
        return max((len(pool.running()) for pool in self.pools() if pool.serving), default=0)

    def _enter(self, state: State, reason: str, kind: str) -> None:
        self.state = advance(self.state, state)
        self.is_evicted = self.was_refused_wake = False
        if state is State.RUNNING:
            self._on_demand = False
        self._journal.record(state, reason, kind)


def _serves(pool: Pool, revision: Revision) -> bool:
    """Whether the pool is serving, on workers that would do for that revision."""
    return pool.serving and same_workers(pool.revision, revision)


def _raise_if_trial_failed(operation: Operation, trial: Trial) -> None:
    """The trial has gone on while the operation's checks ran, and may have turned against the version."""
    if trial.other is not trial.new or (operation.checks and operation.checks.force):
        return
    refusal = None
    if verdict := trial.verdict():
        refusal = verdict.reason
    elif operation.kind == "promote":
        refusal = trial.promotion_refusal()
    elif not operation.adds_candidate:
        refusal = trial.limit_breach()
    if refusal:
        raise ModelbayError("replay_refused", refusal)


def _loaded(pool: Pool) -> str:
    loaded = f"every worker has loaded {pool.revision.model}"
    has_examples = pool.version and pool.version.manifest.declared.examples
    return f"{loaded} and passed its examples" if has_examples else loaded
