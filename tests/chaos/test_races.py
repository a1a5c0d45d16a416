"""Operations that meet at an exact moment, which a gate in front of the first one's work holds open."""

import asyncio
import json
import threading

import pytest

from serving.lifecycle.controller import Controller
from serving.lifecycle.journal import Journal
from serving.pool.pool import PoolState
from serving.pool.request import Answer
from settings.guards import Guards
from tests.chaos.threaded import ThreadedServer
from tests.servers import refused, wait_until

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def threaded(tmp_path):
    server = ThreadedServer(tmp_path)
    server.management.start("b", "m:good1", None, {"drain_timeout": 0}, wait=True)
    yield server
    server.close()


class Gate:
    """Stops the next operation of one kind just before it commits."""

    def __init__(self):
        self.kind, self.reached, self.opened = None, threading.Event(), threading.Event()

    def before(self, work):
        async def gated(controller, operation):
            if operation.kind == self.kind:
                self.reached.set()
                await asyncio.to_thread(self.opened.wait)
            await work(controller, operation)

        return gated


@pytest.fixture
def gate(threaded, monkeypatch):
    gate = Gate()
    monkeypatch.setattr(Controller, "_commit", gate.before(Controller._commit))
    yield gate
    gate.opened.set()


def switch(threaded, label, strategy="overlap", **guards):
    return threaded.call(threaded.service.switch, "b", f"m:{label}", None, {}, strategy, Guards(**guards))


def rollback(threaded, if_current=None):
    return threaded.call(threaded.service.rollback, "b", if_current, None)


def assert_rolled_back_to(threaded, label):
    status = threaded.status()
    assert (status.rollout.status, status.model.version) == ("rolled_back", label)
    assert {each.model for each in status.workers} == {f"m:{label}"}
    assert threaded.answering() == label


@pytest.mark.parametrize("if_current", [None, "m:good2"])
def test_a_rollback_that_meets_the_end_of_a_probation_goes_back(threaded, gate, if_current):
    gate.kind = "promote"
    threaded.call(switch(threaded, "good2", probation=0.01).wait)
    gate.reached.wait()
    assert threaded.status().candidate is None
    operation = rollback(threaded, if_current)
    gate.opened.set()
    threaded.call(operation.wait)
    assert_rolled_back_to(threaded, "good1")
    threaded.close()
    threaded.open()
    assert threaded.answering() == "good1"


@pytest.mark.parametrize(
    "guards", [{"probation": 600}, {"canary": 100}, {"shadow": True, "probation": 600}], ids=str
)
def test_a_rollback_that_meets_a_manual_promotion_goes_back(threaded, gate, guards):
    gate.kind = "promote"
    threaded.call(switch(threaded, "good2", **guards).wait)
    threaded.call(threaded.backend.promote, None)
    operation = rollback(threaded)
    gate.opened.set()
    threaded.call(operation.wait)
    assert_rolled_back_to(threaded, "good1")


def test_a_rollback_that_meets_an_automatic_one_is_refused_and_no_candidate_is_shown(threaded, gate):
    gate.kind = "rollback"
    threaded.call(switch(threaded, "good2").wait)
    threaded.call(switch(threaded, "broken", probation=600, max_failures=1).wait)
    assert threaded.answering() == "good2"
    gate.reached.wait()
    assert threaded.status().candidate is None
    with refused("operation_in_progress", "busy with a rollback"):
        rollback(threaded)
    gate.opened.set()
    wait_until(lambda: threaded.status().rollout.status == "rolled_back")
    assert_rolled_back_to(threaded, "good2")


@pytest.mark.parametrize("guards", [{"canary": 100}, {"probation": 600}], ids=str)
def test_leaving_a_version_on_trial_ends_the_trial_while_a_switch_changes_its_terms(threaded, gate, guards):
    threaded.call(switch(threaded, "good2", **guards).wait)
    gate.kind = "switch"
    switch(threaded, "good2", **guards, max_failures=9)
    operation = rollback(threaded, "m:good2")
    gate.opened.set()
    threaded.call(operation.wait)
    assert_rolled_back_to(threaded, "good1")


def test_a_rollback_does_not_make_a_later_switch_cut_streams(threaded):
    threaded.call(switch(threaded, "good2", probation=600).wait)
    held = threaded.stream()
    next(held)
    switch(threaded, "good3", probation=600)
    wait_until(lambda: threaded.status().state == "Cleaning")
    threaded.call(rollback(threaded).wait)
    with refused("not_ready", "ended by a rollback"):
        list(held)

    stream = threaded.stream()
    assert next(stream).version.manifest.version == "good1"
    operation = switch(threaded, "good2")
    wait_until(lambda: threaded.backend.revision.model == "m:good2")
    for _ in range(100):
        next(stream)
    assert not operation.done.is_set()
    threaded.open_streams.clear()
    assert isinstance([*stream][-1], Answer)
    threaded.call(operation.wait)


