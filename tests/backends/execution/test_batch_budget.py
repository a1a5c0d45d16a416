"""A batch does not hold many large decoded inputs at once."""

import json
import weakref

import numpy as np
import pytest
from PIL import Image

from backends.execution.stepper import Stepper
from backends.language.embedding.planning import Planned
from backends.plugins.runner import Step, StreamingRunner
from tests.backends.pipelines import Calling, calls_of, pipeline_of, run


def picture():
    """100 MB, of which no page is touched."""
    return Image.new("RGB", (5000, 5000), None)


def sound():
    return np.empty(25_000_000, np.float32)


class Counting:
    """A `preprocess` that notes how many of its large values exist at once."""

    def __init__(self, make, hold=lambda value, context: value):
        self._make, self._hold, self._made, self.peak = make, hold, [], 0

    def __call__(self, item, context):
        value = self._make()
        self._made.append(weakref.ref(value))
        self.peak = max(self.peak, sum(each() is not None for each in self._made))
        context.parameters["number"] = item
        return self._hold(value, context)


@pytest.mark.parametrize("make", [picture, sound])
@pytest.mark.parametrize(
    "hold",
    [
        lambda value, _: value,
        lambda value, _: {"feed": [value]},
        lambda value, _: Planned(value, 1),
        lambda value, context: context.passby.update(original=value),
    ],
    ids=["item", "nested", "planned", "passby"],
)
def test_large_inputs_are_run_before_more_are_decoded(make, hold):
    preprocess = Counting(make, hold)
    pipeline = pipeline_of(Calling(lambda _, context: context.parameters["number"]), preprocess=preprocess)
    outcomes = run(pipeline, range(10))
    assert [json.loads(each.output) for each in outcomes] == [*range(10)]
    assert (preprocess.peak, outcomes[0].batch_size) == (3, 3)


def test_inputs_that_were_scaled_down_share_one_batch():
    pipeline = pipeline_of(
        Calling(lambda *_: 0), preprocess=Counting(sound, lambda value, _: value[:9].copy())
    )
    assert [each.batch_size for each in run(pipeline, range(10))] == [10] * 10


def test_a_failure_among_large_inputs_stays_alone():
    preprocess = Counting(sound)
    pipeline = pipeline_of(
        Calling(lambda _, context: 1 / (context.parameters["number"] - 4)), preprocess=preprocess
    )
    assert [each.error is None for each in run(pipeline, range(10))] == [n != 4 for n in range(10)]
    assert preprocess.peak == 3


def test_large_inputs_wait_to_join_a_streaming_runner():
    class Slow(StreamingRunner):
        def step(self, items, contexts):
            for context in contexts:
                context.passby["steps"] = context.passby.get("steps", 0) + 1
            return [
                Step(done=each.passby["steps"] == 2, output=each.parameters["number"]) for each in contexts
            ]

    preprocess = Counting(picture)
    stepper = Stepper(pipeline_of(Slow(), preprocess=preprocess))
    outcomes = stepper.step(calls_of(range(10)), [])
    for _ in range(20):
        outcomes += stepper.step([], [])
    assert ([json.loads(each.output) for each in outcomes], preprocess.peak) == ([*range(10)], 3)
