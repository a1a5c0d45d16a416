import numpy as np
import pytest

from backends.messages import Outcome
from backends.tensors import binary
from serving.rollout.agreement import outcomes_agree


def outcome(values):
    tensors, output = binary.pack({"predict": np.array(values)}, ())
    return Outcome(0, bytes(output), tensors=tensors)


@pytest.mark.parametrize(
    ("old", "new", "agrees"),
    [
        ([0, 2, 1], [0, 2, 1], True),
        ([0, 2, 1], [1, 2, 1], False),
        ([[0.1, 0.9]], [[0.2, 0.8]], True),
        ([[0.1, 0.9]], [[0.8, 0.2]], False),
    ],
)
def test_a_tensor_called_predict_is_compared_by_class_whether_it_holds_classes_or_scores(old, new, agrees):
    assert outcomes_agree(outcome(old), outcome(new), "classification") is agrees
