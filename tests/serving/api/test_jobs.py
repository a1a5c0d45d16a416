"""Requests that are stored, and run later."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import refused, wait_until


@pytest.fixture
def notes(tmp_path):
    return tmp_path / "notes"


def held(server, gate):
    """Submit a job that keeps the worker busy until `gate` exists."""
    job = server.client.submit("b", {"wait": str(gate)})["id"]
    wait_until(gate.with_name(f"{gate.name}.reached").exists)
    return job


def test_a_job_gives_what_predict_gives(server, puppet):
    server.client.start("b", server.add(puppet()), lazy=True)
    reply = server.http.post("/api/v1/backends/b/jobs", json={"inputs": [1, "é"]})
    assert (reply.status_code, reply.json()["status"] in ("queued", "running")) == (202, True)
    job, direct = server.client.job(reply.json()["id"], wait=True), server.client.predict_many("b", [1, "é"])
    assert (job["status"], job["outputs"], job["model"]) == ("done", direct["outputs"], direct["model"])
    failed = server.client.job(server.client.submit("b", "refuse")["id"], wait=True)
    assert (failed["status"], failed["error"]["code"], failed["error"]["message"]) == (
        "failed",
        "invalid_input",
        "not this one",
    )
    assert server.cli("job", failed["id"]).returncode == 1
    id = server.cli("predict", "b", "7", "--later").stdout.strip()
    assert json.loads(server.cli("job", id, "--wait", "--delete").stdout)["echo"] == 7
    with refused("not_found"):
        server.client.job(id)
    with refused("backend_not_found"):
        server.client.submit("absent", 1)


def test_a_retry_with_the_same_id_does_not_run_twice(server, puppet, notes, name):
    server.client.start("b", server.add(puppet(notes=str(notes))))
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: server.client.submit("b", "once", job=name)["id"], range(8))) == {name}
    server.client.job(name, wait=True)
    assert server.client.submit("b", "once", job=name)["output"]["echo"] == "once"
    with refused("job_conflict", "another request"):
        server.client.submit("b", "other", job=name)
    with refused("invalid_input", "a job's id"):
        server.client.submit("b", 1, job="../a")
    headers = {"Idempotency-Key": f"{name}-raw", "Content-Type": "image/png"}
    for _ in range(2):
        server.http.post("/api/v1/backends/b/jobs", content=b"raw", headers=headers).raise_for_status()
    server.client.job(f"{name}-raw", wait=True)
    assert notes.read_text().split() == ["once", "b'raw'"]


def test_clients_go_first_and_a_deleted_job_does_not_run(server, puppet, notes, tmp_path):
    server.client.start("b", server.add(puppet(notes=str(notes))), max_batch_size=1, max_queue=3)
    first = server.client.submit_many("b", [{"wait": str(tmp_path / "gate")}, "rest"])["id"]
    wait_until((tmp_path / "gate.reached").exists)
    jobs = [server.client.submit("b", f"job{number}")["id"] for number in range(5)]
    assert [server.client.job(each)["status"] for each in (first, jobs[0])] == ["running", "queued"]
    server.client.delete_job(jobs[1])
    with ThreadPoolExecutor() as pool:
        live = pool.submit(server.client.predict_many, "b", ["live"] * 3)
        wait_until(lambda: server.client.backend("b")["queue"] == 3)
        (tmp_path / "gate").touch()
        live.result()
    server.client.job(jobs[-1], wait=True)
    assert notes.read_text().splitlines()[1:] == [*["live"] * 3, "rest", "job0", "job2", "job3", "job4"]


def test_jobs_survive_a_switch_and_fail_with_a_stopped_backend(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()), drain_timeout=0)
    jobs = [held(server, tmp_path / "gate"), server.client.submit("b", 1)["id"]]
    server.client.switch("b", server.add(puppet(mark=2)))
    (tmp_path / "gate").touch()
    assert [server.client.job(each, wait=True)["output"]["mark"] for each in jobs] == [2, 2]
    jobs = [held(server, tmp_path / "shut"), server.client.submit("b", 1)["id"]]
    server.client.stop("b")
    assert {server.client.job(each, wait=True)["error"]["code"] for each in jobs} == {"backend_not_found"}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_jobs_survive_the_server_and_finished_ones_do_not_run_again(launch, puppet, notes, tmp_path, ending):
    first = launch()
    first.client.start("b", first.add(puppet(notes=str(notes))), drain_timeout=0.1)
    done = first.client.job(first.client.submit("b", "early")["id"], wait=True)
    jobs = [held(first, tmp_path / "gate"), *(first.client.submit("b", number)["id"] for number in range(20))]
    getattr(first, ending)()
    (tmp_path / "gate").touch()
    second = launch()
    assert [second.client.job(each, wait=True)["output"]["echo"] for each in jobs[1:]] == [*range(20)]
    assert (second.client.job(jobs[0])["status"], second.client.job(done["id"])) == ("done", done)
    assert notes.read_text().count("early") == 1


@pytest.mark.slow
def test_the_store_is_bounded_and_jobs_expire(launch, puppet, tmp_path):
    server = launch(MODELBAY_MAX_JOBS="3", MODELBAY_MAX_JOBS_SIZE="10kB", MODELBAY_JOB_TTL="2")
    server.client.start("b", server.add(puppet()))
    with refused("too_large", "max_jobs_size"):
        server.client.submit("b", "x" * 20_000)
    running, waiting = held(server, tmp_path / "gate"), server.client.submit("b", "x" * 6000)["id"]
    with refused("queue_full", "job store is full"):
        server.client.submit("b", "x" * 6000)
    server.client.submit("b", 1)
    with refused("queue_full", "max_jobs is 3"):
        server.client.submit("b", 1)
    assert "had not run when it expired" in server.client.job(waiting, wait=True)["error"]["message"]
    (tmp_path / "gate").touch()
    assert server.client.job(running, wait=True)["status"] == "done"
    wait_until(lambda: server.http.get(f"/api/v1/jobs/{running}").status_code == 404)
    large = server.client.submit_many("b", [1] * 900)["id"]
    assert "result was dropped" in server.client.job(large, wait=True)["error"]["message"]


@pytest.mark.slow
def test_a_long_job_goes_in_short_batches_and_does_not_fail_a_replay(server, puppet):
    server.client.start("b", server.add(puppet(item_delay=0.15)), timeout=1.2, worker_timeout=1)
    job = server.client.job(server.client.submit_many("b", range(10))["id"], wait=True)
    assert (job["status"], job["timing"]["batch_size"]) == ("done", 1)
    assert (
        server.client.switch("b", server.add(puppet(item_delay=0.16)))["rollout"]["replay"]["status"]
        == "passed"
    )


def test_a_job_behind_a_client_is_still_queued_and_can_be_cancelled(server, puppet, notes, tmp_path, name):
    server.client.start("b", server.add(puppet(notes=str(notes))))
    with ThreadPoolExecutor() as pool:
        live = pool.submit(server.output, "b", {"wait": str(tmp_path / "gate")})
        wait_until((tmp_path / "gate.reached").exists)
        server.http.post("/api/v1/backends/b/jobs", files={"file": b"cancelled"}, data={"id": name})
        last = server.http.post("/api/v1/backends/b/jobs", params={"id": f"{name}2"}, json={"input": "kept"})
        assert server.client.delete_job(name)["status"] == "queued"
        (tmp_path / "gate").touch()
        live.result()
    assert server.client.job(f"{name}2", wait=True)["id"] == last.json()["id"]
    assert notes.read_text().splitlines()[1:] == ["kept"]


@pytest.mark.parametrize(
    "id",
    [b"1e999", b"[-1e999]", b'{"a": 1e999}', b"9" * 5000, b"7", b"true", b'"\xff"', b'"\\ud800"', b'""'],
    ids=lambda id: ascii(id[:12]),
)
def test_an_id_that_is_not_a_name_is_refused(server, puppet, id):
    server.client.start("b", server.add(puppet()), lazy=True)
    reply = server.http.post("/api/v1/backends/b/jobs", content=b'{"input": 1, "id": %s}' % id)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_input")


def test_a_value_that_cannot_be_decoded_is_the_callers_fault_wherever_it_is(server, puppet):
    server.client.start("b", server.add(puppet()))
    for value in (b"1e999", b"9" * 5000, b'"\xff"', b'"\\ud800"'):
        for body in (b'{"input": %s}', b'{"inputs": [1, %s]}', b'{"input": 1, "parameters": {"a": %s}}'):
            reply = server.http.post("/api/v1/backends/b/jobs", content=body % value).json()
            outcome = reply if "id" not in reply else server.client.job(reply["id"], wait=True)
            assert outcome["error"]["code"] == "invalid_input", (body, value[:9], outcome)
