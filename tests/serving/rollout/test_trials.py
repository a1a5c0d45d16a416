"""Canary, shadow and probation."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import failures, more, refused, traffic, wait_until


@pytest.fixture
def turns(tmp_path):
    """Version 2 goes bad once this file exists."""
    return tmp_path / "turns"


def begin(server, puppet, turns, old=None, new=None, **guards):
    server.client.start("b", server.add(puppet(**old or {})))
    return server.client.switch("b", server.add(puppet(turns=str(turns), **new or {})), **guards)


def version_for(server, key=None):
    return server.client.predict("b", 0, routing_key=key)["model"]["version"]


def rollout(server):
    return server.client.backend("b")["rollout"]


def settled(server, status):
    return wait_until(lambda: (found := server.client.backend("b"))["rollout"]["status"] == status and found)


def models(status):
    return sorted(worker["model"][-1] for worker in status["workers"])


@pytest.mark.slow
def test_a_canary_gets_its_share_by_key_and_grows_without_a_reload(server, puppet, turns):
    status = begin(server, puppet, turns, canary=25)
    assert (status["state"], status["model"]["version"], status["candidate"]["version"]) == (
        "Running",
        "1",
        "2",
    )
    keys = [f"user {number} é" for number in range(200)]
    chosen = {key for key in keys if version_for(server, key) == "2"}
    assert 25 <= len(chosen) <= 75
    assert {version_for(server, key) for key in chosen} == {"2"}
    assert {version_for(server) for _ in range(100)} == {"1", "2"}
    trial = wait_until(
        lambda: (
            (trial := rollout(server)["trial"])["compared"] + trial["dropped"] == trial["new"]["requests"]
            and trial
        )
    )
    assert trial["old"]["requests"] + trial["new"]["requests"] == 300 + len(chosen)
    assert (trial["agreement"], trial["new"]["errors"], trial["new"]["median_ms"] > 0) == (1, 0, True)
    assert "as a canary at 25%" in server.cli("status", "b").stdout

    pids, candidate = server.pids("b"), trial["new"]["model"]
    with refused("in_use", "candidate"):
        server.client.delete_model(candidate)
    server.client.switch("b", candidate, canary=60)
    assert chosen < {key for key in keys if version_for(server, key) == "2"}
    server.client.set("b", max_queue=99)
    with traffic(server, "b", clients=4) as results:
        assert server.cli("promote", "b").returncode == 0
    status = server.client.backend("b")
    assert (failures(results), server.pids("b"), status["settings"]["max_queue"]) == ([], pids[1:], 99)
    assert (status["model"]["version"], status["candidate"], status["rollout"]["status"]) == (
        "2",
        None,
        "succeeded",
    )
    with refused("version_conflict", "no canary"):
        server.client.promote("b")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["poison", "refuse", "nan", "segfault", "hang"])
@pytest.mark.parametrize("guards", [{"canary": 50}, {"probation": 600}], ids=str)
def test_a_version_that_goes_bad_is_rolled_back_and_no_client_sees_it(server, puppet, turns, guards, how):
    hurry = {"timeout": 3, "worker_timeout": 0.3} if how == "hang" else {}
    begin(server, puppet, turns, **guards, **hurry)
    old = server.pids("b")[0]
    with traffic(server, "b", clients=6) as results:
        wait_until(lambda: rollout(server)["trial"]["new"]["requests"] > 150)
        turns.write_text(how)
        status = settled(server, "rolled_back")
    assert failures(results) == []
    assert all(answer["output"]["echo"] == tag for tag, _, answer in results)
    assert (status["model"]["version"], status["candidate"], server.pids("b")) == ("1", None, [old])
    assert "which the old version answered" in server.client.events("b")[-1]["reason"]


def test_requests_that_both_versions_refuse_do_not_count(server, puppet, turns):
    begin(server, puppet, turns, probation=600, max_failures=1)
    for item, code in (("refuse", "invalid_input"), ("poison", "model_error")):
        with refused(code):
            server.output("b", item)
    trial = rollout(server)["trial"]
    assert (trial["failures"], trial["new"]["errors"], trial["old"]["errors"]) == (0, 2, 2)
    assert version_for(server) == "2"


def test_a_shadow_sees_copies_and_neither_its_errors_nor_a_hang_reach_a_client(server, puppet, turns):
    begin(server, puppet, turns, new={"mark": 2}, shadow=True)
    assert {version_for(server) for _ in range(5)} == {"1"}
    trial = wait_until(lambda: (trial := rollout(server)["trial"])["compared"] == 5 and trial)
    assert (trial["agreement"], trial["new"]["requests"], trial["old"]["requests"]) == (0, 5, 5)
    turns.write_text("poison")
    assert {version_for(server) for _ in range(10)} == {"1"}
    wait_until(lambda: rollout(server)["trial"]["failures"] == 10)
    with refused("replay_refused", "failed 10 of its last 15"):
        server.client.promote("b")
    for guards in ({}, {"canary": 5}):  # Its warm workers are tried too.
        with refused("replay_refused", "poisoned"):
            server.client.switch("b", rollout(server)["trial"]["new"]["model"], **guards)
    turns.write_text("hang")
    assert {version_for(server) for _ in range(100)} == {"1"}
    assert (rollout(server)["status"], rollout(server)["trial"]["dropped"] > 30) == ("shadow", True)
    status = server.client.rollback("b", if_current="2")
    assert (status["model"]["version"], status["rollout"]["status"], models(status)) == (
        "1",
        "rolled_back",
        ["1"],
    )


@pytest.mark.slow
def test_the_command_waits_for_the_verdict(server, puppet, turns):
    server.client.start("b", server.add(puppet()))
    good = server.cli("switch", "b", puppet(mark=2), "--probation", "0.3")
    assert (good.returncode, models(server.client.backend("b"))) == (0, ["2"])
    assert "passed 0.3 s of probation" in rollout(server)["reason"]
    with ThreadPoolExecutor() as pool:
        command = pool.submit(server.cli, "switch", "b", puppet(turns=str(turns)), "--probation", "600")
        assert models(settled(server, "probation")) == ["2", "3"]
        turns.touch()
        assert {version_for(server) for _ in range(5)} == {"2"}
        assert (command.result().returncode, "poisoned" in command.result().stderr) == (1, True)


@pytest.mark.slow
def test_few_requests_that_all_fail_do_not_pass_probation(server, puppet, turns):
    turns.touch()
    begin(server, puppet, turns, probation=2)
    assert version_for(server) == "1"
    assert "failed 1 of its last 1" in settled(server, "rolled_back")["rollout"]["reason"]


def test_probation_follows_a_promotion_and_a_rollback_uses_the_warm_pool(server, puppet, turns):
    begin(server, puppet, turns, shadow=True, probation=600)
    pids = server.pids("b")
    status = server.client.promote("b")
    assert (status["rollout"]["status"], status["previous"]["version"], version_for(server)) == (
        "probation",
        "1",
        "2",
    )
    server.client.set("b", max_queue=9)
    with traffic(server, "b", clients=4) as results:
        status = server.client.rollback("b")
    assert status["settings"]["max_queue"] == 9
    assert (failures(results), server.pids("b"), status["previous"]) == ([], pids[:1], None)


@pytest.mark.slow
@pytest.mark.parametrize("guards", [{"canary": 50}, {"probation": 600}], ids=str)
def test_a_trial_goes_on_after_a_restart_a_failed_switch_and_a_lost_worker(server, puppet, turns, guards):
    def goes_on():
        status = server.client.backend("b")
        running = [each["state"] for each in status["workers"]] == ["Running"] * 2
        return running and (status["state"], status["rollout"]["status"], models(status)) == (
            "Running",
            *guards,
            ["1", "2"],
        )

    begin(server, puppet, turns, **guards)
    with traffic(server, "b", clients=4) as results:
        server.client.restart("b")
        wait_until(goes_on)
        with refused("load_failed"):
            server.client.switch("b", server.add(puppet(fail="no good")))
        wait_until(goes_on)
        for pid in server.pids("b"):
            os.kill(pid, signal.SIGKILL)
        more(results, 20)
        wait_until(goes_on)
        status = server.client.switch("b", server.add(puppet(mark=4)))
    assert (failures(results), status["rollout"]["status"], models(status)) == ([], "succeeded", ["4"])


@pytest.mark.slow
@pytest.mark.parametrize("guards", [{"canary": 100}, {"shadow": True}, {"probation": 600}], ids=str)
def test_a_trial_and_its_verdict_survive_the_server(launch, puppet, turns, guards):
    first = launch()
    begin(first, puppet, turns, **guards)
    first.kill()
    turns.touch()
    second = launch()
    assert rollout(second)["status"] in guards
    if "shadow" in guards:
        wait_until(lambda: version_for(second) == "1" and rollout(second)["trial"]["failures"])
        second.client.rollback("b")
    wait_until(lambda: version_for(second) == "1" and rollout(second)["status"] == "rolled_back")
    second.kill()
    status = launch().client.backend("b")
    assert (status["rollout"]["status"], status["candidate"], models(status)) == ("rolled_back", None, ["1"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guards", "outcome"), [({"canary": 50}, "failed"), ({"probation": 600}, "rolled_back")]
)
def test_a_version_on_trial_that_no_longer_loads_leaves_the_old_one(
    launch, puppet, turns, tmp_path, guards, outcome
):
    first = launch()
    begin(first, puppet, turns, new={"fuse": str(tmp_path / "fuse")}, **guards)
    first.kill()
    (tmp_path / "fuse").touch()
    second = launch(wait=False)
    assert version_for(second) == "1"
    assert "fuse has blown" in settled(second, outcome)["rollout"]["reason"]
    assert version_for(second) == "1"


def test_a_trial_wakes_a_lazy_backend_and_keeps_it_awake(server, puppet):
    server.client.start("b", server.add(puppet()), lazy=True, idle_timeout=0.05)
    assert models(server.client.switch("b", server.add(puppet(mark=2)), canary=100)) == ["1", "2"]
    assert (version_for(server), "Cleaning" in server.states("b")) == ("2", False)
    server.client.promote("b")
    wait_until(lambda: server.client.backend("b")["state"] == "Cleaned")


@pytest.mark.parametrize(
    "guards",
    [
        {"canary": 0},
        {"canary": 101},
        {"canary": True},
        {"canary": 5, "shadow": True},
        {"probation": 5, "strategy": "replace"},
        {"force": True, "min_agreement": 0.5},
        {"min_agreement": 90},
        {"max_failures": 2},
    ],
    ids=str,
)
def test_guards_that_make_no_sense_are_refused(server, puppet, guards):
    server.client.start("b", model := server.add(puppet()), lazy=True)
    with refused("invalid_input"):
        server.client.switch("b", model, **guards)


def test_probation_is_timed_from_the_promotion(server, puppet, turns):
    begin(server, puppet, turns, canary=5, probation=600)
    time.sleep(1)
    before = time.monotonic()
    left = server.client.promote("b")["rollout"]["trial"]["seconds_left"]
    assert left >= 600 - (time.monotonic() - before) - 0.1


@pytest.mark.slow
def test_a_version_that_hangs_does_not_outlast_its_probation(server, puppet, turns):
    turns.write_text("hang")
    begin(server, puppet, turns, probation=1, timeout=10, worker_timeout=1)
    assert version_for(server) == "1"
    assert "deadline_exceeded" in settled(server, "rolled_back")["rollout"]["reason"]


def test_probation_guards_while_other_workers_load_and_a_fix_falls_back_on_the_proven_version(
    server, puppet, tmp_path
):
    bad, gate = {"turns": str(tmp_path), "gate": str(tmp_path / "gate")}, tmp_path / "gate"
    gate.touch()
    server.client.start("b", server.add(puppet()), max_queue=2)
    server.client.switch("b", server.add(puppet(**bad)), probation=600, max_failures=100)
    gate.unlink()
    server.client.restart("b", wait=False)
    wait_until(lambda: len(server.pids("b")) == 3)
    assert version_for(server) == "1"
    gate.touch()
    wait_until(lambda: server.client.backend("b")["state"] == "Running")
    with refused("replay_refused"):  # On a request that only the old version has answered.
        server.client.switch("b", server.add(puppet(**bad, mark=3)))
    with refused("operation_in_progress", "one trial"):
        server.client.switch("b", server.add(puppet(mark=4)), canary=5)
    status = server.client.switch("b", server.add(puppet(mark=4)), probation=600)
    assert (status["previous"]["version"], models(status)) == ("1", ["1", "4"])
    assert server.client.rollback("b")["previous"] is None


@pytest.mark.slow
def test_a_rollback_behind_a_failing_switch_is_what_a_restart_remembers(launch, puppet, turns, tmp_path):
    gate, fuse = tmp_path / "gate", tmp_path / "fuse"
    server = launch()
    begin(server, puppet, turns, probation=600, max_failures=1)
    server.client.switch("b", server.add(puppet(gate=str(gate), fuse=str(fuse))), wait=False)
    wait_until(lambda: len(server.pids("b")) == 3)
    turns.touch()
    assert [version_for(server), version_for(server)] == ["1", "1"]
    fuse.touch()
    gate.touch()
    before = settled(server, "rolled_back")["rollout"]
    server.kill()
    assert rollout(launch()) == before


def test_an_output_that_its_route_cannot_use_is_a_failure(server, folder, name):
    def add(output):
        handler = f"class Model:\n    def predict(self, items, contexts): return [{output}] * len(items)"
        return server.add(folder({"handler.py": handler, "model.yaml": "task: embedding"}), name)

    def embed():
        return server.http.post("/v1/embeddings", json={"input": "a"}).json()["data"][0]["embedding"]

    server.client.start("b", add([1.0]))
    assert embed() == [1]
    with refused("replay_refused", "does not suit this route"):
        server.client.switch("b", add(None))
    server.client.switch("b", add(None), force=True, probation=600, max_failures=1)
    assert embed() == [1]
    settled(server, "rolled_back")
