"""Whatever ONNX Runtime can call, a request can: on the native route, and on /v2."""

import json

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from backends.errors import BundleError
from tests.backends.runtimes.test_onnx_scores import ITEMS, ML, nodes, softmax, zipped
from tests.bundles import onnx_model

FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
SEQUENCE = helper.make_sequence_type_proto(FLOATS)
VECTOR = ("FLOAT", ["n"])
TOKENS = ("INT64", ["batch", "length"])


def joined():
    graph = [("ConcatFromSequence", ["xs"], ["y"], {"axis": 0})]
    return onnx_model(graph, {"xs": SEQUENCE}, {"y": VECTOR})


def split():
    return onnx_model(nodes("SplitToSequence x ys"), {"x": VECTOR}, {"ys": SEQUENCE})


def vectorised(key, **vocabulary):
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    graph = [("DictVectorizer", ["counts"], ["y"], ML | vocabulary)]
    return onnx_model(graph, {"counts": kind}, {"y": ("FLOAT", [1, 2])})


def constant():
    return onnx_model([("Constant", [], ["y"], {"value_floats": [1.0, 2.0]})], {}, {"y": ("FLOAT", [2])})


def scaled(*weights):
    inputs = {"x": ("FLOAT", ["batch", 2]), "by": ("FLOAT", [])}
    return onnx_model(nodes("Mul x by y"), inputs, None, weights)


def decoder():
    """Gives back what it was fed."""
    cache = ("FLOAT", ["batch", 2, "past", 4])
    inputs = dict.fromkeys(("input_ids", "position_ids", "token_type_ids"), TOKENS)
    inputs |= {"attention_mask": ("INT64", ["batch", "total"]), "use_cache_branch": ("BOOL", [1])}
    inputs |= {"past_key_values.0.key": cache, "past_key_values.0.value": cache}
    graph = [("Shape" if "past" in name else "Identity", [name], [f"{name}!"]) for name in inputs]
    outputs = {f"{name}!": ("INT64", [4]) if "past" in name else kind for name, kind in inputs.items()}
    return onnx_model(graph, inputs, outputs)


@pytest.fixture
def onnx(load, folder):
    return lambda content, **files: load(folder({"model.onnx": content.SerializeToString(), **files}))


def test_a_sequence_holds_tensors_of_any_sizes(onnx):
    model = onnx(joined())
    assert model.batch([{"xs": [[1, 2], [3]]}, [[4], [5]]]) == [{"y": [1, 2, 3]}, {"y": [4, 5]}]
    assert 'input "xs[1]" takes numbers' in model.refusal([[1], ["a"]])
    assert 'input "xs" takes a list' in model.refusal({"xs": 1})
    assert onnx(split())([1, 2]) == {"ys": [[1], [2]]}


def test_a_map_is_an_object(onnx):
    words = onnx(vectorised(TensorProto.STRING, string_vocabulary=["a", "b"]))
    assert words.batch([{"b": 2}, {"counts": {"a": 0.5}}]) == [{"y": [[0, 2]]}, {"y": [[0.5, 0]]}]
    numbers = onnx(vectorised(TensorProto.INT64, int64_vocabulary=[7, 9]))
    assert numbers({"9": 2}) == {"y": [[0, 2]]}
    assert 'as its keys, not "a"' in numbers.refusal({"a": 2})


def test_an_optional_input_may_be_left_out(onnx):
    graph = nodes("OptionalHasElement extra has", "Identity x y")
    inputs = {"x": VECTOR, "extra": helper.make_optional_type_proto(FLOATS)}
    model = onnx(onnx_model(graph, inputs, {"y": VECTOR, "has": ("BOOL", [])}))
    items = [[1], {"x": [1], "extra": None}, {"x": [1], "extra": [2]}]
    assert [answer["has"] for answer in model.batch(items)] == [False, False, True]


