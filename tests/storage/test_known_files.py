import hashlib
import io
import os
import time

import pytest

from serving import packing
from storage import known_files
from storage.errors import FileNotStored, InvalidBundle, InvalidValue, ModelNotFound, TooLarge
from tests.servers import wait_until

WEIGHTS = b"w" * 400_000


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def archive(named, sent):
    references = [packing.reference(path, sha256(content)) for path, content in named.items()]
    return b"".join([*references, *packing.tar(sent)])


class CutOff(io.BytesIO):
    def read(self, size):
        if not (data := super().read(size)):
            raise RuntimeError("the client left")
        return data


def staged(store, stream):
    return store.registry.staged(stream, "", lambda tree, files, declared: declared, incremental=True)


def add(store, named, sent):
    with staged(store, io.BytesIO(archive(named, sent))) as bundle:
        return store.registry.add(bundle, "m")[0]


def interrupt(store, content):
    cut = archive({}, {"whole": content, "partial": bytes(300_000)})[:-100_000]
    with pytest.raises(RuntimeError), staged(store, CutOff(cut)):
        pass


def delete(store, ref):
    store.registry.delete(ref, lambda manifest, unlist: unlist())


def leftovers(store):
    return {path.name for path in store.root.glob("uploads/*")}


def test_a_named_file_gives_the_digest_of_a_sent_one(store):
    whole = add(store, {}, {"a": WEIGHTS, "b/c": WEIGHTS, "code": b"1"})
    assert add(store, {"a": WEIGHTS, "b/c": WEIGHTS}, {"code": b"1"}) == whole
    assert leftovers(store) == set()


def test_a_delete_in_the_middle_loses_nothing_and_leaks_nothing(store):
    add(store, {}, {"a": WEIGHTS})
    with staged(store, io.BytesIO(archive({"a": WEIGHTS}, {"code": b"1"}))) as bundle:
        delete(store, "m:1")
        assert store.registry.problems(store.registry.add(bundle, "m")[0].manifest) == []
    with staged(store, io.BytesIO(archive({"a": WEIGHTS}, {"code": b"2"}))):
        delete(store, "m:2")
    assert store.files() == []


def test_a_version_that_is_deleted_while_it_is_verified_is_not_called_damaged(store):
    version = add(store, {}, {"a": WEIGHTS})
    delete(store, "m:1")
    with pytest.raises(ModelNotFound, match="just been deleted"):
        store.registry.verify(version.manifest)


def test_a_damaged_file_counts_as_missing(store):
    version = add(store, {}, {"a": WEIGHTS})
    assert store.registry.known_files.missing([sha256(WEIGHTS)]) == []
    blob = store.root / "blobs" / sha256(WEIGHTS)
    blob.chmod(0o644)
    blob.write_bytes(b"x" * len(WEIGHTS))
    assert store.registry.known_files.missing([sha256(WEIGHTS)]) == [sha256(WEIGHTS)]
    with pytest.raises(FileNotStored):
        add(store, {"a": WEIGHTS}, {})
    with pytest.raises(FileNotStored), store.registry.known_files.opened(sha256(WEIGHTS)):
        pass
    add(store, {}, {"a": WEIGHTS})
    assert store.registry.problems(version.manifest) == []


def test_named_files_are_checked_as_sent_ones_are(store):
    add(store, {}, {"a": WEIGHTS, "b": b"1"})
    with pytest.raises(TooLarge, match="max_bundle_size"):
        add(store, dict.fromkeys("abc", WEIGHTS), {})
    with pytest.raises(TooLarge, match="max_bundle_files"):
        add(store, dict.fromkeys(map(str, range(51)), b"1"), {})
    with pytest.raises(InvalidBundle, match="outside the bundle"):
        add(store, {"../a": WEIGHTS}, {})
    with pytest.raises(InvalidBundle, match="incremental=true"):
        store.add(archive({"a": WEIGHTS}, {}))
    with pytest.raises(InvalidValue, match="not a SHA-256"):
        store.registry.known_files.missing(["../state.db"])


def test_only_an_interrupted_upload_leaves_its_whole_files(store):
    with pytest.raises(InvalidBundle):
        add(store, {}, {"a": WEIGHTS, "model.yaml": b"unknown: 1"})
    assert leftovers(store) == set()
    interrupt(store, WEIGHTS)
    store.reopen()
    assert leftovers(store) == {sha256(WEIGHTS)}
    assert add(store, {"a": WEIGHTS}, {}).manifest.files[0].size == len(WEIGHTS)
    assert leftovers(store) == set()


def test_leftovers_are_bounded_and_expire_by_themselves(store, monkeypatch):
    contents = [bytes([number]) * 400_000 for number in range(3)]
    for age, content in zip((20, 10, 0), contents, strict=True):
        interrupt(store, content)
        os.utime(store.root / "uploads" / sha256(content), (time.time() - age,) * 2)
    assert leftovers(store) == set(map(sha256, contents[1:]))
    monkeypatch.setattr(known_files, "LEFTOVER_SECONDS", 0.2)
    store.registry.known_files.trim_leftovers()
    assert sha256(contents[1]) not in leftovers(store)
    wait_until(lambda: not leftovers(store))
