"""TorchScript models in Triton folders."""

import io
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.backends.triton_folders.folders import described, floats, infer, infer_all, refusal, tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")

A, B = np.array([[5, 9]], np.int32), np.array([[1, 2]], np.int32)
SUM, DIFFERENCE = [[6, 11]], [[4, 7]]


class AddSub(torch.nn.Module):
    def forward(self, a, b):
        return a + b, a - b


class Pair(NamedTuple):
    plus: torch.Tensor
    minus: torch.Tensor


class FromDict(torch.nn.Module):
    def forward(self, values: dict[str, torch.Tensor]):
        return Pair(values["a"] + values["b"], values["a"] - values["b"])


class Shout(torch.nn.Module):
    def forward(self, texts: list[str], times: torch.Tensor | None):
        count = 1 if times is None else int(times[0])
        return [text + "!!!"[:count] for text in texts]


class Trace(torch.nn.Module):
    def forward(self, x):
        return x[:, 0, 0] + x[:, 1, 1]


def signature(inputs, outputs, data_type="INT32"):
    entries = [("input", name) for name in inputs] + [("output", name) for name in outputs]
    return "max_batch_size: 2 " + "".join(tensor(kind, name, data_type) for kind, name in entries)


@pytest.fixture
def script(load, folder):
    def build(module, text):
        saved = io.BytesIO()
        torch.jit.save(torch.jit.script(module), saved)
        return load(folder({"config.pbtxt": 'backend: "pytorch" ' + text, "1/model.pt": saved.getvalue()}))

    return build


def test_tensors_are_matched_by_index_and_keep_their_datatype(script):
    model = script(AddSub(), signature(["IN__1", "IN__0"], ["OUT__1", "OUT__0"]))
    assert described(model).protocol_hints.input_aliases == {"IN__0": "a", "IN__1": "b"}
    assert infer(model, IN__0=A, IN__1=B) == [("OUT__1", "int32", DIFFERENCE), ("OUT__0", "int32", SUM)]
    assert infer(model, "OUT__0", IN__0=A, IN__1=B) == [("OUT__0", "int32", SUM)]
    assert model({"IN__0": A.tolist(), "IN__1": B.tolist()}) == {"OUT__0": SUM, "OUT__1": DIFFERENCE}
    assert [spec["name"] for spec in described(model).outputs] == ["OUT__1", "OUT__0"]
    assert "this model takes INT32" in refusal(model, IN__0=floats(A), IN__1=B)
    assert "max_batch_size is 2" in refusal(model, IN__0=A.repeat(3, 0), IN__1=B.repeat(3, 0))
    assert '"IN__1" is missing' in refusal(model, IN__0=A)


def test_other_names_are_matched_in_order_and_requests_are_merged(script):
    model = script(AddSub(), signature(["b", "other__0"], ["sum", "difference"]))
    requests = [{"b": A, "other__0": B}, {"a": A, "b": B}, {"b": B, "other__0": B}]
    first, own, last = infer_all(model, requests, ["difference"])
    assert first["difference"].tolist() == own["difference"].tolist() == DIFFERENCE
    assert last["difference"].tolist() == [[0, 0]]
    assert described(model).batchable


def test_the_models_own_names_keep_their_answers(script):
    model = script(AddSub(), signature(["b", "a"], ["OUT__0", "OUT__1"]))
    own = [("output_0", "float32", SUM), ("output_1", "float32", DIFFERENCE)]
    assert infer(model, a=A, b=B) == [("OUT__0", "int32", SUM), ("OUT__1", "int32", DIFFERENCE), *own]
    assert infer(model, "output_1", a=A, b=B) == own[1:]
    assert infer(model, "OUT__1", a=A, b=B) == [("OUT__1", "int32", DIFFERENCE)]
    assert infer(model, "output_0", a=floats([1, 2, 3]), b=floats([1])) == [
        ("output_0", "float32", [2, 3, 4])
    ]
    assert model({"a": [0.5], "b": [1]}) == {"output_0": [1.5], "output_1": [-0.5]}


def test_a_sole_dict_takes_the_inputs_by_key(script):
    model = script(FromDict(), signature(["b", "a"], ["sum", "difference"], "FP32"))
    answer = infer(model, a=floats(A), b=floats(B))
    assert [(name, values) for name, _, values in answer] == [
        *(("sum", SUM), ("difference", DIFFERENCE)),
        *(("plus", SUM), ("minus", DIFFERENCE)),
    ]
    assert 'unknown input "c"' in refusal(model, a=floats(A), c=floats(B))


def test_text_and_an_optional_input(script):
    model = script(
        Shout(),
        "max_batch_size: 2 "
        + tensor("input", "IN__0", "STRING", [1])
        + tensor("input", "IN__1", "INT64", [1], "optional: true")
        + tensor("output", "OUT__0", "STRING", [1]),
    )
    texts = np.array([["é".encode()], [b"b"]], object)
    assert infer(model, IN__0=texts) == [("OUT__0", "object", [["é!".encode()], [b"b!"]])]
    assert model({"IN__0": [["a"]], "IN__1": [[2]]}) == {"OUT__0": [["a!!"]]}


def test_reshape_serves_what_the_model_fails_on_as_it_is(script):
    model = script(
        Trace(),
        "max_batch_size: 2 "
        + tensor("input", "x", dims=[4], more="reshape { shape: [2, 2] }")
        + tensor("output", "trace", dims=[1], more="reshape { shape: [] }"),
    )
    assert infer(model, x=floats([[1, 2, 3, 4]])) == [("trace", "float32", [[5]])]
    flat, square, wrong = model.outcomes([[[1, 2, 3, 4]], [[[1, 2], [3, 4]]], [[1, 2, 3]]])
    assert (flat.output, square.output) == (b'{"trace":[[5.0]]}', b'{"output":[5.0]}')
    assert wrong.callers_fault
    assert "this model takes [batch, 4]" in wrong.error


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "list each input and output"),
        (signature(["IN__0"], ["OUT__0"]), 'no input is passed as the argument "b"'),
        (signature(["IN__0", "IN__2"], ["OUT__0"]), "index 2, but forward takes only 2"),
        (signature(["a", "b"], ["OUT__2"]), "index 2, but forward returns only 2"),
        (signature(["a", "b"], ["OUT__0"], "STRING"), "List[str] for TYPE_STRING"),
    ],
)
def test_a_config_that_does_not_fit_is_left_out(script, text, cause):
    model = script(AddSub(), text)
    assert cause in described(model).facts["warnings"][0]
    assert infer(model, a=A, b=B) == [("output_0", "float32", SUM), ("output_1", "float32", DIFFERENCE)]
