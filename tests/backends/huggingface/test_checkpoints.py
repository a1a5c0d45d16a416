"""A Hugging Face folder is served with its own weights, all of them, or not at all."""

import hashlib
import importlib.util
import json

import numpy as np
import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from backends.errors import BundleError
from tests.backends.tiny_models import drop_weights, save, tiny, word_tokenizer

PAIR = {"query": "a b", "document": "c d e"}
ENGINE = """
import torch, transformers

class DecisionEngine:
    def __init__(self, path, max_length, device):
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(path).to(device)
        {}

    def predict(self, request):
        chance = self.model(torch.tensor([[0, 5, 2]])).logits.softmax(1)[0, 0].item()
        answers = {{name: {{"noul": chance}} for name in request["questions"]}}
        return {{"answers": answers, "usage": {{"input_tokens": 3}}}}
"""


@pytest.mark.parametrize(
    ("architecture", "config", "dropped"),
    [
        ("BertModel", {}, "encoder.layer.0.output.dense.weight"),
        ("LlamaModel", {}, "norm.weight"),
        ("BertForSequenceClassification", {"num_labels": 1}, "classifier.bias"),
        ("BertForSequenceClassification", {"num_labels": 1}, "bert.pooler.dense.weight"),
        ("BertForSequenceClassification", {}, "bert.pooler.dense.weight"),
        ("LlamaForCausalLM", {}, "lm_head.weight"),
    ],
)
def test_missing_weights_are_refused_by_name(load, tmp_path, architecture, config, dropped):
    path = save(tmp_path / "m", tiny(architecture, **config), word_tokenizer())
    drop_weights(path / "model.safetensors", dropped)
    with pytest.raises(BundleError, match=f"no weights for .*{dropped}"):
        load(path)


def test_an_embedder_may_lack_a_pooler_only_if_it_does_not_use_it(load, tmp_path):
    path = save(tmp_path / "m", tiny("BertModel"), word_tokenizer())
    expected = SentenceTransformer(str(path)).encode("a b")
    drop_weights(path / "model.safetensors", "pooler")
    np.testing.assert_allclose(load(path)("a b"), expected, atol=1e-4)

    pooled = modules.Transformer(
        str(path),
        modality_config={"text": {"method": "forward", "method_output_name": "pooler_output"}},
        module_output_name="sentence_embedding",
    )
    SentenceTransformer(modules=[pooled]).save(str(tmp_path / "pooled"), create_model_card=False)
    drop_weights(tmp_path / "pooled/model.safetensors", "pooler")
    with pytest.raises(BundleError, match=r"no weights for .*pooler\.dense\.weight"):
        load(tmp_path / "pooled")


def test_a_folders_own_loading_code_must_fill_in_what_the_checkpoint_lacks(load, tmp_path):
    def load_with(line):
        (path / "inference.py").write_text(code := ENGINE.format(line))
        return load(path, pinned={"inference_sha256": hashlib.sha256(code.encode()).hexdigest()})

    path = save(tmp_path / "m", tiny("BertForSequenceClassification"), word_tokenizer())
    drop_weights(path / "model.safetensors", "classifier")
    with pytest.raises(BundleError, match=r"no weights for classifier\.bias, classifier\.weight"):
        load_with("")
    model = load_with("for each in self.model.classifier.parameters(): torch.nn.init.zeros_(each)")
    assert (
        model({"state": "a", "questions": {"q": {"type": "noul", "instructions": "b"}}})["answers"]["q"][
            "noul"
        ]
        == 0.5
    )


def with_adapter(path, base, **settings):
    """Saves a model and a LoRA adapter in one folder, and gives the two together."""
    save(path, base, word_tokenizer())
    config = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(path)
    written = json.loads((path / "adapter_config.json").read_text())
    (path / "adapter_config.json").write_text(
        json.dumps(written | {"base_model_name_or_path": "absent/base"})
    )
    return adapted


@pytest.mark.parametrize("targets", [None, ["v_proj", "embed_tokens"]])
def test_an_adapter_is_applied_to_generation(load, tmp_path, targets):
    adapted = with_adapter(tmp_path / "m", tiny("LlamaForCausalLM", eos_token_id=4), target_modules=targets)
    settings = {"input_ids": torch.tensor([[5, 6]]), "max_new_tokens": 6, "do_sample": False}
    expected = adapted.generate(**settings)[0, 2:].tolist()
    with adapted.disable_adapter():
        assert adapted.generate(**settings)[0, 2:].tolist() != expected
    model = load(tmp_path / "m")
    assert model([5, 6], temperature=0, max_tokens=6, token_ids=True)["token_ids"] == expected


