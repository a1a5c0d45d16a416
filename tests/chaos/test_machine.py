"""Hypothesis drives a real service through operations that overlap. Its workers are threads, for speed."""

import asyncio
import inspect
import json
import random
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hypothesis
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from modelbay import ModelbayError
from serving.lifecycle.controller import Controller
from serving.lifecycle.journal import Journal
from settings.guards import Guards
from tests.chaos.threaded import KINDS, ThreadedServer
from tests.servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TRIALS = [
    {"canary": 50},
    {"shadow": True},
    {"probation": 0.05},
    {"probation": 600},
    {"canary": 90, "probation": 600},
]
CHANGES = [
    {"max_queue": 99},
    {"workers": 2},
    {"workers": 1},
    {"max_workers": 3, "min_workers": 1, "scale_up_wait": 1e-6, "scale_down_after": 0.01},
    {"lazy": True},
    {"idle_timeout": 0.01},
    {"idle_timeout": None},
]


class Backends(stateful.RuleBasedStateMachine):
    """The broken version only ever comes in on trial, and is never promoted, so no request or job may fail.

    Only a rollback may cut a stream short, and only a stop may fail a job.
    """

    def __init__(self):
        super().__init__()
        self.server = ThreadedServer(Path(tempfile.mkdtemp(dir="/dev/shm")))
        self.clients, self.readers = ThreadPoolExecutor(4), ThreadPoolExecutor(32)
        self.pending, self.operations, self.jobs = [], [], []

    @stateful.initialize(lazy=st.booleans())
    def start(self, lazy):
        self.server.management.start("b", "m:good1", None, {"lazy": lazy, "drain_timeout": 0.005}, wait=True)

    def finish_requests(self):
        self.end_streams()
        for each in self.pending:
            each.result(timeout=20)

    def ended_jobs(self):
        """Forgets them, and gives those that failed."""
        wait_until(
            lambda: all(self.server.job(id).status in ("done", "failed") for id in self.jobs), seconds=20
        )
        ended, self.jobs = [self.server.job(id) for id in self.jobs], []
        for result in (json.loads(each.content) for each in ended if each.status == "done"):
            assert result["output"] == result["model"]["version"]
        return [json.loads(each.content) for each in ended if each.status == "failed"]

    def ask(self, call, *arguments):
        return self.server.call(self.ask_on_loop, call, *arguments)

    async def ask_on_loop(self, call, *arguments):
        try:
            operation = call(*arguments)
            if inspect.isawaitable(operation):
                operation = await operation
        except ModelbayError as error:
            assert error.status == 409, error  # noqa: PT017
            return None
        self.operations.append(operation)
        return operation

    @property
    def service(self):
        return self.server.service

    @property
    def backend(self):
        return self.service.backends["b"]

    @stateful.rule(kind=st.sampled_from(KINDS[:-1]), how=st.sampled_from(["overlap", "replace", *TRIALS]))
    def switch(self, kind, how):
        strategy, guards = ("overlap", how) if isinstance(how, dict) else (how, {})
        self.ask(self.service.switch, "b", f"m:{kind}", None, {}, strategy, Guards(**guards))

    @stateful.rule(guards=st.sampled_from([*TRIALS[:2], TRIALS[3]]), force=st.booleans())
    def try_the_broken_one(self, guards, force):
        self.ask(self.service.switch, "b", "m:broken", None, {}, "overlap", Guards(**guards, force=force))

    @stateful.rule()
    def promote(self):
        async def unless_broken():
            if (self.backend.candidate() or self.backend.revision).model != "m:broken":
                await self.ask_on_loop(self.backend.promote, None)

        self.server.call(unless_broken)

    @stateful.rule()
    def rollback(self):
        self.ask(self.service.rollback, "b", None, None)

    @stateful.rule()
    def rollback_and_see_who_answers(self):
        def look(target):
            """The backend calls this in the same turn of the loop in which it decides."""
            controller = self.server.controller
            asked = controller.operation if controller.operation in self.operations else None
            loading = asked.kind if asked and not asked.committed else None
            seen.extend([self.backend.status(), controller.plan, loading])

        seen = []
        operation = self.ask(self.backend.rollback, None, None, look)
        if not operation:
            return
        status, plan, loading = seen
        if plan and loading == "switch":  # The trial that the switch would have replaced goes on.
            expected = {status.model.version, plan.other.model.removeprefix("m:")}
        elif (plan and plan.mode == "probation") or not (plan or loading):
            expected = {status.previous.version}
        else:
            expected = {status.model.version}
        self.end_streams()
        self.server.call(operation.wait)
        assert {self.server.answering() for _ in range(4)} <= expected

    @stateful.rule(kind=st.sampled_from(KINDS[:3]))
    def rollback_as_a_probation_ends(self, kind):
        self.finish_requests()
        operation = self.ask(
            self.service.switch, "b", f"m:{kind}", None, {}, "overlap", Guards(probation=0.02)
        )
        if operation and self.server.call(operation.done.wait):
            deadline = time.monotonic() + 0.1
            while self.server.controller.plan and time.monotonic() < deadline:
                time.sleep(0.001)
            self.rollback_and_see_who_answers()

    @stateful.rule(changes=st.sampled_from(CHANGES))
    def change(self, changes):
        self.ask(self.service.change, "b", changes, None)

    @stateful.rule()
    def restart(self):
        self.ask(self.backend.restart, None)

    @stateful.rule(count=st.integers(1, 8))
    def predict(self, count):
        self.pending += [self.clients.submit(self.server.answering) for _ in range(count)]

    @stateful.rule(count=st.integers(1, 4), seconds=st.sampled_from([0, 0.002]))
    def ask_and_leave(self, count, seconds):
        asked = [self.server.begin(self.backend.predict, self.server.request()) for _ in range(count)]
        time.sleep(seconds)
        for each in asked:
            each.cancel()

    @stateful.rule()
    def stream(self):
        def read(events, first_unfinished):
            try:
                *pieces, answer = events
            except ModelbayError as error:
                kinds = [each.kind for each in self.operations[first_unfinished:]]
                if "rollback" not in kinds or "ended by a rollback" not in error.message:
                    raise
            else:
                outputs = {
                    json.loads(each.output) for each in (*(p.outcome for p in pieces), *answer.outcomes)
                }
                assert outputs == {answer.version.manifest.version}

        finished = sum(each.done.is_set() for each in self.operations)  # They finish in order.
        self.pending.append(self.readers.submit(read, self.server.stream(), finished))

    @stateful.rule()
    def end_streams(self):
        self.server.open_streams.clear()

    @stateful.rule(count=st.integers(1, 6))
    def submit_jobs(self, count):
        for _ in range(count):
            self.jobs.append(self.server.submit_job())

    @stateful.rule(kind=st.sampled_from(KINDS[:3]), count=st.integers(0, 3))
    def stop_and_start_another(self, kind, count):
        self.finish_requests()
        self.submit_jobs(count)
        self.server.management.stop("b")
        assert all(self.server.job(id).status != "queued" for id in self.jobs)
        assert {each["code"] for each in self.ended_jobs()} <= {"backend_not_found"}
        self.server.management.start("b", f"m:{kind}", None, {"drain_timeout": 0.005}, wait=True)

    @stateful.rule(seconds=st.sampled_from([0.003, 0.015]))
    def pause(self, seconds):
        time.sleep(seconds)

    @stateful.rule()
    def settle(self):
        async def at_rest():
            while not self.server.controller._settled.is_set():
                await self.backend.settled()
            return self.backend.status()

        self.finish_requests()
        assert self.ended_jobs() == []
        status = self.server.call(at_rest)
        assert (status.state in ("Running", "Cleaned"), status.ready) == (True, True), status
        on_trial = status.rollout.status in ("canary", "shadow", "probation")
        assert bool(status.rollout.trial) == on_trial
        expected = (status.state == "Running") * status.settings["workers"]
        assert len(status.workers) > expected if on_trial else len(status.workers) == expected
        errors = {each.error.code for each in self.operations if each.error}
        assert errors <= {"load_failed", "replay_refused"}

    @stateful.rule()
    def restart_the_server(self):
        self.finish_requests()
        self.server.close()
        before = self.server.controller
        self.server.open()
        if not before.plan:
            assert self.server.controller.history == before.history

    def teardown(self):
        try:
            if self.service.backends:
                self.settle()
        finally:
            self.server.close()
            self.clients.shutdown()
            self.readers.shutdown()
            shutil.rmtree(self.server.folder)


def test_no_order_of_operations_fails_a_request_or_leaves_a_worker(scale, seed, caplog, monkeypatch):
    def delayed(method):
        async def after_a_while(*arguments):
            """Leaves time for the next operation to meet this one before, or while, it commits."""
            await asyncio.sleep(delays.choice([0, 0, 0.01]))
            await method(*arguments)

        return after_a_while

    delays = random.Random(seed)
    monkeypatch.setattr(Controller, "_commit", delayed(Controller._commit))
    monkeypatch.setattr(Journal, "commit", delayed(Journal.commit))
    options = hypothesis.settings(
        max_examples=scale(40, 600),
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],  # Threads make a failure too unsteady to shrink.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(hypothesis.seed(seed)(Backends), settings=options)
    assert "unexpected error" not in caplog.text
