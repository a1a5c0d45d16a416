"""The requests that are made up for a bundle without examples."""

from types import SimpleNamespace

import numpy as np
import pytest

from serving.examples import input_for
from tests import bundles


def made_up(inputs, **facts):
    specs = [
        {"name": name, "dtype": dtype, "shape": shape, "required": True} for name, dtype, shape in inputs
    ]
    return input_for(SimpleNamespace(task="classification", facts=facts, inputs=specs, outputs=[]), 1 << 20)


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        (["batch", 3, "height", "width"], (1, 3, 224, 224)),
        (["batch", "channels", "height", "width"], (1, 3, 224, 224)),
        (["batch", "height", "width", "channels"], (1, 224, 224, 3)),
        (["batch", "any", "any", 1], (1, 224, 224, 1)),
        (["batch", 1, 28, 28], (1, 1, 28, 28)),
        (["batch", 12, "length", 64], (1, 12, 1, 64)),
        (["batch", "length"], (1, 1)),
    ],
)
def test_only_a_pictures_free_axes_are_longer_than_one(shape, sizes):
    assert np.shape(made_up([("x", "float32", shape)])["x"]) == sizes


def test_a_table_gets_a_record_of_values_that_its_columns_take():
    types = {"age": "float64", "city": "string", "since": "string", "member": "bool"}
    columns = [(name, dtype, ["batch"]) for name, dtype in types.items()]
    record = made_up(columns, columns=4, categories={"city": ["Lima", "Oslo"]})
    assert record == {"age": 1, "city": "Lima", "since": "2000-01-01", "member": True}
    assert made_up([("input", "json", ["batch", 2])], columns=2, categories={"1": ["a"]}) == [1, "a"]
    assert made_up([("input", "string", ["batch"])], columns=1) == "I love this product!"


@pytest.mark.slow
def test_the_examples_say_whether_a_handler_may_change_the_input(server, folder):
    files = {"model.onnx": bundles.onnx_model().SerializeToString()}
    handler = {"handler.py": "def preprocess(item, context): return [[len(item), 0]]"}
    server.client.start("plain", server.add(folder(files), "plain"))
    server.client.start("handled", server.add(folder(files | handler), "handled"))
    assert "has_handler" not in server.client.examples("plain")
    assert server.client.examples("handled")["has_handler"] is True
