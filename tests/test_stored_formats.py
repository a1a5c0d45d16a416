"""What a released version stored must open in every later one. Add formats here; never edit one."""

import hashlib
import json
import sqlite3
import tarfile
from contextlib import closing

import pyrage

from tests import bundles
from tests.servers import run

HANDLER = b"""class Model:
    def predict(self, items, contexts):
        return [[each.options["n"], each.mapping] for each in contexts]
"""
HANDLER_HASH = "06dd85feaed9dc76827ff2370b0328d8ea1c60e9fd3b695f183807ba4ec7155c"
IMPLHASH = "d24ee678407579d6f434b8f0ca3da3b3"
DIGEST = "sha256:0577a0a1dbf009a1841bdaab92204d791a268c6854656de304b23b415ff42dcb"

FORMAT_1_EXPORT = """name: "m"
version: "1"
impl: "python"
labels: ["a"]
options: {"n": 1}
examples: [{"input": 0, "output": [1, ["x"]]}]
mapping: ["y"]
examples_distro: {"mapping": ["x"]}
"""
FORMAT_1_MANIFEST = """{"name":"m","version":"1","implhash":"IMPLHASH","digest":"DIGEST",
"created":"2026-12-25T12:24:37.400+00:00","sequence":1,
"declared":{"impl":"python","labels":["a"],"options":{"n":1},"examples":[{"input":0,"output":[1,["x"]]}]},
"files":[["handler.py",125,"HANDLER_HASH"]],"examples_distro":{"mapping":["x"]}}"""
FORMAT_1_DATABASE = """
CREATE TABLE backends (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO backends VALUES('m', '{"history":[
    {"model":"m:1","digest":"DIGEST","settings":{},"strategy":"overlap","ran":true},
    {"model":"m:1","digest":"DIGEST","settings":{"max_queue":9},"strategy":"replace","ran":true}]}');
CREATE TABLE counters (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO counters VALUES('m', '"4"');
CREATE TABLE declarations (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO declarations VALUES('stopped', '{"model":"m:1","settings":{}}');
CREATE TABLE distros (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO distros VALUES('m:1', '{"mapping":["y"]}');
CREATE TABLE events (
    id INTEGER PRIMARY KEY, backend TEXT NOT NULL, time TEXT NOT NULL,
    state TEXT NOT NULL, reason TEXT NOT NULL
);
INSERT INTO events VALUES(1, 'm', '2026-12-25T12:24:43.979+00:00', 'Exited', 'the server is shutting down');
"""


def filled(text):
    return text.replace("IMPLHASH", IMPLHASH).replace("DIGEST", DIGEST).replace("HANDLER_HASH", HANDLER_HASH)


def test_a_format_1_folder_opens_whole(launch, folder, tmp_path):
    files = {
        "format": "1\n",
        f"blobs/{HANDLER_HASH}": HANDLER,
        f"models/{IMPLHASH}/1/.manifest.json": filled(FORMAT_1_MANIFEST),
    }
    storage = bundles.write(tmp_path / "own/storage", files)
    (storage / f"models/{IMPLHASH}/1/handler.py").hardlink_to(storage / f"blobs/{HANDLER_HASH}")
    with closing(sqlite3.connect(storage / "state.db")) as database:
        database.executescript(filled(FORMAT_1_DATABASE))
    (tmp_path / "settings.yaml").write_text("backends: [{id: stopped, model: 'm:1'}]")

    server = launch("--config", tmp_path / "settings.yaml")
    assert server.output("m", 0) == [1, ["y"]]
    assert [(each["id"], each["settings"]["max_queue"]) for each in server.client.backends()] == [("m", 9)]
    assert server.states("m")[0] == "Exited"
    assert server.client.rollback("m")["settings"]["max_queue"] == 8192
    assert server.add(folder({"handler.py": HANDLER}), "m") == "m:5"


def test_a_format_1_export_imports_with_its_digest(launch, tmp_path):
    (tmp_path / "m.tar").write_bytes(bundles.tar({"model.yaml": FORMAT_1_EXPORT, "handler.py": HANDLER}))
    answer = launch(tmp_path / "m.tar").client.predict("m", 0)
    assert answer["output"] == [1, ["y"]]
    assert (answer["model"]["implhash"], answer["model"]["digest"]) == (IMPLHASH, DIGEST)


