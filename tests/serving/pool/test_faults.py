"""Workers that die, hang or misbehave, and more requests than there is room for."""

import asyncio
import math
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import AsyncMock, Mock

import psutil
import pytest

from backends.messages import Item
from modelbay import ModelbayError
from serving.pool.batcher import Batcher
from serving.pool.queue import Queue
from serving.pool.request import Request
from serving.pool.retries import Loss
from settings.backend import BackendSettings
from storage.records import Distro, Version
from tests.scraping import scraped
from tests.servers import failures, more, refused, traffic, wait_until


@contextmanager
def busy(server, tmp_path):
    """Hold the only worker of "b", so that what is sent meanwhile forms one batch."""
    with ThreadPoolExecutor(16) as pool:
        pool.submit(server.output, "b", {"wait": str(tmp_path / "gate")})
        wait_until((tmp_path / "gate.reached").exists)
        try:
            yield pool
        finally:
            (tmp_path / "gate").touch()


def in_one_batch(server, tmp_path, items):
    with busy(server, tmp_path) as pool:
        futures = [pool.submit(server.client.predict, "b", item) for item in items]
        wait_until(lambda: server.client.backend("b")["queue"] == len(items))
    return [future.exception() or future.result() for future in futures]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_killing_a_worker_under_load_loses_no_request(server, puppet, workers):
    server.client.start("b", server.add(puppet(delay=0.02)), workers=workers)
    with traffic(server, "b") as results:
        for _ in range(3):
            victim = server.pids("b")[0]
            os.kill(victim, signal.SIGKILL)
            wait_until(lambda victim=victim: victim not in server.pids("b"))
            wait_until(
                lambda: [w["state"] for w in server.client.backend("b")["workers"]] == ["Running"] * workers
            )
            more(results, 64)
    assert failures(results) == []
    assert all(answer["output"]["echo"] == tag for tag, _, answer in results)
    assert scraped(server, "worker_restarts_total", backend="b") > 0


def test_a_worker_that_dies_before_it_reads_a_request_is_not_held_against_it(server, puppet, tmp_path):
    """As when all are killed at once, and one still looks idle."""
    server.client.start("b", server.add(puppet()), workers=2)
    item, reached = {"wait": str(tmp_path / "gate")}, tmp_path / "gate.reached"
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.output, "b", item)
        wait_until(lambda: reached.exists() and reached.read_text())
        holder = psutil.Process(int(reached.read_text()))
        (idle,) = (psutil.Process(pid) for pid in server.pids("b") if pid != holder.pid)
        idle.suspend()
        wait_until(lambda: idle.status() == psutil.STATUS_STOPPED)
        holder.kill()
        wait_until(lambda: server.client.backend("b")["batch_sizes"] == {"1": 2})
        (tmp_path / "gate").touch()
        idle.kill()
        assert answer.result()["echo"] == item


def test_a_suspect_still_runs_alone_after_a_loss_that_is_not_its_fault():
    async def lose_workers():
        queue = Queue(on_work=lambda: None)
        channel = Mock(receive=AsyncMock(side_effect=EOFError))
        batcher = Batcher(queue, BackendSettings, Mock(), shared_buffer=None)
        model = Mock(streams=False, batchable=True, most_at_once=None, batch_seconds=None)
        version = Version(None, Distro(), "disthash")
        ticket = queue.admit(Request("r", [Item(b"1", True)] * 2), version, math.inf, max_queue=2)
        queue.enqueue(ticket)
        queue.open()
        batches = []
        for kind in ("crashed", "stranded", "unread", "stranded", "unread"):
            with pytest.raises(EOFError):
                await batcher.run(channel, model, on_progress=lambda: batcher.send_work(workers=1))
            batches.append(len(batcher.recover(Loss(kind, "it died"))))
        return batches, ticket

    batches, ticket = asyncio.run(lose_workers())
    assert (batches, ticket.error) == ([2, 1, 1, 1, 1], None)