@pytest.mark.parametrize("kind", ["rollback", "stop"])
def test_a_stream_that_a_replacing_switch_waits_for_holds_up_neither_stop_nor_rollback(threaded, kind):
    stream = threaded.stream()
    next(stream)
    switch(threaded, "good2", "replace")
    wait_until(lambda: threaded.status().state == "Cleaning")
    operation = (
        rollback(threaded)
        if kind == "rollback"
        else threaded.call(threaded.backend.stop, "asked", forget=True)
    )
    threaded.call(operation.done.wait)
    with refused("not_ready", f"ended by a {kind}"):
        list(stream)


def test_a_job_that_waits_for_the_old_version_to_step_in_survives_a_restart(threaded):
    threaded.management.change("b", {"max_batch_size": 1}, None, wait=True)
    next(threaded.stream())  # It leaves the old version no room for the job.
    threaded.call(switch(threaded, "broken", probation=600, force=True).wait)
    job = threaded.submit_job()
    wait_until(lambda: threaded.status().rollout.trial.new.errors)
    threaded.close(end_streams=False)
    threaded.open()
    wait_until(lambda: threaded.job(job).status in ("done", "failed"))
    assert json.loads(threaded.job(job).content).get("output") == "good1"


@pytest.mark.parametrize("kind", ["rollback", "stop"])
def test_a_change_that_is_being_stored_is_neither_lost_nor_brought_back(threaded, monkeypatch, kind):
    async def slow_commit(journal, stored):
        reached.set()
        await asyncio.to_thread(opened.wait)
        await commit(journal, stored)

    commit, reached, opened = Journal.commit, threading.Event(), threading.Event()
    monkeypatch.setattr(Journal, "commit", slow_commit)
    switch(threaded, "good2")
    reached.wait()
    service = threaded.service
    asked = (
        threaded.begin(service.stop, "b")
        if kind == "stop"
        else threaded.begin(service.rollback, "b", None, None)
    )
    threaded.call(asyncio.sleep, 0)  # By now it has begun.
    opened.set()
    asked.result()
    if kind == "rollback":
        threaded.call(asked.result().wait)
    threaded.close()
    threaded.open()
    running = [each.model.version for each in threaded.management.statuses()]
    assert running == ([] if kind == "stop" else ["good1"])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fails", "rolled back"])
def test_a_version_on_probation_that_crashes_while_a_switch_loads_gives_way_to_the_old(threaded, gate, how):
    threaded.call(switch(threaded, "good2", probation=600).wait)
    gate.kind = "switch"
    operation = switch(threaded, "good3")
    gate.reached.wait()
    threaded.crash_loop("good2")
    wait_until(lambda: threaded.controller.active.state is PoolState.CRASHED)
    if how == "fails":
        threaded.call(operation.cancel, "it failed")
    else:
        rollback(threaded)
    gate.opened.set()
    threaded.call(threaded.backend.settled)
    assert threaded.status().state == "Running"
    assert_rolled_back_to(threaded, "good1")


@pytest.mark.slow
def test_a_stop_does_not_wait_for_the_stream_of_a_canary_whose_backend_has_failed(threaded):
    threaded.call(switch(threaded, "good2", canary=100).wait)
    next(stream := threaded.stream())
    threaded.crash_loop("good1")
    wait_until(lambda: threaded.status().state == "Error")
    threaded.management.stop("b")
    with refused("not_ready", "ended by a stop"):
        list(stream)


@pytest.mark.slow
@pytest.mark.parametrize("guards", [{"probation": 0.3}, {"canary": 100}], ids=str)
def test_a_version_that_hangs_is_rolled_back_though_every_client_leaves_first(threaded, guards):
    threaded.management.change("b", {"timeout": 0.5}, None, wait=True)
    threaded.faults["good2"] = "hang"
    threaded.call(switch(threaded, "good2", force=True, **guards).wait)

    def ask_and_leave():
        asked = threaded.begin(threaded.backend.predict, threaded.request())
        threaded.call(asyncio.sleep, 0.02)
        asked.cancel()
        return threaded.status().rollout.status in ("rolled_back", "succeeded")

    wait_until(ask_and_leave)
    assert_rolled_back_to(threaded, "good1")


def test_a_rollback_interrupts_a_replay_on_a_canary_that_hangs(threaded):
    threaded.answering()
    threaded.call(switch(threaded, "good2", canary=0.001).wait)
    threaded.faults["good2"] = "hang"
    switch(threaded, "good2", canary=50)
    wait_until(lambda: threaded.controller.trial.other.queue.request_count)
    threaded.call(rollback(threaded, "m:good2").wait)
    assert_rolled_back_to(threaded, "good1")


@pytest.mark.slow
def test_a_request_that_waited_on_a_hung_version_has_its_time_left_in_the_next(threaded):
    threaded.management.change(
        "b", {"timeout": 1, "drain_timeout": 1.2, "max_batch_size": 1}, None, wait=True
    )
    threaded.faults["good1"] = "hang"
    asked = [threaded.begin(threaded.backend.predict, threaded.request()) for _ in range(6)]
    threaded.management.switch("b", "m:good2", None, {}, "replace", Guards(force=True), wait=True)
    assert asked[-1].result().version.manifest.version == "good2"
