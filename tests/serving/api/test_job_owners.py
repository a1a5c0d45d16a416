"""Whose a job is, and listing, clearing and counting jobs."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from modelbay import Client
from tests import bundles
from tests.servers import Server, refused, wait_until

pytestmark = pytest.mark.slow

KEYS = {
    "ann": ("predict", None),
    "bob": ("predict", None),
    "reader": ("read", None),
    "shipper": ("deploy", "a"),
    "boss": ("admin", "a"),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A server with the backends a and b, and a client for each key."""
    folder = tmp_path_factory.mktemp("jobs")
    server = Server(folder, MODELBAY_TOKEN="root", MODELBAY_PREDICT_TOKEN="plain", MODELBAY_MAX_JOBS="12")
    try:
        server.http.headers["Authorization"] = "Bearer root"
        model = server.add(bundles.write(folder / "m", {"handler.py": bundles.PUPPET}))
        for id in "ab":
            server.client.start(id, model)
        clients = {"admin": server.client, "predict": Client(server.url, "plain")}
        for name, (role, backends) in KEYS.items():
            clients[name] = Client(server.url, server.client.add_key(name, role, backends=backends)["token"])
        yield server, clients
        for client in clients.values():
            client.close()
    finally:
        server.kill()
    assert "unexpected error" not in server.log


@pytest.fixture
def team(shared):
    yield shared[0]
    shared[0].client.clear_jobs()


@pytest.fixture
def by(shared, team):
    return shared[1]


@pytest.fixture
def gate(team, tmp_path):
    """Until it exists, the job "held" keeps the worker of a busy."""
    gate = tmp_path / "gate"
    team.client.submit("a", {"wait": str(gate)}, job="held")
    wait_until((tmp_path / "gate.reached").exists)
    yield gate
    gate.touch()


def ids(jobs):
    return [job["id"] for job in jobs]


