"""Changing what a backend runs, while clients keep asking."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import failures, is_gone, more, refused, traffic, wait_until

STRATEGIES = ["overlap", "replace"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_twenty_switches_under_sixteen_clients_lose_and_mix_nothing(server, puppet, name, strategy):
    marks = [str(number) for number in range(1, 22)]
    for mark in marks:
        server.add(puppet(mark=mark, delay=0.002))
    server.client.start("b", f"{name}:1")
    returned = {}
    with traffic(server, "b") as results:
        for mark in marks[1:]:
            old = server.pids("b")
            status = server.client.switch("b", f"{name}:{mark}", strategy=strategy)
            returned[int(mark)] = time.monotonic()
            assert all(map(is_gone, old))
            assert (status["state"], status["model"]["version"]) == ("Running", mark)
            more(results, 32)
    assert failures(results) == []
    for tag, sent, answer in results:
        assert answer["output"] == {"echo": tag, "mark": answer["model"]["version"]}
        assert int(answer["model"]["version"]) >= max(
            (v for v, at in returned.items() if at < sent), default=1
        )
    assert {answer["model"]["version"] for *_, answer in results} == set(marks)


@pytest.mark.parametrize(
    ("strategy", "path"),
    [
        ("overlap", ["Loading", "Loaded", "Cleaning", "Cleaned", "Running"]),
        ("replace", ["Cleaning", "Cleaned", "Loading", "Loaded", "Running"]),
    ],
)
def test_each_strategy_takes_its_path(server, puppet, strategy, path):
    server.client.start("b", server.add(puppet(mark=1)))
    server.client.switch("b", server.add(puppet(mark=2)), strategy=strategy)
    assert server.states("b") == ["Initialized", "Loading", "Loaded", "Running", *path]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fail": "no such layer"}, "RuntimeError: no such layer"),
        ({"fuse": "/"}, "SIGSEGV"),
        (
            {"metadata": {"examples": [{"input": "a", "output": {"echo": "b", "mark": None}}]}},
            'example 1 gave the wrong output: output.echo is "a", expected "b"',
        ),
    ],
)
@pytest.mark.slow
def test_a_bad_version_is_refused_while_the_old_one_answers(server, puppet, strategy, options, cause):
    server.client.start("b", server.add(puppet(mark="good")))
    bad = server.add(puppet(**options))
    with traffic(server, "b") as results:
        reply = server.http.post("/api/v1/backends/b/switch", json={"model": bad, "strategy": strategy})
    assert (reply.status_code, reply.json()["error"]["code"]) == (422, "load_failed")
    assert cause in reply.json()["error"]["message"]
    assert failures(results) == []
    assert {answer["output"]["mark"] for *_, answer in results} == {"good"}
    status = server.client.backend("b")
    assert (status["state"], status["model"]["version"], len(status["workers"])) == ("Running", "1", 1)
    assert (status["rollout"]["status"], status["previous"]) == ("failed", None)
    assert cause in status["last_error"]


@pytest.mark.slow
def test_a_load_that_hangs_ends_at_load_timeout_with_its_stack_logged(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()))
    with refused("load_failed", "load_timeout"):
        server.client.switch("b", server.add(puppet(gate=str(tmp_path / "never"))), load_timeout=4)
    assert any("wait_for" in line["text"] for line in server.client.logs("b"))
    assert server.client.backend("b")["settings"]["load_timeout"] == 600


def test_a_failed_start_leaves_nothing_unless_nobody_waited(server, puppet):
    bad = server.add(puppet(fail="broken"))
    with refused("load_failed", "broken"):
        server.client.start("b", bad)
    assert server.client.backends() == []
    assert server.http.post("/api/v1/backends?wait=false", json={"id": "b", "model": bad}).status_code == 202
    wait_until(lambda: server.client.backend("b")["state"] == "Error")
    assert server.client.health()["status"] == "degraded"
    assert server.http.get("/api/v1/backends/b/ready").status_code == 503
    with refused("not_ready", "Error"):
        server.output("b", 1)
    status = server.client.switch("b", server.add(puppet()))
    assert (status["state"], status["previous"], status["last_error"]) == ("Running", None, None)


def test_requests_wait_for_a_start(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet(gate=str(tmp_path / "gate"))), wait=False)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.client.predict, "b", "early")
        wait_until(lambda: server.client.backend("b")["queue"] == 1)
        (tmp_path / "gate").touch()
    assert answer.result()["output"]["echo"] == "early"
    assert answer.result()["timing"]["load_ms"] > 0
    assert "load_ms" not in server.client.predict("b", "late")["timing"]


def test_rollback_steps_back_and_never_forward(server, puppet, name):
    server.client.start("b", server.add(puppet(mark=1)))
    for mark in (2, 3, 3):
        server.client.switch("b", server.add(puppet(mark=mark)))
    assert server.client.rollback("b", if_current=f"{name}:3")["previous"]["version"] == "1"
    with refused("version_conflict", f"{name}:2"):
        server.client.rollback("b", if_current=f"{name}:3")
    assert server.output("b", 0)["mark"] == 2
    assert server.client.rollback("b")["rollout"]["status"] == "rolled_back"
    with refused("version_conflict", "no earlier revision"):
        server.client.rollback("b")
    assert server.output("b", 0)["mark"] == 1


def test_a_rollback_that_would_reach_another_version_than_if_target_is_refused(server, puppet, name):
    def rollback(target):
        return server.http.post("/api/v1/backends/b/rollback", json={"if_target": target})

    server.client.start("b", server.add(puppet(mark=1)))
    server.client.switch("b", server.add(puppet(mark=2)))
    error = rollback(f"{name}:2").json()["error"]
    assert (error["code"], error["param"]) == ("version_conflict", "if_target")
    assert server.output("b", 0)["mark"] == 2
    assert rollback("1").json()["model"]["version"] == "1"


@pytest.mark.slow
def test_rollback_skips_a_deleted_version(server, puppet, name):
    server.client.start("b", server.add(puppet(mark=1)))
    for mark in (2, 3, 4):
        server.client.switch("b", server.add(puppet(mark=mark)))
    server.client.delete_model(f"{name}:2")
    assert [server.client.rollback("b")["model"]["version"] for _ in range(2)] == ["3", "1"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_load_blocks_other_changes_until_a_rollback_cancels_it(server, puppet, tmp_path, strategy):
    first, slow = server.add(puppet(mark=1)), server.add(puppet(gate=str(tmp_path / "never")))
    server.client.start("b", first)
    with ThreadPoolExecutor() as pool, traffic(server, "b", clients=2) as results:
        switch = pool.submit(server.client.switch, "b", slow, strategy=strategy)
        loading = wait_until(lambda: [w for w in server.client.backend("b")["workers"] if w["model"] == slow])
        assert server.client.backend("b")["candidate"]["version"] == "2"
        with refused("operation_in_progress"):
            server.client.switch("b", first)
        with refused("in_use", "loading"):
            server.client.delete_model(slow)
        status = server.client.rollback("b")
        with refused("load_failed", "cancelled by a rollback"):
            switch.result()
    assert (status["state"], status["model"]["version"], status["candidate"]) == ("Running", "1", None)
    assert is_gone(loading[0]["pid"])
    assert failures(results) == []


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_stop_cancels_a_load(server, puppet, tmp_path, strategy):
    server.client.start("b", server.add(puppet()))
    slow = server.add(puppet(gate=str(tmp_path / "never")))
    server.client.switch("b", slow, strategy=strategy, wait=False)
    wait_until(lambda: slow in [each["model"] for each in server.client.backend("b")["workers"]])
    pids = server.pids("b")
    assert server.client.stop("b")["state"] == "Exited"
    assert all(map(is_gone, pids))
    with refused("backend_not_found"):
        server.output("b", 1)


def test_one_backends_load_does_not_stall_another(server, puppet, tmp_path):
    server.client.start("slow", server.add(puppet(gate=str(tmp_path / "never"))), wait=False)
    server.client.start("quick", server.add(puppet()))
    assert server.output("quick", 1)["echo"] == 1
    assert server.client.backend("slow")["state"] == "Loading"


def test_a_stopped_backend_lets_go_of_its_recent_requests(server, puppet):
    server.client.start("b", server.add(puppet()))
    server.output("b", "private")
    assert server.client.backend("b")["sample"] == 1
    assert server.client.stop("b")["sample"] == 0


def test_stop_lets_running_requests_finish(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()))
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.output, "b", {"wait": str(tmp_path / "gate")})
        wait_until((tmp_path / "gate.reached").exists)
        stop = pool.submit(server.client.stop, "b")
        wait_until(lambda: server.client.backend("b")["state"] == "Exiting")
        (tmp_path / "gate").touch()
    assert "wait" in answer.result()["echo"]
    assert stop.result()["workers"] == []


def test_a_request_that_outlasts_the_drain_moves_to_the_new_version(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet(mark="old")), drain_timeout=0.2)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.client.predict_many, "b", ["a", {"wait": str(tmp_path / "gate")}])
        wait_until((tmp_path / "gate.reached").exists)
        server.client.switch("b", server.add(puppet(mark="new")))
        (tmp_path / "gate").touch()
    assert [each["mark"] for each in answer.result()["outputs"]] == ["new", "new"]


@pytest.mark.slow
def test_settings_change_and_workers_restart_without_a_lost_request(server, puppet):
    server.client.start("b", server.add(puppet(mark="bundle")))
    with traffic(server, "b", clients=4) as results:
        first = server.pids("b")
        assert server.client.set("b", max_batch_size=2, timeout=50)["settings"]["timeout"] == 50
        assert server.pids("b") == first
        assert len(server.client.set("b", workers=2, options={"mark": "site"})["workers"]) == 2
        assert server.output("b", 0)["mark"] == "site"
        second = server.pids("b")
        server.client.restart("b")
        assert all(map(is_gone, first + second))
        settings = server.client.switch("b", server.add(puppet(mark=2)), timeout=None)["settings"]
    assert (settings["workers"], settings["max_batch_size"], settings["timeout"]) == (2, 2, 120)
    assert failures(results) == []


@pytest.mark.slow
def test_an_option_of_another_json_type_is_a_change_that_a_rollback_undoes(server, puppet):
    server.client.start("b", model := server.add(puppet()), options={"mark": 1})
    server.client.set("b", options={"mark": True})
    assert server.output("b", 0)["mark"] is True
    server.client.switch("b", model, options={"mark": 1.0}, probation=600)
    assert repr(server.output("b", 0)["mark"]) == "1.0"
    for expected in ("True", "1"):
        server.client.rollback("b")
        assert repr(server.output("b", 0)["mark"]) == expected


def test_other_content_than_the_digest_names_is_refused(server, puppet, name):
    first, second = (server.client.import_model(puppet(mark=mark)) for mark in (1, 2))
    with refused("digest_mismatch", second["digest"]):
        server.client.start("b", name, digest=first["digest"])
    server.client.start("b", f"{first['implhash']}:1", digest=first["digest"])
    with refused("digest_mismatch"):
        server.client.switch("b", name, digest=first["digest"])
    with refused("backend_exists"):
        server.client.start("b", name)


def test_versions_that_a_backend_needs_outlive_delete_and_prune(server, puppet, name):
    for mark in range(1, 6):
        server.add(puppet(mark=mark))
    server.client.start("b", f"{name}:1")
    server.client.switch("b", f"{name}:2")
    with refused("in_use", "rollback target"):
        server.client.delete_model(f"{name}:1")
    with refused("in_use", "active"):
        server.client.delete_model(f"{name}:2")
    assert [each["version"] for each in server.client.prune(name, keep=1)["kept"]] == ["1", "2", "5"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_damaged_version_costs_the_running_one_nothing(server, puppet, folder, name, strategy):
    server.client.start("b", server.add(puppet()))
    source = puppet(mark=2)
    (source / "extra.txt").write_text(name)
    version = server.client.import_model(source)
    stored = server.storage / "models" / version["implhash"] / "2" / "extra.txt"
    stored.chmod(0o644)
    stored.write_text("changed")
    pids = server.pids("b")
    with refused("digest_mismatch", '"extra.txt" has changed'):
        server.client.switch("b", name, strategy=strategy)
    assert server.pids("b") == pids
    server.add(source)
    assert server.client.switch("b", name)["model"]["version"] == "2"


@pytest.mark.parametrize("key", ["memory", "wokers"])
def test_an_unknown_setting_is_an_error(server, puppet, key):
    reply = server.http.post("/api/v1/backends", json={"model": server.add(puppet()), key: 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, key)


def test_a_retried_rollback_never_steps_back_twice(server, puppet, name, tmp_path):
    server.client.start("b", server.add(puppet(mark=1)))
    for mark in (2, 3):
        server.client.switch("b", server.add(puppet(mark=mark)))
    server.client.set("b", max_queue=5)
    slow = server.add(puppet(gate=str(tmp_path / "never")))
    server.client.switch("b", slow, wait=False)
    with refused("version_conflict"):
        server.client.rollback("b", if_current=f"{name}:3")
    for leaving, reached in ((slow, "3"), (f"{name}:3", "2")):
        assert server.client.rollback("b", if_current=leaving)["model"]["version"] == reached
        with refused("version_conflict"):
            server.client.rollback("b", if_current=leaving)


def test_replace_is_remembered_so_that_two_copies_never_load(server, puppet):
    server.client.start("b", server.add(puppet()))
    server.client.set("b", threads=1, strategy="replace")
    server.client.rollback("b")
    assert server.states("b")[-10:] == ["Cleaning", "Cleaned", "Loading", "Loaded", "Running"] * 2


def test_going_back_survives_the_loss_of_a_worker(server, puppet, tmp_path):
    (tmp_path / "gate").touch()
    first = server.add(puppet(gate=str(tmp_path / "gate")))
    server.client.start("b", first)
    (tmp_path / "gate").unlink()
    old = server.pids("b")
    server.client.switch("b", server.add(puppet(fail="broken")), strategy="replace", wait=False)
    [reloading] = wait_until(
        lambda: [
            w["pid"]
            for w in server.client.backend("b")["workers"]
            if w["model"] == first and w["pid"] not in old
        ]
    )
    os.kill(reloading, signal.SIGKILL)
    (tmp_path / "gate").touch()
    assert server.output("b", 1)["echo"] == 1
    assert "Error" not in server.states("b")


def test_a_rollback_that_cannot_bring_the_old_version_back_fails(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet(fuse=str(tmp_path / "fuse"))))
    server.client.switch(
        "b", server.add(puppet(gate=str(tmp_path / "never"))), strategy="replace", wait=False
    )
    wait_until(lambda: server.client.backend("b")["state"] == "Loading")
    (tmp_path / "fuse").touch()
    with refused("load_failed", "SIGSEGV"):
        server.client.rollback("b")
    assert server.client.backend("b")["state"] == "Error"


def test_a_restart_has_its_own_outcome_and_leaves_the_last_rollout_alone(server, puppet, tmp_path):
    gate, fuse = tmp_path / "gate", tmp_path / "fuse"
    gate.touch()
    server.client.start("b", server.add(puppet()))
    switched = server.client.switch("b", server.add(puppet(gate=str(gate), fuse=str(fuse))))
    assert switched["last_restart"] is None
    gate.unlink()
    assert server.client.restart("b", wait=False)["last_restart"]["status"] == "in_progress"
    fuse.touch()
    gate.touch()
    wait_until(lambda: server.client.backend("b")["last_restart"]["status"] == "failed")
    wait_until(lambda: not server.client.backend("b")["candidate"])
    fuse.unlink()
    restarted = server.client.restart("b")
    assert (restarted["last_restart"]["status"], restarted["rollout"]) == ("succeeded", switched["rollout"])
    since = [
        each for each in server.client.events("b") if each["time"] >= restarted["last_restart"]["started"]
    ]
    assert [each["kind"] for each in since[-5:]] == ["restart"] * 5
    assert switched["rollout"]["started"] < restarted["last_restart"]["started"]
