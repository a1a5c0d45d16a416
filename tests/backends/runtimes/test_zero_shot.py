"""Zero-shot classification, against transformers' pipeline."""

import json

import pytest
import transformers

from backends.messages import Call, Item
from tests.backends.task_models import close, letters, nli

pytestmark = pytest.mark.slow

LABELS = ["a", "b c d", "e", letters(20)]
TEXTS = [letters(count, count) for count in (1, 3, 4, 30)]


def by_pipeline(path, texts, **parameters):
    own = transformers.pipeline("zero-shot-classification", path)
    own.tokenizer.model_max_length = 64
    results = [own(text, **parameters) for text in texts]
    return [
        close([{"label": a, "score": b} for a, b in zip(result["labels"], result["scores"], strict=True)])
        for result in results
    ]


@pytest.mark.parametrize(
    "parameters",
    [
        {"candidate_labels": LABELS},
        {"candidate_labels": "a, b c", "hypothesis_template": "f {} g"},
        {"candidate_labels": LABELS, "multi_label": True},
        {"candidate_labels": ["a"]},
    ],
)
@pytest.mark.parametrize(
    ("architecture", "labels", "task"),
    [
        ("BertForSequenceClassification", {0: "ENTAILMENT", 1: "not_entailment"}, None),
        ("BartForSequenceClassification", {0: "contradiction", 1: "neutral", 2: "entailment"}, None),
        ("BertForSequenceClassification", {0: "contradiction", 1: "entailment"}, "zero-shot-classification"),
    ],
)
def test_scores_equal_the_pipelines(load, tmp_path, architecture, labels, task, parameters):
    path = nli(tmp_path / "nli", architecture, labels)
    assert load(path, task=task).batch(TEXTS, **parameters) == by_pipeline(path, TEXTS, **parameters)


def test_the_classifier_keeps_its_task_and_answers_beside_requests_with_labels(load, tmp_path):
    model = load(path := nli(tmp_path / "nli"))
    given = [{}, {"candidate_labels": LABELS, "top_k": 2}, {"top_k": 1}]
    calls = [Call(n, "test", Item(b"a b", False), json.dumps(each).encode()) for n, each in enumerate(given)]
    [outcomes] = model.pipeline.run(calls)
    own = close(transformers.pipeline("text-classification", path)("a b", top_k=None))
    [ranked] = by_pipeline(path, ["a b"], candidate_labels=LABELS)
    assert [json.loads(outcome.output) for outcome in outcomes] == [own, ranked[:2], own[:1]]
    assert model.pipeline.runner.task == "text-classification"


def test_a_special_token_is_plain_text_only_beside_labels(load, tmp_path):
    model = load(nli(tmp_path / "nli"))
    before = model("a [SEP] b")
    assert model("a [SEP] b", candidate_labels=LABELS) == close(model("a [ SEP ] b", candidate_labels=LABELS))
    assert model("a [SEP] b") == before != model("a [ SEP ] b")


def test_a_backend_for_decisions_still_decides(load, tmp_path):
    model = load(nli(tmp_path / "nli"), task="zero-shot-classification")
    question = {"state": "a b", "questions": {"q": {"type": "noul", "instructions": "c"}}}
    assert model.pipeline.runner.task == "decision"
    assert 0 < model(question)["answers"]["q"]["noul"] < 1
    assert "a decision takes none" in model.refusal(question, candidate_labels=["a"])


def test_a_handler_keeps_its_own_use_of_candidate_labels(load, tmp_path):
    expected = load(path := nli(tmp_path / "nli"))({"text": "a", "text_pair": "b"})
    hook = "return {'text': item, 'text_pair': context.parameters['candidate_labels'][0]}"
    (path / "handler.py").write_text(f"def preprocess(item, context): {hook}")
    assert load(path)("a", candidate_labels=["b"]) == close(expected)


def test_a_long_text_is_cut_only_on_request(load, tmp_path):
    model, text = load(path := nli(tmp_path / "nli")), letters(5000)
    assert "this model takes 64" in model.refusal(text, candidate_labels=LABELS)
    assert model.outcomes([text], candidate_labels=LABELS, truncate=True)[0].usage["truncated_inputs"] == 1
    assert model.batch([text], candidate_labels=LABELS, truncate=True) == by_pipeline(
        path, [text], candidate_labels=LABELS
    )


def test_bad_labels_are_refused(load, tmp_path):
    model = load(nli(tmp_path / "nli"), max_labels=2)
    for parameters, cause in [
        ({"multi_label": True}, "give the labels"),
        ({"candidate_labels": []}, "give the labels"),
        ({"candidate_labels": [1]}, '"candidate_labels" is not valid'),
        ({"candidate_labels": ["a", "a"]}, "twice"),
        ({"candidate_labels": ["a", "b", "c"]}, "options.max_labels is 2"),
        ({"candidate_labels": [letters(60)], "truncate": True}, "leaves the text none"),
        ({"candidate_labels": ["a" * 2000]}, "2,000 characters"),
        ({"candidate_labels": ["a"], "hypothesis_template": "{:>999999999}"}, "needs one {}"),
    ]:
        assert cause in model.refusal("a", **parameters)
    other = load(nli(tmp_path / "other", labels={0: "good", 1: "bad"}))
    assert 'unknown parameter "candidate_labels"' in other.refusal("a", candidate_labels=["a"])
