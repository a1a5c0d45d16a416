"""Triton folders made on the spot, and requests of the Open Inference Protocol to a model in this process."""

import numpy as np

from backends.execution import factory
from backends.messages import Call, Item
from backends.tensors import binary
from tests import triton_models
from tests.bundles import onnx_model


def tensor(kind, name, data_type="FP32", dims=(2,), more=""):
    return triton_models.tensor(kind, name, data_type, ", ".join(map(str, dims)), more)


def graph(*parts):
    return onnx_model(*parts).SerializeToString()


DOUBLE = 'backend: "onnxruntime" max_batch_size: 2\n' + tensor("input", "x") + tensor("output", "y")
"""The config of `graph()`."""


def infer_all(model, requests, outputs=()):
    """Each request's arrays by name, or else its outcome."""
    calls = []
    for number, arrays in enumerate(requests):
        tensors, content = binary.pack(arrays, ())
        calls.append(Call(number, "test", Item(content, False, tensors), b"{}", outputs=tuple(outputs)))
    outcomes = sorted((each for part in model.pipeline.run(calls) for each in part), key=lambda each: each.id)
    return [
        each if each.error else binary.unpack(Item(each.output, False, each.tensors)) for each in outcomes
    ]


def infer(model, *outputs, **arrays):
    """The outputs in their order, as (name, dtype, values)."""
    [answer] = infer_all(model, [arrays], outputs)
    assert isinstance(answer, dict), answer.error
    return [(name, array.dtype.name, array.tolist()) for name, array in answer.items()]


def refusal(model, *outputs, **arrays):
    [outcome] = infer_all(model, [arrays], outputs)
    assert outcome.callers_fault
    return outcome.error


def described(model):
    return factory.describe(model.pipeline)


def floats(values):
    return np.array(values, np.float32)
