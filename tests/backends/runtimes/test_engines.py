"""Faster ways to run a model, which must give what torch gives."""

import numpy as np
import pytest
import torch
import transformers

from backends.errors import BundleError
from backends.language.embedding import engines
from tests.backends.language_models import SIZES, byte_tokenizer

TEXTS = ["a", "A text of middling length.", "long " * 60, "é😀", "more " * 20]


def encoder(folder, family="bert", kind=transformers.AutoModel, side="right", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=262, pad_token_id=0, initializer_range=0.2, hidden_dim=48, **SIZES, **changes
    )
    model, tokenizer = kind.from_config(config).eval(), byte_tokenizer(template=None)
    for name, values in model.named_parameters():  # They start as zeros and ones, which would hide a mix-up.
        if "bias" in name or "norm" in name.lower():
            values.data += 0.2 * torch.randn_like(values)
    tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side = side
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda text: model(**tokenizer(text, return_tensors="pt"))[0][0].detach()


def facts(model):
    return model.pipeline.runner.facts


@pytest.fixture
def timed(monkeypatch):
    """Sets the seconds that the trials report: torch's, then the onnx engine's."""

    def set_times(*seconds):
        times, trial = iter(seconds), engines._trial
        monkeypatch.setattr(engines, "_trial", lambda *given: (trial(*given)[0], next(times)))

    return set_times


@pytest.mark.parametrize("family", sorted(engines._FAMILIES))
def test_the_onnx_engine_gives_each_familys_own_scores(load, tmp_path, family):
    own = encoder(tmp_path / "m", family, transformers.AutoModelForSequenceClassification)
    model = load(tmp_path / "m", engine="onnx")
    model.tune()
    got = [
        [each["score"] for each in sorted(answer, key=lambda each: each["label"])]
        for answer in model.batch(TEXTS)
    ]
    np.testing.assert_allclose(got, [own(text).softmax(0) for text in TEXTS], atol=1e-5)
    assert facts(model)["engine"] == "onnx"


def test_auto_takes_the_faster_engine_and_padding_changes_no_vector(load, tmp_path, timed):
    own = encoder(tmp_path / "m")
    timed(2, 1, 1, 2)
    for engine, reason in (("onnx", "2.0 times as fast as torch"), ("torch", "2.00 times as long")):
        model = load(tmp_path / "m")
        assert (facts(model)["engine"], reason in facts(model)["engine_reason"]) == (engine, True)
        np.testing.assert_allclose(model.batch(TEXTS), [own(text).mean(0) for text in TEXTS], atol=1e-5)


def test_padding_on_the_left_is_left_out_too(load, tmp_path):
    encoder(tmp_path / "m", side="left")
    fused, plain = (load(tmp_path / "m", engine=each).pipeline.runner for each in ("onnx", "torch"))
    assert fused.tokenizer.padding_side == "left"
    np.testing.assert_allclose(fused.encode(TEXTS, None), plain.encode(TEXTS, None), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({"hidden_act": "relu"}, {}, "does not give this model's outputs"),
        ({"family": "mpnet"}, {}, "of these types"),
        ({"is_decoder": True}, {}, "as a decoder"),
        ({}, {"dtype": "bfloat16"}, "not float32"),
    ],
)
def test_what_the_onnx_engine_cannot_run_stays_on_torch_or_is_refused(
    load, tmp_path, changes, options, reason
):
    own = encoder(tmp_path / "m", **changes)
    model = load(tmp_path / "m", **options)
    assert (facts(model)["engine"], reason in facts(model)["engine_reason"]) == ("torch", True)
    np.testing.assert_allclose(model(TEXTS[1]), own(TEXTS[1]).mean(0), atol=0.1 if options else 1e-5)
    for asked in ({"engine": "onnx"}, {"precision": "int8"}):
        with pytest.raises(BundleError, match=reason):
            load(tmp_path / "m", **options, **asked)


def test_a_head_that_reads_the_inner_layers_keeps_them(load, tmp_path, monkeypatch, timed):
    def forward(self, **inputs):
        layers = self.bert(**inputs, output_hidden_states=True).hidden_states
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=self.classifier(layers[1][:, 0]))

    encoder(tmp_path / "m", kind=transformers.AutoModelForSequenceClassification)
    assert "own code" in facts(load(tmp_path / "m", trust_remote_code=True))["engine_reason"]
    monkeypatch.setattr(transformers.BertForSequenceClassification, "forward", forward)
    timed(2, 1)
    assert "does not give this model's outputs" in facts(load(tmp_path / "m"))["engine_reason"]


def test_a_reranker_scores_the_same_on_either_engine(load, tmp_path):
    encoder(tmp_path / "m", kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    pairs = [{"query": "Which?", "document": each} for each in TEXTS]
    fused, plain = (load(tmp_path / "m", engine=each).batch(pairs) for each in ("onnx", "torch"))
    np.testing.assert_allclose(fused, plain, atol=1e-5)


def test_auto_does_not_hold_the_weights_twice_under_a_memory_limit(load, tmp_path):
    encoder(tmp_path / "m")
    assert "memory_limit" in facts(load(tmp_path / "m", worker={"memory_limit": 1 << 40}))["engine_reason"]


def test_int8_reports_its_agreement_and_batch_mates_change_nothing(load, tmp_path):
    own = encoder(tmp_path / "m")
    model = load(tmp_path / "m", precision="int8")
    together = model.batch(TEXTS)
    np.testing.assert_allclose(together, [*map(model, TEXTS)], atol=1e-6)
    cosines = torch.cosine_similarity(
        torch.tensor(together), torch.stack([own(each).mean(0) for each in TEXTS])
    )
    assert 0.99 < cosines.mean() < 0.999999
    assert facts(model)["int8_cosine"] == pytest.approx(float(cosines.mean()), abs=0.003)
    with pytest.raises(BundleError, match="runs on the onnx engine"):
        load(tmp_path / "m", precision="int8", engine="torch")
