"""A TorchServe archive's own files, where they have names that storage reads."""

import json

import pytest

from storage.errors import InvalidBundle
from tests import bundles


def archive(files, config=None):
    model = {"handler": "h.py"} | ({"configFile": config} if config else {})
    return {"MAR-INF/MANIFEST.json": json.dumps({"model": model}), "h.py": "", **files}


def paths(version):
    return {file.path for file in version.manifest.files} - {"MAR-INF/MANIFEST.json", "h.py"}


@pytest.mark.parametrize(
    ("files", "config", "kept"),
    [
        ({"model.yaml": "batchSize: 2"}, "model.yaml", {"model.yaml"}),
        ({"model.yml": "threshold: 0.5"}, "model.yml", {"model.yml"}),
        ({"model.yaml": ""}, "model.yaml", {"model.yaml"}),
        ({"model.yaml": "name: net\nlayers: 3"}, None, {"model.yaml"}),
        ({"model.yaml": "batchSize: 2", "model.yml": "examples: [{input: 1}]"}, "model.yaml", {"model.yaml"}),
        ({"model.yaml": "examples: [{input: 1}]", "c.yaml": ""}, "c.yaml", {"c.yaml"}),
        ({"configs.json": "{}", "preprocess.py": ""}, None, {"configs.json", "preprocess.py"}),
        ({"data.pkl": "", "version": ""}, None, {"data.pkl", "version"}),
    ],
)
def test_it_keeps_them_and_its_digest_through_an_export(store, files, config, kept):
    version = store.add(bundles.zipped(archive(files, config)), filename="m.mar")
    assert paths(version) == kept
    assert bool(version.manifest.declared.examples) == ("examples" in str(files))
    exported = store.registry.export(version, with_distro=True)
    contents = {
        name: file if isinstance(file, bytes) else file.read_bytes() for name, file in exported.items()
    }
    assert store.add(contents, name="again").manifest.digest == version.manifest.digest


def test_a_mistake_in_our_own_metadata_is_still_reported(store):
    with pytest.raises(InvalidBundle, match='did you mean "tolerance"'):
        store.add(archive({"model.yaml": "examples: []\ntolerence: 1"}))
    with pytest.raises(InvalidBundle, match="rename one"):
        store.add(archive({"model.yaml": "a: 1", "model.yml": "b: 1"}))
    with pytest.raises(InvalidBundle, match="cut short or damaged"):
        store.add(b"<html>Not found</html>", filename="m.mar")
