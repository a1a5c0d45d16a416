"""Incremental uploads, metadata and copies, between real servers."""

import http.server
import os
import tarfile
import threading
import traceback

import pyrage
import pytest

from modelbay import Client, ModelbayError
from serving.client import uploading
from tests import bundles
from tests.released_server import released_command
from tests.servers import Server, free_port, refused, run, wait_until
from tests.test_deploying import certify

pytestmark = pytest.mark.slow

SIZE = 2 << 20
TOKEN = "the-token-of-production"


@pytest.fixture(scope="module")
def identity():
    return pyrage.x25519.Identity.generate()


def start(tmp_path_factory, identity, **variables):
    folder = tmp_path_factory.mktemp("server")
    (folder / "key").write_text(str(identity))
    running = Server(folder, "--identity", folder / "key", **variables)
    yield running
    running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture(scope="module")
def staging(tmp_path_factory, identity):
    yield from start(tmp_path_factory, identity)


@pytest.fixture(scope="module")
def production(tmp_path_factory, identity):
    yield from start(tmp_path_factory, identity, MODELBAY_TOKEN=TOKEN, MODELBAY_TO_TOKEN="is no setting")


@pytest.fixture
def model(folder, name):
    files = {"handler.py": bundles.PUPPET, "model.yaml": f"name: {name}\nlabels: [a, b]\n"}
    return folder(files | {"a.bin": os.urandom(SIZE), "sub/b.bin": os.urandom(SIZE)})


def send(server, source, **more):
    """Gives the version, and the bytes that were sent."""
    counts = [0]
    version = server.client.import_model(source, progress=lambda done, _: counts.append(done), **more)
    return version, counts[-1]


def change(model):
    with (model / "handler.py").open("a") as handler:
        handler.write("# v2\n")


def test_a_small_change_sends_little_and_is_audited_once(staging, model, name):
    assert send(staging, model)[1] > 2 * SIZE
    change(model)
    (model / "Model.yaml.txt").write_text("name: misnamed")
    version, sent = send(staging, model, reason="retrained")
    assert sent < 10_000
    assert [(each["action"], each["reason"]) for each in staging.client.audit(f"{name}:2")] == [
        ("import", "retrained")
    ]
    files = {str(path.relative_to(model)): path.read_bytes() for path in model.rglob("*.*")}
    assert staging.upload(bundles.tar(files)) == version
    assert version["warnings"]


def test_a_tar_file_and_a_model_file_are_not_sent_twice(staging, model, name, tmp_path):
    first, _ = send(staging, model)
    with tarfile.open(tmp_path / "m.tar", "w") as archive:
        archive.add(model, "wrapper")
    again, sent = send(staging, tmp_path / "m.tar")
    assert (again, sent < 10_000) == (first, True)

    with tarfile.open(tmp_path / "m.tar") as archive:
        last_header = archive.getmembers()[-1].offset
    os.truncate(tmp_path / "m.tar", last_header)
    with refused("invalid_bundle", "cut short"):
        send(staging, tmp_path / "m.tar")

    graph = bundles.onnx_model()
    graph.doc_string = "x" * SIZE
    lone = tmp_path / f"{name}-lone.onnx"
    lone.write_bytes(graph.SerializeToString())
    first, sent = send(staging, lone)
    assert sent > SIZE
    assert send(staging, lone) == (first, 0)


def test_importing_again_repairs_a_damaged_file_by_sending_only_that(staging, model, name):
    version, _ = send(staging, model)
    stored = staging.storage / "models" / version["implhash"] / "1/a.bin"
    stored.chmod(0o644)
    stored.write_bytes(bytes(SIZE))
    assert SIZE < send(staging, model)[1] < SIZE + 10_000
    assert staging.client.verify(name)["ok"]


def test_a_delete_just_after_the_question_loses_nothing(staging, model, name, monkeypatch):
    send(staging, model)
    ask = uploading.missing_files

    def ask_then_delete(*arguments):
        missing = ask(*arguments)
        staging.client.delete_model(name)
        return missing

    monkeypatch.setattr(uploading, "missing_files", ask_then_delete)
    assert send(staging, model)[0]["version"] == "2"
    assert staging.client.verify(name)["ok"]


