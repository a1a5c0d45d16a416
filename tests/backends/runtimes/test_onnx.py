"""The ONNX runtime, and through it what all tensor runtimes share."""

import math

import numpy as np
import onnxruntime
import pytest

from backends.errors import BundleError
from tests.bundles import onnx_model

ROWS = ["batch", 2]


@pytest.fixture
def onnx(load, folder):
    def build(*graph, handler=None, **more):
        files = {"model.onnx": onnx_model(*graph).SerializeToString()}
        return load(folder(files | ({"handler.py": handler} if handler else {})), **more)

    return build


def identity(kind):
    return [("Identity", ["x"], ["y"])], {"x": (kind, ROWS)}


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        ("FLOAT", [1, 2], [1.0, 2.0]),
        ("DOUBLE", [0.1, 10**30], [0.1, 1e30]),
        ("INT64", [1.0, -2e3], [1, -2000]),
        ("INT64", [2**63 - 1, 1.0], [2**63 - 1, 1]),
        ("UINT8", [0, 255], [0, 255]),
        ("FLOAT16", [0.5, 2049], [0.5, 2048.0]),
        ("BFLOAT16", [0.5, 257], [0.5, 256.0]),
        ("BOOL", [True, 0], [True, False]),
        ("STRING", ["é", ""], ["é", ""]),
    ],
)
def test_values_are_cast(onnx, kind, sent, expected):
    assert repr(onnx(*identity(kind))({"x": [sent]})) == repr({"y": [expected]})


def test_bfloat16_is_read_from_a_release_that_cannot_tell_a_tensors_size(onnx, monkeypatch):
    monkeypatch.delattr(onnxruntime.OrtValue, "tensor_size_in_bytes", raising=False)
    assert onnx(*identity("BFLOAT16"))({"x": [[0.5, 3], [-1, 8]]}) == {"y": [[0.5, 3], [-1, 8]]}


@pytest.mark.parametrize(
    ("kind", "sent", "cause"),
    [
        ("INT64", [[1.5, 1]], "whole numbers (int64), not 1.5"),
        ("INT64", [[2**63, 1]], f"not {2**63}"),
        ("UINT8", [[256, 1]], "from 0 to 255"),
        ("UINT8", [[-1, 1]], "from 0 to 255"),
        ("FLOAT", [[1e39, 1]], "too large for float32"),
        ("FLOAT16", [[70000, 1]], "too large for float16"),
        ("FLOAT", [["1", 1]], 'not "1"'),
        ("FLOAT", [[None, 1]], "not null"),
        ("STRING", [["a", 1]], "takes text"),
        ("FLOAT", [[1, 2], [3]], "ragged"),
        ("FLOAT", [1, 2], "has shape [2]; this model takes [batch, 2]. Wrap it in a list."),
        ("FLOAT", [], "has shape [0]"),
        ("FLOAT", {"X": [[1, 2]]}, 'this model takes {"x": [batch, 2]}'),
        ("FLOAT", {}, '"x" is missing'),
        ("FLOAT", "", "takes tensors"),
    ],
)
def test_a_value_that_would_change_is_refused(onnx, kind, sent, cause):
    assert cause in onnx(*identity(kind)).refusal(sent)


def test_requests_are_merged_where_their_other_dimensions_agree(onnx, monkeypatch):
    model = onnx(None, {"x": ("FLOAT", ["batch", "length"])}, batchable=True)
    shapes, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *call: shapes.append(call[2]["x"].shape) or run(*call)
    )
    assert model.batch([[[1], [2]], [[3, 4]], [[5]]]) == [{"y": [[2], [4]]}, {"y": [[6, 8]]}, {"y": [[10]]}]
    assert shapes == [(3, 1), (1, 2)]


