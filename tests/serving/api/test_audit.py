"""The audit trail: what gets an entry, what the entry says, and what it survives."""

import errno
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import tritonclient.grpc as triton

from modelbay import Client
from serving.access.audit import AuditTrail
from serving.api.app import ROUTES
from storage import audit
from tests.raw_http import Clients, head, read_response
from tests.servers import Server, refused, run, wait_until

ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("audit"), "--grpc-port", "0", MODELBAY_TOKEN="admin")
    server.ci = Client(server.url, server.client.add_key("ci", "deploy")["token"])
    yield server
    server.kill()
    assert "unexpected error" not in server.log


def brief(entries, *keys):
    """Oldest first."""
    return [
        tuple(entry[key] for key in keys or ("actor", "action", "outcome")) for entry in reversed(entries)
    ]


def test_every_route_that_changes_anything_is_audited():
    unaudited = {
        f"{route.method} {route.path}"
        for route in ROUTES
        if route.method != "GET" and route.access != "predict" and not route.action
    }
    assert unaudited == {
        "POST /api/v1/models/<model>/<version>/verify",
        "POST /api/v1/files/missing",
        "POST /v2/repository/index",
    }


def test_a_flood_of_denials_pushes_out_no_other_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "_DENIALS_KEPT", 5)
    store = audit.AuditStore(tmp_path / "state.db")
    with ThreadPoolExecutor(1) as writer:
        trail = AuditTrail(store, writer)
        trail.change("ci", "stop").end("denied")
        trail.change("anonymous", "start").end()
        for _ in range(1000):
            trail.change("anonymous", "stop").end("denied")
    kept = [(entry.actor, entry.outcome) for entry in store.find(audit.AuditFilter(), 1000)]
    assert kept == [*[("anonymous", "denied")] * 5, ("anonymous", "succeeded"), ("ci", "denied")]
    assert store.last_id() < 200


def test_on_a_full_disk_the_entry_goes_to_the_log(tmp_path, monkeypatch, caplog):
    def fail(entry):
        raise OSError(errno.ENOSPC, "full")

    store = audit.AuditStore(tmp_path / "state.db")
    monkeypatch.setattr(store, "put", fail)
    with ThreadPoolExecutor(1) as writer:
        AuditTrail(store, writer).change("ci", "prune", reason="to make room").end()
    assert "to make room" in caplog.text


@pytest.mark.slow
def test_a_backends_whole_story_outlives_it(own, puppet, name):
    ci, admin = own.ci, own.client
    good = ci.import_model(puppet(mark=1), reason="trained")
    ci.import_model(puppet(mark=2))
    ci.import_model(puppet(fail="no weights"))
    ci.start("story", f"{name}:1", reason="launch")
    admin.set_policy("story", min_agreement=0.9, reason="be careful")
    ci.predict("story", 1)
    assert ci.compare("story", f"{name}:2")["status"] == "refused"
    with refused("replay_refused"):
        ci.switch("story", f"{name}:2", reason="retrained")
    with refused("load_failed"):
        ci.switch("story", f"{name}:3")
    with refused("forbidden"):
        ci.switch("story", f"{name}:2", force=True, reason="trust me")
    with refused("invalid_input"):
        ci.set("story", workers=-1)
    admin.switch("story", f"{name}:2", force=True, reason="approved")
    ci.rollback("story", reason="complaints")
    with refused("forbidden"):
        ci.stop("story", reason="unused")
    with refused("unauthorized"):
        Client(own.url, "guess").stop("story")
    admin.stop("story", reason="retired")

    entries = admin.audit("story")
    assert brief(entries, "actor", "action", "outcome", "reason") == [
        ("ci", "start", "succeeded", "launch"),
        ("admin", "change_policy", "succeeded", "be careful"),
        ("ci", "compare", "refused", None),
        ("ci", "switch", "refused", "retrained"),
        ("ci", "switch", "failed", None),
        ("ci", "switch", "denied", "trust me"),
        ("ci", "change", "refused", None),
        ("admin", "switch", "succeeded", "approved"),
        ("ci", "rollback", "succeeded", "complaints"),
        ("ci", "stop", "denied", "unused"),
        ("anonymous", "stop", "denied", None),
        ("admin", "stop", "succeeded", "retired"),
    ]
    start, policy, comparison, refusal, failure, _, _, forced, *_ = reversed(entries)
    assert (start["model"], start["digest"]) == (f"{name}:1", good["digest"])
    assert policy["request"] == {"min_agreement": 0.9}
    assert refusal["report"]["replay"]["agreement"] == 0
    assert comparison["report"]["replay"]["differences"] == []  # They hold clients' requests.
    assert "no weights" in failure["message"]
    assert forced["request"]["force"] is True
    assert brief(admin.audit(f"{name}:1"), "action", "reason")[:2] == [
        ("import", "trained"),
        ("start", "launch"),
    ]
    assert brief(admin.audit(name, actor="admin"), "action") == [("switch",), ("stop",)]


