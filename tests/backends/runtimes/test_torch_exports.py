"""Exported programs load without the classes that made them, and say why when they cannot."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

from backends.errors import BundleError
from tests.backends.runtimes.test_torch import export, rewrite

OWN_CLASSES = """
    import collections, dataclasses, sys, torch

    @dataclasses.dataclass
    class Given:
        x: torch.Tensor

    @dataclasses.dataclass
    class Result:
        scores: torch.Tensor
        pair: tuple
        unused: torch.Tensor | None = None

    Pair = collections.namedtuple("Pair", "low high")
    torch.export.register_dataclass(Given, serialized_type_name="train.Given")
    torch.export.register_dataclass(Result, serialized_type_name="train.Result")
    torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="train.Pair")

    class Net(torch.nn.Module):
        def forward(self, given):
            return Result(given.x * 2, Pair(given.x.min(), given.x.max()))

    torch.export.save(torch.export.export(Net(), (Given(torch.ones(2)),)), sys.argv[1])
"""
OPERATOR = """
    import torch

    @torch.library.custom_op("own::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
"""
USES_OPERATOR = """
    import sys

    class Net(torch.nn.Module):
        def forward(self, x):
            return triple(x)

    torch.export.save(torch.export.export(Net(), (torch.ones(2),)), sys.argv[1])
"""


def run_elsewhere(script, file):
    subprocess.run([sys.executable, "-c", textwrap.dedent(script), file], check=True, timeout=300)


@pytest.mark.slow
def test_classes_of_the_models_own_module_are_not_needed(load, folder):
    path = folder({"notes": ""})
    run_elsewhere(OWN_CLASSES, path / "model.pt2")
    assert load(path)({"given": {"x": [1, 3]}}) == {"scores": [2, 6], "pair.low": 1, "pair.high": 3}


@pytest.mark.slow
def test_an_operator_of_the_models_own_comes_from_model_py(load, folder):
    bare, whole = folder({"notes": ""}), folder({"model.py": OPERATOR})
    run_elsewhere(OPERATOR + USES_OPERATOR, bare / "model.pt2")
    with pytest.raises(BundleError, match=r"calls own::triple.*model\.py"):
        load(bare)
    (bare / "model.pt2").rename(whole / "model.pt2")
    assert load(whole)([1, 2]) == {"output": [3, 6]}


def test_an_output_class_that_nothing_has_registered_keeps_its_names(load, folder):
    class Net(torch.nn.Module):
        def forward(self, x):
            return {"logits": x + 1}

    def as_a_model_output(name, content):
        if "/models/" not in name:
            return content
        program = json.loads(content)
        signature = program["graph_module"]["module_call_graph"][0]["signature"]
        signature["out_spec"] = signature["out_spec"].replace("builtins.dict", "modeling_own.OwnOutput")
        return json.dumps(program).encode()

    path = folder({"notes": ""})
    export(Net(), path / "model.pt2")
    rewrite(path / "model.pt2", as_a_model_output)
    assert load(path)([[1, 2, 3]]) == {"logits": [[2, 3, 4]]}


def test_a_load_error_gives_the_cause(load, folder):
    path = folder({"notes": ""})
    export(torch.nn.Linear(3, 2), path / "model.pt2")
    rewrite(path / "model.pt2", lambda name, content: content.replace(b"linear.default", b"linear.newer"))
    with pytest.raises(BundleError, match="newer") as refusal:
        load(path)
    assert "warnings above" not in str(refusal.value)


def test_weights_without_values_are_refused(load, folder):
    path = folder({"notes": ""})
    export(torch.nn.Linear(3, 2), path / "model.pt2")
    # As torch saves the parameters of a model that was built under FakeTensorMode.
    rewrite(path / "model.pt2", lambda name, content: b"" if name.endswith("/weight_1") else content)
    with pytest.raises(BundleError, match='no values for "bias"'):
        load(path)


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
IDS = torch.tensor([[1, 5, 6, 2], [1, 7, 8, 2]])
TOKENS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings", "inputs"),
    [
        ("BertForSequenceClassification", {"vocab_size": 16}, TOKENS),
        ("BertModel", {"vocab_size": 16}, TOKENS),
        ("LlamaForCausalLM", {"vocab_size": 16, "use_cache": False}, TOKENS),
        ("LlamaForCausalLM", {"vocab_size": 16, "use_cache": True}, TOKENS),
        (
            "ViTForImageClassification",
            {"image_size": 4, "patch_size": 2},
            {"pixel_values": torch.ones(2, 3, 4, 4)},
        ),
    ],
    ids=["classifier", "base", "causal", "cache", "vision"],
)
def test_an_exported_transformers_model_is_served(server, folder, name, architecture, settings, inputs):
    """By a real worker, which has not imported transformers."""
    import transformers
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    if settings.get("use_cache"):
        register_dynamic_cache_export_support()
    kind = getattr(transformers, architecture)
    model, path = kind(kind.config_class(**SIZES, **settings)).eval(), folder({"notes": ""})
    torch.export.save(torch.export.export(model, (), inputs), path / "model.pt2")
    server.client.start("b", server.add(path, name))
    answer = server.output("b", next(iter(inputs.values())).tolist())  # The mask follows from the ids.
    expected = {key: value for key, value in model(**inputs).items() if torch.is_tensor(value)}
    assert expected
    for key, value in expected.items():
        np.testing.assert_allclose(answer[key], value.detach(), atol=1e-5)
