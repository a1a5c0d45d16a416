"""Pools that grow and shrink."""

import json
import subprocess
import sys

import hypothesis
import pytest
from hypothesis import strategies as st

from backends.messages import Item
from serving.pool.autoscale import Reading, wanted_size
from serving.pool.request import Request
from settings.backend import BackendSettings
from tests.chaos.threaded import Embedded
from tests.fakes import ticker
from tests.servers import failures, more, refused, traffic, wait_until

SETTINGS = BackendSettings.parse({"min_workers": 2, "max_workers": 9, "scale_down_after": 2})


@pytest.mark.parametrize(
    ("size", "running", "readings", "wanted"),
    [
        (4, 4, [Reading(0.2, 4)] * 10, 6),
        (8, 8, [Reading(0.2, 8)] * 10, 9),
        (4, 4, [Reading(9, 4)] * 9, 4),  # Too brief.
        (6, 4, [Reading(9, 4)] * 20, 6),  # The last ones are still loading.
        (4, 4, [Reading(0.05, 3)] * 20, 4),  # Three would be too busy.
        (4, 4, [Reading(0, 2)] * 20, 3),
        (9, 9, [Reading(0, 0)] * 20, 5),
        (9, 9, [Reading(0, 0)] * 19, 9),
        (3, 3, [Reading(0, 0)] * 20, 2),
        (4, 4, [Reading(1, 1)] * 10 + [Reading(0, 0)] * 10, 4),
    ],
)
def test_the_wanted_size(size, running, readings, wanted):
    assert wanted_size(size, running, readings, SETTINGS) == wanted


@hypothesis.given(st.integers(2, 9), st.lists(st.builds(Reading, st.floats(0, 0.3), st.integers(0, 9))))
def test_it_stays_in_bounds_and_grows_only_for_a_wait(size, readings):
    wanted = wanted_size(size, size, readings * 3, SETTINGS)
    assert 2 <= wanted <= 9
    assert wanted <= size or any(each.wait > 0.1 for each in readings)


@pytest.mark.slow
def test_a_pool_grows_keeps_its_size_through_a_switch_and_shrinks_without_a_lost_request(server, puppet):
    def running():
        return sum(each["state"] == "Running" for each in server.client.backend("b")["workers"])

    scaling = {"max_workers": 3, "scale_down_after": 1}
    assert len(server.client.start("b", server.add(puppet(item_delay=0.1)), **scaling)["workers"]) == 1
    with traffic(server, "b", 12) as results:
        wait_until(lambda: running() == 3)
        switched = server.client.switch("b", server.add(puppet(item_delay=0.1, mark=2)), force=True)
        assert len(switched["workers"]) == 3
    with traffic(server, "b", 1, pause=0.1) as trickle:
        wait_until(lambda: len(server.pids("b")) == 1)
        more(trickle, 3)
    assert failures(results + trickle) == []
    assert "replacing a worker" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_a_worker_that_leaves_finishes_what_it_holds(puppet, folder, tmp_path, monkeypatch, caplog, streams):
    """Without HTTP, so that the pool can be shrunk while both workers are busy."""
    monkeypatch.syspath_prepend(plugins := ticker.install(tmp_path / "plugins"))
    monkeypatch.setenv("PYTHONPATH", plugins)
    server, gate = Embedded(), tmp_path / "gate"
    server.open(tmp_path / "storage")
    try:
        with server.service.staged(str(folder(ticker.bundle("a")) if streams else puppet())) as bundle:
            model = server.service.registry.add(bundle, "m")[0].manifest.ref
        server.management.start("b", model, None, {"workers": 2, "max_batch_size": 1}, wait=True)
        pool = server.controller.active
        item = Item(json.dumps({"prompt" if streams else "wait": str(gate)}).encode(), True)
        answers = [server.stream(Request("r", [item])) for _ in range(2)]
        wait_until(lambda: all(replica.batcher.held for replica in pool.replicas))
        server.call(pool.resize, 1)
        assert [replica.state for replica in pool.replicas] == ["Running", "Running"]
        gate.touch()
        assert [[*each][-1].outcomes[0].error for each in answers] == [None, None]
        wait_until(lambda: [replica.state for replica in pool.replicas] == ["Running", "Exited"])
        assert "lost" not in caplog.text
    finally:
        gate.touch()
        server.close()


ONE_OF_TWO = """
import filelock

class Model:
    def __init__(self, context):
        for seat in context.options["seats"]:
            self.seat = filelock.FileLock(seat)
            try:
                self.seat.acquire(blocking=False)
                return
            except filelock.Timeout:
                pass
        raise MemoryError

    def predict(self, items, contexts):
        __import__("time").sleep(0.1 * len(items))
        return items
"""


@pytest.mark.slow
def test_a_switch_does_not_need_room_for_all_the_workers_that_were_wanted(server, folder, tmp_path):
    seats = [str(tmp_path / each) for each in "abc"]
    model = server.add(folder({"handler.py": ONE_OF_TWO}), "seated")
    server.client.start("b", model, max_workers=3, options={"seats": seats[:2]})
    with traffic(server, "b", 8) as results:
        wait_until(lambda: "from 2 to 3 workers" in server.log.partition("seated")[2])
        changed = server.client.set("b", options={"seats": seats})  # One seat is free.
    assert (changed["rollout"]["status"], failures(results)) == ("succeeded", [])
    assert "going on without a worker" in server.log


@pytest.mark.slow
def test_a_version_on_trial_keeps_its_workers_for_when_it_takes_over(server, puppet):
    scaling = {"workers": 2, "min_workers": 1, "scale_down_after": 3600}
    server.client.start("b", server.add(puppet()), **scaling)
    server.client.switch("b", server.add(puppet(mark=2)), canary=1)
    server.client.set("b", scale_down_after=0.1)
    server.client.start("idle", server.add(puppet()), **scaling | {"scale_down_after": 1})
    wait_until(lambda: len(server.pids("idle")) == 1)
    assert len(server.pids("b")) == 4
    server.client.promote("b")
    wait_until(lambda: len(server.pids("b")) == 1)


@pytest.mark.slow
def test_settings_that_cannot_hold_are_refused(server, puppet):
    model = server.add(puppet())
    with refused("invalid_input", "min_workers is more than max_workers"):
        server.client.start("b", model, min_workers=3, max_workers=2)
    with refused("invalid_input", "gpus is for a server with a cluster"):
        server.client.start("b", model, gpus=0)


def test_a_server_without_a_cluster_does_not_import_ray(tmp_path):
    code = (
        "import sys, serving.server.run as run;"
        f"run.Service(run.ServerSettings(storage={str(tmp_path)!r}));"
        "print([name for name in sys.modules if name == 'ray' or 'launchers.ray' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"[]\n"