FORMAT_1_TRIAL = """
CREATE TABLE backends (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO backends VALUES('m', '{"history":[{"model":"m:1","digest":"DIGEST","settings":{"lazy":true}}],
    "plan":{"mode":"canary","other":{"model":"m:1","digest":"DIGEST","settings":{"options":{"x":2}}},
        "percent":25.0,"probation":60.0,"max_failures":5},
    "rollout":{"status":"succeeded","reason":"m:1 (switch)","trial":null,"replay":
        {"status":"passed","reason":null,"requests":3,"agreement":1.0,"latency_ratio":1.0,"warnings":[]}}}');
"""
FORMAT_1_JOBS = """
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, backend TEXT NOT NULL,
    status TEXT NOT NULL, created REAL NOT NULL, expires REAL NOT NULL, request_sha256 TEXT NOT NULL,
    size INTEGER NOT NULL, content BLOB NOT NULL
);
INSERT INTO jobs VALUES(1, 'waiting', 'm', 'queued', 1, 9e9, '', 49, x'REQUEST');
INSERT INTO jobs VALUES(2, 'over', 'm', 'done', 1, 9e9, '', 12, CAST('{"output":7}' AS BLOB));
""".replace(
    "REQUEST",
    b"\x84\xa5items\x91\x92\xc4\x010\xc3\xaaparameters\xc4\x02{}\xa6listed\xc2\xabrouting_key\xc0".hex(),
)


def test_a_format_1_sealed_version_trial_and_jobs_go_on(launch, tmp_path):
    identity = pyrage.x25519.Identity.generate()
    export = bundles.tar({"model.yaml": FORMAT_1_EXPORT, "handler.py": HANDLER})
    sealed = pyrage.encrypt(export, [identity.to_public()])
    manifest = {
        "name": "m",
        "version": "1",
        "implhash": IMPLHASH,
        "digest": DIGEST,
        "created": "",
        "sequence": 1,
    }
    manifest |= {"declared": {"impl": "python", "labels": ["a"]}, "sealed": True}
    manifest["files"] = [["sealed.age", len(sealed), hashlib.sha256(sealed).hexdigest()]]
    files = {".manifest.json": json.dumps(manifest), "sealed.age": sealed}
    storage = bundles.write(tmp_path / "own/storage", {"format": "1\n", "../key": str(identity)})
    bundles.write(storage / f"models/{IMPLHASH}/1", files)
    for name, script in (("state.db", filled(FORMAT_1_TRIAL)), ("jobs.db", FORMAT_1_JOBS)):
        with closing(sqlite3.connect(storage / name)) as database:
            database.executescript(script)

    client = launch("--identity", tmp_path / "own/key").client
    assert [client.job(each, wait=True)["output"] for each in ("waiting", "over")] == [[1, ["a"]], 7]
    rollout = client.backend("m")["rollout"]
    assert (rollout["status"], rollout["trial"]["percent"], rollout["replay"]["requests"]) == (
        "canary",
        25,
        3,
    )


def test_format_1_jobs_of_a_backend_that_is_gone_do_not_pass_to_a_new_one(launch, tmp_path):
    storage = bundles.write(tmp_path / "own/storage", {"format": "1\n"})
    with closing(sqlite3.connect(storage / "jobs.db")) as database:
        database.executescript(FORMAT_1_JOBS)
    (tmp_path / "m.tar").write_bytes(bundles.tar({"model.yaml": FORMAT_1_EXPORT, "handler.py": HANDLER}))

    client = launch(tmp_path / "m.tar").client
    assert client.job("waiting", wait=True)["error"]["code"] == "backend_not_found"
    assert client.job("over")["output"] == 7


def test_a_format_1_backup_is_restored(tmp_path):
    version = f"models/{IMPLHASH}/1"
    files = {
        f"blobs/{HANDLER_HASH}": HANDLER,
        "format": b"1\n",
        f"{version}/.manifest.json": filled(FORMAT_1_MANIFEST).encode(),
    }
    sums = "".join(f"{hashlib.sha256(content).hexdigest()}  {path}\n" for path, content in files.items())
    link = bundles.special(f"{version}/handler.py", tarfile.LNKTYPE, f"blobs/{HANDLER_HASH}")
    (tmp_path / "backup.tar").write_bytes(bundles.tar(files | {"SHA256SUMS": sums}, extra=[link]))
    result = run("restore", tmp_path / "backup.tar", "--storage", tmp_path / "storage")
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "storage" / version / "handler.py").read_bytes() == HANDLER
