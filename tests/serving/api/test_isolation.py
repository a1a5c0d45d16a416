"""One backend's trouble, or one client's, is no other's."""

import json
import resource
import shlex
import subprocess

import psutil
import pytest

from modelbay import Client
from tests import bundles
from tests.fakes import ticker
from tests.raw_http import Clients, head, is_closed, post, read_response
from tests.servers import COMMAND, Server, environment, free_port, refused, wait_until

pytestmark = pytest.mark.slow

PREDICT = "/api/v1/backends/b/predict"
LARGE_OUTPUTS = "class Model:\n  def predict(self, items, contexts): return ['x' * size for size in items]"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolation")
    running = Server(
        folder,
        MODELBAY_MAX_REQUESTS="600",
        MODELBAY_MAX_QUEUE_SIZE="48MiB",
        MODELBAY_MAX_BODY_SIZE="16MiB",
        PYTHONPATH=ticker.install(folder / "plugins"),
    )
    yield running
    running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    folder = tmp_path_factory.mktemp("impatient")
    source = bundles.write(folder / "b", {"handler.py": LARGE_OUTPUTS})
    running = Server(
        folder,
        source,
        MODELBAY_CLIENT_TIMEOUT="0.5",
        MODELBAY_MAX_QUEUE_SIZE="48MiB",
        MODELBAY_MAX_BODY_SIZE="1MiB",
    )
    yield running
    running.kill()
    assert "unexpected error" not in running.log


def counted(server, code):
    lines = server.http.get("/metrics").text.splitlines()
    wanted = f'modelbay_requests_total{{backend="b",code="{code}"'
    return sum(float(line.split()[-1]) for line in lines if line.startswith(wanted))


def hold_worker(server, clients, tmp_path):
    """Returns the connection whose request holds the only worker of "b", until the file `gate` exists."""
    connection = clients.send(post(PREDICT, {"input": {"wait": str(tmp_path / "gate")}}))
    wait_until((tmp_path / "gate.reached").exists)
    return connection


def test_a_hung_backend_fills_only_its_own_share(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()), drain_timeout=0)
    server.client.start("healthy", server.add(puppet(mark=1)))
    with Clients(server) as clients:
        hold_worker(server, clients, tmp_path)
        waiting = [clients.send(post(PREDICT, {"input": number})) for number in range(500)]
        # Of max_requests, a quarter is reserved for the other backend.
        wait_until(lambda: server.client.backend("b")["queue"] == 449)
        status, headers, body = read_response(waiting[-1])
        assert (status, headers["retry-after"], b"max_requests" in body) == (429, "1", True)

        neighbours = [
            clients.send(post("/api/v1/backends/healthy/predict", {"input": 1})) for _ in range(100)
        ]
        assert [read_response(each)[0] for each in neighbours] == [200] * 100
        assert server.add(puppet(mark=2))
        job = server.http.post("/api/v1/backends/healthy/jobs", json={"input": 1}).json()["id"]
        wait_until(lambda: server.http.get(f"/api/v1/jobs/{job}").json()["status"] == "done")

        wait_until(lambda: server.client.health()["status"] == "degraded")
        problems = {each["id"]: each["problem"] for each in server.client.health()["backends"]}
        assert (problems["healthy"], "449 item(s) are waiting" in problems["b"]) == (None, True)
        assert server.http.get("/health/ready").status_code == 200

        (tmp_path / "gate").touch()
        assert json.loads(read_response(waiting[0])[2])["output"]["echo"] == 0
    assert server.client.health()["status"] == "ok"


