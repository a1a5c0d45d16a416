"""TorchServe's archives, made by its archiver and loaded in this process."""

import importlib.util
import json
import logging
import os
import sys
from pathlib import Path

import pytest

from backends.environments import checking
from backends.errors import BundleError
from backends.messages import Call, Item
from backends.plugins.base import Bundle
from backends.plugins.catalog import Catalog
from backends.runtimes.torchserve import model_dir
from backends.runtimes.torchserve.plugin import TorchServe
from backends.runtimes.torchserve.protocol import Field, HttpDetails
from tests import bundles, model_archives
from tests.model_archives import FUNCTION, STREAMING

MANIFEST = "MAR-INF/MANIFEST.json"

COUNTDOWN = """
left = {}

def handle(data, context):
    if data is None:
        return None
    ids = context.request_ids.values()
    for id, row in zip(ids, data):
        left[id] = left.get(id, int(row["body"]) + 1) - 1
    context.stopping_criteria = [lambda text: text == "1"] * len(data)
    return [str(left[id]) for id in ids]
"""


@pytest.fixture(autouse=True)
def _isolated():
    with model_archives.handlers_in_this_process():
        yield


@pytest.fixture
def archive(tmp_path):
    def make(handler=FUNCTION, files=(), config=None, **given):
        if config is not None:
            files = {"config.yaml": config, **dict(files)}
            given["config_file"] = "config.yaml"
        return model_archives.archive(tmp_path, handler, files, **given)

    return make


def bundle(path):
    files = sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())
    return Bundle(path=path, files=files, options={})


def identify(path):
    return Catalog().identify(path, bundle(path).files, "", {})[0]


def call(number, content, content_type="text/plain", *, streamed=False, **headers):
    envelope = HttpDetails(headers, "", [Field("body", content_type, None)]).as_envelope()
    return Call(number, "same", Item(content, False, envelope=envelope), b"{}", streamed)


def run(model, *calls):
    return sorted((each for part in model.pipeline.run(calls) for each in part), key=lambda each: each.id)


def test_an_archive_is_its_handlers_whatever_else_it_holds(archive):
    assert identify(archive(files={"model.pt": "not torch", "model.onnx": "no", "config.json": "{}"})) == (
        "torchserve"
    )
    named_model = "class Model:\n    def handle(self, data, context): ...\n"
    assert identify(archive(named_model)) == "torchserve"
    assert identify(archive("from base import Base\nclass Model(Base): ...\n")) == "torchserve"


def test_an_unpacked_archive_that_was_ported_keeps_its_runtime(archive, folder):
    assert identify(bundles.write(archive(), {"handler.py": bundles.PUPPET})) == "python"
    subclass = "class Model(object):\n    def predict(self, items, contexts): ...\n"
    assert identify(bundles.write(archive(), {"handler.py": subclass})) == "python"
    assert identify(folder({"WAR-INF/MANIFEST.json": "{}", "handler.py": subclass})) == "python"


def test_other_routes_send_the_body_and_get_json(load, archive):
    model = load(archive())
    assert model.batch([{"a": 1}, b"\xff", {"b64": "YQ=="}, "json", "bytes"]) == [
        "{'body': {'a': 1}}",
        "{'body': bytearray(b'\\xff')}",
        "{'body': bytearray(b'a')}",
        {"é": [1.5, None]},
        {"b64": "/wA="},
    ]
    assert len(set(model.batch(["id", "id"]))) == 2
    assert "the status 404: own body" in model.refusal("status 404")
    assert model.refusal("refuse 422") == "not this é"
    assert "top_k" in model.refusal("json", top_k=1)
    assert load(archive(STREAMING))("go") == 'one {\n  "two": 2\n} three'


def test_only_the_request_at_fault_fails(load, archive):
    errors = [each.error for each in load(archive()).outcomes(["json", "raise", "set", "short", "json"])]
    assert errors[0] is errors[4] is None
    assert errors[1] == "ValueError: a secret"
    assert "must return bytes, text, tensors or JSON values" in errors[2]
    assert "returned 0 results for 1 requests" in errors[3]


def test_the_guards_see_error_statuses_and_nan(load, archive):
    calls = [call(0, b"status 500"), call(1, b"status 201", **{"x-phrase": "Café"}), call(2, b"nan")]
    failed, created, nan = run(load(archive()), *calls, call(3, b"status 700"))[:3]
    assert (bool(failed.error), failed.head.status, failed.output) == (True, 500, b"own body")
    assert (created.error, created.head.status, created.output) == (None, 201, b"own body")
    assert (nan.non_finite, created.non_finite) == (True, False)


