"""The openvino engine on tiny models, against their own code and against the torch engine."""

import json
import subprocess
import sys
from types import SimpleNamespace

import peft
import pytest
import torch

from backends.errors import BundleError
from backends.language.generation import engines
from backends.language.generation.llama_like import unsupported_reason
from backends.language.generation.openvino_engine import graph
from backends.language.generation.torch_engine import llama
from backends.plugins.base import Bundle
from backends.plugins.options import checked_options
from backends.runtimes.transformers.plugin import Transformers
from tests.backends.language.steps import call, run
from tests.backends.language_models import causal, greedy, llama_like, own_logprobs, prompt_logprobs
from tests.backends.tiny_models import save, tiny, word_tokenizer

pytestmark = pytest.mark.slow

PROMPTS = ["a", "Once upon a time", "long " * 70, "é😀"]
IDS = list(range(10, 80))
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
MODELS = {
    "llama": ("llama", {}),
    "llama in bfloat16, tied": ("llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
    "llama in float16, with biases": (
        "llama",
        {"dtype": torch.float16, "attention_bias": True, "mlp_bias": True},
    ),
    "llama without shared heads": ("llama", {"num_key_value_heads": 4}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "heads of an odd size": ("llama", {"head_dim": 8}),
}


def facts(model):
    return model.pipeline.runner.facts


@pytest.mark.parametrize(("family", "config"), MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(("engine", "decoder"), [("openvino", "OpenVinoDecoder"), ("torch", "LlamaDecoder")])
def test_requests_that_join_at_any_step_equal_generate(load, tmp_path, family, config, engine, decoder):
    own, tokenizer = llama_like(tmp_path / "m", family, **config)
    model = load(tmp_path / "m", engine=engine)
    assert (facts(model)["engine"], type(model.pipeline.runner._decoder).__name__) == (engine, decoder)
    assert prompt_logprobs(model, IDS) == pytest.approx(own_logprobs(own, IDS), abs=1e-4)
    results = run(
        model, {2 * n: [call(n, text, temperature=0, max_tokens=40)] for n, text in enumerate(PROMPTS)}
    )
    for number, text in enumerate(PROMPTS):
        streamed, output, _ = results[number]
        assert streamed == output["text"] == greedy(own, tokenizer, [*tokenizer.encode(text)], 40)


def test_every_parameter_and_the_models_own_rules_give_what_they_give_on_torch(load, tmp_path):
    llama_like(path := tmp_path / "m")
    rules = {"do_sample": True, "min_p": 0.05, "no_repeat_ngram_size": 2, "suppress_tokens": [0]}
    (path / "generation_config.json").write_text(json.dumps(rules))
    cases = [
        {"seed": 3, "top_p": 0.8, "top_k": 40, "temperature": 0.7},
        {"seed": 4, "frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 1.3},
        {"temperature": 0, "logit_bias": {"70": 100}, "stop": ["zz"]},
    ]
    answers = [
        [model("Hello", max_tokens=20, token_ids=True, **case) for case in cases]
        for model in (load(path, engine="openvino"), load(path))
    ]
    assert answers[0] == answers[1]


def test_int8_reports_its_agreement_and_batch_mates_change_nothing(load, tmp_path):
    own, _ = llama_like(tmp_path / "m")
    model = load(tmp_path / "m", precision="int8")
    assert (facts(model)["engine"], 0.8 < facts(model)["int8_agreement"] <= 1) == ("openvino", True)
    rounded, exact = prompt_logprobs(model, IDS), own_logprobs(own, IDS)
    assert rounded == pytest.approx(exact, abs=0.2)
    assert rounded != pytest.approx(exact, abs=1e-3)
    settings = {"temperature": 0, "max_tokens": 6}
    assert model.batch(PROMPTS, **settings) == [model(prompt, **settings) for prompt in PROMPTS]


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_graph_that_does_not_give_the_models_logits_is_refused(load, tmp_path, monkeypatch, precision):
    llama_like(tmp_path / "m")
    monkeypatch.setattr(graph._Writer, "_feed_forward", lambda self, hidden, mlp: hidden)
    with pytest.raises(BundleError, match="does not give this model's logits"):
        load(tmp_path / "m", engine="openvino", precision=precision)


def test_torch_keeps_to_the_models_own_code_if_the_shorter_pass_differs(load, tmp_path, monkeypatch):
    own, _ = llama_like(tmp_path / "m")
    monkeypatch.setattr(llama, "silu", torch.relu)
    assert prompt_logprobs(load(tmp_path / "m"), IDS) == pytest.approx(own_logprobs(own, IDS), abs=1e-4)


def test_weights_are_not_rounded_to_the_type_that_the_config_claims(load, tmp_path):
    own, _ = llama_like(tmp_path / "m")
    config = tmp_path / "m/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    model = load(tmp_path / "m", engine="openvino")
    assert prompt_logprobs(model, IDS) == pytest.approx(own_logprobs(own, IDS), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "config", "options", "cause"),
    [
        ("gpt2", {}, {}, "this one is gpt2"),
        ("llama", {"hidden_act": "gelu"}, {}, "no gelu activation"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "no dynamic position"),
        ("mistral", {}, {}, "max_length is at most 5"),
        ("llama", {}, {"dtype": "bfloat16"}, "options.dtype"),
        ("llama", {}, {"int8": True}, "options.int8 is for the torch engine"),
    ],
)
def test_what_it_cannot_run_is_refused_and_never_suggested(load, tmp_path, family, config, options, cause):
    causal(tmp_path / "m", family, **config)
    with pytest.raises(BundleError, match=f"{cause}.*engine: torch"):
        load(tmp_path / "m", engine="openvino", **options)
    assert facts(load(tmp_path / "m", **options))["engine_reason"] == "the default"


def test_a_models_own_configuration_class_is_not_looked_into():
    own_class = SimpleNamespace(model_type="llama")
    assert "trust_remote_code" in unsupported_reason(own_class, 10, {"trust_remote_code": True})


@pytest.mark.parametrize(
    "options", [{"engine": "openvino"}, {"precision": "int8"}, {"precision": "bfloat16"}]
)
def test_device_auto_is_told_that_the_model_does_not_use_torch(tmp_path, options):
    llama_like(tmp_path)
    runtime = Transformers()
    bundle = Bundle(path=tmp_path, files=["config.json"], options=checked_options(runtime, options))
    assert runtime.libraries(bundle) == ("openvino",)


def test_a_token_that_the_model_lacks_is_the_callers_fault(load, tmp_path):
    _, tokenizer = llama_like(tmp_path / "m")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "m")
    assert "outside this model's vocabulary" in load(tmp_path / "m", engine="openvino").refusal("a<new>")


def test_an_adapter_is_not_silently_left_out(load, tmp_path):
    own, _ = llama_like(tmp_path / "m")
    peft.get_peft_model(own, peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained(tmp_path / "m")
    with pytest.raises(BundleError, match="applies no adapter"):
        load(tmp_path / "m", engine="openvino")


def test_options_that_do_not_go_together_are_refused(load, tmp_path):
    llama_like(tmp_path / "m")
    with pytest.raises(BundleError, match="runs on the openvino engine"):
        load(tmp_path / "m", engine="torch", precision="int8")
    with pytest.raises(BundleError, match=r"set `engine: torch` and leave options\.precision out"):
        load(tmp_path / "m", precision="int8", dtype="float16")
    with pytest.raises(BundleError, match="is for text encoders"):
        load(tmp_path / "m", engine="onnx")
    with pytest.raises(BundleError, match="is for text generation"):
        load(save(tmp_path / "bert", tiny("BertModel"), word_tokenizer()), engine="openvino")


def test_torch_stays_the_default_and_says_when_the_other_would_suit(load, tmp_path, monkeypatch):
    llama_like(tmp_path / "m")
    reported = facts(load(tmp_path / "m"))
    assert (reported["engine"], "`engine: openvino` suits" in reported["engine_reason"]) == ("torch", True)
    monkeypatch.setattr(engines, "_is_openvino_installed", lambda: False)
    assert "modelbay[openvino]" in facts(load(tmp_path / "m"))["engine_reason"]
    with pytest.raises(BundleError, match=r"modelbay\[openvino\]"):
        load(tmp_path / "m", engine="openvino")


@pytest.mark.slow
def test_importing_the_engine_does_not_import_openvinos_telemetry(tmp_path):
    """A stand-in takes the package's place, so that nothing is sent even if this fails."""
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")

    def imported(module):
        return subprocess.run([sys.executable, "-c", f"import {module}"], cwd=tmp_path, capture_output=True)

    assert b"telemetry was imported" in imported("openvino").stderr
    assert imported(graph.__name__).returncode == 0
