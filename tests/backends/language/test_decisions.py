"""The three scorers, on tiny models with random weights."""

import hashlib

import numpy as np
import pytest
import torch
import transformers

from backends.errors import BundleError
from backends.language.decision.questions import Choice, Score
from tests.backends.language_models import SIZES, byte_tokenizer, causal, entailment_chances, letter_chances

DESK = {
    "type": "choice",
    "instructions": "Who?",
    "criteria": {"post": "Parcels", "sales": None, "it": {"a": 1}},
}
OPTIONS = ["post: Parcels", "sales", 'it: {"a": 1}']
KINDS = [DESK, {"type": "noul", "instructions": "Angry?"}, {"type": "score", "criteria": ["none", "some"]}]
FORTY = {f"q{number}": KINDS[number % 3] | {"instructions": f"Number {number}?"} for number in range(40)}

# A stand-in for a checkpoint that brings its own code, written from that interface's description.
ENGINE = """
import pathlib, torch, transformers
pathlib.Path(__file__).parent.with_name("it-ran").touch()

class DecisionEngine:
    def __init__(self, checkpoint, max_length, device):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
        self.model.vision_tower = torch.nn.Linear(8, 8)

    def predict(self, request):
        if len(request["questions"]) > 16 or request["state"] == "bad":
            raise ValueError("the engine refuses this")
        answers, count = {}, 0
        for name, question in request["questions"].items():
            ids = self.tokenizer(f"{request['state']}|{name}", return_tensors="pt").input_ids
            keys = question.get("criteria") or "ab"
            keys = list(keys) if question["type"] == "choice" else [str(n) for n in range(len(keys))]
            chances = self.model(ids).logits[0, -1, : len(keys)].softmax(0).tolist()
            answers[name] = {"noul": chances[0], "probabilities": dict(zip(keys, chances))}
            count += ids.numel()
        return {"answers": answers, "usage": {"input_tokens": count}}
"""


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def desk(model, state="broken"):
    output = model({"state": state, "questions": {"desk": DESK}})
    return [*output["answers"]["desk"]["probabilities"].values()], output["prompt_sha256"]


