import errno
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from storage import yaml_values
from storage.errors import Damaged, InvalidValue, ModelNotFound, VersionConflict


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def unused(manifest, unlist):
    unlist()


def test_the_hashes_are_those_of_the_documented_json(store):
    version = store.add({"w": "1", "model.yaml": "impl: x\nbone: é\nlabels: [a]\nthreshold: 0.5\nversion: 7"})
    assert (
        version.manifest.implhash
        == sha256('{"bone":"é","head":null,"impl":"x","labels":["a"],"name":"m"}')[:32]
    )
    content = f'{{"declared":{{"bone":"é","impl":"x","labels":["a"]}},"files":[["w",1,"{sha256("1")}"]]}}'
    assert version.manifest.digest == f"sha256:{sha256(content)}"
    assert version.disthash == sha256('{"threshold":[0.5]}')
    assert (store.root / "models" / version.manifest.implhash / "7/w").read_text() == "1"


def test_numbers_count_per_name_and_are_never_reused(store):
    assert [store.add({"w": text}).manifest.version for text in "aba"] == ["1", "2", "1"]
    store.registry.delete("m:2", unused)
    store.reopen()
    assert store.add({"w": "c"}).manifest.version == "3"
    assert store.add({"w": "c"}, "other").manifest.version == "1"
    store.add({"w": "d"}, version="0.1")
    store.reopen()
    assert store.registry.resolve("m").manifest.version == "0.1"


def test_concurrent_imports_each_get_their_own_number(store):
    with ThreadPoolExecutor(8) as pool:
        added = pool.map(lambda number: store.add({"w": str(number % 8)}).manifest.version, range(16))
    assert sorted(added) == sorted("12345678" * 2)


def test_a_version_never_changes(store):
    store.add({"w": "a"}, version="1")
    with pytest.raises(VersionConflict):
        store.add({"w": "b"}, version="1")


@pytest.mark.parametrize("text", ["..", "a/b", ".hidden", "a\n", "x" * 129, "é"])
def test_a_name_or_version_that_is_no_label_is_refused(store, text):
    for arguments in ({"name": text}, {"version": text}):
        with pytest.raises(InvalidValue):
            store.add({"w": "a"}, **arguments)
    with pytest.raises(ModelNotFound):
        store.registry.resolve(f"{text}:1")
    assert store.files() == []


def test_where_the_name_comes_from(store):
    assert (
        store.add({"w": "", "model.yaml": "name: own"}, "query", filename="file.tar").manifest.name == "query"
    )
    assert store.add({"w": "", "model.yaml": "name: own"}, None, filename="file.tar").manifest.name == "own"
    assert store.add({"w": ""}, None, filename="C:\\My Model v1.2.tar.gz").manifest.name == "My-Model-v1.2"


def test_where_the_distro_comes_from(store):
    def threshold(weights, declared="", distro=None):
        return store.add(
            {"w": weights, "model.yaml": f"labels: [a]\n{declared}"}, distro=distro
        ).distro.threshold

    assert threshold("1", "threshold: 0.1", {"threshold": 0.2}) == (0.2,)
    assert threshold("2", "threshold: 0.1") == (0.1,)
    store.registry.edit("m", {"threshold": 0.3}, {})
    store.reopen()
    assert threshold("3") == (0.3,)
    assert threshold("3", "threshold: 0.9", {"threshold": 0.8}) == (0.3,)
    assert threshold("4", "head: another") is None


def test_equal_files_are_stored_once_read_only_and_freed_with_their_last_version(store):
    folders = [store.registry.path(store.add({"shared": "s", "own": own}).manifest) for own in "abc"]
    assert len({(folder / "shared").stat().st_ino for folder in folders}) == 1
    assert (folders[0] / "own").stat().st_mode & 0o222 == 0
    store.registry.prune("m", 1, unused)
    assert {blob.name for blob in (store.root / "blobs").iterdir()} == {sha256("s"), sha256("c")}
    store.registry.delete("m", unused)
    assert store.files() == []


def test_a_good_copy_repairs_every_version_that_shares_the_damaged_file(store):
    manifests = [store.add({"shared": "s", "own": own}).manifest for own in "ab"]
    file = store.registry.path(manifests[0]) / "shared"
    file.chmod(0o644)
    file.write_text("x")
    assert [store.registry.problems(each) for each in manifests] == [['"shared" has changed']] * 2
    store.add({"shared": "s"}, "third")
    assert [store.registry.problems(each) for each in manifests] == [[], []]


def test_verifying_again_hashes_only_the_files_that_have_changed(store, monkeypatch):
    manifest, verified, hashed = store.add({"a": "1", "b": "2"}).manifest, {}, []
    store.registry.verify(manifest, verified)
    file_digest = hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, name: hashed.append(file.name) or file_digest(file, name)
    )
    store.registry.verify(manifest, verified)
    assert hashed == []

    file = store.registry.path(manifest) / "b"
    before = file.stat()
    file.chmod(0o644)
    file.write_text("3")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Damaged, match='"b" has changed'):
        store.registry.verify(manifest, verified)
    assert hashed == [str(file)]


def test_added_code_and_an_edited_manifest_count_as_damage(store):
    manifest = store.add({"w": "1"}).manifest
    folder = store.registry.path(manifest)
    (folder / "handler.py").touch()
    edited = (folder / ".manifest.json").read_text().replace('"any"', '"python"')
    (folder / ".manifest.json").unlink()
    (folder / ".manifest.json").write_text(edited)
    store.reopen()
    with pytest.raises(Damaged, match=r"handler\.py.*does not match its digest"):
        store.registry.verify(store.registry.resolve("m").manifest)
    assert store.registry.problems(store.add({"w": "1"}).manifest) == []


def test_a_disk_that_fills_at_the_last_step_leaves_nothing(store, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("storage.version_store.write_synced", full)
    with pytest.raises(OSError, match="No space"):
        store.add({"w": "1"})
    assert (store.files(), store.registry.versions()) == ([], [])


def test_what_an_interrupted_import_left_goes_at_the_next_start(store):
    (store.root / ".modelbay-tmp/half").write_text("x")
    (store.root / "blobs" / sha256("x")).write_text("x")
    store.reopen()
    assert store.files() == []


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@pytest.mark.slow
@given(VALUES)
def test_exported_metadata_reads_back_exactly(value):
    read = yaml_values.read_table(
        yaml_values.write_table({"options": value}), lambda _: yaml_values.as_option
    )
    assert json.dumps(read) == json.dumps({"options": value})


@pytest.mark.parametrize("labels", ["labels: [a]", ""])
def test_an_export_of_an_untuned_version_stays_untuned_and_an_image_inherits(store, labels):
    def export(with_distro):
        files = store.registry.export(untuned, with_distro=with_distro)
        return {"model.yaml": files["model.yaml"], "w": files["w"].read_bytes()}

    untuned = store.add({"w": "1", "model.yaml": f"{labels}\nexamples: [{{input: 1, output: 2}}]"})
    whole, image = export(with_distro=True), export(with_distro=False)
    tuned = store.add({"w": "2", "model.yaml": f"{labels}\nthreshold: 0.9"})
    for files, expected in ((whole, untuned), (image, tuned)):
        store.registry.delete("m:1", unused)
        again = store.add(files)
        assert (again.distro, again.disthash) == (expected.distro, expected.disthash)
        assert again.manifest.digest == untuned.manifest.digest
        assert again.manifest.examples_distro == untuned.manifest.examples_distro
