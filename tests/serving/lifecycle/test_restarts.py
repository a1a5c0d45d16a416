"""The server's own life: signals, what it remembers, and what it is told to declare."""

import json
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.scraping import scraped
from tests.servers import is_gone, refused, run, wait_until


@pytest.mark.slow
def test_sigkill_leaves_no_process_and_a_restart_serves_the_last_switch(launch, puppet):
    server = launch()
    server.client.start("b", server.add(puppet(mark=1)), workers=2)
    server.client.switch("b", server.add(puppet(mark=2, child=True)), timeout=77)
    with ThreadPoolExecutor() as pool:
        pool.submit(server.output, "b", "spin")  # It holds the GIL, so no Python code can end that worker.
        wait_until(lambda: scraped(server, "batch_size_count", backend="b"))
        family = server.family()
        assert len(family) == 5
        server.process.kill()
        wait_until(lambda: all(map(is_gone, family)), 20)
    server = launch()
    assert server.output("b", 0)["mark"] == 2
    status = server.client.backend("b")
    assert (len(status["workers"]), status["settings"]["timeout"]) == (2, 77)
    assert server.client.rollback("b")["model"]["version"] == "1"


@pytest.mark.slow
def test_a_switch_that_never_finished_is_forgotten(launch, puppet, tmp_path):
    server = launch()
    server.client.start("b", server.add(puppet(mark=1)))
    server.client.switch(
        "b", server.add(puppet(gate=str(tmp_path / "never"))), strategy="replace", wait=False
    )
    wait_until(lambda: server.client.backend("b")["state"] == "Loading")
    server.kill()
    assert launch().output("b", 0)["mark"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_and_exits_cleanly(launch, puppet, tmp_path, number):
    server = launch()
    server.client.start("b", server.add(puppet()))
    family = server.family()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.output, "b", {"wait": str(tmp_path / "gate")})
        wait_until((tmp_path / "gate.reached").exists)
        server.process.send_signal(signal.SIGHUP)
        server.process.send_signal(number)
        wait_until(lambda: server.http.get("/health/ready").status_code == 503)
        assert server.family() == family
        (tmp_path / "gate").touch()
    assert "wait" in answer.result()["echo"]
    assert server.process.wait(30) == 0
    assert all(map(is_gone, family))
    assert launch().client.backend("b")["ready"]


def test_a_signal_to_every_process_still_lets_requests_finish(launch, puppet):
    server = launch()
    server.client.start("b", server.add(puppet(delay=1)))
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.output, "b", "last")
        wait_until(lambda: scraped(server, "batch_size_count", backend="b"))
        for pid in server.family():  # As systemd does.
            psutil.Process(pid).terminate()
    assert answer.result()["echo"] == "last"
    assert server.process.wait(30) == 0


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["file", "manifest", "folder", "load"])
def test_only_the_backend_of_a_bad_version_is_in_error_after_a_restart(launch, puppet, tmp_path, damage):
    server = launch()
    source = puppet(fuse=str(tmp_path / "fuse"))
    (source / "own.txt").write_text("only here")
    version = server.client.import_model(source, name="fragile")
    server.client.start("bad", "fragile")
    server.client.start("good", server.add(puppet()))
    server.stop()
    stored = server.storage / "models" / version["implhash"] / "1"
    {
        "file": (stored / "own.txt").unlink,
        "manifest": (stored / ".manifest.json").unlink,
        "folder": lambda: shutil.rmtree(stored),
        "load": (tmp_path / "fuse").touch,
    }[damage]()
    server = launch()
    assert {each["id"]: each["state"] for each in server.client.backends()} == {
        "bad": "Error",
        "good": "Running",
    }
    with refused("not_ready"):
        server.output("bad", 1)
    (tmp_path / "fuse").unlink(missing_ok=True)
    server.client.import_model(source, name="fragile", version=1)
    assert server.client.restart("bad")["ready"]


@pytest.mark.slow
def test_a_source_on_the_command_line_is_applied_only_when_it_has_changed(launch, puppet, name):
    source = puppet(mark="declared")
    server = launch(source)
    line = wait_until(lambda: next((each for each in server.log.splitlines() if "curl" in each), None))
    answer = subprocess.run(line, shell=True, capture_output=True, check=True, env={"PATH": "/usr/bin:/bin"})
    assert json.loads(answer.stdout)["output"]["mark"] == "declared"
    server.client.switch(name, server.add(puppet(mark="switched")))
    server.kill()
    server = launch(source)
    assert server.output(name, 0)["mark"] == "switched"
    server.kill()
    server = launch(puppet(mark="edited"))
    assert server.output(name, 0)["mark"] == "edited"
    server.kill()
    server = launch(puppet(fail="a bad edit"))
    assert server.output(name, 0)["mark"] == "edited"
    assert "a bad edit" in server.client.backend(name)["last_error"]