def test_an_initialiser_that_is_an_input_is_its_default(onnx):
    model = onnx(scaled(numpy_helper.from_array(np.float32(10), "by")))
    items = [[[1, 2]], {"x": [[1, 2]], "by": 2}, {"x": [[3, 4]], "by": 2}, {"x": [[1, 2]], "by": 3}]
    assert [answer["y"] for answer in model.batch(items)] == [[[10, 20]], [[2, 4]], [[6, 8]], [[3, 6]]]


def test_a_model_may_have_no_inputs(onnx):
    model = onnx(constant())
    assert model.batch([{}, None]) == [{"y": [1, 2]}] * 2
    assert "has no inputs" in model.refusal([1])


def test_an_empty_axis_gets_the_axes_after_it(onnx):
    inputs = {"x": ("FLOAT", ["batch", 1, 2]), "state": ("FLOAT", ["batch", "steps", 2])}
    graph = [("Concat", ["state", "x"], ["y"], {"axis": 1})]
    model = onnx(onnx_model(graph, inputs, {"y": ("FLOAT", ["batch", "more", 2])}))
    x = [[[1, 2]], [[3, 4]]]
    for state in ([], [[], []], {"shape": [2, 0, 2]}):
        assert model({"x": x, "state": state}) == {"y": x}
    assert onnx(onnx_model())({"x": {"shape": [0, 2]}}) == {"y": []}
    for shape in ([2, 1, 2], [0, 2**40], [0, -1], "a"):
        assert "for an empty tensor" in model.refusal({"x": x, "state": {"shape": shape}})


def test_a_decoders_other_inputs_follow_from_its_ids(onnx):
    model = onnx(decoder())
    assert model([[5, 6, 7]]) == {
        "input_ids!": [[5, 6, 7]],
        "position_ids!": [[0, 1, 2]],
        "token_type_ids!": [[0, 0, 0]],
        "attention_mask!": [[1, 1, 1]],
        "use_cache_branch!": [False],
        "past_key_values.0.key!": [1, 2, 0, 4],
        "past_key_values.0.value!": [1, 2, 0, 4],
    }
    assert model({"input_ids": [[0, 6, 7]], "attention_mask": [[0, 1, 1]]})["position_ids!"] == [[0, 0, 1]]
    key, value = "past_key_values.0.key", "past_key_values.0.value"
    assert model({"input_ids": [[5]], key: [], value: [[[], []]]})[f"{key}!"] == [1, 2, 0, 4]
    cache = np.ones((1, 2, 3, 4)).tolist()
    answer = model({"input_ids": [[8]], key: cache, value: cache})
    assert [answer[f"{name}!"] for name in ("position_ids", "attention_mask", "use_cache_branch")] == [
        [[3]],
        [[1, 1, 1, 1]],
        [True],
    ]
    assert "the whole cache" in model.refusal({"input_ids": [[8]], key: cache})


def test_positions_that_do_not_start_at_0_are_not_made_up(onnx):
    model = onnx(decoder(), **{"config.json": '{"model_type": "xlm-roberta"}'})
    assert '"position_ids" is missing' in model.refusal({"input_ids": [[5]]})


def test_an_encoders_positions_are_made_up_only_if_its_kind_is_known(onnx):
    inputs = dict.fromkeys(("input_ids", "position_ids"), TOKENS)
    encoder = onnx_model(nodes("Add input_ids position_ids y"), inputs, {"y": TOKENS})
    assert '"position_ids" is missing' in onnx(encoder).refusal({"input_ids": [[5, 5]]})
    assert onnx(encoder, **{"config.json": '{"model_type": "bert"}'})({"input_ids": [[5, 5]]}) == {
        "y": [[5, 6]]
    }


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_type_that_cannot_be_served_is_named_at_load(onnx, side):
    narrow, usual = ("FLOAT8E4M3FN", ["n"]), VECTOR
    kinds = (narrow, usual) if side == "input" else (usual, narrow)
    cast = ("Cast", ["x"], ["y"], {"to": getattr(TensorProto, kinds[1][0])})
    content = onnx_model([cast], {"x": kinds[0]}, {"y": kinds[1]})
    content.opset_import[0].version = 19
    onnxruntime.InferenceSession(content.SerializeToString())
    with pytest.raises(BundleError, match=rf"the {side} .* tensor\(float8e4m3fn\)"):
        onnx(content)


