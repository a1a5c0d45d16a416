"""ONNX models in Triton folders."""

import json
import re
import sys

import numpy as np
import pytest
import tritonclient.http as triton

from backends.errors import BundleError
from backends.execution.examples import run_examples
from backends.messages import Call, Item
from backends.triton_folders import config
from tests.backends.triton_folders.folders import DOUBLE, described, floats, graph, infer, refusal, tensor

SQUARE = graph([("Mul", ["x", "x"], ["y"])])
ONE_ROW = "reshape { shape: [1, 2] }"
TAKES_X = 'backend: "onnxruntime" max_batch_size: 2 ' + tensor("input", "x")
LABELLED = TAKES_X + tensor("output", "y", more='label_filename: "labels.txt"')


@pytest.fixture
def onnx(load, folder):
    def build(text, files=None, **more):
        return load(folder({"config.pbtxt": text, **(files or {"1/model.onnx": graph()})}), **more)

    return build


@pytest.mark.parametrize(
    ("more", "files"),
    [
        ("", {"9/model.onnx": graph(), "10/model.onnx": SQUARE}),
        ("version_policy { specific { versions: 1 } }", {"1/model.onnx": SQUARE, "2/model.onnx": graph()}),
        ('default_model_filename: "b.onnx"', {"1/a.onnx": graph(), "1/b.onnx": SQUARE}),
        ("", {"1/model.onnx": graph(), "2/model.onnx/model.onnx": SQUARE}),
    ],
)
def test_the_config_chooses_the_file(onnx, more, files):
    assert onnx(DOUBLE + more, files)([[3, 4]]) == {"y": [[9, 16]]}


def test_reshape_serves_the_configs_shapes_beside_the_models(onnx):
    model = onnx(tensor("input", "x", more=ONE_ROW) + tensor("output", "y", more=ONE_ROW))
    assert [spec["shape"] for spec in described(model).inputs] == [[2]]
    assert infer(model, x=floats([1, 2])) == [("y", "float32", [2, 4])]
    assert infer(model, x=floats([[1, 2]])) == [("y", "float32", [[2, 4]])]
    assert model.batch([[1, 2], [[3, 4]]]) == [{"y": [2, 4]}, {"y": [[6, 8]]}]
    assert "this model takes [2]" in refusal(model, x=floats([1, 2, 3]))


def test_an_outputs_reshape_changes_no_answer_of_a_plain_bundle(onnx):
    text = TAKES_X + tensor("output", "y", dims=[2, 1], more="reshape { shape: [2] }")
    plain = onnx(text)
    assert infer(plain, x=floats([[1, 2]])) == [("y", "float32", [[2, 4]])]
    assert 'the reshape of "y"' in described(plain).facts["warnings"][0]

    several = onnx(text, {"1/model.onnx": graph(), "2/model.onnx": graph()})
    assert infer(several, x=floats([[1, 2]])) == [("y", "float32", [[[2], [4]]])]


def test_requests_that_the_model_takes_need_not_fit_the_config(onnx):
    model = onnx(DOUBLE + "model_transaction_policy { decoupled: true }")
    assert infer(model, input=np.ones((3, 2), np.int64)) == [("y", "float32", [[2, 2]] * 3)]
    assert not described(model).protocol_hints.is_decoupled


def test_the_graph_completes_the_config(onnx):
    text = graph([("Identity", ["x"], ["y"])], {"x": ("STRING", ["batch"])})
    model = onnx("max_batch_size: 4", {"1/model.onnx": text})
    [entry] = json.loads(described(model).protocol_hints.config)["input"]
    assert (entry["data_type"], entry["dims"], entry["reshape"]) == ("TYPE_STRING", [1], {"shape": []})
    assert infer(model, x=np.array([[b"a"], [b"b"]], object)) == [("y", "object", [[b"a"], [b"b"]])]
    assert model(["a"]) == {"y": ["a"]}


def test_bfloat16_stays_so(onnx):
    model = onnx("", {"1/model.onnx": graph([("Identity", ["x"], ["y"])], {"x": ("BFLOAT16", ["batch"])})})
    [[outcome]] = model.pipeline.run([Call(0, "", Item(b"[1]", True), b"{}", outputs=())])
    assert (outcome.tensors[0].datatype, outcome.output) == ("BF16", b"\x80\x3f")


