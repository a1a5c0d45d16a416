"""Bundles that are encrypted for the servers that may run them."""

import io
import json
import stat
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pyrage
import pytest

from tests import bundles
from tests.servers import refused, run, wait_until

SECRET = "the-secret-recipe"
HANDLER = f"""
    import tempfile

    class Model:
        def __init__(self, context):
            self.weights = (context.path / "weights.txt").read_text()
            with tempfile.NamedTemporaryFile("w", delete=False) as derived:
                derived.write(self.weights)
            self.places = [str(context.path), str(context.scratch), derived.name]

        def predict(self, items, contexts):
            return [self.places if item == "where" else len(self.weights) for item in items]  # {SECRET}
"""
METADATA = {"labels": ["a"], "options": {"note": SECRET}, "examples": [{"input": SECRET, "output": 170_000}]}


@pytest.fixture
def edge(launch, tmp_path):
    """A server's identity and memory folder, and a way to start it."""
    key = run("keygen", "--identity", identity := tmp_path / "keys/identity.txt").stdout.strip()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        variables = {"MODELBAY_IDENTITY": str(identity), "MODELBAY_MEMORY_FOLDER": memory}
        yield SimpleNamespace(
            key=key,
            identity=identity,
            variables=variables,
            start=lambda *arguments, **more: launch(*arguments, **variables | more),
            plaintext=lambda: [*Path(memory).iterdir()],
        )


@pytest.fixture
def plain(server, folder, name):
    files = {"handler.py": HANDLER, "weights.txt": SECRET * 10_000, "model.yaml": json.dumps(METADATA)}
    return server.client.import_model(folder(files), name=name)


@pytest.fixture
def sealed(server, plain, edge, tmp_path):
    return server.client.export_model(plain["name"], tmp_path / "sealed.age", encrypt_to=edge.key)


def leaks(server):
    return [
        each
        for each in server.storage.parent.rglob("*")
        if each.is_file() and SECRET.encode() in each.read_bytes()
    ]


def test_keygen_keeps_its_key_private_and_never_replaces_it(edge):
    again = run("keygen", MODELBAY_IDENTITY=str(edge.identity))
    assert (again.stdout.strip(), "Kept" in again.stderr) == (edge.key, True)
    assert stat.S_IMODE(edge.identity.stat().st_mode) == 0o600


def test_an_export_is_a_standard_age_file_for_each_key(server, plain, tmp_path):
    identities = [pyrage.x25519.Identity.generate() for _ in range(2)]
    keys = [part for each in identities for part in ("--encrypt-to", each.to_public())]
    assert "sealed" in server.cli("export", plain["name"], "-o", tmp_path / "m.tar.gz.age", *keys).stdout
    for identity in identities:
        content = pyrage.decrypt((tmp_path / "m.tar.gz.age").read_bytes(), [identity])
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:gz") as archive:
            assert archive.getnames() == ["model.yaml", "handler.py", "weights.txt"]
    for key in ("", "age1wrong", str(identities[0]), []):
        with refused("invalid_input", "takes public keys"):
            server.client.export_model(plain["name"], tmp_path / "no.age", encrypt_to=key)
    with refused("invalid_input", "would not be encrypted"):
        server.client.export_model(plain["name"], tmp_path / "no.age")
    assert not (tmp_path / "no.age").exists()


@pytest.mark.slow
def test_plaintext_is_only_in_memory_and_only_while_workers_need_it(edge, plain, sealed, tmp_path):
    server = edge.start()
    version = server.client.import_model(sealed)
    assert [version[key] for key in ("sealed", "digest", "implhash")] == [
        True,
        plain["digest"],
        plain["implhash"],
    ]
    assert (edge.plaintext(), server.client.verify(plain["name"])["ok"]) == ([], True)
    server.client.start("b", plain["name"], workers=2)
    [private] = edge.plaintext()
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    assert all(Path(each).is_relative_to(private) for each in server.output("b", "where"))
    assert (server.output("b", 0), leaks(server)) == (170_000, [])

    for image in (False, True):
        exported = server.client.export_model(plain["name"], tmp_path / "again.zip", image=image)
        assert exported.read_bytes() == sealed.read_bytes()
    with refused("invalid_input", "is sealed"):
        server.client.export_model(plain["name"], tmp_path / "mine.age", encrypt_to=edge.key)

    server.client.set("b", idle_timeout=0.1)
    wait_until(lambda: not edge.plaintext())
    server.client.set("b", idle_timeout=None)
    assert edge.plaintext()
    server.kill()
    wait_until(lambda: not edge.plaintext(), seconds=10)
    server = edge.start()
    assert server.output("b", 0) == 170_000
    assert (server.stop(), edge.plaintext(), leaks(server)) == (0, [], [])
    assert "1 example passed" in run("check", sealed, **edge.variables).stdout


@pytest.mark.slow
def test_a_wrong_key_or_a_changed_byte_is_refused_and_nothing_stays(edge, sealed, server, plain, tmp_path):
    target, content = edge.start(), sealed.read_bytes()
    stranger = str(pyrage.x25519.Identity.generate().to_public())
    foreign = server.client.export_model(plain["name"], tmp_path / "foreign.age", encrypt_to=stranger)
    with refused("invalid_bundle", "sealed for another key", edge.key):
        target.add(foreign)
    places = (40, content.index(b"\n--- ") + 9, 1000, len(content) - 1)
    changed = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in places]
    for damaged in (*changed, content[:-20], content[:30], content + b"\n"):
        with refused("invalid_bundle", "damaged"):
            target.upload(damaged)
    assert (target.client.models(), edge.plaintext(), leaks(target)) == ([], [], [])
    assert "modelbay keygen" in run("check", sealed, MODELBAY_IDENTITY=str(tmp_path / "none")).stderr
    assert (
        "is no tmpfs" in run("check", sealed, **edge.variables | {"MODELBAY_MEMORY_FOLDER": "/proc"}).stderr
    )


def test_importing_again_mends_damage_and_never_stores_the_plain_copy(edge, sealed, server, plain, tmp_path):
    target = edge.start()
    target.add(sealed)
    target.add(server.client.export_model(plain["name"], tmp_path / "plain.tar"))
    assert ([each["sealed"] for each in target.client.models()], leaks(target)) == ([True], [])
    [stored] = target.storage.glob("models/*/*/sealed.age")
    stored.chmod(0o644)
    stored.write_bytes(b"damaged")
    with refused("digest_mismatch", "has changed"):
        target.client.start("b", plain["name"])
    target.add(server.client.export_model(plain["name"], tmp_path / "anew.age", encrypt_to=edge.key))
    target.client.start("b", plain["name"])
    assert len([*target.storage.glob("blobs/*")]) == 1


def test_a_model_file_that_age_itself_encrypted_is_a_bundle(edge, tmp_path):
    recipient = pyrage.x25519.Recipient.from_str(edge.key)
    content = pyrage.encrypt(bundles.onnx_model().SerializeToString(), [recipient], armored=True)
    (tmp_path / "double.onnx.age").write_bytes(content)
    assert edge.start(tmp_path / "double.onnx.age").output("double", [[1, 2]]) == {"y": [[2, 4]]}
