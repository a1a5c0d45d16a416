"""Metrics and the scoreboard, against scikit-learn's figures."""

import random

import pytest
from sklearn import metrics as reference

from backends.plugins.catalog import Catalog
from serving.evaluation.answers import Answered
from serving.evaluation.report import judge
from serving.evaluation.scoreboard import Scoreboard, extremes_of
from settings.policy import Policy

METRICS = Catalog().metrics()
FAILS = object()


def answered(metric, number, expected, output):
    row = Answered(f"line {number}", str(number), metric.read_expected(expected))
    if output is FAILS:
        row.error = "it broke"
    else:
        row.answer = metric.read_answer(output, expected, ())
    return row


def report(name, expected, active, candidate, **policy):
    metric = METRICS[name]
    old, new = (
        [answered(metric, number, *pair) for number, pair in enumerate(zip(expected, outputs, strict=True))]
        for outputs in (active, candidate)
    )
    labels = [row.expected for row in new] if metric.uses_labels else []
    board = Scoreboard(metric, labels, None if metric.uses_labels else extremes_of(new))
    for pair in zip(old, new, strict=True):
        board.add(*pair)
    return judge(board, metric, Policy(**policy))


def guesses(rng, expected, accuracy):
    return [
        label if rng.random() < accuracy else rng.choice([x for x in "abc" if x != label])
        for label in expected
    ]


def test_accuracy_and_f1_are_scikit_learns():
    rng = random.Random(1)
    expected = rng.choices("abc", [10, 3, 1], k=400)
    active, candidate = guesses(rng, expected, 0.9), guesses(rng, expected, 0.7)
    accuracy, f1 = (report(name, expected, active, candidate) for name in ("accuracy", "f1"))
    assert accuracy.candidate == pytest.approx(reference.accuracy_score(expected, candidate))
    assert f1.active == pytest.approx(reference.f1_score(expected, active, average="macro"), abs=1e-6)
    recalls = reference.recall_score(expected, candidate, average=None)
    assert [row.candidate for row in sorted(f1.labels, key=lambda row: row.label)] == pytest.approx(
        recalls, abs=1e-4
    )
    went_wrong = [n for n, label in enumerate(expected) if active[n] == label != candidate[n]]
    assert accuracy.regressed == f1.regressed == len(went_wrong) > 50
    assert [row.row for row in accuracy.regressions] == [f"line {n}" for n in went_wrong[:50]]


def test_the_interval_holds_the_true_difference_19_times_in_20():
    rng, held = random.Random(2), 0
    for _ in range(200):
        expected = rng.choices("abc", k=150)
        low, high = report(
            "accuracy", expected, guesses(rng, expected, 0.85), guesses(rng, expected, 0.75)
        ).interval
        held += low <= -0.1 <= high
    assert 182 <= held <= 198


@pytest.mark.parametrize(("rows", "is_conclusive"), [(1, False), (100, False), (200, True)])
def test_equal_answers_on_a_small_set_prove_little(rows, is_conclusive):
    found = report("accuracy", *[["a"] * rows] * 3)
    assert (found.status, found.conclusive) == ("passed", is_conclusive)
    assert any("too small to tell" in warning for warning in found.warnings) != is_conclusive


@pytest.mark.parametrize(("wrong", "status"), [(2, "passed"), (3, "refused")])
def test_a_drop_of_exactly_the_limit_passes(wrong, status):
    assert (
        report("accuracy", ["a"] * 100, ["a"] * 100, [FAILS] * wrong + ["a"] * (100 - wrong)).status == status
    )


@pytest.mark.parametrize(("error", "status"), [(0.5, "passed"), (1.02, "passed"), (1.03, "refused")])
def test_the_limit_on_an_error_is_a_share_of_it(error, status):
    expected = [10.0 * n for n in range(50)]
    found = report("mae", expected, [[n + 1] for n in expected], [{"y": n - error} for n in expected])
    assert (found.status, found.active, found.candidate) == (status, 1, pytest.approx(error))


def test_min_score_is_a_ceiling_for_an_error():
    assert report("mae", [1, 2], [2, 3], [2, 3], min_score=1).status == "passed"
    assert "worse than min_score (0.9)" in report("mae", [1, 2], [2, 3], [2, 3], min_score=0.9).reason


def test_a_regressor_gains_nothing_by_failing_a_row():
    found = report("mae", [0, 2, 10], [0, 9, 10], [0, FAILS, 10])
    assert (found.status, found.candidate, found.failed) == ("refused", pytest.approx(8 / 3), 1)
    assert found.regressions[0].candidate == "failed: it broke"


def filled(*tokens):
    return [{"score": 0.4, "token": 7, "token_str": token, "sequence": f"It is {token}."} for token in tokens]


def test_word_errors_are_counted_in_the_answer_to_a_question():
    answers = [[{"answer": text, "score": 0.9, "start": 0, "end": 3}] for text in ("Ada King", "Ada")]
    found = report("wer", ["Ada King"], *answers)
    assert (found.active, found.candidate) == (0, 0.5)


def test_word_errors_ignore_case_and_punctuation():
    expected = ["The cat's on the mat.", "Good morning"]
    found = report(
        "wer",
        expected,
        [{"text": " the cat\u2019s, on the MAT"}, "good morning"],
        ["a cats on mat today", FAILS],
    )
    assert (found.active, found.candidate) == (0, pytest.approx(5 / 7))


@pytest.mark.parametrize(
    ("output", "labels", "expected"),
    [
        ([{"label": "cat", "score": 0.9}, {"label": "dog", "score": 0.1}], (), "cat"),
        ([{"label": "cat", "score": 0.9}], (), " cat "),
        ({"logits": [[0.1, 2.0, 0.3]]}, (), 1),
        ([0.1, 2.0], ("dog", "cat"), "cat"),
        ({"output_label": [1], "output_probability": [{"0": 0.2, "1": 0.8}]}, ("dog", "cat"), "cat"),
        ({"dog": 0.2, "cat": 0.8}, (), "cat"),
        (1.0, (), "1"),
        (True, (), "TRUE"),
        ("cafe\u0301", (), "caf\u00e9"),
        ({"text": " Paris", "finish_reason": "stop"}, (), "Paris"),
        ([{"label": "b", "score": 0.9}, {"label": "a", "score": 0.8}], (), ["a", "b"]),
        ({"answer": "Ada", "score": 0.9, "start": 0, "end": 3}, (), "Ada"),
        ([{"answer": name, "score": 0.4, "start": 0, "end": 3} for name in ("Ada", "Bob")], (), "Ada"),
        (filled(" blue", " red"), (), "blue"),
        ([filled("red", "blue"), filled("green")], (), ["red", "green"]),
        ({"b": [1.0, 2], "a": None}, (), {"a": None, "b": [1, 2]}),
    ],
)
def test_an_answer_is_found_however_it_is_wrapped(output, labels, expected):
    metric = METRICS["accuracy"]
    assert metric.read_answer(output, expected, labels) == metric.read_expected(expected)


def test_long_answers_that_differ_at_the_end_are_told_apart():
    assert report("accuracy", ["x" * 999], ["x" * 999], ["x" * 998 + "y"]).candidate == 0


def test_an_error_is_judged_on_the_scale_of_its_targets():
    assert report("mae", [1e-8, 2e-8], [1.1e-8, 2.1e-8], [1.5e-8, 2.5e-8]).status == "refused"
    assert report("mae", [1e6, 2e6], [1e6, 2e6], [1e6 + 0.125, 2e6]).status == "passed"