def series(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_only_its_key_and_an_admin_in_scope_can_read_or_delete_a_job(by):
    by["ann"].submit("b", 1, job="secret")
    for name in ("bob", "reader", "shipper", "boss", "predict"):
        for attempt in (by[name].job, by[name].delete_job):
            with refused("not_found", "there is no job 'secret'"):
                attempt("secret")
            with refused("not_found", "there is no job 'secret'"):
                attempt("secret", owner="ann")
        assert by[name].clear_jobs() == {"deleted": 0}
    assert by["ann"].job("secret", wait=True) == by["admin"].job("secret", owner="ann")
    by["ann"].submit("a", 2, job="in-scope")
    assert by["boss"].job("in-scope", wait=True, owner="ann")["output"]["echo"] == 2
    assert by["boss"].clear_jobs() == {"deleted": 1}


def test_each_key_has_ids_of_its_own(team, by):
    for name in ("ann", "bob"):
        by[name].submit("a", name, job="same")
    assert [by[name].job("same", wait=True)["output"]["echo"] for name in ("ann", "bob")] == ["ann", "bob"]
    assert by["ann"].submit("a", "ann", job="same")["status"] == "done"
    with refused("not_found", "(ann, bob)", "owner"):
        by["admin"].delete_job("same")
    assert (
        json.loads(team.cli("job", "same", "--owner", "bob", "--delete", MODELBAY_TOKEN="root").stdout)[
            "echo"
        ]
        == "bob"
    )
    assert team.http.get("/api/v1/jobs/same%2Fann").status_code == 404
    by["admin"].submit("a", "admin", job="same")
    assert by["admin"].job("same", wait=True)["output"]["echo"] == "admin"
    assert team.http.get("/api/v1/jobs/same?owner=ann", headers={"Authorization": "Bearer plain"}).is_error


def test_an_admins_repeated_delete_does_not_take_another_keys_job(by):
    for name in ("admin", "ann"):
        by[name].submit("a", name, job="nightly")
    by["admin"].delete_job("nightly")
    for attempt in (by["admin"].job, by["admin"].delete_job):
        with refused("not_found", "(ann)"):
            attempt("nightly")
    assert by["ann"].job("nightly", wait=True)["output"]["echo"] == "ann"


def test_the_two_tokens_share_jobs_by_id_but_the_predict_token_cannot_discover_the_admins(by):
    for maker, reader in (("admin", "predict"), ("predict", "admin")):
        by[maker].submit("a", maker, job=maker)
        assert by[reader].job(maker, wait=True)["output"]["echo"] == maker
        assert by[reader].submit("a", maker, job=maker)["status"] == "done"
        with refused("not_found"):
            by["ann"].job(maker)
    assert ids(by["predict"].jobs()) == ["predict"]
    assert by["predict"].clear_jobs() == {"deleted": 1}
    assert by["predict"].delete_job("admin")["id"] == "admin"


def test_a_list_has_what_the_role_and_the_scope_allow_in_pages(team, by):
    for name, backend in (("ann", "a"), ("bob", "b"), ("shipper", "a")):
        by[name].job(by[name].submit(backend, 1, job=name)["id"], wait=True)
    assert {name: ids(client.jobs()) for name, client in by.items()} == {
        "admin": ["shipper", "bob", "ann"],
        "reader": ["shipper", "bob", "ann"],
        "shipper": ["shipper", "ann"],
        "boss": ["shipper", "ann"],
        "ann": ["ann"],
        "bob": ["bob"],
        "predict": [],
    }
    with refused("forbidden"):
        by["boss"].jobs(backend="b")
    first = team.http.get("/api/v1/jobs?limit=2").json()
    last = team.http.get("/api/v1/jobs", params={"limit": 2, "before": first["next"]}).json()
    assert (ids(first["jobs"]), ids(last["jobs"]), last["next"]) == (["shipper", "bob"], ["ann"], None)
    assert last["jobs"][0].keys() == {"id", "backend", "status", "owner", "created", "expires", "size"}
    assert by["shipper"].clear_jobs(backend="a") == {"deleted": 1}


def test_statuses_are_listed_counted_and_cleared_apart(team, gate):
    client, before = team.client, series(team)
    client.submit("a", 1, job="waits")
    client.job(client.submit("b", 1, job="good")["id"], wait=True)
    client.job(client.submit("b", "refuse", job="bad")["id"], wait=True)
    places = {
        "queued": ("a", "waits"),
        "running": ("a", "held"),
        "done": ("b", "good"),
        "failed": ("b", "bad"),
    }
    now = series(team)
    for status, (backend, id) in places.items():
        assert [(job["id"], job["status"]) for job in client.jobs(status=status)] == [(id, status)]
        assert now["modelbay_jobs", backend, status] == 1
    for status in ("done", "failed"):
        key = ("modelbay_jobs_finished_total", "b", status)
        assert now[key] == before[key] + 1
    assert now["modelbay_jobs_bytes", "b"] == sum(job["size"] for job in client.jobs(backend="b"))
    assert (
        now["modelbay_jobs_oldest_queued_seconds", "a"] > now["modelbay_jobs_oldest_queued_seconds", "b"] == 0
    )
    assert now["modelbay_job_store_used_ratio",] == 4 / 12

    assert client.clear_jobs(backend="a", status="queued", reason="not needed") == {"deleted": 1}
    entry = client.audit("a", limit=1)[0]
    assert (entry["action"], entry["reason"], entry["outcome"]) == ("clear_jobs", "not needed", "succeeded")
    assert client.clear_jobs(status="running") == {"deleted": 1}
    gate.touch()
    client.job(client.submit("a", 1, job="next")["id"], wait=True)
    assert ids(client.jobs()) == ["next", "bad", "good"]


def test_a_mistake_clears_nothing(team):
    team.client.submit("a", 1, job="kept")
    queries = [
        "backend=",
        "status=",
        "done",
        "status=don",
        "statu=done",
        "id=kept",
        "limit=1",
        "backend=a&backend=b",
    ]
    assert {
        query: team.http.delete(f"/api/v1/jobs?{query}").status_code for query in queries
    } == dict.fromkeys(queries, 400)
    assert team.http.request("DELETE", "/api/v1/jobs", json={"backend": "b"}).status_code == 400
    assert [team.http.request(method, "/api/v1/jobs/").status_code for method in ("GET", "DELETE")] == [
        404,
        404,
    ]
    assert team.client.clear_jobs(backend="absent") == {"deleted": 0}
    assert ids(team.client.jobs()) == ["kept"]


def test_a_backend_that_has_filled_the_store_leaves_room_for_another(team):
    for number in range(12):
        team.client.submit("a", number)
    with refused("queue_full", "job store is full", '"a" has 12 jobs'):
        team.client.submit("a", 1)
    assert team.client.job(team.client.submit("b", 1)["id"], wait=True)["status"] == "done"


def test_the_command_lists_and_clears(team, by):
    by["ann"].job(by["ann"].submit("a", 1, job="report")["id"], wait=True)

    def jobs(*arguments):
        return team.cli("jobs", *arguments, MODELBAY_TOKEN="root")

    assert jobs().stdout.splitlines()[1].split()[:4] == ["report", "a", "done", "ann"]
    assert "say which jobs" in jobs("--clear").stderr
    assert "is empty" in jobs("", "--clear").stderr
    assert json.loads(jobs("a", "--status", "done", "--clear", "--json").stdout) == {"deleted": 1}