def test_an_adapter_is_applied_to_embeddings_and_rerank(load, tmp_path):
    embedder = with_adapter(tmp_path / "e", tiny("BertModel"))
    expected = embedder(**word_tokenizer()("a b", return_tensors="pt")).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(load(tmp_path / "e")("a b"), expected.detach(), atol=1e-4)
    reranker = with_adapter(tmp_path / "r", tiny("BertForSequenceClassification", num_labels=1))
    logit = reranker(**word_tokenizer()(*PAIR.values(), return_tensors="pt")).logits.item()
    assert load(tmp_path / "r", activation="none")(PAIR) == pytest.approx(logit, abs=1e-4)


def test_an_adapter_may_bring_the_head_that_its_base_lacks(load, tmp_path):
    adapted = with_adapter(
        tmp_path / "m", tiny("BertForSequenceClassification", num_labels=3), task_type="SEQ_CLS"
    )
    drop_weights(tmp_path / "m/model.safetensors", "classifier")
    best = adapted(**word_tokenizer()("a b", return_tensors="pt")).logits.softmax(1).max().item()
    assert load(tmp_path / "m")("a b")[0]["score"] == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: drop_weights(path / "adapter_model.safetensors", "q_proj"), "no weights for .*q_proj"),
        (lambda path: drop_weights(path / "model.safetensors", "q_proj"), "no weights for .*q_proj"),
        (lambda path: (path / "adapter_model.safetensors").unlink(), "add its adapter_model.safetensors"),
        (lambda path: (path / "adapter_config.json").unlink(), "add its adapter_config.json"),
    ],
)
def test_an_adapter_or_a_base_that_is_not_whole_is_refused(load, tmp_path, spoil, cause):
    with_adapter(tmp_path / "m", tiny("LlamaForCausalLM"))
    spoil(tmp_path / "m")
    with pytest.raises(BundleError, match=cause):
        load(tmp_path / "m")


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"alora_invocation_tokens": [6]}], ids=str)
def test_an_adapter_that_only_peft_can_run_is_refused(load, tmp_path, settings):
    with_adapter(tmp_path / "m", tiny("LlamaForCausalLM"), task_type="CAUSAL_LM", **settings)
    with pytest.raises(BundleError, match=f"adapter has {next(iter(settings))}"):
        load(tmp_path / "m")


@pytest.mark.parametrize("replaced", ["config", "base"])
def test_weights_of_another_shape_are_refused_by_name(load, tmp_path, replaced):
    with_adapter(tmp_path / "m", tiny("BertForSequenceClassification", num_labels=3), task_type="SEQ_CLS")
    other = tiny(
        "BertForSequenceClassification", num_labels=4, architectures=["BertForSequenceClassification"]
    )
    save(tmp_path / "m", other.config if replaced == "config" else other)
    with pytest.raises(BundleError, match=r"classifier\S*bias has shape \[3\].* calls for \[4\]"):
        load(tmp_path / "m")


def test_an_adapter_is_refused_where_peft_is_not_installed(load, tmp_path, monkeypatch):
    with_adapter(tmp_path / "m", tiny("LlamaForCausalLM"))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: name != "peft" and find_spec(name, *a))
    with pytest.raises(BundleError, match="pip install peft"):
        load(tmp_path / "m")


def test_an_adapter_without_its_base_is_refused(load, tmp_path):
    """Its base would come from whatever the machine has in its cache."""
    base = save(tmp_path / "base", tiny("BertModel"), word_tokenizer())
    model = SentenceTransformer(str(base))
    model.add_adapter(peft.LoraConfig(r=2))
    model.save(str(tmp_path / "m"), create_model_card=False)
    with pytest.raises(BundleError, match="an adapter without its base model"):
        load(tmp_path / "m")


def test_an_adapter_that_is_merged_in_already_can_be_left_out(load, tmp_path):
    merged = with_adapter(tmp_path / "m", tiny("BertModel")).merge_and_unload()
    merged.save_pretrained(tmp_path / "m")
    expected = merged(**word_tokenizer()("a b", return_tensors="pt")).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(load(tmp_path / "m", apply_adapter=False)("a b"), expected.detach(), atol=1e-4)