@pytest.mark.slow
def test_a_change_that_nobody_waits_for_gets_its_outcome_later(own, puppet, name, tmp_path):
    own.client.start(name, own.add(puppet()))
    own.ci.switch(name, own.add(puppet(gate=str(tmp_path / "never"))), wait=False)
    assert brief(own.client.audit(name, limit=1)) == [("ci", "switch", "in_progress")]
    own.client.cancel(name)
    assert brief(own.client.audit(name, limit=2)) == [
        ("ci", "switch", "cancelled"),
        ("admin", "cancel", "succeeded"),
    ]
    own.client.stop(name)


@pytest.mark.slow
def test_a_rollback_by_the_server_has_its_cause_and_the_trials_report(own, puppet, name, tmp_path):
    own.client.start(name, own.add(puppet()))
    own.ci.switch(name, own.add(puppet(turns=str(tmp_path / "turns"))), probation=600, max_failures=2)
    (tmp_path / "turns").touch()
    while own.client.backend(name)["rollout"]["status"] != "rolled_back":
        own.output(name, 1)
    [entry] = own.client.audit(name, actor="server")
    assert (entry["action"], entry["outcome"], entry["model"]) == ("rollback", "succeeded", f"{name}:1")
    assert "failed" in entry["reason"]
    assert entry["report"]["trial"]["failures"] >= 2
    own.client.stop(name)


@pytest.mark.slow
def test_loads_and_unloads_are_audited_over_http_and_grpc(own, puppet, name):
    own.add(puppet())
    own.http.post(f"/v2/repository/models/{name}/load", json={"reason": "by HTTP"}, headers=ADMIN)
    with triton.InferenceServerClient(own.grpc_address) as client:
        client.unload_model(name, headers=ADMIN)
        with pytest.raises(triton.InferenceServerException):
            client.load_model(f"{name}-none", headers=ADMIN)
    assert brief(own.client.audit(limit=3), "action", "target", "outcome", "reason") == [
        ("load", name, "succeeded", "by HTTP"),
        ("unload", name, "succeeded", None),
        ("load", f"{name}-none", "refused", None),
    ]


@pytest.mark.slow
def test_a_reason_stays_text_and_has_a_limit(own):
    reason = "naïve \x1b[31m'); DROP TABLE audit; --\nfake line"
    with refused("backend_not_found"):
        own.client.restart("texts", reason=reason)
    assert own.client.audit("texts")[0]["reason"] == reason
    printed = own.cli("audit", "texts", MODELBAY_TOKEN="admin").stdout
    assert (len(printed.splitlines()), "\x1b" in printed) == (2, False)
    for faulty in ("x" * 1001, 7, ["a"]):
        reply = own.http.post("/api/v1/backends/texts/restart", json={"reason": faulty}, headers=ADMIN)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "reason")


@pytest.mark.slow
def test_a_secret_in_the_wrong_place_is_not_kept(own):
    token = own.client.add_key("leaked", "predict")["token"]
    with refused("not_found", 'its key is "leaked"'):
        own.client.revoke_key(token)
    own.client.revoke_key("leaked", reason=f"{token} was in a log")
    identity = "AGE-SECRET-KEY-1" + "Q" * 58
    own.http.get("/api/v1/models/none/1/export", params={"encrypt_to": identity}, headers=ADMIN)
    assert brief(own.client.audit(limit=3), "target", "reason", "request") == [
        ("[secret]", None, None),
        ("leaked", "[secret] was in a log", None),
        ("none:1", None, {"encrypt_to": "[secret]"}),
    ]


@pytest.mark.slow
def test_only_arguments_that_the_route_takes_are_kept(own):
    body = {"name": "chosen", "role": "read", "token": "my-password"}
    own.http.post("/api/v1/keys", json=body, params={"access_token": "my-password"}, headers=ADMIN)
    assert brief(own.client.audit(limit=1), "outcome", "request") == [
        ("refused", {"name": "chosen", "role": "read"})
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "reason"),
    [(b'{"reason": "she left", "more": 1}', "she left"), (b"not JSON", None), (b"[]", None)],
)
def test_a_route_that_needs_no_body_takes_a_reason_from_one_and_ignores_the_rest(own, body, reason):
    own.client.add_key("leaver", "read")
    assert own.http.request("DELETE", "/api/v1/keys/leaver", content=body, headers=ADMIN).status_code == 200
    assert brief(own.client.audit(limit=1), "reason", "request") == [(reason, None)]


