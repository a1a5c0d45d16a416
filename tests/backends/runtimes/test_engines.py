"""Faster ways to run a model, which must give what torch gives."""

import io
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from backends.engines.lanes import Lanes
from backends.errors import BundleError
from backends.execution.comparing import difference
from backends.language.embedding import bfloat16_session, fused_layers
from backends.runtimes.transformers import traced_classifier
from tests.backends.language_models import SIZES, byte_tokenizer, causal

pytestmark = pytest.mark.slow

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
        times, trial = iter(seconds), fused_layers._trial
        monkeypatch.setattr(fused_layers, "_trial", lambda *given: (trial(*given)[0], next(times)))

    return set_times


@pytest.mark.parametrize("family", sorted(fused_layers._FAMILIES))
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
    for asked in ({"engine": "onnx"}, {"precision": "int8"}, {"precision": "bfloat16"}):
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


needs_bfloat16 = pytest.mark.skipif(
    not bfloat16_session.is_supported(), reason="the processor lacks bfloat16"
)


@needs_bfloat16
def test_bfloat16_reports_its_agreement_and_widens_the_tolerance_of_examples(load, tmp_path):
    own = encoder(tmp_path / "m")
    model = load(tmp_path / "m", precision="bfloat16", worker={"threads": 2})
    texts = TEXTS * 4
    expected = torch.stack([own(text).mean(0) for text in texts])
    for vectors in (model.batch(texts), [*map(model, texts)]):
        assert 0.999 < torch.cosine_similarity(torch.tensor(vectors), expected).min() < 0.9999999
    assert (facts(model)["engine"], 0.999 < facts(model)["bfloat16_cosine"] < 1) == ("openvino", True)
    assert model.pipeline.context.rounding == 8 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_the_bfloat16_graph_is_the_models_own_but_for_rounding(load, tmp_path, monkeypatch, family):
    """In float32, which any processor has. The texts run in lanes, several at a time."""
    compile_for_cpu = bfloat16_session.compile_for_cpu
    monkeypatch.setattr(bfloat16_session, "is_supported", lambda: True)
    monkeypatch.setattr(
        bfloat16_session,
        "compile_for_cpu",
        lambda graph, threads, given: compile_for_cpu(
            graph, threads, given | {"INFERENCE_PRECISION_HINT": "f32"}
        ),
    )
    own = encoder(tmp_path / "m", family)
    model = load(tmp_path / "m", precision="bfloat16", engine="openvino", worker={"threads": 2})
    texts = [*TEXTS, *(f"{'word ' * (number % 5)}{number}" for number in range(25))]
    np.testing.assert_allclose(model.batch(texts), [own(text).mean(0) for text in texts], atol=1e-5)
    assert facts(model)["engine"] == "openvino"


def test_the_bfloat16_graph_sees_few_lengths():
    lengths = set()

    def infer(inputs):
        lengths.add(inputs[0].shape[1])
        return [inputs[0]]

    session = object.__new__(bfloat16_session.Bfloat16Session)
    session._own = SimpleNamespace(request=SimpleNamespace(infer=infer))
    for tokens in range(1, 513):
        [result] = session._infer(None, {"hidden": np.ones((tokens, 2)), "lengths": [tokens]})
        assert result.shape == (tokens, 2)
    assert lengths == {*range(16, 257, 16), *range(288, 513, 32)}


def test_bfloat16_is_refused_if_it_spoils_the_outputs_or_lacks_a_package(load, tmp_path, monkeypatch):
    encoder(tmp_path / "m")
    monkeypatch.setattr(bfloat16_session, "is_supported", lambda: True)
    spoilt = SimpleNamespace(run=lambda inputs: [np.ones_like(inputs["hidden"])])
    monkeypatch.setattr(bfloat16_session, "Bfloat16Session", lambda *_: spoilt)
    with pytest.raises(BundleError, match=r"a cosine of only .* Leave options\.precision out"):
        load(tmp_path / "m", precision="bfloat16")
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(BundleError, match=r"pip install 'modelbay\[cpu,openvino\]'"):
        load(tmp_path / "m", precision="bfloat16")