def test_the_guards_see_nan_in_a_tensor(load, archive):
    handler = """
        import torch

        def handle(data, context):
            return [torch.tensor([float(row["body"])], requires_grad=True) for row in data or ()]
    """
    outcomes = run(load(archive(handler)), call(0, b"nan"), call(1, b"1"))
    assert [(each.error, each.non_finite) for each in outcomes] == [(None, True), (None, False)]


def test_a_retry_gets_the_bytes_that_were_sent(load, archive):
    spoiler = """
        def handle(data, context):
            seen = [bytes(row["body"]) for row in data or ()]
            for row in data or ():
                row["body"][:] = b"spoilt"
            assert len(seen) < 2
            return seen
    """
    outcomes = run(load(archive(spoiler)), call(0, b"a", ""), call(1, b"b", ""))
    assert [each.output for each in outcomes] == [b"a", b"b"]


def test_a_request_that_has_streamed_does_not_run_again_and_its_batch_mates_do(load, archive):
    model, pieces = load(archive(STREAMING)), []
    model.pipeline.send_pieces_to(pieces.append)
    streamed, replayed, _ = run(model, call(0, b"a", streamed=True), call(1, b"b"), call(2, b"raise"))
    assert [(each.id, each.output) for each in pieces] == [(0, b"one "), (0, b'{\n  "two": 2\n}')]
    assert (streamed.error, streamed.head.status) == ("Prediction failed", 503)
    assert replayed.output == b'one {\n  "two": 2\n} three'


def test_continuous_batching_calls_until_each_request_stops(load, archive):
    model, pieces = load(archive(COUNTDOWN, config="continuousBatching: true")), []
    model.pipeline.send_pieces_to(pieces.append)
    outcomes = model.stepper.step([call(0, b"4", streamed=True)], ())
    outcomes += model.stepper.step([call(1, b"2")], ())
    while model.stepper.is_busy:
        outcomes += model.stepper.step((), ())
    assert [(each.id, each.output, each.batch_size) for each in outcomes] == [(1, b"21", 2), (0, b"4321", 2)]
    assert [each.output for each in pieces] == [b"4", b"3", b"2"]
    assert model(3) == "321"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_context_is_torchserves(load, archive, caplog, encoding):
    reporter = """
        import logging, os

        class Reporter:
            def initialize(self, context):
                context.own = "kept"

            def handle(self, data, context):
                context.metrics.add_counter("Calls", 1)
                logging.getLogger(__name__).info("the handler's line")
                properties = context.system_properties
                return [[context.own, context.model_name, context.model_yaml_config, properties, os.getcwd()]]
    """
    path = archive(reporter, config="batchSize: 3\r\nhandler: {word: café}\r\n".encode(encoding))
    (path / MANIFEST).write_bytes((path / MANIFEST).read_text().encode(encoding))
    model = load(path)
    caplog.clear()
    own, name, config, properties, directory = model(0)
    assert (own, name, config) == ("kept", "demo", {"batchSize": 3, "handler": {"word": "café"}})
    assert (properties["batch_size"], properties["gpu_id"], properties["model_dir"]) == (3, None, directory)
    assert [(record.levelno, record.message) for record in caplog.records] == [
        (logging.INFO, "the handler's line")
    ]


def test_a_handler_may_write_in_its_folder_without_harm(load, archive, monkeypatch):
    monkeypatch.setattr(model_dir, "_MIN_LINKED_BYTES", 1000)
    writer = """
        from pathlib import Path

        def handle(data, context):
            folder = Path(context.system_properties["model_dir"])
            for name in ("small", "large", "new"):
                (folder / name).write_text("changed")
            return [Path("new").read_text()]
    """
    path = archive(writer, {"small": "x", "large": "x" * 1000})
    before = {file: (path / file).read_bytes() for file in bundle(path).files}
    assert load(path)(0) == "changed"
    assert {file: (path / file).read_bytes() for file in bundle(path).files} == before


def test_a_large_file_that_cannot_be_written_is_not_copied(load, archive, monkeypatch):
    monkeypatch.setattr(model_dir, "_MIN_LINKED_BYTES", 10_000)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # As for any user but root.
    load(archive(files={"small": "x", "large": "x" * 10_000}))
    assert [Path(name).is_symlink() for name in ("small", "large")] == [False, True]


