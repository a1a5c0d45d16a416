"""Lazy backends, and those that free their workers when idle."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import is_gone, refused, run, wait_until

EMBEDS = """
    class Model:
        def predict(self, items, contexts):
            return [[1.0, 2.0] for item in items]
"""


def is_asleep(server, id="b"):
    status = server.client.backend(id)
    is_ready = status["ready"] and server.http.get(f"/api/v1/backends/{id}/ready").is_success
    return (status["state"], status["workers"], is_ready) == ("Cleaned", [], True)


def test_a_lazy_backend_loads_once_for_its_first_requests(server, puppet, tmp_path):
    model = server.add(puppet(gate=str(tmp_path / "gate")))
    assert "for the next request" in server.cli("start", "b", model, "--lazy").stdout
    assert is_asleep(server)
    with ThreadPoolExecutor(8) as pool:
        pending = [pool.submit(server.client.predict, "b", number) for number in range(8)]
        wait_until(lambda: server.client.backend("b")["queue"] == 8)
        assert server.client.backend("b")["ready"]
        (tmp_path / "gate").touch()
        answers = [each.result() for each in pending]
    assert [each["output"]["echo"] for each in answers] == [*range(8)]
    assert all(each["timing"]["load_ms"] > 0 for each in answers)
    assert "load_ms" not in server.client.predict("b", 1)["timing"]
    assert server.states("b") == ["Initialized", "Cleaned", "Loading", "Loaded", "Running"]


def test_a_worker_that_is_killed_while_it_wakes_costs_no_request(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet(gate=str(tmp_path / "gate"))), lazy=True)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(server.output, "b", 1)
        [killed] = wait_until(lambda: server.pids("b"))
        os.kill(killed, signal.SIGKILL)
        (tmp_path / "gate").touch()
        assert pending.result()["echo"] == 1
    assert "Error" not in server.states("b")


def test_a_wake_that_raises_is_not_tried_again_at_once(server, puppet):
    server.client.start("b", server.add(puppet(fail="broken")), lazy=True)
    with refused("not_ready", "Error state"):
        server.output("b", 1)
    assert server.states("b")[:4] == ["Initialized", "Cleaned", "Loading", "Error"]


def test_idle_workers_end_and_come_back(server, puppet):
    server.client.start("b", server.add(puppet()))
    [pid] = server.pids("b")
    server.client.set("b", idle_timeout=0.2)
    wait_until(lambda: is_asleep(server))
    assert is_gone(pid)
    assert server.client.predict("b", 1)["timing"]["load_ms"] > 0
    wait_until(lambda: is_asleep(server))
    assert server.states("b")[5:] == [
        "Cleaning",
        "Cleaned",
        "Loading",
        "Loaded",
        "Running",
        "Cleaning",
        "Cleaned",
    ]
    assert server.client.set("b", idle_timeout=None)["state"] == "Running"


def test_a_running_request_is_not_idleness(server, puppet):
    server.client.start("b", server.add(puppet(delay=1)), lazy=True, idle_timeout=0.1, drain_timeout=0)
    assert server.output("b", 1)["echo"] == 1
    assert server.states("b").count("Loading") == 1


@pytest.mark.slow
def test_no_request_is_lost_between_sleeping_waking_and_switching(server, puppet):
    models = [server.add(puppet(mark=mark)) for mark in "12"]
    server.client.start("b", models[0], idle_timeout=0.01)

    def send(seed):
        pauses = random.Random(seed)
        for number in range(25):
            answer = server.client.predict("b", number)
            assert answer["output"] == {"echo": number, "mark": answer["model"]["version"]}
            time.sleep(pauses.uniform(0, 0.06))

    with ThreadPoolExecutor() as pool:
        senders = [pool.submit(send, seed) for seed in range(2)]
        for model in models[::-1] * 2:
            server.client.switch("b", model)
            time.sleep(0.3)
        for each in senders:
            each.result()
    assert sum("idle for" in each["reason"] for each in server.client.events("b")) >= 4


def test_a_switch_checks_the_new_version_and_leaves_a_lazy_backend_asleep(server, puppet):
    server.client.start("b", server.add(puppet(mark=1)), lazy=True)
    with refused("load_failed", "no good"):
        server.client.switch("b", server.add(puppet(fail="no good")))
    assert is_asleep(server)
    server.client.switch("b", server.add(puppet(mark=2)))
    loads = server.states("b").count("Loading")
    assert server.client.set("b", max_queue=9)["settings"]["max_queue"] == 9
    assert (is_asleep(server), server.states("b").count("Loading")) == (True, loads)
    assert server.output("b", 0)["mark"] == 2
    assert server.client.switch("b", server.add(puppet(mark=3)))["state"] == "Running"


def test_a_request_that_waits_for_a_failing_switch_gets_the_old_version(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet(mark=1)), lazy=True)
    server.client.switch("b", server.add(puppet(gate=str(tmp_path / "gate"), fail="no good")), wait=False)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.output, "b", 0)
        wait_until(lambda: server.client.backend("b")["queue"])
        (tmp_path / "gate").touch()
        assert answer.result()["mark"] == 1


def test_a_lazy_backend_that_cannot_load_ends_in_error(server, puppet):
    source = puppet(fail="no good")
    assert "no good" in run("check", source, "--lazy").stderr
    server.client.start("b", server.add(source), lazy=True)
    with refused("not_ready", "Error state"):
        server.output("b", 0)
    status = wait_until(lambda: (status := server.client.backend("b"))["state"] == "Error" and status)
    assert (status["ready"], "no good" in status["last_error"]) == (False, True)


def test_the_v1_routes_wake_a_backend_to_learn_its_task(server, folder, puppet):
    server.client.start(
        "b", server.add(folder({"handler.py": EMBEDS, "model.yaml": "task: embedding"})), lazy=True
    )
    assert server.http.post("/v1/embeddings", json={"input": "a"}).json()["data"][0]["embedding"] == [1, 2]
    server.client.start("c", server.add(puppet()), lazy=True)
    reply = server.http.post("/v1/embeddings", json={"model": "c", "input": "a"})
    assert (reply.status_code, "needs embedding" in reply.text) == (400, True)


@pytest.mark.slow
def test_a_lazy_backend_sleeps_through_a_restart(launch, puppet):
    first = launch()
    first.client.start("b", first.add(puppet()), lazy=True)
    assert first.stop() == 0
    second = launch()
    assert is_asleep(second)
    assert second.output("b", 1)["echo"] == 1


def test_during_a_first_wake_new_settings_keep_the_worker_and_a_bad_switch_loses_nothing(
    server, puppet, tmp_path
):
    server.client.start("b", server.add(puppet(gate=str(tmp_path / "gate"), mark=1)), lazy=True)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.output, "b", 0)
        wait_until(lambda: server.pids("b"))
        server.client.switch("b", server.add(puppet(fail="no good")), wait=False)
        wait_until(lambda: server.client.backend("b")["rollout"]["status"] == "failed")
        (tmp_path / "gate").touch()
        assert answer.result()["mark"] == 1
        (tmp_path / "gate").unlink()
        wait_until(lambda: server.client.backend("b")["state"] == "Running")
        server.client.start("c", server.client.backend("b")["model"]["name"] + ":1", lazy=True)
        answer = pool.submit(server.output, "c", 0)
        first = wait_until(lambda: server.pids("c"))
        server.client.set("c", max_queue=9, wait=False)
        (tmp_path / "gate").touch()
        assert (answer.result()["mark"], server.pids("c")) == (1, first)


def test_a_lazy_start_refuses_a_device_that_cannot_be(server, puppet):
    with refused("load_failed", 'unknown device "gpu"', "cuda"):
        server.client.start("b", server.add(puppet()), lazy=True, device="gpu")