@pytest.mark.slow
def test_a_key_that_clears_its_own_jobs_adds_nothing_to_the_trail_but_denials(own):
    token = own.client.add_key("tidy", "predict", backends="mine")["token"]
    with Client(own.url, token) as client:
        assert client.clear_jobs(reason="done with them") == {"deleted": 0}
        with refused("invalid_input"):
            client.clear_jobs(status="stale")
        with refused("forbidden"):
            client.clear_jobs(backend="theirs")
    assert brief(own.client.audit(actor="tidy")) == [("tidy", "access", "denied")]


@pytest.mark.slow
def test_a_large_argument_does_not_hide_the_others(own):
    with refused("backend_not_found"):
        own.client.switch("padded", "m", force=True, options={"prompt": "x" * 20_000})
    request = own.client.audit("padded")[0]["request"]
    assert (request["force"], request["options"]) == (True, "[too large]")


@pytest.mark.slow
def test_a_request_outside_a_keys_scope_is_found_by_the_backend_that_it_named(own):
    token = own.client.add_key("stray", "predict", backends="elsewhere")["token"]
    body = {"model": "private", "input": "a"}
    own.http.post("/v1/embeddings", json=body, headers={"authorization": f"Bearer {token}"})
    assert brief(own.client.audit("private"), "actor", "action", "target", "outcome") == [
        ("stray", "access", "POST /v1/embeddings", "denied")
    ]


@pytest.mark.slow
def test_the_entry_of_an_evaluation_set_says_which_set_it_was(own, puppet, name):
    own.client.start(name, own.add(puppet()))
    row = {"input": 1, "expected": 1}
    stored = own.http.put(f"/api/v1/backends/{name}/evaluation", json=row, headers=ADMIN).json()
    request = own.client.audit(name, limit=1)[0]["request"]
    assert request == {"metric": "accuracy", "rows": 1, "digest": stored["digest"]}
    own.client.stop(name)


@pytest.mark.slow
def test_pages_give_each_entry_once(own):
    for number in range(7):
        own.http.delete("/api/v1/backends/paged", params={"reason": number}, headers=ADMIN)
    pages, query = [], {"target": "paged", "limit": 3}
    while not pages or query["before"]:
        page = own.http.get("/api/v1/audit", params=query, headers=ADMIN).json()
        pages.append("".join(entry["reason"] for entry in page["entries"]))
        query["before"] = page["next"]
    assert pages == ["654", "321", "0"]


@pytest.mark.slow
def test_the_trail_survives_a_kill_and_is_in_backups_with_the_keys(launch, puppet, name, tmp_path):
    server = launch(puppet(), MODELBAY_TOKEN="admin")
    token = server.client.add_key("ops", "read")["token"]
    server.client.switch(
        name, server.add(puppet(gate=str(tmp_path / "never"))), wait=False, reason="cut short"
    )
    server.kill()
    launch(MODELBAY_TOKEN="admin").client.backup(tmp_path / "backup.tar")
    assert run("restore", tmp_path / "backup.tar", "--storage", tmp_path / "new/storage").returncode == 0

    entries = Client(launch(folder="new", MODELBAY_TOKEN="other").url, token).audit()
    assert brief(entries)[:-1] == [
        ("declaration", "import", "succeeded"),
        ("declaration", "start", "succeeded"),
        ("admin", "add_key", "succeeded"),
        ("admin", "import", "succeeded"),
        ("admin", "switch", "interrupted"),
    ]
    assert entries[0]["action"] == "backup"


@pytest.mark.slow
def test_a_shutdown_waits_for_a_slow_disk_to_take_the_last_outcome(launch):
    server = launch()
    with Clients(server) as clients, closing(sqlite3.connect(server.storage / "state.db")) as other:
        upload = clients.send(head("/api/v1/models?name=m", 8) + b"not ")
        wait_until(server.client.audit)
        other.execute("BEGIN IMMEDIATE")  # The server's next write waits for this.
        upload.sendall(b"this")
        assert read_response(upload)[0] == 422
        server.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.process.wait(1)
        other.rollback()
        assert server.process.wait(60) == 0
        assert other.execute("SELECT outcome FROM audit").fetchall() == [("refused",)]


@pytest.mark.slow
def test_a_shutdown_does_not_wait_for_ever_for_a_locked_database(launch, puppet):
    server = launch(MODELBAY_TOKEN="secret")
    server.client.start("b", server.add(puppet()))
    with closing(sqlite3.connect(server.storage / "state.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert server.http.delete("/api/v1/backends/b").status_code == 401
        assert server.stop() == 0
    assert "audit entries were not stored" in server.log