@pytest.mark.slow
def test_backends_declared_in_the_settings_file(launch, puppet, tmp_path):
    def start(*backends):
        (tmp_path / "modelbay.yaml").write_text(json.dumps({"backends": backends}))
        return launch("--config", tmp_path / "modelbay.yaml")

    good = {"id": "good", "source": puppet(mark=1).name}
    server = start(
        good | {"max_queue": 7}, {"id": "lost", "model": "nothing:1"}, {"id": "gone", "source": "no"}
    )
    states = {each["id"]: each["state"] for each in server.client.backends()}
    assert states == {"good": "Running", "lost": "Error", "gone": "Error"}
    assert "no model 'nothing'" in server.client.backend("lost")["last_error"]
    assert server.client.backend("good")["settings"]["max_queue"] == 7
    server.client.switch("good", server.add(puppet(mark=2)))
    server.kill()
    server = start(good | {"timeout": 9})
    settings = server.client.backend("good")["settings"]
    assert (server.output("good", 0)["mark"], settings["max_queue"], settings["timeout"]) == (2, 8192, 9)
    server.client.stop("good")
    server.kill()
    assert start(good | {"timeout": 9}).client.backends() == []


@pytest.mark.slow
def test_a_declared_option_of_another_json_type_is_applied(launch, puppet, tmp_path):
    declared = {"id": "b", "source": puppet().name}
    for mark in (1, True):
        settings = {"backends": [declared | {"options": {"mark": mark}}]}
        (tmp_path / "modelbay.yaml").write_text(json.dumps(settings))
        server = launch("--config", tmp_path / "modelbay.yaml")
        assert server.output("b", 0)["mark"] is mark
        server.kill()


def test_ready_waits_for_start_up_while_live_does_not(launch, puppet, tmp_path):
    server = launch(puppet(gate=str(tmp_path / "gate")), wait=False)
    assert server.http.get("/health/ready").status_code == 503
    assert server.client.health()["status"] == "starting"
    (tmp_path / "gate").touch()
    wait_until(lambda: server.http.get("/health/ready").status_code == 200)


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why_in_one_line(launch, tmp_path):
    running = launch()
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/format").write_text("2\n")
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "port is in use": ["--port", taken.getsockname()[1]],
            "the port is in use": ["--port", running.url.rpartition(":")[2]],
            "another server is using": ["--storage", running.storage],
            "upgrade modelbay": ["--storage", tmp_path / "newer"],
            "cannot use": ["--storage", tmp_path / "file"],
            "needs a token": ["--host", "0.0.0.0"],
            "cannot read": [tmp_path / "absent"],
        }
        for cause, arguments in cases.items():
            result = run(
                "serve", "--port", 0, "--storage", tmp_path / "new", "--log-level", "error", *arguments
            )
            assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
            assert cause in result.stderr


def test_the_server_loads_no_ml_library(launch, folder):
    server = launch()
    server.add(folder({"config.json": '{"model_type": "bert"}', "model.safetensors": b"0"}))
    server.client.plugins()
    mapped = " ".join(each.path for pid in server.family() for each in psutil.Process(pid).memory_maps())
    assert "uvloop" in mapped
    assert [name for name in ("torch", "onnxruntime", "numpy") if f"/{name}/" in mapped] == []


def test_json_logs_carry_the_request_id(launch, puppet):
    server = launch("--log-format", "json")
    server.client.start("b", server.add(puppet()))
    reply = server.http.post("/api/v1/backends/b/predict", json={"input": "poison"})
    request_id = reply.headers["X-Request-Id"]
    assert "Traceback" not in reply.text
    wait_until(lambda: f"[{request_id}] RuntimeError: poisoned" in server.log)

    def levels():
        entries = map(json.loads, server.log.splitlines())
        return [each["level"] for each in entries if each.get("request_id") == request_id]

    assert wait_until(levels) == ["error"]


@pytest.mark.slow
def test_pruning_a_declared_version_does_not_bring_it_back(launch, puppet, name):
    source = puppet(mark=1)
    server = launch(source)
    for mark in (2, 3):
        server.client.switch(name, server.add(puppet(mark=mark)))
    server.client.prune(name, keep=2)
    server.kill()
    server = launch(source)
    assert server.output(name, 0)["mark"] == 3
    assert [each["version"] for each in server.client.models()] == ["2", "3"]


@pytest.mark.slow
def test_a_declared_source_mends_its_stored_version(launch, puppet, name):
    source = puppet()
    server = launch(source)
    server.kill()
    shutil.rmtree(server.storage / "models")
    assert launch(source).client.predict(name, 0)["model"]["version"] == "1"


@pytest.mark.slow
def test_a_change_that_failed_does_not_read_as_succeeded_after_a_restart(launch, puppet, tmp_path):
    fuse = tmp_path / "fuse"
    server = launch()
    server.client.start("b", server.add(puppet(mark=1)))
    server.client.switch("b", server.add(puppet(mark=2, fuse=str(fuse))))
    server.client.restart("b")
    fuse.touch()
    with refused("load_failed"):
        server.client.restart("b")
    with refused("load_failed"):
        server.client.switch("b", server.add(puppet(fail="broken")))
    before = server.client.backend("b")
    server.kill()
    fuse.unlink()

    server = launch()
    after = server.client.backend("b")
    assert (after["rollout"]["status"], after["last_restart"]["status"]) == ("failed", "failed")
    assert (after["rollout"], after["last_restart"]) == (before["rollout"], before["last_restart"])
    assert server.output("b", 0)["mark"] == 2
