"""What a released version stored must open in every later one. Add formats here; never edit one."""

import sqlite3
from contextlib import closing

from tests import bundles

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
    assert server.client.rollback("m")["settings"]["max_queue"] == 4096
    assert server.add(folder({"handler.py": HANDLER}), "m") == "m:5"


def test_a_format_1_export_imports_with_its_digest(launch, tmp_path):
    (tmp_path / "m.tar").write_bytes(bundles.tar({"model.yaml": FORMAT_1_EXPORT, "handler.py": HANDLER}))
    answer = launch(tmp_path / "m.tar").client.predict("m", 0)
    assert answer["output"] == [1, ["y"]]
    assert (answer["model"]["implhash"], answer["model"]["digest"]) == (IMPLHASH, DIGEST)
