"""What an import makes of a Triton folder: its impl, digest, name, version and settings, or its refusal."""

import io
import sys

import pytest

from backends.errors import BundleError
from backends.plugins.catalog import Catalog
from backends.triton_folders import config
from serving import importer
from storage.records import Defaults
from tests import bundles
from tests.backends.triton_folders.folders import DOUBLE, graph, tensor
from tests.storage.conftest import Store

NAMED = (
    'name: "from-config" instance_group { count: 2 } '
    "dynamic_batching { default_queue_policy { max_queue_size: 4 } } "
)
LABELLED = 'platform: "pytorch_libtorch"' + tensor("output", "OUT__0", more='label_filename: "labels.txt"')
PLAIN_BUNDLES = {
    "onnx": {"config.pbtxt": NAMED + DOUBLE, "3/model.onnx": graph()},
    "torch": {"config.pbtxt": LABELLED, "labels.txt": "a\nb\n", "1/model.pt": "weights"},
    "syntax": {"config.pbtxt": "input [", "1/model.onnx": graph()},
    "sequences": {"config.pbtxt": "sequence_batching {}", "1/model.pt": "weights"},
    "metadata": {"config.pbtxt": DOUBLE, "1/model.onnx": graph(), "model.yaml": "labels: [a, b]"},
    "own model": {
        "config.pbtxt": 'backend: "pytorch" default_model_filename: "net.bin"',
        "1/net.bin": "weights",
        "handler.py": "class Model:\n    def predict(self, items, contexts): ...\n",
    },
}
RELEASED = {
    "onnx": ("onnx", "sha256:b2bdf02595e46ff8482f93698dadf3d7797adf7b86cbd88c9b0ffda7d23c4f80"),
    "torch": ("torch", "sha256:6f895e3dba3d375c69ed003326b4c476547a3a57d5c8de6ee0169cf59b7dc413"),
    "syntax": ("onnx", "sha256:8985662e94d56cbc32b5e70ce4083cd468bed473ba9d53ad953c6b63bd74c9ce"),
    "sequences": ("torch", "sha256:7c5a23c410ffb7842aa2025e16f914096316fd9793c83c50e81748ae3415bdab"),
    "metadata": ("onnx", "sha256:dc154c2bc77376d322941e33f797045b2bd5bf80252a62b7bb2576a6291b3033"),
    "own model": ("python", "sha256:69a8ddbf3b8930a675d0d24f575ee1b5365a87d2ff9203adde25e589d4d7460b"),
}
"""The impl and the digest that the last release gave each."""


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    store, catalog = Store(tmp_path_factory.mktemp("triton") / "storage"), Catalog()

    def staged(files):
        with importer.staged(store.registry, catalog, io.BytesIO(bundles.tar(files)), "upload.tar") as bundle:
            return bundle

    yield staged
    store.close()


@pytest.mark.parametrize("has_extra", [True, False])
@pytest.mark.parametrize("kind", PLAIN_BUNDLES)
def test_a_plain_bundle_keeps_its_impl_digest_and_name(stage, monkeypatch, kind, has_extra):
    if not has_extra:
        monkeypatch.setitem(sys.modules, "tritonclient", None)
        config._message_class.cache_clear()
    bundle = stage(PLAIN_BUNDLES[kind])
    assert (bundle.declared.impl, bundle.digest) == RELEASED[kind]
    assert (bundle.name, bundle.preferred_version) == ("upload", None)


def test_the_config_gives_settings_and_the_folder_a_version(stage):
    assert stage(PLAIN_BUNDLES["onnx"]).defaults == Defaults("3", {"workers": 2, "max_batch_size": 2})

    several = stage(PLAIN_BUNDLES["onnx"] | {"12/model.onnx": graph()})
    assert (several.name, several.preferred_version) == ("from-config", "12")
    assert several.defaults == Defaults("12", {"workers": 2, "max_batch_size": 2, "max_queue": 4})


@pytest.mark.parametrize(
    ("text", "files", "impl"),
    [
        ('backend: "pytorch"', ["1/model.pt", "1/model.onnx"], "torch"),
        ('backend: "onnxruntime"', ["1/model.pt", "1/model.onnx"], "onnx"),
        ('backend: "pytorch" default_model_filename: "net.bin"', ["1/net.bin"], "torch"),
        ('backend: "onnxruntime" default_model_filename: "net"', ["1/net"], "onnx"),
    ],
)
def test_the_config_chooses_the_runtime(stage, text, files, impl):
    assert stage({"config.pbtxt": text} | dict.fromkeys(files, graph())).declared.impl == impl


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.pbtxt": 'platform: "ensemble"'}, "ensembles are not served"),
        ({"m/1/model.plan": "engine"}, "TensorRT"),
        ({"config.pbtxt": 'backend: "fil"', "1/checkpoint.tl": ""}, 'backend "fil"'),
        ({"config.pbtxt": DOUBLE}, "put the model in 1/model.onnx"),
        ({"config.pbtxt": DOUBLE, "1/net.bin": ""}, '"1/model.onnx" is missing'),
        ({"config.pbtxt": "sequence_batching {}", "1/model.pt": "", "2/model.pt": ""}, "sequence_batching"),
        ({"config.pbtxt": "input [", "1/model.pt": "", "2/model.pt": ""}, "line 1"),
        ({"a/1/model.onnx": "", "b/1/model.pt": ""}, r"repository \(a, b\).*import each model's folder"),
    ],
)
def test_a_refusal_names_its_cause(stage, files, cause):
    with pytest.raises(BundleError, match=cause):
        stage(files)