def assert_forty_equal_each_alone(model, state):
    together = model({"state": state, "questions": FORTY})["answers"]
    assert [each["type"] for each in together.values()] == [each["type"] for each in FORTY.values()]
    for name in ("q0", "q19", "q38"):
        alone = model({"state": state, "questions": {name: FORTY[name]}})["answers"][name]
        key = "noul" if "noul" in alone else "probabilities"
        assert together[name][key] == pytest.approx(alone[key], abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt_neo"])
def test_a_causal_model_reads_a_state_once_and_equals_plain_passes(load, tmp_path, family):
    own, tokenizer = causal(tmp_path / "m", family)
    model, state = load(tmp_path / "m", task="decision", orderings=1), "A long state. " * 25
    expected, text = letter_chances(own, tokenizer, state, "Who?", OPTIONS)
    assert desk(model, state) == (pytest.approx(expected, abs=1e-4), sha256(text))
    assert_forty_equal_each_alone(model, state)
    [outcome] = model.outcomes([{"state": state, "questions": FORTY}])
    assert outcome.usage["input_tokens"] < len(state) + 40 * 100


def test_orderings_are_averaged_and_then_calibrated(load, tmp_path):
    own, tokenizer = causal(tmp_path / "m")
    turns = [letter_chances(own, tokenizer, "broken", "Who?", OPTIONS[n:] + OPTIONS[:n])[0] for n in range(3)]
    mean = np.mean([np.roll(chances, n) for n, chances in enumerate(turns)], axis=0)
    expected = torch.tensor(np.log(mean) / 2).softmax(0).tolist()
    assert desk(load(tmp_path / "m", task="decision", orderings=5, calibration_temperature=2))[
        0
    ] == pytest.approx(expected, abs=1e-4)


def test_a_model_without_a_chat_template_continues_a_text(load, tmp_path):
    own, tokenizer = causal(tmp_path / "m", template=None)
    text = 'broken\n\nQuestion: Who?\nA. post: Parcels\nB. sales\nC. it: {"a": 1}\nAnswer: '
    logits = own(torch.tensor([tokenizer.encode(text)])).logits[0, -1, tokenizer.encode("ABC")]
    assert desk(load(tmp_path / "m", task="decision", orderings=1)) == (
        pytest.approx(logits.softmax(0).tolist(), abs=1e-4),
        sha256(text),
    )


def test_an_nli_model_compares_entailment(load, tmp_path):
    torch.manual_seed(0)
    labels = {"contradiction": 0, "entailment": 1}
    config = transformers.BertConfig(
        vocab_size=262, initializer_range=0.5, label2id=labels, id2label=dict(enumerate(labels)), **SIZES
    )
    own, tokenizer = transformers.BertForSequenceClassification(config).eval(), byte_tokenizer()
    own.save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    model = load(tmp_path / "m", task="decision")
    expected = entailment_chances(own, tokenizer, "broken", [f"Who? {option}." for option in OPTIONS])
    assert desk(model)[0] == pytest.approx(expected, abs=1e-4)
    noul = {"type": "noul", "criteria": {"true": "It is.", "false": "It is not."}}
    answer = model({"state": "broken", "questions": {"q": noul}})["answers"]["q"]["noul"]
    assert answer == pytest.approx(
        entailment_chances(own, tokenizer, "broken", ["It is.", "It is not."])[0], abs=1e-4
    )
    assert_forty_equal_each_alone(model, {"ticket": [1, "two"]})
    assert "this model holds 512" in model.refusal({"state": "x" * 600, "questions": FORTY})


@pytest.fixture
def engine(tmp_path):
    own = causal(tmp_path / "m")
    (tmp_path / "m/inference.py").write_text(ENGINE)
    return tmp_path / "m", *own


def test_a_checkpoints_own_engine(load, engine):
    path, own, tokenizer = engine
    model = load(path, pinned={"inference_sha256": sha256(ENGINE)}, drop_modules=["vision_tower"])
    expected = own(torch.tensor([tokenizer.encode("broken|desk")])).logits[0, -1, :3].softmax(0).tolist()
    assert desk(model) == (pytest.approx(expected, abs=1e-5), sha256("broken|desk"))
    assert_forty_equal_each_alone(model, "state")
    assert model.refusal({"state": "bad", "questions": FORTY}) == "the engine refuses this"
    tower = model.pipeline.runner.model.vision_tower
    assert [*tower.parameters()] == []
    with pytest.raises(BundleError, match="drop_modules"):
        tower(1)


def test_no_hash_is_given_for_a_prompt_that_does_not_add_up(load, engine):
    code = ENGINE.replace("ids.numel()", "ids.numel() + 1")
    (engine[0] / "inference.py").write_text(code)
    assert desk(load(engine[0], pinned={"inference_sha256": sha256(code)}))[1] is None


def test_inference_py_never_runs_unless_the_backend_pins_it(load, engine, tmp_path):
    with pytest.raises(BundleError, match="pins none"):
        load(engine[0], inference_sha256=sha256(ENGINE))
    (engine[0] / "inference.py").write_text(ENGINE + "# changed")
    with pytest.raises(BundleError, match="was not run"):
        load(engine[0], pinned={"inference_sha256": sha256(ENGINE)})
    assert not (tmp_path / "it-ran").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("model.layers.1", "changes the model's answer"), ("lm_hed", 'did you mean "lm_head"')],
)
def test_a_module_that_is_needed_or_unknown_cannot_be_dropped(load, tmp_path, name, cause):
    causal(tmp_path / "m")
    with pytest.raises(BundleError, match=cause):
        load(tmp_path / "m", task="decision", drop_modules=[name])


def test_bad_questions_are_named(load, tmp_path):
    causal(tmp_path / "m")
    model = load(tmp_path / "m", task="decision")
    cases = {
        "Invalid value 'box'": {"type": "box"},
        "criteria": {"type": "choice", "criteria": {}},
        "needs instructions": {"type": "noul"},
        "27 options": {"type": "score", "criteria": ["x"] * 27},
        "this model holds 1024": {"type": "noul", "instructions": "x" * 1024},
    }
    for cause, question in cases.items():
        refusal = model.refusal({"state": "", "questions": {"mine": question}})
        assert cause in refusal
        assert '"mine"' in refusal


def test_answers_follow_their_formulas():
    choice = Choice(criteria=dict.fromkeys("abc")).answer([0.2, 0.7, 0.1])
    assert (choice["choice"], choice["confidence"]) == ("b", pytest.approx(0.55))
    score = Score(criteria=["x", "y", "z"]).answer([0.1, 0.1, 0.8])
    assert (score["score"], score["confidence"]) == pytest.approx((1.7, 0.55))
    assert score["legend"] == {"0": "x", "1": "y", "2": "z"}
    assert (
        Choice(criteria={"a": None}).answer([1.0])["confidence"]
        == Score(criteria=["x"]).answer([1.0])["confidence"]
        == 1
    )
