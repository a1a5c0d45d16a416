"""Choose a backend's next step from what it should run and what it does run. A pure function of values."""

from dataclasses import dataclass
from enum import Enum, auto

from serving.lifecycle.operations import Operation
from serving.pool.pool import PoolState, same_workers, settings_of
from serving.revisions import Plan, Revision
from serving.schemas import State
from settings.backend import BackendSettings


class Step(Enum):
    """The controller has one method for each."""

    # For an operation.
    KEEP_WORKERS = auto()
    """Commit it: the active pool stays active."""
    SWAP_POOLS = auto()
    """Commit it: the trial's other pool becomes the active one."""
    START_ASLEEP = auto()
    LOAD_BESIDE = auto()
    """Load its target while the active pool goes on serving."""
    LOAD_IN_PLACE = auto()
    """Unload the active pool first. Requests wait for the target."""
    COMPARE = auto()
    """Check its target beside the active pool, and change nothing."""
    REFUSE_TRIAL = auto()
    FINISH = auto()
    EXIT = auto()

    # For what has been committed.
    LOAD_ACTIVE = auto()
    LOAD_OTHER = auto()
    UNLOAD_OTHER = auto()
    END_TRIAL = auto()
    SLEEP = auto()
    FAIL = auto()


@dataclass(frozen=True)
class PoolView:
    revision: Revision
    state: PoolState

    def can_run(self, revision: Revision) -> bool:
        """Whether its workers, running or yet to be loaded, would do for that revision."""
        return self.state in (PoolState.PENDING, PoolState.SERVING) and same_workers(self.revision, revision)


@dataclass(frozen=True)
class Situation:
    """Everything that the choice depends on."""

    state: State
    active: PoolView
    other: PoolView | None = None
    """The trial's second pool."""
    plan: Plan | None = None
    """The trial that has been committed."""
    operation: Operation | None = None
    """The oldest that is not done. It is only read."""
    superseded: bool = False
    """Whether another operation waits behind it."""
    tries_left: int = 0
    """How many more loads of the active revision may fail before the backend goes into Error."""
    on_demand: bool = False
    """Whether it has fallen asleep, and not run since."""
    demanded: bool = False
    """Whether a request has come since it fell asleep."""
    has_verdict: bool = False
    idle_too_long: bool = False
    retry_due: bool = False
    has_memory_budget: bool = False
    evicted: bool = False
    """Whether the memory budget wants its workers' room."""


def may_sleep(settings: BackendSettings, plan: Plan | None) -> bool:
    return bool(settings.lazy or settings.idle_timeout) and not plan


def next_step(now: Situation) -> Step | None:
    """None means that there is nothing to do until something changes."""
    operation = now.operation
    if not operation:
        return _step_without_operation(now)
    if operation.kind == "stop":
        return Step.FINISH if operation.applied or operation.error else Step.EXIT
    if not (operation.applied or operation.error):
        return _step_for_operation(operation, now)
    if operation.error and not now.superseded:
        # Its caller hears of the failure once the old version is back.
        if now.has_verdict:
            return Step.END_TRIAL
        return _repair_active(now) or Step.FINISH
    return Step.FINISH


def _step_for_operation(operation: Operation, now: Situation) -> Step:
    target = operation.target
    is_serving = now.active.state is PoolState.SERVING
    other_will_do = bool(now.other and now.other.state is PoolState.SERVING and now.other.can_run(target))
    settings = settings_of(target)
    target_may_sleep = may_sleep(settings, operation.plan)

    if operation.kind == "compare":
        if is_serving:
            return Step.COMPARE
        return Step.LOAD_ACTIVE if now.tries_left else Step.REFUSE_TRIAL
    if operation.adds_candidate:
        if other_will_do:
            return Step.KEEP_WORKERS
    elif operation.kind != "restart":
        if now.active.can_run(target) and (is_serving or (now.on_demand and target_may_sleep)):
            return Step.KEEP_WORKERS
        if other_will_do:
            return Step.SWAP_POOLS
        is_first = now.state is State.INITIALIZED and operation.kind in ("start", "restore")
        # More backends may be stored than fit, and those that may not sleep must find room.
        spares_memory = now.has_memory_budget and operation.kind == "restore"
        if is_first and target_may_sleep and (settings.lazy or spares_memory):
            return Step.START_ASLEEP

    if operation.needs_active and not is_serving and now.tries_left:
        return Step.LOAD_ACTIVE
    if operation.begins_trial and not is_serving:
        return Step.REFUSE_TRIAL
    if now.other and now.plan and now.plan.candidate:  # It makes room. A probation's old version must stay.
        return Step.UNLOAD_OTHER
    if is_serving and (operation.strategy == "overlap" or operation.adds_candidate):
        return Step.LOAD_BESIDE
    return Step.LOAD_IN_PLACE


def _step_without_operation(now: Situation) -> Step | None:
    """What a backend does without being asked."""
    if now.state in (State.INITIALIZED, State.EXITED):
        return None
    if now.has_verdict:
        return Step.END_TRIAL
    if now.active.state is PoolState.CRASHED:
        return Step.FAIL
    if now.active.state is not PoolState.SERVING:
        return _repair_active(now)
    if not now.plan:
        return Step.SLEEP if now.idle_too_long or now.evicted else None
    if not now.other or now.other.state is PoolState.PENDING:
        return Step.LOAD_OTHER
    return None if now.other.state is PoolState.SERVING else Step.UNLOAD_OTHER


def _repair_active(now: Situation) -> Step | None:
    """Bring the active revision back if it has no workers, unless it may sleep or cannot load."""
    if now.active.state is PoolState.SERVING:
        return None
    if now.state is State.ERROR:
        return Step.LOAD_ACTIVE if now.retry_due and not now.operation else None
    if not now.tries_left:
        is_probation = now.plan is not None and not now.plan.candidate
        return Step.END_TRIAL if is_probation else Step.FAIL
    if now.on_demand and not now.demanded:
        is_asleep = now.state is State.CLEANED and now.active.state is PoolState.PENDING
        return None if is_asleep else Step.SLEEP
    return Step.LOAD_ACTIVE
