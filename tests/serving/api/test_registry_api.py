"""Importing, exporting and tuning versions over HTTP."""

import io
import json
import socket
import tarfile
import zipfile

import httpx
import pytest

from tests import bundles
from tests.servers import refused, wait_until

MODEL = bundles.onnx_model().SerializeToString()
CLASSIFIER = {"model.onnx": MODEL, "model.yaml": "labels: [neg, pos]\n"}


def post(server, content, **query):
    return server.http.post("/api/v1/models", content=content, params=query)


def stored_files(server):
    return sorted(
        path for part in ("models", "blobs", ".modelbay-tmp") for path in (server.storage / part).rglob("*")
    )


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "zip"])
def test_an_export_imports_into_an_empty_server_with_the_same_digest_and_answers(
    server, launch, folder, name, tmp_path, suffix
):
    metadata = "version: 1.10\nlabels: labels.txt\nmapping: [bad, good]\nexamples: [{input: [[0, 1]]}]"
    source = folder(
        {"model.onnx": MODEL, "model.yaml": metadata, "labels.txt": "no\r\nyés\r\n", "a/b.txt": ""}
    )
    server.add(source, name)
    original = server.client.set_distro(name, threshold={"no": 0.3})
    server.client.start("b", name)
    archive = server.client.export_model(name, tmp_path / f"export.{suffix}")
    assert (zipfile.is_zipfile if suffix == "zip" else tarfile.is_tarfile)(archive)

    empty = launch()
    copy = empty.client.import_model(archive)
    assert copy | {"created": None} == original | {"created": None}
    empty.client.start("b", f"{name}:1.10")
    assert empty.output("b", [[0, 1]]) == server.output("b", [[0, 1]])
    assert [each["label"] for each in empty.output("b", [[0, 1]])] == ["good"]


def test_an_image_leaves_the_distro_out_and_its_examples_still_pass(server, folder, name, tmp_path):
    example = {"input": [[0, 0]], "output": [{"label": "bad", "score": 0.5}]}
    metadata = {
        "labels": ["neg", "pos"],
        "mapping": ["bad", "good"],
        "threshold": [0, 0.9],
        "examples": [example],
    }
    original = server.client.import_model(
        folder({"model.onnx": MODEL, "model.yaml": json.dumps(metadata)}), name=name
    )
    image = server.client.export_model(name, tmp_path / "image.tar", image=True)
    copy = server.client.import_model(image, name=f"{name}-copy")
    assert (copy["digest"], copy["threshold"], copy["mapping"]) == (original["digest"], None, None)
    server.client.start("b", f"{name}-copy")
    assert [each["label"] for each in server.output("b", [[0, 0]])] == ["neg", "pos"]


def test_a_running_backend_follows_its_distro_at_once(server, name):
    post(server, bundles.tar(CLASSIFIER), name=name)
    pids = [each["pid"] for each in server.client.start("b", name)["workers"]]
    assert [each["label"] for each in server.output("b", [[0, 1]])] == ["pos", "neg"]
    edited = server.client.set_distro(name, threshold=0.5, mapping={"pos": "good"})
    answer = server.client.predict("b", [[0, 1]])
    assert answer["output"] == [{"label": "good", "score": pytest.approx(0.880797)}]
    assert (answer["model"]["disthash"], server.pids("b")) == (edited["disthash"], pids)
    with refused("invalid_input", "1 entries", '"labels" has 2'):
        server.client.set_distro(name, threshold=[0.5])
    with refused("invalid_input", 'did you mean "threshold"'):
        server.client.set_distro(name, treshold=0.5)


@pytest.mark.parametrize(
    ("files", "applies"),
    [
        (CLASSIFIER, True),
        ({"model.onnx": MODEL}, False),
        (CLASSIFIER | {"handler.py": "def postprocess(output, context): return output"}, False),
        ({"handler.py": bundles.PUPPET, "model.yaml": "labels: [neg, pos]"}, False),
    ],
)
def test_a_backend_says_whether_it_applies_the_distro(server, name, files, applies):
    post(server, bundles.tar(files), name=name)
    assert server.client.start("b", name, lazy=True)["applies_distro"] is None
    before = server.output("b", [[0, 1]])
    server.client.set_distro(name, threshold=0.5)
    assert server.client.backend("b")["applies_distro"] is applies
    assert (server.output("b", [[0, 1]]) != before) is applies


def test_an_edit_of_a_distro_that_has_changed_since_it_was_read_can_be_refused(server, name):
    read = post(server, bundles.tar(CLASSIFIER), name=name).json()["disthash"]
    server.client.set_distro(name, threshold=0.5, if_disthash=read)
    with refused("version_conflict", "has been changed since it was read"):
        server.client.set_distro(name, threshold=0.9, metadata={"run": 1}, if_disthash=read)
    version = server.client.model(name)
    assert (version["threshold"], version["metadata"]) == ([0.5, 0.5], {})


