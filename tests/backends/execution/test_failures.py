"""Whatever a hook or a step raises or returns, its request fails alone."""

import asyncio
import io
import json
import sys

import numpy as np
import pytest

from backends.errors import InputError
from backends.execution.stepper import Stepper
from backends.messages import Outcome
from backends.plugins.runner import Step, StreamingRunner
from tests.backends.pipelines import Calling, as_received, calls_of, pipeline_of, run


class Unprintable(RuntimeError):
    def __str__(self):
        raise asyncio.CancelledError


class Stop(BaseException):
    pass


ERRORS = [
    (asyncio.CancelledError(), "CancelledError"),
    (GeneratorExit(), "GeneratorExit"),
    (Stop("now"), "Stop: now"),
    (SystemExit(3), "sys.exit(3)"),
    (BaseExceptionGroup("tasks", [Stop("now"), KeyError("k")]), "Stop: now; KeyError: 'k'"),
    (Unprintable(), "Unprintable, whose message cannot be shown"),
]
IDS = [type(error).__name__ for error, _ in ERRORS]


def failing(error, raised):
    """A hook that fails for the item "bad"."""

    def hook(item, context):
        if item == "bad" and raised:
            raise error
        return error if item == "bad" else item

    return hook


@pytest.mark.parametrize("raised", [True, False], ids=["raised", "returned"])
@pytest.mark.parametrize("place", ["preprocess", "prepare", "predict", "finish", "postprocess"])
@pytest.mark.parametrize(("error", "message"), ERRORS, ids=IDS)
def test_any_exception_from_any_hook_fails_one_request(error, message, place, raised):
    hook = failing(error, raised)
    runner = Calling(hook if place == "predict" else lambda item, _: item)
    if place in ("prepare", "finish"):
        setattr(runner, place, hook)
    pipeline = pipeline_of(runner, **({place: hook} if place.endswith("process") else {}))
    first, bad, last = run(pipeline, ["a", "bad", "b"])
    assert (first.output, last.output) == (b'"a"', b'"b"')
    assert message in bad.error
    assert not bad.callers_fault


def test_a_group_of_input_errors_is_the_callers_fault():
    error = ExceptionGroup("tasks", [InputError("too long")])
    [outcome] = run(pipeline_of(Calling(failing(error, raised=True))), ["bad"])
    assert (outcome.error, outcome.callers_fault) == ("too long", True)


def test_a_handler_that_closed_the_log_still_fails_alone(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sys.stderr.close()
    [outcome] = run(pipeline_of(Calling(failing(KeyError("k"), raised=True))), ["bad"])
    assert outcome.error == "KeyError: 'k'"


class Spelling(StreamingRunner):
    """Gives a word letter by letter. `spoil` gets the steps and the place of the word "bad" among them."""

    def __init__(self, spoil, after=0):
        self._spoil, self._after = spoil, after

    def prepare(self, item, context):
        return {"word": item, "said": 0}

    def step(self, items, contexts):
        steps = []
        for item in items:
            item["said"] += 1
            word, said = item["word"], item["said"]
            steps.append(Step(word[said - 1], said == len(word), word))
        for place, item in enumerate(items):
            if item["word"] == "bad" and item["said"] > self._after:
                return self._spoil(steps, place)
        return steps


def stream(runner, words, streamed=True):
    """Each word's pieces, joined, and its last outcome."""
    stepper, calls = Stepper(pipeline_of(runner)), calls_of(words, streamed=streamed)
    pieces, last = [""] * len(words), {}
    for _ in range(50):
        for outcome in as_received(stepper.step(calls, []), list[Outcome]):
            assert outcome.id not in last
            if outcome.partial:
                pieces[outcome.id] += json.loads(outcome.output)
            else:
                last[outcome.id] = outcome
        calls = []
    return pieces, [last[number] for number in range(len(words))]


def replacing(step):
    return lambda steps, place: [*steps[:place], step, *steps[place + 1 :]]


def raising(error):
    def spoil(steps, place):
        raise error

    return spoil


FAULTY_STEPS = [
    (replacing("a"), "a Step or an exception for each item, not str"),
    (replacing(None), "not NoneType"),
    (replacing(Step(done=np.ones(2))), "`done` must be true or false"),
    (lambda steps, _: steps[1:], "step returned 0 results for 1 items"),
    (lambda steps, _: [*steps, Step()], "step returned 2 results for 1 items"),
    (lambda steps, _: None, "step must return a list"),
    (lambda steps, _: steps[0], "step must return a list"),
    *((spoil(error), message) for error, message in ERRORS for spoil in (replacing, raising)),
]


@pytest.mark.parametrize(
    ("spoil", "message"), [(replacing(Step(piece=object())), "cannot be written as JSON"), *FAULTY_STEPS]
)
def test_a_faulty_step_fails_one_stream(spoil, message):
    pieces, (first, bad, last) = stream(Spelling(spoil), ["first", "bad", "last"])
    assert (pieces, first.output, last.output) == (["first", "", "last"], b'"first"', b'"last"')
    assert message in bad.error


@pytest.mark.parametrize(("spoil", "message"), FAULTY_STEPS)
def test_a_faulty_step_fails_one_item_of_a_whole_batch(spoil, message):
    good, bad = run(pipeline_of(Spelling(spoil)), ["good", "bad"])
    assert good.output == b'"good"'
    assert message in bad.error


def test_after_a_wrong_count_only_those_that_have_sent_nothing_start_again():
    runner = Spelling(lambda steps, _: steps[1:], after=1)
    assert stream(runner, ["good", "bad"], streamed=False)[1][0].output == b'"good"'
    pieces, (good, _) = stream(runner, ["good", "bad"])
    assert (pieces, good.error) == (["g", "b"], "step returned 1 results for 2 items")
