"""The choice of a backend's next step, on plain values."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.errors import ModelbayError
from serving.lifecycle.operations import Operation
from serving.lifecycle.planner import PoolView, Situation, Step, next_step
from serving.pool.pool import PoolState
from serving.revisions import Plan, Revision
from serving.schemas import State

OLD, NEW, LAZY = Revision("m:1", "", {}), Revision("m:2", "", {}), Revision("m:1", "", {"lazy": True})
IDLES = Revision("m:1", "", {"idle_timeout": 9})
CANARY, PROBATION = Plan("canary", NEW, 5), Plan("probation", OLD, probation=9)
FAILED = Operation("switch", (OLD, NEW), None, error=ModelbayError("load_failed", "no"))


def running(revision=OLD, **more):
    return Situation(State.RUNNING, PoolView(revision, PoolState.SERVING), tries_left=2, **more)


def in_canary(**more):
    return running(other=PoolView(NEW, PoolState.SERVING), plan=CANARY, **more)


def asleep(**more):
    return Situation(State.CLEANED, PoolView(LAZY, PoolState.PENDING), tries_left=1, on_demand=True, **more)


def after_failed_load(**more):
    return Situation(State.LOADING, PoolView(NEW, PoolState.LOAD_FAILED), **more)


def asked(kind, revision, plan=None, strategy="overlap"):
    return Operation(kind, (revision,), plan, strategy)


def stored(revision, **more):
    restore = asked("restore", revision)
    return Situation(State.INITIALIZED, PoolView(revision, PoolState.PENDING), operation=restore, **more)


@pytest.mark.parametrize(
    ("situation", "step"),
    [
        (running(), None),
        (running(operation=asked("switch", NEW)), Step.LOAD_BESIDE),
        (running(operation=asked("switch", NEW, strategy="replace")), Step.LOAD_IN_PLACE),
        (running(operation=asked("change", Revision("m:1", "", {"timeout": 9}))), Step.KEEP_WORKERS),
        (running(operation=asked("change", Revision("m:1", "", {"workers": 2}))), Step.LOAD_BESIDE),
        (running(operation=asked("restart", OLD)), Step.LOAD_BESIDE),
        (running(operation=asked("switch", OLD, CANARY)), Step.LOAD_BESIDE),
        (running(operation=FAILED), Step.FINISH),
        (running(idle_too_long=True), Step.SLEEP),
        (running(LAZY, evicted=True), Step.SLEEP),
        (running(LAZY, evicted=True, operation=asked("switch", NEW)), Step.LOAD_BESIDE),
        (stored(IDLES), Step.LOAD_IN_PLACE),
        (stored(IDLES, has_memory_budget=True), Step.START_ASLEEP),
        (stored(OLD, has_memory_budget=True), Step.LOAD_IN_PLACE),
        (running(plan=CANARY, idle_too_long=True), Step.LOAD_OTHER),
        (in_canary(operation=asked("promote", NEW)), Step.SWAP_POOLS),
        (in_canary(operation=asked("rollback", OLD)), Step.KEEP_WORKERS),
        (in_canary(operation=asked("switch", Revision("m:3", "", {}))), Step.UNLOAD_OTHER),
        (in_canary(has_verdict=True), Step.END_TRIAL),
        (asleep(), None),
        (asleep(demanded=True), Step.LOAD_ACTIVE),
        (asleep(operation=asked("switch", LAZY, CANARY)), Step.LOAD_ACTIVE),
        (asleep(operation=asked("change", OLD)), Step.LOAD_IN_PLACE),
        (after_failed_load(operation=FAILED, tries_left=2), Step.LOAD_ACTIVE),
        (after_failed_load(operation=FAILED, tries_left=2, superseded=True), Step.FINISH),
        (after_failed_load(operation=FAILED, tries_left=1, on_demand=True), Step.SLEEP),
        (after_failed_load(operation=FAILED), Step.FAIL),
        (after_failed_load(operation=FAILED, plan=PROBATION), Step.END_TRIAL),
        (Situation(State.RUNNING, PoolView(OLD, PoolState.CRASHED), tries_left=2), Step.FAIL),
        (Situation(State.ERROR, PoolView(OLD, PoolState.CLOSED)), None),
        (Situation(State.ERROR, PoolView(OLD, PoolState.CLOSED), retry_due=True), Step.LOAD_ACTIVE),
    ],
)
def test_the_next_step(situation, step):
    assert next_step(situation) is step


REVISIONS = st.sampled_from([OLD, NEW, LAZY])
PLANS = st.sampled_from([None, CANARY, PROBATION])
POOLS = st.builds(PoolView, REVISIONS, st.sampled_from(PoolState))
KINDS = st.sampled_from(["start", "restore", "switch", "promote", "rollback", "change", "restart"])


@given(
    st.builds(
        Situation,
        st.sampled_from(State),
        POOLS,
        st.none() | POOLS,
        PLANS,
        st.builds(asked, KINDS, REVISIONS, PLANS),
        tries_left=st.integers(0, 2),
        on_demand=st.booleans(),
    )
)
def test_an_operation_always_has_a_step_and_overlap_never_unloads_a_serving_pool(situation):
    step = next_step(situation)
    assert step is not None
    if situation.active.state is PoolState.SERVING:
        assert step in (Step.KEEP_WORKERS, Step.SWAP_POOLS, Step.LOAD_BESIDE, Step.UNLOAD_OTHER) or (
            step is Step.START_ASLEEP and situation.state is State.INITIALIZED
        )
