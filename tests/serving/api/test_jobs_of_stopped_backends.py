"""A job belongs to the backend that took it, not to a later one with the same id."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from tests.servers import refused, wait_until


def submit_behind_a_running_one(server, gate):
    running = server.client.submit("b", {"wait": str(gate)})["id"]
    wait_until(gate.with_name(f"{gate.name}.reached").exists)
    return running, [server.client.submit("b", number)["id"] for number in range(5)]


def outcomes(server, jobs):
    """The error codes of those that failed, and the marks of the models that answered the others."""
    ended = [server.client.job(each, wait=True) for each in jobs]
    return {each["error"]["code"] if "error" in each else each["output"]["mark"] for each in ended}


def declaring(tmp_path, model):
    (tmp_path / "settings.yaml").write_text(json.dumps({"backends": [{"id": "b", "model": model}]}))
    return "--config", tmp_path / "settings.yaml"


@pytest.mark.parametrize(
    ("method", "path"), [("DELETE", "/api/v1/backends/b"), ("POST", "/v2/repository/models/b/unload")]
)
@pytest.mark.slow
def test_the_next_backend_with_the_id_does_not_answer_them(server, puppet, tmp_path, method, path):
    first, second = server.add(puppet(mark=1)), server.add(puppet(mark=2))
    server.client.start("b", first, drain_timeout=0)
    running, queued = submit_behind_a_running_one(server, tmp_path / "gate")
    server.http.request(method, path).raise_for_status()
    (tmp_path / "gate").touch()
    server.client.start("b", second, wait=False)
    assert outcomes(server, [running, *queued]) == {"backend_not_found"}
    assert outcomes(server, [server.client.submit("b", 1)["id"]]) == {2}


def test_a_job_that_ends_during_the_drain_keeps_its_result(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet(mark=1)))
    running, queued = submit_behind_a_running_one(server, tmp_path / "gate")
    with ThreadPoolExecutor() as pool:
        stop = pool.submit(server.client.stop, "b")
        wait_until(lambda: server.client.backend("b")["state"] == "Exiting")
        queued.append(server.client.submit("b", "late")["id"])
        (tmp_path / "gate").touch()
        stop.result()
    assert [server.client.job(each)["status"] for each in (running, *queued)] == ["done", *["failed"] * 6]


def test_jobs_fail_with_a_start_that_fails(server, puppet, tmp_path):
    broken, good = server.add(puppet(gate=str(tmp_path / "gate"), fail="no")), server.add(puppet(mark=2))
    with ThreadPoolExecutor() as pool:
        start = pool.submit(server.client.start, "b", broken)
        wait_until(server.client.backends)
        jobs = [server.client.submit("b", number)["id"] for number in range(5)]
        (tmp_path / "gate").touch()
        with refused("load_failed"):
            start.result()
    server.client.start("b", good, wait=False)
    assert outcomes(server, jobs) == {"backend_not_found"}


def test_a_job_whose_upload_outlasts_its_backend_is_refused(server, puppet, name):
    server.client.start("b", server.add(puppet(mark=1)), lazy=True)
    address, body = urlsplit(server.url), b'{"input": 1}'
    head = f"POST /api/v1/backends/b/jobs?id={name} HTTP/1.1\r\nHost: {address.netloc}\r\n"
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n".encode())
        assert connection.recv(1024).startswith(b"HTTP/1.1 100")  # The route is reading the body.
        server.client.stop("b")
        server.client.start("b", server.add(puppet(mark=2)), lazy=True)
        connection.sendall(body)
        assert connection.recv(1024).startswith(b"HTTP/1.1 404")
    with refused("not_found"):
        server.client.job(name)


@pytest.mark.slow
def test_jobs_fail_if_the_server_dies_while_their_backend_drains(launch, puppet, tmp_path):
    first = launch()
    first.client.start("b", first.add(puppet(mark=1)))
    other = first.add(puppet(mark=2))
    running, queued = submit_behind_a_running_one(first, tmp_path / "gate")
    with ThreadPoolExecutor() as pool:
        pool.submit(first.client.stop, "b")
        wait_until(lambda: first.client.backend("b")["state"] == "Exiting")
        first.process.kill()
    (tmp_path / "gate").touch()
    assert outcomes(launch(*declaring(tmp_path, other)), [running, *queued]) == {"backend_not_found"}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_declared_backend_that_has_not_loaded_yet_keeps_its_jobs_over_a_restart(
    launch, puppet, tmp_path, ending
):
    importer = launch()
    config = declaring(tmp_path, importer.add(puppet(mark=1, gate=str(tmp_path / "gate"))))
    importer.kill()
    first = launch(*config, wait=False)
    wait_until(first.client.backends)
    job = first.client.submit("b", 1)["id"]
    getattr(first, ending)()
    (tmp_path / "gate").touch()
    assert outcomes(launch(*config), [job]) == {1}
