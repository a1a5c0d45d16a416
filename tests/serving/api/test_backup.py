"""Backups of a running server, and folders restored from them."""

import io
import subprocess
import tarfile
import threading
from wsgiref.simple_server import make_server

import pytest

from storage import backup
from storage.errors import InvalidValue, StorageError
from tests import bundles
from tests.servers import Server, failures, run, traffic, wait_until

pytestmark = pytest.mark.slow

ODD = 'ünï "quoted"\nname.txt'


def stored(server, version, file):
    return server.storage / "models" / version["implhash"] / version["version"] / file


def test_a_restored_server_is_where_the_first_one_was(launch, puppet, name, tmp_path):
    first, file = launch(), tmp_path / "all.tar"
    client = first.client
    for mark in (1, 2, 3, 4):
        first.add(bundles.write(puppet({"labels": ["a"]}, mark=mark), {ODD: "text", "long/" * 40 + "f": ""}))
    client.delete_model(f"{name}:4")
    client.set_distro(f"{name}:2", threshold=0.25)
    client.start("b", f"{name}:1", max_queue=99)
    client.switch("b", f"{name}:2")
    client.switch("b", f"{name}:3", canary=30)
    job = client.job(client.submit("b", "later")["id"], wait=True)
    with traffic(first, "b", 4) as results:
        assert first.cli("backup", "-o", file).stdout.startswith("Backed up 3 version(s)")
    assert failures(results) == []

    assert run("restore", file, "--storage", tmp_path / "second/storage").stdout.startswith("Restored 3 ")
    second = launch(folder="second")
    assert second.client.models() == client.models()
    assert all(second.client.verify(f"{name}:{number}")["ok"] for number in (1, 2, 3))
    assert second.client.job(job["id"]) == job
    assert second.client.events("b")[: len(client.events("b"))] == client.events("b")
    status = wait_until(lambda: (found := second.client.backend("b"))["rollout"]["trial"] and found)
    assert (status["rollout"]["trial"]["percent"], status["settings"]["max_queue"]) == (30, 99)
    wait_until(lambda: len(second.pids("b")) == 2 and second.client.backend("b")["state"] == "Running")
    assert [second.client.rollback("b")["model"]["version"] for _ in range(2)] == ["2", "1"]
    assert second.add(puppet(mark=5)) == f"{name}:5"
    handler = stored(second, status["model"], "handler.py").stat()
    assert (handler.st_nlink, handler.st_mode & 0o777) == (5, 0o444)  # Four versions and the blob.

    (plain := tmp_path / "plain").mkdir()
    subprocess.run(
        f"tar -xf {file} && sha256sum --quiet --check SHA256SUMS", shell=True, cwd=plain, check=True
    )
    assert (plain / stored(first, status["model"], ODD).relative_to(first.storage)).read_text() == "text"


def test_changes_go_on_during_a_backup_and_are_not_in_it(server, puppet, name, tmp_path):
    large = server.add(bundles.write(puppet(), {"weights": bytes(64 << 20), "more": b"1" * (64 << 20)}))
    blobs = server.storage / "blobs"
    with server.http.stream("GET", "/api/v1/backup") as reply:
        chunks = reply.iter_bytes()
        content = next(chunks)
        server.client.delete_model(large)
        server.add(puppet(mark=2))
        (tmp_path / "b.tar").write_bytes(content + b"".join(chunks))
    assert backup.restore(tmp_path / "b.tar", tmp_path / "restored") == backup.Report(1, [])
    assert [each.name for each in tmp_path.glob("restored/models/*/*")] == ["1"]
    wait_until(lambda: len([*blobs.iterdir()]) == 1)  # The deleted version's space comes back.

    server.add(bundles.write(puppet(), {"weights": bytes(64 << 20)}))
    with server.http.stream("GET", "/api/v1/backup") as reply:  # A caller that leaves.
        next(reply.iter_bytes())
    wait_until(lambda: not [*(server.storage / ".modelbay-tmp").iterdir()])
    server.client.prune(name, keep=0)


def test_a_backup_holds_what_the_registry_does_wherever_that_lies(server, puppet, name, tmp_path):
    handler = stored(server, server.client.import_model(puppet()), "handler.py")
    handler.with_name("seen.log").write_text("A handler's own file, which may grow at any time.")
    handler.with_name(".manifest.json").unlink()
    moved = handler.parents[1].rename(tmp_path / "another disk")
    handler.parents[1].symlink_to(moved)
    file = server.client.backup(tmp_path / "b.tar")
    assert backup.restore(file, tmp_path / "restored") == backup.Report(1, [])
    assert sorted(each.name for each in tmp_path.glob("restored/models/*/1/*")) == [
        ".manifest.json",
        "handler.py",
    ]
    assert file.stat().st_mode & 0o777 == 0o600
    server.client.delete_model(name)