@pytest.mark.parametrize("is_lone", [False, True])
def test_a_file_that_is_rewritten_while_it_is_sent_is_refused(staging, model, name, is_lone):
    graph = bundles.onnx_model()
    graph.doc_string = f"{name}{'old' * SIZE}"
    (file := model / "0.onnx").write_bytes(graph.SerializeToString())

    def rewrite(done, _):
        if SIZE / 4 < done < SIZE:
            with file.open("r+b") as same_size:
                same_size.write(file.read_bytes().replace(b"old", b"new"))

    with refused("invalid_input", "changed while it was being read"):
        staging.client.import_model(file if is_lone else model, name=name, progress=rewrite)
    wait_until(lambda: staging.client.audit()[0]["outcome"] != "in_progress")
    with refused("model_not_found"):
        staging.client.model(name)


def test_two_spellings_of_one_path_give_the_digest_of_a_whole_upload(staging, name, tmp_path):
    stored = os.urandom(SIZE)
    staging.upload(bundles.tar({"handler.py": bundles.PUPPET, "w": stored}), name=name)
    archive = bundles.tar({"handler.py": bundles.PUPPET, "a/b": b"earlier", "a\\b": stored})
    (tmp_path / "m.tar").write_bytes(archive)
    assert send(staging, tmp_path / "m.tar", name=name)[0] == staging.upload(archive, name=name)


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_interrupted_upload_resumes_by_file(launch, model, is_killed):
    server = launch()

    def interrupt(done, _):
        if done > SIZE * 1.4:
            wait_until(lambda: len([*server.storage.glob("uploads/*")]) > 1)
            if is_killed:
                server.kill()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Client(server.url) as client:
        client.import_model(model, progress=interrupt)
    if is_killed:
        server = launch()
    else:
        wait_until(lambda: server.client.audit()[0]["outcome"] != "in_progress")
    assert SIZE < send(server, model)[1] < SIZE + 10_000
    assert [*server.storage.glob("uploads/*")] == []


def test_metadata_is_set_shown_exported_and_backed_up(staging, launch, puppet, name, tmp_path):
    source = puppet()
    started = staging.cli("start", name, source, "--lazy", "--meta", "commit=1234e56", "--meta", "old=1")
    assert started.returncode == 0, started.stderr
    assert "commit  1234e56\nf1      0.9\n" in staging.cli("metadata", name, "old=null", "f1=0.90").stdout
    assert staging.cli("models", name).stdout.endswith("  commit=1234e56 f1=0.9\n")
    assert "modelbay metadata" in staging.cli("switch", name, name, "--meta", "a=1").stderr
    expected = {"commit": "1234e56", "f1": 0.9}
    assert staging.client.stop(name)["model"]["metadata"] == expected

    for number, suffix in enumerate(("tar", "tar.gz", "zip")):
        file = staging.client.export_model(name, tmp_path / f"m.{suffix}")
        assert staging.client.import_model(file, name=f"{name}-{number}")["metadata"] == expected
    backup = staging.client.backup(tmp_path / "backup.tar")
    assert run("restore", backup, "--storage", tmp_path / "own/storage").returncode == 0
    assert launch().client.model(name)["metadata"] == expected
    assert staging.client.set_metadata(name, None)["metadata"] == {}


def test_a_deploy_key_edits_metadata_but_by_no_way_the_distro(production, model, name):
    before = production.client.import_model(model)
    token = production.client.add_key(name, "deploy")["token"]
    with Client(production.url, token) as deployer:
        assert deployer.set_metadata(name, {"run": "a7"})["metadata"] == {"run": "a7"}
        with refused("forbidden", "needs admin"):
            deployer.set_distro(name, threshold=None, metadata={"run": "b"})
        (model / "model.yaml").write_text(f"name: {name}\nlabels: [a, b]\nthreshold: 0.9")
        assert deployer.import_model(model, metadata={"f1": 1}) == before | {
            "metadata": {"run": "a7", "f1": 1}
        }
    parts = {"file": production.client.export_model(name, model / "m.tar").read_bytes()}
    parts["distro"] = b"mapping: [x, y]"
    reply = production.http.post("/api/v1/models", files=parts, headers={"Authorization": f"Bearer {token}"})
    assert (reply.status_code, reply.json()["disthash"]) == (200, before["disthash"])


def test_a_key_with_a_low_rate_can_wait_for_its_job(production, puppet, name):
    production.client.start(name, production.add(puppet(delay=0.5)))
    with Client(production.url, production.client.add_key(name, "predict", rate=2)["token"]) as slow:
        assert slow.job(slow.submit(name, 7)["id"], wait=True)["status"] == "done"
    production.client.stop(name)