def test_a_hung_backend_leaves_the_others_their_bytes(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()), drain_timeout=0)
    server.client.start("healthy", server.add(puppet()))
    large = {"input": "x" * 5_000_000}
    with Clients(server) as clients:
        hold_worker(server, clients, tmp_path)
        for count in range(1, 8):  # 35 MB of the 36 MiB that are not the other's reserve.
            clients.send(post(PREDICT, large))
            wait_until(lambda count=count: server.client.backend("b")["queue"] == count)
        with refused("queue_full", "max_queue_size"):
            server.output("b", large["input"])
        assert server.output("healthy", large["input"])["echo"] == large["input"]


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}], ids=["direct", "asgi"])
@pytest.mark.parametrize("size", [1, 300_000])
def test_the_work_of_clients_that_have_left_is_dropped(server, puppet, tmp_path, headers, size):
    server.client.start("b", server.add(puppet(notes=str(tmp_path / "notes"))))
    with Clients(server) as clients:
        holder = hold_worker(server, clients, tmp_path)
        with Clients(server) as leaving:
            for _ in range(10):
                leaving.send(post(PREDICT, {"input": "?" * size}, **headers))
            wait_until(lambda: server.client.backend("b")["queue"] == 10)
        wait_until(lambda: server.client.backend("b")["queue"] == 0)
        (tmp_path / "gate").touch()
        assert read_response(holder)[0] == 200
    server.output("b", "last")
    assert "?" not in (tmp_path / "notes").read_text()
    assert (counted(server, "cancelled"), counted(server, "ok")) == (10, 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mark", ["a", "silent"])
def test_a_generation_stops_when_its_client_leaves(server, folder, name, tmp_path, stream, mark):
    server.client.start("b", server.add(folder(ticker.bundle(mark)), name), max_batch_size=1)
    with Clients(server) as clients:
        clients.send(post("/v1/completions", {"prompt": str(tmp_path / "never"), "stream": stream}))
        wait_until(lambda: server.client.backend("b")["batch_sizes"])
    # It had the only place in the batch.
    assert (
        server.http.post("/v1/completions", json={"prompt": str(tmp_path)}).json()["choices"][0]["text"]
        == mark
    )
    assert counted(server, "cancelled") == 1


def test_uploads_that_stall_are_charged_only_for_what_has_come(server, puppet):
    server.client.start("b", server.add(puppet()))
    with Clients(server) as clients:
        for path in [PREDICT, "/v1/embeddings"] * 8:
            clients.send(head(path, 16 << 20) + b'{"input": "')
        assert len(server.output("b", "x" * 10_000_000)["echo"]) == 10_000_000


@pytest.mark.parametrize("path", [PREDICT, "/api/v1/backends/b/jobs", "/api/v1/models?name=stalled"])
def test_an_upload_that_stalls_times_out(impatient, path):
    with Clients(impatient) as clients:
        connection = clients.send(head(path, 100_000) + b'{"input": ')
        status, _, body = read_response(connection)
        assert (status, json.loads(body)["error"]["code"]) == (408, "request_timeout")
        assert is_closed(connection)


def test_a_client_that_never_finishes_its_headers_is_dropped(impatient):
    with Clients(impatient) as clients:
        assert is_closed(clients.send(b"POST /health HTTP/1.1\r\nHost: local"))


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}], ids=["direct", "asgi"])
def test_a_client_that_does_not_read_holds_its_answer_only_until_it_times_out(impatient, headers):
    def ask():
        return impatient.http.post(PREDICT, json={"input": 30_000_000})

    with Clients(impatient) as clients:
        stuck = clients.send(post(PREDICT, {"input": 30_000_000}, **headers))
        assert stuck.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: ask().status_code == 200)  # Two such answers do not fit.
        assert is_closed(stuck)


def test_answers_count_against_the_memory_bound(server, folder, name):
    server.client.start("b", server.add(folder({"handler.py": LARGE_OUTPUTS}), name))
    with refused("too_large", "max_queue_size"):
        server.client.predict_many("b", [1_000_000] * 60)
    with Clients(server) as clients:
        stuck = clients.send(post(PREDICT, {"input": 30_000_000}))
        assert stuck.recv(12) == b"HTTP/1.1 200"
        with refused("queue_full", "max_queue_size"):
            server.output("b", 30_000_000)
        assert server.output("b", 3) == "xxx"
    sizes = [2, 2000, 70_000, 5_000_000, 1] * 5
    answer = wait_until(lambda: server.http.post(PREDICT, json={"inputs": sizes}).json().get("outputs"))
    assert answer == ["x" * size for size in sizes]


def test_a_job_is_not_deleted_when_there_is_no_room_for_its_result(server, folder, name):
    server.client.start("b", server.add(folder({"handler.py": LARGE_OUTPUTS}), name))
    job = (
        f"/api/v1/jobs/{server.http.post('/api/v1/backends/b/jobs', json={'input': 25_000_000}).json()['id']}"
    )
    wait_until(lambda: server.http.get(job).json()["status"] == "done")
    with Clients(server) as clients:
        assert clients.send(post(PREDICT, {"input": 30_000_000})).recv(12) == b"HTTP/1.1 200"
        assert server.http.delete(job).status_code == 429
    assert len(wait_until(lambda: server.http.delete(job).json().get("output"))) == 25_000_000


def with_file_limit(tmp_path, soft, hard):
    script = tmp_path / "limited"
    script.write_text(f'#!/bin/sh\nulimit -Sn {soft}; ulimit -Hn {hard}\nexec {shlex.quote(COMMAND)} "$@"')
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize("sent", [b"", head("/v1/embeddings", 9) + b"{"], ids=["idle", "stalled"])
def test_the_server_raises_its_limit_on_open_files_and_keeps_some_for_workers(launch, puppet, tmp_path, sent):
    server = launch(command=with_file_limit(tmp_path, 64, 256))
    assert psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE) == (256, 256)
    assert "only 144 requests can wait" in server.log
    with Clients(server) as clients:
        idle = [clients.send(sent) for _ in range(400)]
        assert is_closed(idle[0])
        with Client(server.url) as client:
            client.start("b", client.import_model(puppet())["name"], workers=2)
            assert client.predict("b", 1)["output"]["echo"] == 1


FLOOD = """
    import threading

    def flood():
        while True:
            print("x" * 200)

    class Model:
        def __init__(self, context):
            threading.Thread(target=flood, daemon=True).start()

        def predict(self, items, contexts):
            return items
"""


def test_a_flooded_log_that_nobody_reads_stalls_nothing(folder, tmp_path):
    port = free_port()
    command = [COMMAND, "serve", "--port", str(port), "--storage", tmp_path / "storage"]
    with (
        subprocess.Popen(
            command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process,
        Client(f"127.0.0.1:{port}") as client,
    ):
        try:
            assert b"listening" in process.stdout.readline()
            client.start("b", client.import_model(folder({"handler.py": FLOOD}), name="m")["name"])
            wait_until(lambda: client.logs("b", after=3000))  # Far more than a pipe holds.
            assert any("lines were dropped" in line["text"] for line in client.logs("b"))
            assert [client.predict("b", number)["output"] for number in range(5)] == [*range(5)]
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