def test_a_missing_import_is_named(load, archive, monkeypatch):
    with pytest.raises(BundleError, match='imports "absent_package", which is neither in the archive'):
        load(archive("import absent_package\n"))
    path = archive()
    (path / "handler.py").unlink()
    sys.path[:] = [entry for entry in sys.path if not (Path(entry) / "handler.py").exists()]
    with pytest.raises(BundleError, match=r'"handler\.py" is neither in the archive nor one of TorchServe'):
        load(path)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(BundleError, match="pip install torchvision captum"):
        load(archive("image_classifier", {"model.pt": "x"}))


def test_without_the_package_it_says_what_to_install(load, archive, monkeypatch):
    path, find_spec = archive(), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "ts" else find_spec(name))
    with pytest.raises(BundleError, match=r"pip install 'modelbay\[torchserve\]'"):
        load(path)


def test_an_environment_gets_what_the_handler_takes_for_granted(archive):
    def added(path):
        return set(TorchServe().requirements(bundle(path))) & {"torchvision", "captum"}

    assert added(archive("image_classifier", {"model.pt": "x"})) == {"torchvision", "captum"}
    assert added(archive("from ts.torch_handler.vision_handler import VisionHandler\n")) == {"captum"}
    assert added(archive(files={"net.py": "from torchvision.models import resnet\n"})) == {"torchvision"}
    assert added(archive("try:\n    import captum\nexcept ImportError:\n    pass\n")) == set()


def test_the_requirements_file_counts_under_any_name(archive):
    path = archive(files={"needs.in": "absent-package"}, requirements_file="needs.in")
    assert TorchServe().import_defaults(bundle(path)).settings["environment"] == "bundle"
    assert "needs.in names absent-package" in checking.mismatch(path, bundle(path).files, TorchServe())


def test_the_config_gives_defaults_and_a_warning(load, archive):
    plain = TorchServe().import_defaults(bundle(archive()))
    assert (plain.name, plain.version, plain.version_alias) == ("demo", "1.0", "1.0")
    assert plain.settings == {"max_batch_size": 1, "worker_timeout": 120, "timeout": 360}
    config = {
        **{"minWorkers": 2, "maxWorkers": 3, "batchSize": 8, "responseTimeout": 10, "startupTimeout": 20},
        **{"deviceType": "cpu", "maxBatchDelay": 50, "jobQueueSize": "many", "parallelType": "", "own": 1},
    }
    path = archive(config=json.dumps(config))
    assert TorchServe().import_defaults(bundle(path)).settings == {
        **{"workers": 2, "max_workers": 3, "max_batch_size": 8, "worker_timeout": 10, "timeout": 30},
        **{"load_timeout": 20, "device": "cpu"},
    }
    assert load(path).pipeline.runner.facts["warnings"] == [
        'these keys of "config.yaml" are ignored: maxBatchDelay, jobQueueSize (not a whole number from 1 up)'
    ]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"config.yaml": "sequenceBatching: true"}, "`sequenceBatching` in"),
        ({"config.yaml": "parallelType: tp"}, "`parallelType` in"),
        ({"config.yaml": "torchrun: {nproc-per-node: 2}"}, "`torchrun` in"),
        ({"config.yaml": "asyncCommunication: true"}, "`asyncCommunication` in"),
        ({"config.yaml": "a: ["}, "not valid YAML"),
        ({"config.yaml": "- a"}, "`key: value` lines"),
        ({"config.yaml": "a: é".encode("latin-1")}, "save it as UTF-8"),
        ({MANIFEST: '{"runtime": "LSP", "model": {"handler": "x"}}'}, 'the runtime "LSP"'),
        ({MANIFEST: '{"model": {"handler": "x", "configFile": "../c"}}'}, "not in the archive"),
        ({MANIFEST: '{"model": {"handler": []}}'}, "must be text"),
        ({MANIFEST: '{"model": {}}'}, 'names no "handler"'),
        ({MANIFEST: "[]"}, 'no "model" object'),
        ({MANIFEST: "{"}, "not valid JSON"),
    ],
)
def test_what_cannot_be_served_is_refused_at_import(archive, files, words):
    with pytest.raises(BundleError, match=words):
        identify(bundles.write(archive(config=""), files))


def test_a_workflow_is_refused_by_name(folder):
    with pytest.raises(BundleError, match=r"workflows \(\.war\) are not served"):
        identify(folder({"WAR-INF/MANIFEST.json": "{}", "flow.yaml": ""}))