def test_a_bundle_with_another_digest_is_not_stored(staging, name):
    for digest in ("sha256:0", ""):
        with refused("digest_mismatch", repr(digest)):
            staging.upload(bundles.tar({"handler.py": bundles.PUPPET}), name=name, digest=digest)
    assert [entry["action"] for entry in staging.client.audit(name)] == ["import", "import"]
    with refused("model_not_found"):
        staging.client.model(name)


def same(version):
    return {key: value for key, value in version.items() if key not in ("created", "copied")}


def test_a_copy_is_whole_sends_what_is_missing_and_can_be_repeated(staging, production, model, name):
    staging.client.import_model(model, version="7", metadata={"commit": "0123456"})
    original = staging.client.set_distro(name, threshold=[0.1, 0.2], mapping=["no", "010"])
    command = ("copy", name, "--to", production.url, "--to-token", TOKEN, "--reason", "approved")
    assert staging.cli(*command).stdout.startswith(f"Copied {name}:7 to {production.url} (sha256:")
    assert same(production.client.model(name)) == same(original)
    assert [(each["action"], each["reason"]) for each in production.client.audit(name)] == [
        ("import", "approved")
    ]

    production.client.set_distro(name, threshold=0.5)
    production.client.set_metadata(name, {"site": "east"})
    staging.client.set_metadata(name, {"f1": 0.9})
    again = staging.client.copy_model(name, production.url, token=TOKEN)
    assert (again["copied"], again["threshold"]) == (False, [0.5, 0.5])
    assert again["metadata"] == {"commit": "0123456", "site": "east", "f1": 0.9}
    assert "modelbay distro" in again["warnings"][0]

    change(model)
    second, totals = staging.client.import_model(model), []
    copied = staging.client.copy_model(
        name, production.url, token=TOKEN, progress=lambda _, total: totals.append(total)
    )
    assert same(copied) == same(second)
    assert totals[-1] < 10_000

    (production.storage / "models" / second["implhash"] / "8/a.bin").unlink()
    assert staging.client.copy_model(name, production.url, token=TOKEN)["copied"]
    assert production.client.verify(name)["ok"]


def test_a_copy_never_sends_the_sources_token_or_overwrites(staging, production, puppet, name):
    staging.client.import_model(puppet(mark=1))
    command = ("copy", name, "--to", production.url)
    assert "--to-token" in staging.cli(*command, MODELBAY_TOKEN=TOKEN).stderr
    theirs = production.client.import_model(puppet(mark=2))
    result = staging.cli(*command, MODELBAY_TO_TOKEN=TOKEN)
    assert (result.returncode, f"has {name}:1 with other content" in result.stderr) == (1, True)
    assert production.client.model(name) == theirs
    with refused("invalid_input", "give its URL"):
        staging.client.copy_model(name, "")


def test_a_destination_that_refuses_is_named_before_the_download(staging, production, puppet, name):
    staging.client.import_model(puppet())
    with refused("forbidden", production.url):
        staging.client.copy_model(
            name, production.url, token=production.client.add_key(name, "read")["token"]
        )
    assert [entry["action"] for entry in staging.client.audit(name)] == ["import"]


@pytest.fixture
def web_server():
    """The address of a web server that is not modelbay."""
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_password_in_an_address_is_never_printed(staging, production, web_server, launch, puppet, name):
    staging.client.import_model(puppet())
    nobody = f"http://127.0.0.1:{free_port()}"
    for arguments, url, password, expected in [
        (["copy", name, "--to"], launch().url, "s3cr3t", f"Copied {name}:1 to "),
        (["copy", name, "--to"], production.url, "s3cr3t", "needs a valid token"),
        (["copy", name, "--to"], nobody, "s3cr3t", "no answer from"),
        (["models", "--url"], nobody, "s3cr3t", "no answer from"),
        (["models", "--url"], nobody, "s3cr3t/+=", "write / as %2F"),
        (["models", "--url"], web_server, "s3cr3t", "answered 501"),
    ]:
        result = staging.cli(*arguments, url.replace("//", f"//me:{password}@"))
        printed = result.stdout + result.stderr
        assert expected in printed
        assert url.replace("//", "//...@") in printed
        assert "s3cr3t" not in printed


def test_a_refusal_says_that_a_password_in_the_address_took_the_tokens_place(
    staging, production, puppet, name
):
    staging.client.import_model(puppet())
    url = production.url.replace("//", "//me:s3cr3t@")
    with Client(url, TOKEN) as client, refused("unauthorized", "The token was not sent", "//...@"):
        client.models()
    with refused("unauthorized", "The token was not sent"):
        staging.client.copy_model(name, url, token=TOKEN)