@pytest.mark.slow
def test_one_request_in_twenty_that_fails_its_batch_fails_no_other(server, puppet):
    def item(tag):
        return "poison" if sum(map(int, tag.split("-"))) % 20 == 0 else tag

    server.client.start("b", server.add(puppet(delay=0.005)))
    with traffic(server, "b", item=item) as results:
        more(results, 600)
    poisoned = [
        (tag, "model_error", "RuntimeError: poisoned") for tag, *_ in results if item(tag) == "poison"
    ]
    assert failures(results) == poisoned != []
    answers = [(tag, answer) for tag, _, answer in results if not isinstance(answer, ModelbayError)]
    assert all(answer["output"]["echo"] == tag for tag, answer in answers)
    assert max(answer["timing"]["batch_size"] for _, answer in answers) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("item", "code", "cause"),
    [
        ("refuse", "invalid_input", "not this one"),
        ("exit", "model_error", "sys.exit(3)"),
        ("short", "model_error", "0 results for 1 items"),
        ("segfault", "worker_crashed", "SIGSEGV"),
        ("hang", "deadline_exceeded", "worker_timeout"),
        ("spin", "deadline_exceeded", "worker_timeout"),
    ],
)
def test_a_harmful_request_fails_alone(server, puppet, tmp_path, item, code, cause):
    server.client.start("b", server.add(puppet()), worker_timeout=2)
    first, error, last = in_one_batch(server, tmp_path, ["first", item, "last"])
    assert (first["output"]["echo"], last["output"]["echo"]) == ("first", "last")
    assert error.code == code
    assert cause in error.message
    assert server.output("b", "after")["echo"] == "after"
    if code != "invalid_input":
        assert any("predict" in line["text"] for line in server.client.logs("b"))


@pytest.mark.slow
def test_requests_that_crash_workers_do_not_put_the_backend_in_error(server, puppet):
    server.client.start("b", server.add(puppet()))
    for _ in range(3):
        with refused("worker_crashed"):
            server.output("b", "segfault")
    assert server.output("b", 1)["echo"] == 1
    assert "Error" not in server.states("b")


@pytest.mark.slow
def test_a_crash_loop_ends_in_error_and_is_retried(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet(fuse=str(tmp_path / "fuse"))))
    (tmp_path / "fuse").touch()
    os.kill(server.pids("b")[0], signal.SIGKILL)
    wait_until(lambda: server.client.backend("b")["state"] == "Error")
    cause = server.client.backend("b")["last_error"]
    assert "SIGSEGV" in cause
    assert "the fuse has blown" in cause
    with refused("not_ready"):
        server.output("b", 1)
    (tmp_path / "fuse").unlink()
    wait_until(lambda: server.client.backend("b")["state"] == "Running")
    assert server.output("b", 1)["echo"] == 1


def test_a_free_worker_takes_what_waits_up_to_the_limit(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()), max_batch_size=4)
    answers = in_one_batch(server, tmp_path, range(6))
    assert sorted(each["timing"]["batch_size"] for each in answers) == [2, 2, 4, 4, 4, 4]
    assert [each["output"]["echo"] for each in answers] == [*range(6)]


def test_a_full_queue_answers_429_at_once(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()), max_queue=2)
    with busy(server, tmp_path) as pool:
        waiting = pool.submit(server.client.predict_many, "b", [1, 2])
        wait_until(lambda: server.client.backend("b")["queue"] == 2)
        reply = server.http.post("/api/v1/backends/b/predict", json={"input": 3})
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
    assert len(waiting.result()["outputs"]) == 2
    with refused("too_large", "max_queue"):
        server.client.predict_many("b", [1, 2, 3])


def test_a_request_that_waits_too_long_gets_504_and_leaves_the_queue(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet(gate=str(tmp_path / "gate"))), timeout=0.3, wait=False)
    with refused("deadline_exceeded", "waiting"):
        server.output("b", 1)
    assert server.client.backend("b")["queue"] == 0


@pytest.mark.parametrize(
    ("setting", "limit", "size"), [("max_requests", "2", 1), ("max_queue_size", "150000", 100_000)]
)
def test_a_full_server_still_answers_health_and_management(launch, puppet, tmp_path, setting, limit, size):
    server = launch(**{f"MODELBAY_{setting.upper()}": limit})
    server.client.start("b", server.add(puppet()))
    with busy(server, tmp_path) as pool:
        waiting = pool.submit(server.output, "b", "x" * size)
        wait_until(lambda: server.client.backend("b")["queue"] == 1)
        with refused("queue_full", setting):
            server.output("b", "y" * size)
        assert server.http.get("/health/ready").status_code == 200
    assert waiting.result()["echo"] == server.output("b", "x" * size)["echo"] == "x" * size


def test_what_a_handler_prints_is_logged_as_text(server, puppet):
    server.client.start("b", server.add(puppet()))
    server.output("b", {"print": "café \x1b[31m %s"})
    [line] = wait_until(lambda: server.client.logs("b"))
    assert (line["text"], [line["pid"]]) == ("café \x1b[31m %s", server.pids("b"))
    assert server.client.logs("b", after=line["seq"]) == []
    assert wait_until(lambda: "café \\x1b[31m %s" in server.log)
    assert "\x1b" not in server.cli("logs", "b").stdout


