"""The steps by which an operation takes a machine from the pools that it has to those that it should have."""

from __future__ import annotations

from typing import TYPE_CHECKING

from serving.errors import ModelbayError
from serving.lifecycle.operations import Operation
from serving.lifecycle.states import State
from serving.pool.pool import Pool
from serving.revisions import Revision, without_trial
from serving.schemas import Rollout
from serving.translation import translate

if TYPE_CHECKING:
    from serving.lifecycle.controller import Machine


def activate(machine: Machine, operation: Operation) -> None:
    """Make the last revision of the operation's history the one that serves."""
    goal, settings, kind = operation.history[-1], operation.pool.settings, operation.kind
    may_sleep = (settings.lazy or settings.idle_timeout) and not operation.plan
    keeps_workers = kind not in ("restart", "wake")
    if keeps_workers and machine.pool.suits(goal) and (machine.pool.serving or may_sleep):
        _rearrange(machine, operation, machine.pool)
    elif keeps_workers and (warm := _other_pool(machine, goal)):
        _rearrange(machine, operation, warm)
    elif may_sleep and settings.lazy and machine.state is State.INITIALIZED and kind in ("start", "restore"):
        _start_asleep(machine, operation)
    else:
        _load(machine, operation)


def add_candidate(machine: Machine, operation: Operation) -> None:
    """Begin a canary or a shadow, or change the one that runs."""
    candidate = operation.pool
    if _other_pool(machine, candidate.revision):
        return _rearrange(machine, operation, machine.pool)
    try:
        _need_active(machine, operation)
        machine.pause_trial()
        _prepare_replay(machine, operation)
        _load_and_commit(machine, operation)
    except Exception as error:
        raise _recover(machine, operation, error) from None
    candidate.queue.open()
    machine.serve_from(machine.pool, candidate)
    machine.last_error = None
    return machine.enter(State.RUNNING, operation.summary)


def resume(machine: Machine, operation: Operation) -> None:
    """Load a plan's other pool again: after a restart of the server, or of the active version's workers."""
    other = operation.pool
    machine.enter(State.LOADING, f"{other.revision.model} (for the {operation.plan})")
    try:
        other.load()
    except Exception as error:
        reason = f"{other.revision.model} did not load for the {operation.plan}: {translate(error)}"
        if not operation.cancelled:
            machine.last_error = reason
            machine.drop_plan(machine.history, operation.rollout("failed", reason))
        # If the plan stays, so does its guard: requests that need the other version wait in a new pool.
        machine.serve_from(machine.pool)
        other.retire()
        return machine.enter(State.RUNNING, reason)
    machine.enter(State.LOADED, _loaded(other))
    other.queue.open()
    return machine.enter(State.RUNNING, f"the {operation.plan} goes on")


def _rearrange(machine: Machine, operation: Operation, active: Pool) -> None:
    """Do it with workers that are running already."""
    operation.pool.retire()
    trial = machine.trial
    is_news = (
        trial or operation.cause or (operation.history, operation.plan) != (machine.history, machine.plan)
    )
    if operation.replay and (warm := _other_pool(machine, operation.pool.revision)):
        _prepare_replay(machine, operation)
        try:
            operation.replay.run(warm, operation.raise_if_cancelled)
        except ModelbayError as error:
            raise _recover(machine, operation, error) from None
    machine.commit(operation)
    active.adopt(operation.history[-1])
    if not active.asleep:
        _hand_over(machine, active)
    if is_news:
        note = "" if trial else ", still asleep" if active.asleep else ", on the same workers"
        machine.enter(State.CLEANED if active.asleep else State.RUNNING, operation.summary + note)


def _start_asleep(machine: Machine, operation: Operation) -> None:
    try:
        operation.pool.check_settings()
        machine.commit(operation)
    except Exception as error:
        raise _recover(machine, operation, error) from None
    operation.pool.retire()
    machine.trusted = True
    machine.sleep(f"{operation.summary}; it is lazy")


def _load(machine: Machine, operation: Operation) -> None:
    new, plan = operation.pool, operation.plan
    was_serving, was_asleep = machine.pool.serving, machine.pool.asleep
    try:
        if plan and operation.kind == "switch":
            _need_active(machine, operation)
        if machine.plan and machine.plan.candidate:  # It makes room. A probation's guard must stay up.
            machine.pause_trial()
        _prepare_replay(machine, operation)
        if not (machine.pool.serving and operation.strategy == "overlap"):
            _make_room(machine, operation)
        _load_and_commit(machine, operation)
    except Exception as error:
        raise _recover(machine, operation, error, was_asleep=was_asleep) from None
    _hand_over(machine, new)
    machine.last_error, machine.trusted = None, True
    machine.enter(State.RUNNING, operation.summary)
    if new.settings.lazy and not (was_serving or plan or new.wanted or operation.kind == "wake"):
        machine.sleep("it is lazy, and was loaded only to be checked")


