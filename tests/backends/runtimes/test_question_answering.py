"""Question answering, against a plain search through the logits of the model's own `forward`."""

import json

import pytest
import torch
import transformers

from backends.errors import BundleError
from backends.messages import Call, Item
from tests.backends.task_models import bert, close, letters
from tests.backends.tiny_models import save, tiny, word_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return bert(tmp_path_factory.mktemp("answerer"), "BertForQuestionAnswering")


def by_forward(path, question, context, *, window=64, overlap=0, longest=15):
    """Every answer, best first, and the score of none. Each letter of the context must be one token."""
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    words, before = context.split(), len(question.split()) + 2
    room = window - before - 1
    scores, none = {}, 1
    for offset in range(0, len(words), room - overlap):
        part = words[offset : offset + room]
        with torch.no_grad():
            output = model(**tokenizer(question, " ".join(part), return_tensors="pt"))
        allowed = [0, *range(before, before + len(part))]
        starts, ends = (logits[0, allowed].softmax(0).tolist() for logits in output.to_tuple())
        none = min(none, starts[0] * ends[0])
        for first in range(len(part)):
            for last in range(first, min(first + longest, len(part))):
                span = 2 * (offset + first), 2 * (offset + last) + 1
                scores[span] = max(scores.get(span, 0), starts[first + 1] * ends[last + 1])
        if offset + room >= len(words):
            break
    ranked = sorted(scores.items(), key=lambda pair: -pair[1])
    return [{"answer": context[a:b], "score": score, "start": a, "end": b} for (a, b), score in ranked], none


def test_contexts_of_one_or_many_windows_in_one_batch(load, path):
    asked = [{"question": "a b", "context": letters(count, count)} for count in (1, 7, 12, 59, 60, 200, 2500)]
    expected = [by_forward(path, **item, overlap=29)[0] for item in asked]
    model = load(path)
    assert model.batch(asked) == [close(answers[0]) for answers in expected]
    assert model.batch(asked, top_k=3) == [close(answers[:3]) for answers in expected]
    assert expected[-1][0]["start"] > 2 * 64  # So it is from a later window.


def test_the_window_its_overlap_and_the_answers_length_are_the_requests(load, path):
    item = {"question": "a", "context": letters(90)}
    answers, none = by_forward(path, **item, window=24, overlap=5, longest=2)
    model, parameters = load(path), {"max_seq_len": 24, "doc_stride": 5, "max_answer_len": 2}
    assert model(item, top_k=10, **parameters) == close(answers[:10])
    [outcome] = model.outcomes([item], **parameters)
    assert outcome.usage == {"input_tokens": 5 * 24 + 19}
    item["context"] = "b c"
    answers, none = by_forward(path, **item)
    found = model(item, top_k=100, handle_impossible_answer=True)
    assert close({"answer": "", "score": none, "start": 0, "end": 0}) in found
    assert len(found) == len(answers) + 1


def test_an_answer_is_whole_words_of_the_context_as_it_was_sent(load, path):
    model, item = load(path), {"question": "a", "context": "  Byz\tCzy"}
    assert {each["answer"] for each in model(item, top_k=100)} == {"Byz", "Czy", "Byz\tCzy"}
    assert "yz\tC" in {each["answer"] for each in model(item, top_k=100, align_to_words=False)}


def test_a_long_context_holds_up_no_short_one(load, path):
    items = [{"question": "a", "context": letters(count)} for count in (3000, 5)]
    calls = [Call(n, "test", Item(json.dumps(item).encode(), True), b"{}") for n, item in enumerate(items)]
    stepper = load(path).stepper
    assert [(outcome.id, outcome.error) for outcome in stepper.step(calls, [])] == [(1, None)]
    assert stepper.is_busy


def test_bad_questions_are_refused(load, path):
    model = load(path, max_windows=3)

    def refusal(question="a", context="b", **parameters):
        return model.refusal({"question": question, "context": context}, **parameters)

    assert '{"question": ..., "context": ...}' in model.refusal("a b")
    assert "`context`" in model.refusal({"question": "a"})
    assert "the context is empty" in refusal(context="")
    assert "the context is empty" in refusal(context=" \n")
    assert "the question is empty" in refusal(question="")
    assert "leaves the context none" in refusal(question=letters(61))
    assert "options.max_windows of 3" in refusal(context=letters(121))
    assert model({"question": "a", "context": letters(120)})["answer"]
    assert "options.max_windows of 3" in refusal(context="b" * 1_000_000)
    assert "max_seq_len may be up to 64" in refusal(max_seq_len=65)
    assert "doc_stride must be below the 60" in refusal(context=letters(70), doc_stride=60)
    assert '"top_k" is not valid' in refusal(top_k=101)


def test_a_model_whose_questions_are_about_pages_is_refused(load, tmp_path):
    save(tmp_path / "pages", tiny("LayoutLMForQuestionAnswering"), word_tokenizer())
    with pytest.raises(BundleError, match="has no task"):
        load(tmp_path / "pages")