def test_a_processor_without_bfloat16_serves_in_float32_and_says_so(load, tmp_path, monkeypatch):
    monkeypatch.setattr(bfloat16_session, "is_supported", lambda: False)
    own = encoder(tmp_path / "m")
    model = load(tmp_path / "m", precision="bfloat16")
    np.testing.assert_allclose(model(TEXTS[1]), own(TEXTS[1]).mean(0), atol=1e-5)
    assert model.pipeline.context.rounding == 8 * torch.finfo(torch.bfloat16).eps
    assert facts(model)["engine"] == "onnx"
    assert "in float32, as this processor has no instructions for bfloat16" in facts(model)["engine_reason"]


def test_bfloat16_is_refused_on_other_engines_and_for_generation(load, tmp_path):
    encoder(tmp_path / "encoder")
    for engine in ("torch", "onnx"):
        with pytest.raises(BundleError, match="runs on the openvino engine"):
            load(tmp_path / "encoder", precision="bfloat16", engine=engine)
    causal(tmp_path / "causal")
    with pytest.raises(BundleError, match="is for text encoders"):
        load(tmp_path / "causal", precision="bfloat16")


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_batch_runs_side_by_side_and_each_text_gets_its_own_vector(load, tmp_path, monkeypatch, precision):
    encoder(tmp_path / "m")
    model = load(tmp_path / "m", engine="onnx", precision=precision, worker={"threads": 2})
    texts = [f"{'word ' * (number % 9)}{number}" for number in range(30)]
    alone = [*map(model, texts)]
    meeting, in_parallel = threading.Barrier(2, timeout=30), Lanes.in_parallel
    waited = []

    @contextmanager
    def meet_another_lane(self):
        with in_parallel(self):
            if threading.current_thread() not in waited:
                waited.append(threading.current_thread())
                meeting.wait()
            yield

    monkeypatch.setattr(Lanes, "in_parallel", meet_another_lane)
    np.testing.assert_allclose(model.batch(texts), alone, atol=1e-5)
    assert len(waited) == 2


def test_a_reranker_scores_the_same_side_by_side(load, tmp_path):
    encoder(tmp_path / "m", kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    model = load(tmp_path / "m", engine="onnx", worker={"threads": 3})
    pairs = [{"query": "Which?", "document": each} for each in TEXTS * 4]
    assert model.pipeline.runner.lanes.count == 3
    np.testing.assert_allclose(model.batch(pairs), [*map(model, pairs)], atol=1e-5)


PICTURE_FAMILIES = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "regnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 8},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "convnextv2": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
}


def picture_classifier(folder, family, **processing):
    """Gives some pictures, on which its scores differ."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, num_labels=3, initializer_range=0.2, **PICTURE_FAMILIES[family]
    )
    model = transformers.AutoModelForImageClassification.from_config(config).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.fill_(1)
    model(torch.rand(8, 3, 32, 32) * 2 - 1)  # Sets the batch norms' statistics.
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **processing).save_pretrained(folder)
    files = []
    for pixels in np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    return files


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each == "resnet" else pytest.mark.slow)
        for each in traced_classifier._FAMILIES
    ],
)
def test_an_image_classifier_answers_the_same_on_either_engine(load, tmp_path, family):
    pictures = picture_classifier(tmp_path / "m", family)
    traced, plain = (load(tmp_path / "m", engine=each, worker={"threads": 2}) for each in ("onnx", "torch"))
    assert (facts(traced)["engine"], facts(plain)["engine"]) == ("onnx", "torch")
    expected = plain.batch(pictures)
    assert difference(expected[0], expected[1], 1e-3)
    assert difference(traced.batch(pictures), expected, 1e-3) is None


def test_pictures_that_are_not_scaled_to_one_size_stay_on_torch(load, tmp_path):
    picture_classifier(tmp_path / "m", "resnet", do_resize=False)
    assert facts(load(tmp_path / "m"))["engine_reason"] == "its pictures do not all have one size"


def test_an_image_classifier_whose_trace_fails_stays_on_torch(load, tmp_path, monkeypatch):
    pictures = picture_classifier(tmp_path / "m", "resnet")
    monkeypatch.setattr(traced_classifier._Logits, "forward", lambda self, pixels: -self.model(pixels).logits)
    model = load(tmp_path / "m")
    assert "does not give this model's outputs" in facts(model)["engine_reason"]
    assert model.batch(pictures) == load(tmp_path / "m", engine="torch").batch(pictures)