def _hand_over(machine: Machine, active: Pool) -> None:
    """Serve from this pool. Of the others, keep the one that the plan needs, and drain the rest."""
    plan, trial = machine.plan, machine.trial
    spares = [each for each in (machine.pool, *([trial.other] if trial else ())) if each is not active]
    kept = next((each for each in spares[::-1] if plan and each.serving and each.suits(plan.other)), None)
    if plan and kept:
        kept.adopt(plan.other)
    machine.serve_from(active, kept)
    # The active one goes first: the old version has to be there until it has drained.
    _clean(machine, *(each for each in spares if each is not kept))


def _load_and_commit(machine: Machine, operation: Operation) -> None:
    machine.enter(State.LOADING, operation.summary)
    operation.pool.load()
    if operation.replay:
        operation.replay.run(operation.pool, operation.raise_if_cancelled)
    machine.commit(operation)
    if operation.replay and operation.replay.force:  # What came before may mean nothing to this version.
        machine.sample.trim(0)
    machine.enter(
        State.LOADED, _loaded(operation.pool) + (operation.replay.summary if operation.replay else "")
    )


def _prepare_replay(machine: Machine, operation: Operation) -> None:
    """A version that is on probation is nothing to measure another by."""
    if operation.replay:
        baseline = machine.trial.old if machine.trial else machine.pool
        operation.replay.prepare(
            machine.sample.newest_first(), baseline, baseline.description or machine.description
        )


def _other_pool(machine: Machine, revision: Revision) -> Pool | None:
    """The trial's, if its workers can carry on as that revision."""
    trial = machine.trial
    return trial.other if trial and trial.other.serving and trial.other.suits(revision) else None


def _need_active(machine: Machine, operation: Operation) -> None:
    if not machine.pool.serving and machine.history[-1].ran:
        _load_active(machine, operation, "a trial needs it")
    if not machine.pool.serving:
        raise ModelbayError("load_failed", "a trial needs a running version beside it; switch without one")


def _make_room(machine: Machine, operation: Operation) -> None:
    old = machine.pool
    if old.serving:  # Before giving up a model that works.
        operation.pool.verify()
        operation.raise_if_cancelled()
    with machine.lock:
        machine.pool = operation.pool
        trial, machine.trial = machine.trial, None
    _clean(machine, old, *([trial.other] if trial else ()))


def _clean(machine: Machine, *pools: Pool) -> None:
    if models := " and ".join(pool.revision.model for pool in pools if pool.serving):
        machine.enter(State.CLEANING, f"draining {models}")
    for pool in pools:
        pool.retire()
    if models:
        machine.enter(State.CLEANED, f"the workers of {models} are gone")


def _recover(
    machine: Machine, operation: Operation, error: Exception, *, was_asleep: bool = False
) -> ModelbayError:
    """After a failed load, get back to the active revision if possible. Gives the caller's error."""
    failed, cause = operation.pool, translate(error)
    verb = "was refused" if cause.code == "replay_refused" else "did not load"
    machine.last_error = reason = f"{failed.revision.model} {verb}: {cause}"
    code = "load_failed" if cause.code == "model_not_found" else cause.code
    operation.error = ModelbayError(code, reason, cause.param)
    if machine.pool is not failed:
        failed.retire()
    if machine.pool.serving:
        machine.enter(State.RUNNING, reason)
    elif machine.operation is not operation or machine.state is State.ERROR:
        pass  # The next operation takes over the requests that wait; in Error, none do.
    elif was_asleep and operation.kind != "wake":
        machine.sleep(reason)
    elif machine.trusted and operation.kind not in ("restore", "wake"):
        _load_active(machine, operation, reason)
    elif machine.plan and not machine.plan.candidate:  # The requests that wait get the old version.
        machine.drop_plan(without_trial(machine.history, machine.plan), Rollout("rolled_back", reason))
        _load_active(machine, operation, reason)
    else:
        machine.fail(reason)
    return operation.error


def _load_active(machine: Machine, operation: Operation, reason: str, *, last_try: bool = False) -> None:
    """It gets two tries, as an outage hangs on it."""
    machine.pause_trial()
    with machine.lock:
        if machine.stopping:
            return
        former, machine.pool = machine.pool, machine.new_pool(machine.history[-1])
    former.retire()
    model = machine.pool.revision.model
    machine.enter(State.LOADING, f"going back to {model}, as {reason}")
    try:
        machine.pool.load()
    except Exception as error:
        if machine.operation is operation and last_try:
            machine.fail(f"{reason}; then {model} did not load either: {translate(error)}")
        elif machine.operation is operation:
            _load_active(machine, operation, reason, last_try=True)
        return
    machine.enter(State.LOADED, _loaded(machine.pool))
    machine.serve_from(machine.pool)
    machine.enter(State.RUNNING, reason)


def _loaded(pool: Pool) -> str:
    return f"every worker has loaded {pool.revision.model} and passed its examples"
