"""Embedding models with their own configuration, and how inputs are grouped."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from backends.errors import BundleError
from backends.language.embedding.planning import Costs, plan
from serving.client import hub
from tests.backends.language_models import SIZES, byte_tokenizer

TEXTS = ["a", "A text of middling length.", "long " * 300, "é😀"]


@pytest.fixture
def own(tmp_path):
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=262, **SIZES)).save_pretrained(
        tmp_path / "body"
    )
    byte_tokenizer().save_pretrained(tmp_path / "body")
    steps = [
        modules.Transformer(str(tmp_path / "body"), max_seq_length=40),
        modules.Pooling(32, "max", include_prompt=False),
        modules.Dense(32, 12),
        modules.Normalize(),
    ]
    model = SentenceTransformer(
        modules=steps, prompts={"query": "q: ", "usual": "u: "}, default_prompt_name="usual"
    )
    model.save(str(tmp_path / "m"), create_model_card=False)
    return model


def test_pooling_dense_prompts_and_length_are_the_models_own(load, own, tmp_path):
    model = load(tmp_path / "m")
    np.testing.assert_allclose(model.batch(TEXTS), own.encode(TEXTS), atol=1e-5)
    np.testing.assert_allclose(
        model.batch(TEXTS, input_type="query"), own.encode(TEXTS, prompt_name="query"), atol=1e-5
    )
    cut = own.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
    np.testing.assert_allclose(model.batch(TEXTS, dimensions=5), cut, atol=1e-5)
    usage = [tuple(each.usage.values()) for each in model.outcomes(TEXTS[::2])]
    assert usage == [(4, 0), (40, 1)]


def test_what_cannot_be_embedded_is_refused(load, own, tmp_path):
    model = load(tmp_path / "m")
    cases = [
        ("check_embedding_ctx_length=False", [10, 11], {}),
        ("1503 tokens and this model takes 40", TEXTS[2], {"truncate": False}),
        ("this model gives 12", "a", {"dimensions": 13}),
        ('did you mean "query"', "a", {"input_type": "qeury"}),
        ("takes text, not audio", "data:audio/wav;base64,AAAA", {}),
        ("takes text, not audio", b"RIFF\0\0\0\0WAVE", {}),
        ("takes text, not video", {"text": "a", "video": "data:video/mp4;base64,AAAA"}, {}),
        ('did you mean "text"', {"txt": "a"}, {}),
        ("is empty", {"text": None}, {}),
        ("not pictures", "data:image/png;base64,AAAA", {}),
        ("takes text", [], {}),
    ]
    for cause, item, parameters in cases:
        assert cause in model.refusal(item, **parameters)
    assert model({"text": "a"}) == model(b"a") == model("a")
    trusting = load(tmp_path / "m", token_ids=True)
    assert trusting(own.tokenizer.encode("hello")) == trusting("hello")


@pytest.mark.slow
def test_onnx_weights_follow_the_folders_configuration_or_are_refused(load, tmp_path):
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    for name, file in hub.download(repository)[1].items():
        if name != "model.safetensors":
            (tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, tmp_path / "m" / name)
    (tmp_path / "m/model.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model, texts = load(tmp_path / "m"), [*TEXTS, ""]
    assert model.impl == "onnx"
    np.testing.assert_allclose(model.batch(texts), SentenceTransformer(repository).encode(texts), atol=1e-4)
    listed = json.loads((tmp_path / "m/modules.json").read_text())
    (tmp_path / "m/modules.json").write_text(json.dumps([*listed, {"path": "3", "type": "models.Dense"}]))
    with pytest.raises(BundleError, match="has the module Dense"):
        load(tmp_path / "m")


@given(st.lists(st.integers(1, 300), min_size=1, max_size=7), st.integers(0, 400))
def test_a_plan_is_the_cheapest_way_to_cut_the_sorted_inputs(lengths, seconds_per_pass):
    def cost(passes):
        return sum(seconds_per_pass + len(each) * max(each) for each in passes)

    passes, ordered = plan(lengths, Costs(seconds_per_pass, 1)), sorted(lengths)
    assert sorted(itertools.chain(*passes)) == [*range(len(lengths))]
    cuts = (each for n in range(len(lengths)) for each in itertools.combinations(range(1, len(lengths)), n))
    best = min(cost([ordered[a:b] for a, b in itertools.pairwise([0, *each, len(lengths)])]) for each in cuts)
    assert cost([[lengths[position] for position in each] for each in passes]) == best


def test_an_embedding_model_is_refused_as_a_reranker(load, own, tmp_path):
    with pytest.raises(BundleError, match="would be random"):
        load(tmp_path / "m", task="rerank")