def test_statuses_of_an_import(server, name):
    first = post(server, MODEL, name=name, version="a")
    assert (first.status_code, first.json()["impl"], first.json()["size"]) == (201, "onnx", len(MODEL))
    again = post(server, MODEL, name=name)
    assert (again.status_code, again.json()) == (200, first.json())
    assert post(server, bundles.tar(CLASSIFIER), name=name, version="a").status_code == 409
    assert post(server, MODEL).json()["error"]["message"].startswith("the bundle has no name")
    assert post(server, MODEL, name="../x").status_code == 400
    assert post(server, MODEL, nmae=name).json()["error"]["param"] == "nmae"
    assert server.http.get(f"/api/v1/models/{first.json()['implhash']}/a").json() == first.json()
    assert server.http.get(f"/api/v1/models/{name}/b").json()["error"]["code"] == "model_not_found"


@pytest.mark.parametrize("as_file", [False, True])
def test_a_multipart_import_takes_the_files_name_and_a_distro(server, name, as_file):
    distro = '{"threshold": 0.25}'
    parts = {
        "file": (f"{name}.tar.gz", bundles.tar(CLASSIFIER, "w:gz")),
        "distro": ("d" if as_file else None, distro),
    }
    version = server.http.post("/api/v1/models", files=parts).json()
    assert (version["name"], version["threshold"]) == (name, [0.25, 0.25])


def test_a_body_of_unknown_length_imports(server, name):
    assert post(server, iter([MODEL[:10], MODEL[10:]]), name=name).json()["size"] == len(MODEL)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello", "no runtime recognises"),
        (MODEL[:-9], "cut short"),
        (bundles.tar(CLASSIFIER)[:1100], "cut short"),
        (bundles.tar({"../model.onnx": MODEL}), "outside the bundle"),
        (bundles.tar(CLASSIFIER | {"model.yaml": "impl: onxx"}), 'did you mean "onnx"'),
        (bundles.tar(CLASSIFIER | {"model.yaml": "options: {batchabel: no}"}), 'did you mean "batchable"'),
        (bundles.tar({"model.onnx": MODEL, "model.pt2": b"0"}), "onnx and torch"),
        (
            bundles.tar({"config.json": '{"model_type": "a", "id2label": 1}', "model.safetensors": b"0"}),
            "not read",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_import_changes_nothing(server, name, content, cause):
    before = stored_files(server)
    reply = post(server, content, name=name)
    assert (reply.status_code, reply.json()["error"]["code"]) == (422, "invalid_bundle")
    assert cause in reply.json()["error"]["message"]
    assert stored_files(server) == before


def test_an_upload_that_is_cut_off_leaves_nothing(server, name):
    before, url = stored_files(server), httpx.URL(server.url)
    with socket.create_connection((url.host, url.port)) as connection:
        head = f"POST /api/v1/models?name={name} HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: {name}\r\n"
        connection.sendall(f"{head}Content-Length: {len(MODEL) + 5}\r\n\r\n".encode() + MODEL)
        wait_until(lambda: stored_files(server) != before)
    wait_until(lambda: f"[{name}] POST" in server.log)
    assert stored_files(server) == before


def test_limits_refuse_with_413(launch):
    server = launch(
        MODELBAY_MAX_BUNDLE_SIZE="100kB", MODELBAY_MAX_BUNDLE_FILES="3", MODELBAY_MAX_BODY_SIZE="1000"
    )
    cases = [
        ("max_bundle_size", post(server, bundles.tar({"big": bytes(100_001)}), name="a")),
        ("max_bundle_size", post(server, bundles.tar({"bomb": bytes(10**7)}, "w:gz"), name="a")),
        ("max_bundle_files", post(server, bundles.zipped(dict.fromkeys("abcd", "")), name="a")),
        ("max_body_size", server.http.post("/api/v1/backends", content=iter([b" " * 1001]))),
    ]
    for setting, reply in cases:
        assert reply.status_code == 413
        assert setting in reply.json()["error"]["message"]
    assert stored_files(server) == []


def test_a_damaged_version_is_reported_and_not_exported(server, folder, name, tmp_path):
    version = server.client.import_model(folder({"model.onnx": MODEL, "note": name}), name=name)
    assert server.client.verify(name)["ok"]
    (server.storage / "models" / version["implhash"] / "1/note").unlink()
    with refused("digest_mismatch", '"note" is missing'):
        server.client.export_model(name, tmp_path / "export.tar")
    assert not [*tmp_path.glob("*export*")]
    result = server.cli("verify", name)
    assert (result.returncode, result.stderr) == (1, f"error: damaged: {name}:1\n")


def test_exports_give_their_seats_back_even_when_abandoned(launch, folder):
    server = launch(MODELBAY_MAX_REQUESTS="1")
    server.add(folder({"model.onnx": MODEL, "padding": bytes(40 << 20)}), "big")
    for method in ("HEAD", "GET", "HEAD", "GET"):

        def admitted(method=method):
            with server.http.stream(method, "/api/v1/models/big/1/export") as reply:
                return reply.status_code == 200

        wait_until(admitted, 20)
    whole = wait_until(
        lambda: (reply := server.http.get("/api/v1/models/big/1/export")).is_success and reply, 20
    )
    with tarfile.open(fileobj=io.BytesIO(whole.content)) as archive:
        assert archive.getnames() == ["model.yaml", "model.onnx", "padding"]
