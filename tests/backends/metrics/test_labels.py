import pytest

from backends.metrics.labels import Accuracy


def is_right(output, expected):
    metric = Accuracy()
    return metric.read_answer(output, expected, []) == metric.read_expected(expected)


@pytest.mark.parametrize("expected", [["0", "2"], [0, 2], [2.0, "0"]])
def test_a_multi_label_answer_matches_labels_that_are_written_as_numbers(expected):
    found = [{"label": "2", "score": 0.9}, {"label": "0", "score": 0.8}]
    assert is_right(found, expected)
    assert not is_right(found[:1], expected)


def test_a_list_of_numbers_from_a_model_must_match_in_order():
    assert is_right([0, 2], [0, 2])
    assert not is_right([2, 0], [0, 2])