@pytest.mark.parametrize("media_type", ["text/html", "application/x-tar"])
def test_a_bad_download_leaves_the_last_backup(good, tmp_path, media_type):
    def impostor(_, start):
        start("200 OK", [("Content-Type", media_type)])
        return [good[:1024]]

    (tmp_path / "b.tar").write_bytes(good)
    with make_server("127.0.0.1", 0, impostor) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        result = run("backup", "-o", tmp_path / "b.tar", "--url", f"127.0.0.1:{proxy.server_port}")
    assert (result.returncode, [each.read_bytes() for each in tmp_path.iterdir()]) == (1, [good])


def test_a_damaged_version_is_named_and_costs_no_other(server, puppet, folder, name, tmp_path):
    server.add(folder({"handler.py": "class Model: pass"}), "sound")
    file = stored(server, server.client.import_model(puppet()), "handler.py")
    file.chmod(0o644)
    file.write_text("rot")
    (tmp_path / "settings.yaml").write_text("{storage: restored, host: 0.0.0.0, predict_token: a}")
    for result in (
        server.cli("backup", "-o", tmp_path / "b.tar"),
        run("restore", tmp_path / "b.tar", "--config", tmp_path / "settings.yaml"),
    ):
        assert (result.returncode, "2 version(s)" in result.stdout) == (1, True)
        assert f"copy of {name}:1 was damaged" in result.stderr
    assert len([*tmp_path.glob("restored/models/*/1/handler.py")]) == 2


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    running = Server(folder)
    running.add(bundles.write(folder / "m", {"handler.py": bundles.PUPPET}))
    content = running.client.backup(folder / "good.tar").read_bytes()
    running.kill()
    return content


def repacked(content, *extra, mode="w"):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        files = {each.name: archive.extractfile(each).read() for each in archive if each.isreg()}
        return bundles.tar(files, mode, [*(each for each in archive if each.islnk()), *extra])


def test_a_bad_backup_is_refused_and_leaves_nothing(good, tmp_path):
    cases = [
        *((good[:size], "cut short") for size in (0, 100, 1024, len(good) // 2, len(good) - 2048)),
        (good.replace(b"def obey", b"def 0bey"), "do not match"),
        (bundles.tar({"model.yaml": "", "handler.py": ""}), "modelbay import"),
        (bundles.tar({"models/../../escaped": "x"}), "is no backup"),
        (repacked(good, bundles.special("models/link", tarfile.SYMTYPE, "/etc")), "is no backup"),
        (repacked(good, bundles.special("models/link", tarfile.LNKTYPE, "../lock")), "is no backup"),
    ]
    for content, words in cases:
        (tmp_path / "b.tar").write_bytes(content)
        with pytest.raises(InvalidValue, match=words):
            backup.restore(tmp_path / "b.tar", tmp_path / "storage")
        assert {each.name for each in tmp_path.rglob("*")} <= {"b.tar", "storage", "lock"}
    (tmp_path / "b.tar").write_bytes(repacked(good, mode="w:gz"))
    assert backup.restore(tmp_path / "b.tar", tmp_path / "storage") == backup.Report(1, [])


def test_restored_databases_are_their_owners_alone(good, tmp_path):
    (tmp_path / "b.tar").write_bytes(good)
    backup.restore(tmp_path / "b.tar", tmp_path / "storage")
    subprocess.run(["tar", "-xf", "b.tar"], cwd=tmp_path, check=True)
    for root in (tmp_path / "storage", tmp_path):
        modes = {file.name: file.stat().st_mode & 0o777 for file in root.glob("*.db")}
        assert modes == {"jobs.db": 0o600, "state.db": 0o600}


def test_a_folder_that_is_in_use_or_holds_anything_is_left_alone(good, server, tmp_path):
    (tmp_path / "b.tar").write_bytes(good)
    with pytest.raises(StorageError, match="another server"):
        backup.restore(tmp_path / "b.tar", server.storage)
    with pytest.raises(InvalidValue, match=r'already holds "b\.tar"'):
        backup.restore(tmp_path / "b.tar", tmp_path)
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    assert backup.restore(tmp_path / "b.tar", tmp_path / "volume").versions == 1