@pytest.mark.parametrize(
    "graph",
    [
        (None, {"x": ("FLOAT", [1, 2])}),
        ([("DynamicQuantizeLinear", ["x"], ["y", "scale", "zero"])], None, {"y": ("UINT8", ROWS)}),
        ([("Softmax", ["x"], ["y"], {"axis": 0})],),
        ([("ReduceMax", ["x"], ["y"], {"axes": [0]})], None, {"y": ("FLOAT", ["rows", 2])}),
    ],
    ids=["fixed", "quantised", "rows-mix", "rows-vanish"],
)
def test_batch_mates_never_change_an_answer(onnx, graph):
    items = [[[1, 2]], [[100, -3]], [[0.5, 7]]]
    alone = onnxruntime.InferenceSession(onnx_model(*graph).SerializeToString())
    expected = [{"y": alone.run(None, {"x": np.float32(item)})[0].tolist()} for item in items]
    model = onnx(*graph)
    assert model.batch(items) == model.batch(items) == expected


def test_a_classifier_keeps_scores_at_the_threshold_then_renames(onnx):
    graph = ([("Identity", ["x"], ["y"])], {"x": ("FLOAT", ["batch", 3])})
    model = onnx(*graph, labels=("a", "b", "c"), activation="none")
    model.tune([0.25, 0.8, 0], ["A", "B", "C"])
    assert model([[0.25, 0.75, 0.5]]) == [{"label": "C", "score": 0.5}, {"label": "A", "score": 0.25}]
    assert model([[0.25, 0.75, 0.5]], top_k=1) == [{"label": "C", "score": 0.5}]
    assert "top_k must be" in model.refusal([[1, 2, 3]], top_k=0)
    assert 'did you mean "top_k"' in model.refusal([[1, 2, 3]], topk=1)
    best = onnx(*graph, labels=("a", "b", "c"), activation="sigmoid")([[0, 2, -1]])[0]
    assert best == {"label": "b", "score": pytest.approx(1 / (1 + math.exp(-2)))}
    with pytest.raises(BundleError, match="3 scores but has 2 labels"):
        onnx(*graph, labels=("a", "b"))


def test_a_handler_wraps_the_tensors(onnx):
    handler = """
        import numpy as np

        def preprocess(item, context):
            context.passby["text"] = item
            return np.array([[len(item), int(item[0])]])

        def postprocess(output, context):
            return {context.passby["text"]: output["y"]}
    """
    model = onnx(handler=handler)
    assert model.batch(["1", "23"]) == [{"1": [[2, 2]]}, {"23": [[4, 4]]}]
    assert "invalid literal" in model.refusal("x")


def test_an_index_out_of_range_is_the_callers_fault_alone(onnx):
    nodes = [("Constant", [], ["table"], {"value_floats": [5.0, 6.0]}), ("Gather", ["table", "x"], ["y"])]
    good, bad = onnx(nodes, {"x": ("INT64", ["batch"])}, {"y": ("FLOAT", ["batch"])}).outcomes([[1], [2]])
    assert (good.output, bad.callers_fault) == (b'{"y":[6.0]}', True)


def test_one_logit_is_a_binary_classifier(onnx):
    graph, chance = (None, {"x": ("FLOAT", ["batch", 1])}), pytest.approx(1 / (1 + math.exp(-2)))
    assert onnx(*graph, labels=("spam",))([[1]]) == [{"label": "spam", "score": chance}]
    spam, ham = onnx(*graph, labels=("ham", "spam"))([[1]])
    assert (spam["label"], spam["score"], 1 - ham["score"]) == ("spam", chance, chance)


def test_a_final_softmax_is_not_applied_again(onnx):
    model = onnx([("Softmax", ["x"], ["p"]), ("Identity", ["p"], ["y"])], labels=("a", "b"))
    assert model([[0, 2]])[0] == {"label": "b", "score": pytest.approx(1 / (1 + math.exp(-2)))}


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        ("def pre_process(item, context): ...", 'did you mean "preprocess"'),
        ("def postprocess(y): ...", "two arguments"),
    ],
)
def test_a_hook_that_could_never_run_fails_the_load(onnx, handler, cause):
    with pytest.raises(BundleError, match=cause):
        onnx(handler=handler)