@pytest.mark.slow
@pytest.mark.parametrize("module", ["utils", "settings", "storage", "backends", "serving"])
def test_each_bundle_gets_its_own_helper_module(server, folder, name, module):
    handler = f"""
        from modelbay import InputError
        from {module} import VALUE
        class Model:
            def predict(self, items, contexts):
                return [VALUE if item else InputError("empty") for item in items]
    """
    for id, path in (("file", f"{module}.py"), ("package", f"{module}/__init__.py")):
        server.client.start(id, server.add(folder({"handler.py": handler, path: f"VALUE = {id!r}"}), name))
    assert [server.output(id, 1) for id in ("file", "package")] == ["file", "package"]
    with refused("invalid_input", "empty"):
        server.output("file", "")
    assert not [*server.storage.rglob("__pycache__")]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"handler.py": "import no_such_package\nclass Model: ..."}, ['"no_such_package" is not installed']),
        ({"handler.py": "import sys\nsys.exit(4)\nclass Model: ..."}, ["sys.exit(4)"]),
        ({"handler.py": "class Model:\n  def predict(:"}, ["SyntaxError", "line 2"]),
        ({"handler.py": "class Model: ...", "model.yaml": "requires: [numpy<1]"}, ["pip install 'numpy<1'"]),
    ],
)
def test_a_handler_that_cannot_load_says_why(server, folder, name, files, words):
    with refused("load_failed", *words):
        server.client.start("b", server.add(folder(files), name))


@pytest.mark.slow
def test_with_only_timeout_set_a_hang_leaves_its_batch_mates_time(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()), timeout=24)
    error, *answers = in_one_batch(server, tmp_path, ["hang", 1, 2])
    assert (error.code, [each["output"]["echo"] for each in answers]) == ("deadline_exceeded", [1, 2])


@pytest.mark.slow
def test_two_hanging_inputs_in_a_batch_fail_no_other_request(server, puppet, tmp_path):
    """The three hangs, one together and two alone, take longer than the timeout."""
    server.client.start("b", server.add(puppet()), timeout=5, worker_timeout=2)
    with busy(server, tmp_path) as pool:
        futures = []
        for item in (1, "hang", "hang", 2, 3):
            futures.append(pool.submit(server.output, "b", item))
            wait_until(lambda: server.client.backend("b")["queue"] == len(futures))
    results = [
        future.exception().code if future.exception() else future.result()["echo"] for future in futures
    ]
    assert results == [1, "deadline_exceeded", "deadline_exceeded", 2, 3]


@pytest.mark.slow
def test_a_request_whose_timeout_passes_during_anothers_hang_is_answered(server, puppet, tmp_path):
    server.client.start(
        "b", server.add(puppet(item_delay=0.5)), timeout=3, worker_timeout=2.5, max_batch_size=1
    )
    with busy(server, tmp_path) as pool:
        futures = []
        for item in (1, 2, "hang", 3):
            futures.append(pool.submit(server.output, "b", item))
            wait_until(lambda: server.client.backend("b")["queue"] == len(futures))
    assert (futures[2].exception().code, futures[3].result()["echo"]) == ("deadline_exceeded", 3)


@pytest.mark.slow
def test_a_request_waits_at_most_three_timeouts_for_a_worker_to_be_replaced(server, puppet, tmp_path):
    (tmp_path / "gate").touch()
    server.client.start("b", server.add(puppet(gate=str(tmp_path / "gate"))), timeout=0.5)
    (tmp_path / "gate").unlink()
    os.kill(server.pids("b")[0], signal.SIGKILL)
    wait_until(lambda: server.client.health()["backends"][0]["problem"] == "no worker is running")
    with refused("deadline_exceeded", "waiting"):
        server.output("b", 1)


@pytest.mark.slow
def test_a_slow_model_gets_batches_that_it_can_finish(server, puppet):
    server.client.start("b", server.add(puppet(item_delay=0.1)), worker_timeout=2.5)
    pids = server.pids("b")
    assert len(server.client.predict_many("b", range(40))["outputs"]) == 40
    assert server.pids("b") == pids


def test_a_backend_without_a_running_worker_is_not_ready(server, puppet, tmp_path):
    (tmp_path / "gate").touch()
    server.client.start("b", server.add(puppet(gate=str(tmp_path / "gate"))))
    (tmp_path / "gate").unlink()
    os.kill(server.pids("b")[0], signal.SIGKILL)
    wait_until(lambda: server.http.get("/api/v1/backends/b/ready").status_code == 503)
    (tmp_path / "gate").touch()
    wait_until(lambda: server.http.get("/api/v1/backends/b/ready").status_code == 200)


def test_refused_requests_that_never_finish_do_not_block_health(launch):
    server = launch(MODELBAY_MAX_REQUESTS="1")
    with ExitStack() as connections:
        for _ in range(40):
            address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
            stalled = connections.enter_context(socket.create_connection(address))
            stalled.sendall(b"POST /typo HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        wait_until(lambda: server.log.count("POST /typo 404") >= 32, 20)
        assert server.http.get("/health/live").status_code == 200