@pytest.mark.parametrize(
    ("user", "token"),
    [("me:s3cr3t/x@", None), ("me:s3cr3t#x@", None), ("", "s3cr3t\nx"), ("", "s3cr3t\u2026")],
)
def test_no_traceback_quotes_a_malformed_password_or_token(staging, user, token):
    with pytest.raises(ModelbayError) as raised:
        Client(staging.url.replace("//", f"//{user}"), token).models()
    assert "s3cr3t" not in "".join(traceback.format_exception(raised.value))


def test_a_proxy_that_cannot_be_used_is_explained(monkeypatch, web_server):
    monkeypatch.setenv("all_proxy", web_server.replace("http://", "socks4://"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with refused("connection_failed", "ALL_PROXY"):
        Client("http://models.invalid")  # Making it opens no connection.


def test_a_copy_tells_true_from_one(staging, production, puppet, name):
    staging.client.import_model(source := puppet(), metadata={"passed": True})
    production.client.import_model(source, metadata={"passed": 1})
    assert staging.client.copy_model(name, production.url, token=TOKEN)["metadata"]["passed"] is True


def test_the_destination_has_its_own_certificates(staging, launch, puppet, name, tmp_path, monkeypatch):
    certificate, key = certify(tmp_path / "tls")
    secure = launch("--tls-certificate", certificate, "--tls-key", key, MODELBAY_CA_FILE=str(certificate))
    staging.client.import_model(puppet())
    monkeypatch.setenv("MODELBAY_CA_FILE", str(certificate))
    with refused("connection_failed", "--to-ca-file"):
        staging.client.copy_model(name, secure.url)
    monkeypatch.setenv("MODELBAY_TO_CA_FILE", str(certificate))
    assert staging.client.copy_model(name, secure.url)["copied"]


def test_a_sealed_version_is_copied_as_it_is_now(staging, production, identity, model, name, tmp_path):
    staging.client.import_model(model, metadata={"run": "a7", "old": 1})
    file = staging.client.export_model(name, tmp_path / "m.age", encrypt_to=str(identity.to_public()))
    staging.client.delete_model(name)
    sealed, _ = send(staging, file)
    assert (sealed["sealed"], sealed["metadata"]) == (True, {"run": "a7", "old": 1})
    assert send(staging, file) == (sealed, 0)
    staging.client.set_distro(name, mapping=["null", "é"])
    original = staging.client.set_metadata(name, {"old": None, "f1": 0.9})
    assert same(staging.client.copy_model(name, production.url, token=TOKEN)) == same(original)
    secret = (model / "a.bin").read_bytes()[:64]
    for storage in (staging.storage, production.storage):
        assert [path for path in storage.rglob("*") if path.is_file() and secret in path.read_bytes()] == []


def test_a_copy_that_cannot_repair_says_so(staging, production, identity, puppet, name, tmp_path):
    staging.client.import_model(puppet())
    file = staging.client.export_model(name, tmp_path / "m.age", encrypt_to=str(identity.to_public()))
    sealed = production.client.import_model(file)
    (production.storage / "models" / sealed["implhash"] / "1/sealed.age").unlink()
    with refused("digest_mismatch", "delete it there"):
        staging.client.copy_model(name, production.url, token=TOKEN)


def test_the_last_release_takes_uploads_exports_and_copies(staging, launch, model, name, tmp_path):
    old = launch(command=released_command(tmp_path / "old"))
    assert old.http.post("/api/v1/files/missing", json={"sha256": []}).status_code == 404
    new = staging.client.import_model(model, metadata={"run": "a7"})
    uploaded, sent = send(old, model, name="uploaded")
    assert (uploaded["digest"], sent > 2 * SIZE) == (new["digest"], True)
    export = staging.client.export_model(name, tmp_path / "m.tar")
    assert old.client.import_model(export, name="exported")["digest"] == new["digest"]
    with pytest.raises(ModelbayError, match="metadata"):
        old.client.import_model(model, metadata={"run": "a7"})

    copied = staging.client.copy_model(name, old.url, reason="approved")
    assert (copied["digest"], copied["disthash"]) == (new["digest"], new["disthash"])
    assert "keeps no metadata" in copied["warnings"][0]
    assert old.client.copy_model("uploaded", staging.url)["digest"] == new["digest"]
    assert "uploaded" in old.cli("models").stdout
    assert old.stop() == 0
