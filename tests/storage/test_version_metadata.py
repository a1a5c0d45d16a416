import json

import pytest

from serving.cli.models import parse_metadata
from storage.errors import InvalidBundle, InvalidValue
from tests import bundles
from tests.servers import refused

WEIGHTS = {"weights": "1"}


def with_yaml(text):
    return WEIGHTS | {"model.yaml": text}


def exported(store, version, with_distro=True):
    files = store.registry.export(version, with_distro=with_distro)
    return {path: file if isinstance(file, bytes) else file.read_bytes() for path, file in files.items()}


def test_it_is_outside_every_hash(store):
    plain, noted = store.add(WEIGHTS), store.add(with_yaml("metadata: {run: a7}"), version="2")
    assert (plain.metadata, noted.metadata) == ({}, {"run": "a7"})
    assert (plain.manifest.digest, plain.disthash) == (noted.manifest.digest, noted.disthash)


def test_model_yaml_and_the_command_keep_text_as_text(store):
    texts = ["1234e56", "0123456", "1.10", "no", "2026-01-02", "1_000", "NaN", "1234567890123456789", "0x1f"]
    values = {"12": 12, "0.90": 0.9, "-1.5": -1.5, "2.0": 2.0, "1e-5": 1e-5, "true": True, '"12"': "12"}
    expected = {text: text for text in texts} | values | {'{"f1": 0.5}': {"f1": 0.5}}
    typed = {f"key{number}": text for number, text in enumerate(expected)} | {"commit": "1234567"}
    from_file = store.add(with_yaml("metadata:\n" + "".join(f"  {k}: {v}\n" for k, v in typed.items())))
    from_flags = parse_metadata([f"{key}={text}" for key, text in typed.items()])
    for found in (from_file.metadata, from_flags):
        assert json.dumps([*found.values()]) == json.dumps([*expected.values(), "1234567"])


def test_an_edit_merges_survives_a_restart_and_goes_with_its_version(store):
    store.add(with_yaml("metadata: {run: a7, old: x}"), version="a")
    store.registry.edit("m", {}, {"old": None, "scores": {"f1": 0.9}})
    store.reopen()
    assert store.registry.resolve("m").metadata == {"run": "a7", "scores": {"f1": 0.9}}
    store.registry.delete("m:a", lambda manifest, unlist: unlist())
    store.add(WEIGHTS, version="a")
    store.reopen()
    assert store.registry.resolve("m").metadata == {}


def test_importing_again_adds_keys_but_undoes_no_edit(store):
    store.add(with_yaml("metadata: {run: a7}"))
    store.registry.edit("m", {}, {"run": "corrected"})
    assert store.add(with_yaml("metadata: {run: a7, new: 1}")).metadata == {"run": "corrected", "new": 1}


def test_a_wrong_edit_changes_nothing(store):
    before = store.add(with_yaml("metadata: {run: a7}"))
    deep = json.loads("[" * 9 + "]" * 9)
    wrong = {"4,096": {"a": "x" * 4090}, "table": [], "finite": {"a": float("nan")}, "nested": {"a": deep}}
    for words, changes in (wrong | {"empty key": {"": 1}, "Unicode": {"a": "\ud800"}}).items():
        with pytest.raises(InvalidValue, match=words):
            store.registry.edit("m", {"threshold": 0.5}, changes)
    store.reopen()
    assert store.registry.resolve("m") == before
    with pytest.raises(InvalidBundle, match='"metadata" must be a table'):
        store.add(with_yaml("metadata: a7"))
    with refused("invalid_input", "4,096"):
        parse_metadata(["a=" + "x" * 100_000])


def test_an_object_that_lost_its_quotes_is_not_kept_as_text():
    with refused("invalid_input", "quote it for the shell"):
        parse_metadata(["scores={f1:0.9}"])
    assert parse_metadata(["note=[draft] two", 'form="{a}"']) == {"note": "[draft] two", "form": "{a}"}


@pytest.mark.parametrize("with_distro", [True, False])
def test_an_export_keeps_it_exactly(store, with_distro):
    bare = exported(store, store.add(WEIGHTS), with_distro)["model.yaml"]
    notes = {"commit": 7, "text": 'a\nb: "c"\u2028\x85 é😀', "numbers": [1e56, 2**60, None], "digits": "12"}
    files = exported(store, store.registry.edit("m", {}, notes), with_distro)
    assert b"metadata" not in bare
    assert files["model.yaml"].startswith(bare + b"#")
    assert store.add(bundles.zipped(files), name="other").metadata == notes