def test_labels_of_the_config_are_hints_and_those_of_model_yaml_classify(onnx):
    files = {"1/model.onnx": graph(), "labels.txt": "cat\ndog\n"}
    model = onnx(LABELLED, files)
    assert described(model).protocol_hints.labels == {"y": ["cat", "dog"]}
    assert model([[1, 2]]) == {"y": [[2, 4]]}

    classifier = onnx(LABELLED, files, labels=("a", "b"))
    assert [each["label"] for each in classifier([[1, 2]], top_k=1)] == ["b"]
    assert infer(classifier, x=floats([[1, 2]])) == [("y", "float32", [[2, 4]])]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("input [", "line 1"),
        ("sequence_batching {}", "sequence_batching"),
        ('backend: "pytorch"', 'is for the backend "pytorch"'),
        (tensor("input", "z"), 'unknown input "z"'),
        (tensor("input", "x", "INT32", [-1, 2]), "TYPE_INT32, but the model has TYPE_FP32"),
        (tensor("output", "y"), r"the shape \[2\], but the model has \[-1, 2\]"),
        (LABELLED, '"labels.txt", which is missing'),
    ],
)
def test_a_faulty_config_warns_in_a_plain_bundle_and_is_refused_otherwise(onnx, text, cause):
    model = onnx(text)
    assert model([[1, 2]]) == {"y": [[2, 4]]}
    assert re.search(f"served without its config: .*{cause}", described(model).facts["warnings"][0])
    assert described(model).protocol_hints.config is None
    with pytest.raises(BundleError, match=cause):
        onnx(text, {"1/model.onnx": graph(), "2/model.onnx": graph()})


def test_a_plain_bundle_keeps_its_file_until_told(onnx):
    text, files = 'default_model_filename: "b.onnx"', {"1/model.onnx": graph(), "1/b.onnx": SQUARE}
    model = onnx(text, files)
    assert model([[3, 4]]) == {"y": [[6, 8]]}
    assert "set options.file" in described(model).facts["warnings"][0]
    assert onnx(text, files, file="1/b.onnx")([[3, 4]]) == {"y": [[9, 16]]}


def test_a_handler_goes_before_the_config(onnx):
    handler = "def postprocess(output, context): return output['y'].sum()"
    model = onnx(DOUBLE, {"1/model.onnx": graph(), "handler.py": handler})
    assert model([[1, 2]]) == 6
    assert "handler.py" in described(model).facts["warnings"][0]


def test_a_plain_bundle_needs_no_extra(onnx, monkeypatch):
    monkeypatch.setitem(sys.modules, "tritonclient", None)
    config._message_class.cache_clear()
    model = onnx(DOUBLE)
    assert model([[1, 2]]) == {"y": [[2, 4]]}
    assert "pip install 'modelbay[triton]'" in described(model).facts["warnings"][0]


@pytest.mark.slow
def test_tritons_client_gets_the_config_the_version_and_the_labels(server, folder):
    files = {"4/model.onnx": graph(), "7/model.onnx": SQUARE, "labels.txt": "cat\ndog\n"}
    source = folder({"config.pbtxt": 'name: "pets" ' + LABELLED, **files})
    assert server.add(source) == "pets:7"
    server.client.start("pets", "pets:7")

    sent = triton.InferInput("x", [1, 2], "FP32")
    sent.set_data_from_numpy(floats([[1, 3]]))
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        given = client.get_model_config("pets")
        top = client.infer("pets", [sent], "7", [triton.InferRequestedOutput("y", class_count=1)])
    assert (given["max_batch_size"], given["input"][0]["dims"]) == (2, [2])
    assert top.as_numpy("y").tolist() == [[b"9.000000:1:dog"]]


def test_a_picture_is_tried_at_load_under_a_config_too(onnx):
    flat = graph([("Flatten", ["x"], ["y"])], {"x": ("FLOAT", ["n", 1, "h", "w"])}, {"y": ("FLOAT", None)})
    image = {"divide_by": 255, "size": 2}
    model = onnx('backend: "onnxruntime"', {"1/model.onnx": flat}, labels=("a", "b"), image=image)
    assert described(model).protocol_hints.config
    with pytest.raises(BundleError, match="4 scores but has 2 labels"):
        run_examples(model.pipeline, [], None)