def test_a_map_that_onnx_runtime_cannot_be_given_is_named_at_load(onnx):
    kind = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.DOUBLE, [])
    )
    graph = [("DictVectorizer", ["counts"], ["y"], ML | {"string_vocabulary": ["a"]})]
    with pytest.raises(BundleError, match=r"map\(string,tensor\(double\)\)"):
        onnx(onnx_model(graph, {"counts": kind}, {"y": ("DOUBLE", [1, 1])}))


@pytest.mark.parametrize(("shape", "expected"), [([], "é"), (["batch", 1], [["é"]])])
def test_a_text_is_enough_for_one_input_of_strings(onnx, shape, expected):
    assert onnx(onnx_model(nodes("Identity x y"), {"x": ("STRING", shape)}))("é") == {"y": expected}


def tensor(name, datatype, shape, data=None):
    return {"name": name, "datatype": datatype, "shape": shape} | ({} if data is None else {"data": data})


@pytest.fixture
def v2(server, folder, name):
    """Serves a model. Gives its metadata, and a function from input tensors to output tensors."""

    def infer(*inputs):
        reply = server.http.post("/v2/models/b/infer", json={"inputs": inputs})
        assert reply.status_code == 200, reply.text
        return reply.json()["outputs"]

    def start(content):
        server.client.start("b", server.add(folder({"model.onnx": content}), name))
        described = server.http.get("/v2/models/b").json()
        return described["inputs"], described["outputs"], infer

    return start


def test_v2_gives_a_zipmap_as_a_tensor(v2, server):
    _, outputs, infer = v2(zipped(classlabels_strings=["c", "a", "b"]))
    assert outputs == [tensor("y", "FP32", [-1, 3])]
    expected = softmax(ITEMS).ravel().tolist()
    assert infer(tensor("x", "FP32", [2, 3], ITEMS.tolist())) == [
        tensor("y", "FP32", [2, 3], pytest.approx(expected, abs=1e-6))
    ]
    [native] = server.output("b", ITEMS[:1].tolist())["y"]
    assert native == pytest.approx(dict(zip("cab", expected, strict=False)))


def test_v2_has_containers_as_json_text(v2):
    graph = [("ConcatFromSequence", ["xs"], ["y"], {"axis": 0}), ("SplitToSequence", ["y"], ["ys"])]
    inputs, outputs, infer = v2(onnx_model(graph, {"xs": SEQUENCE}, {"ys": SEQUENCE}).SerializeToString())
    assert (inputs, outputs) == ([tensor("xs", "BYTES", [-1])], [tensor("ys", "BYTES", [-1])])
    for given in (tensor("xs", "BYTES", [1], ["[[1], [2]]"]), tensor("xs", "FP32", [2, 1], [1, 2])):
        [output] = infer(given)
        assert (output["name"], json.loads(output["data"][0])) == ("ys", [[1], [2]])


def test_v2_calls_a_model_without_inputs(v2, server):
    inputs, outputs, infer = v2(constant().SerializeToString())
    assert (inputs, outputs) == ([], [tensor("y", "FP32", [2])])
    assert infer() == [tensor("y", "FP32", [2], [1, 2])]
    assert server.http.get("/api/v1/backends/b/examples").json()["examples"][0]["input"] == {}


def test_v2_shows_a_scalar_as_one(v2):
    inputs, _, infer = v2(scaled().SerializeToString())
    assert inputs[1] == tensor("by", "FP32", [])
    for shape in ([], [1]):
        assert infer(tensor("x", "FP32", [1, 2], [1, 2]), tensor("by", "FP32", shape, [3]))[0]["data"] == [
            3,
            6,
        ]
