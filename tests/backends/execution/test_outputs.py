"""What a handler may put in its output and its usage, and what the caller then gets."""

import dataclasses
import datetime
import json
import subprocess
import sys
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

from backends.errors import BundleError
from backends.execution import factory
from backends.messages import Description, Item
from backends.plugins.runner import TensorSpec
from backends.tensors import binary
from tests.backends.pipelines import Calling, as_received, pipeline_of, run


def outcome_of(output, **more):
    [outcome] = run(pipeline_of(Calling(lambda *_: output)), [0], **more)
    return outcome


@dataclasses.dataclass
class Found:
    score: object


TABLE = pd.DataFrame({"n": [1, 2], "name": ["a", None], "day": pd.to_datetime(["2024-03-01", None])})
RECORDS = [{"n": 1, "name": "a", "day": "2024-03-01T00:00:00"}, {"n": 2, "name": None, "day": None}]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ([pd.NaT, pd.NA, np.datetime64("NaT", "ns"), np.timedelta64("NaT", "s"), np.ma.masked], [None] * 5),
        ([Decimal("19.90"), Decimal("1E+3"), Fraction(1, 4), np.longdouble(2)], [19.9, 1000, 0.25, 2]),
        (TABLE, RECORDS),
        (TABLE[::-1], RECORDS[::-1]),
        (TABLE.set_index("n"), RECORDS),
        (TABLE.set_index("n", drop=False), RECORDS),
        (TABLE[:0], []),
        (TABLE.iloc[0], RECORDS[0]),
        (TABLE["day"].to_dict(), {"0": "2024-03-01T00:00:00", "1": None}),
        (TABLE.groupby("name").agg({"n": ["min", "max"]}), [{"name": "a", "n.min": 1, "n.max": 1}]),
        (pd.DataFrame({"detach": np.float32([0.1]), 7: [2**60 + 1]}), [{"detach": 0.1, "7": 2**60 + 1}]),
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pd.Series([0.5, 0.25], index=["cat", "dog"]), {"cat": 0.5, "dog": 0.25}),
        (pd.Series([1, 2], index=["a", "a"]), [{"index": "a", "value": 1}, {"index": "a", "value": 2}]),
        (pd.Series([5], index=pd.to_datetime(["2024-03-01"])), {"2024-03-01T00:00:00": 5}),
        (
            [pd.Index(["a"]), pd.Categorical(["a", None]), pd.array([True, None])],
            [["a"], ["a", None], [True, None]],
        ),
        (pd.MultiIndex.from_tuples([("a", 1)]), [["a", 1]]),
        (pd.Timestamp("2024-03-01 12:00", tz="UTC"), "2024-03-01T12:00:00+00:00"),
        ([pd.Period("2024-03"), pd.Interval(0, 1)], ["2024-03", "(0, 1]"]),
        ([pd.Timedelta("90s"), datetime.timedelta(seconds=1.5)], [90, 1.5]),
        (np.array(["2024-03-01", "NaT"], "datetime64[ns]"), ["2024-03-01T00:00:00", None]),
        (np.array([["2024-03-01", "NaT"]], "datetime64[D]"), [["2024-03-01T00:00:00", None]]),
        (np.array([6], "datetime64[10s]"), ["1970-01-01T00:01:00"]),
        (np.array([90, "NaT"], "timedelta64[s]"), [90, None]),
        (np.ma.array([1, 2, 3, 4], mask=[0, 0, 1, 0])[::2], [1, None]),
        (np.ma.masked_invalid([1.0, np.nan]), [1, None]),
        (np.array([Decimal(1), pd.NaT], object), [1, None]),
        (
            [np.array([1, 2], ">i4"), np.float32([[0.1, 0.2]]).T, np.float32(0.1)],
            [[1, 2], [[0.1], [0.2]], 0.1],
        ),
        ({np.int64(3): 2**70, None: {"a": 1}.values()}, {"3": 2**70, "null": [1]}),
    ],
)
def test_an_output_becomes_json(output, expected):
    outcome = outcome_of(output)
    assert (outcome.error, outcome.non_finite) == (None, False)
    assert json.loads(outcome.output) == expected


def test_a_decimal_keeps_its_digits():
    assert outcome_of(Decimal("12345678901234567.89")).output == b"12345678901234567.89"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (Decimal("NaN"), None),
        (Decimal("sNaN"), None),
        (Found(Decimal("-Infinity")), {"score": None}),
        (pd.DataFrame({"score": [np.nan]}), [{"score": None}]),
        (pd.Series(np.float32([np.inf])), [None]),
        (np.array([np.nan, "a"], object), [None, "a"]),
        (np.ma.array([np.nan, 1], mask=[0, 1]), [None, None]),
    ],
)
def test_a_number_that_is_not_finite_is_null_and_is_noticed(output, expected):
    outcome = outcome_of(output)
    assert (json.loads(outcome.output), outcome.non_finite) == (expected, True)
    assert outcome_of({"array": np.zeros(1), "other": output}, outputs=()).non_finite


def containing_itself():
    found = []
    found.append(found)
    return found


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (1j, "complex"),
        (containing_itself(), "ecursion"),
        (TABLE[["n", "n"]], 'two columns called "n"'),
        (TABLE.groupby("n").agg({"n": "count"}), 'two columns called "n"'),
    ],
    ids=["complex", "circular", "table", "groups"],
)
def test_an_output_that_json_cannot_hold_fails_alone(output, cause):
    good, bad = run(pipeline_of(Calling(lambda item, _: output if item else "fine")), [0, 1])
    assert good.output == b'"fine"'
    assert "cannot be written as JSON" in bad.error
    assert cause in bad.error


def test_predict_may_return_a_table_with_a_row_for_each_item():
    runner = Calling(None)
    runner.predict = lambda items, _: pd.DataFrame({"double": np.multiply(items, 2)})
    assert [json.loads(each.output) for each in run(pipeline_of(runner), [4])] == [{"double": 8}]


def test_tensors_never_show_what_is_masked_or_missing():
    output = {
        "floats": np.ma.array([1.0, 2.0], mask=[0, 1]),
        "counts": np.ma.array([1, 2], mask=[0, 1]),
        "days": np.array(["NaT"], "datetime64[D]"),
        "prices": np.array([Decimal("1.5"), pd.NA], object),
        "table": TABLE,
    }
    outcome = outcome_of(output, outputs=())
    tensors = binary.unpack(Item(outcome.output, False, outcome.tensors))
    np.testing.assert_array_equal(tensors.pop("floats"), [1, np.nan])
    texts = {name: json.loads(tensor.item()) for name, tensor in tensors.items()}
    assert texts == {"counts": [1, None], "days": [None], "prices": [1.5, None], "table": RECORDS}
    assert not outcome.non_finite


def test_writing_an_output_does_not_import_pandas():
    code = "import sys, decimal, serving.worker.__main__, backends.execution.outputs as o;"
    code += "o.to_json(decimal.Decimal(1))"
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; print('pandas' in sys.modules)"])
    assert printed == b"False\n"


def with_usage(usage):
    def predict(item, context):
        context.usage = usage if item else {"tokens": 1}

    return run(pipeline_of(Calling(predict)), [0, 1])


@pytest.mark.parametrize("count", [np.int64(3), np.float32(3), np.array([3]), 3.0, Decimal(3)], ids=repr)
def test_a_count_in_usage_may_be_any_whole_number(count):
    assert with_usage({"tokens": count})[1].usage == {"tokens": 3}


def test_a_count_in_usage_may_be_a_torch_tensor():
    torch = pytest.importorskip("torch")
    assert with_usage({"tokens": torch.ones(3).sum()})[1].usage == {"tokens": 3}


def test_usage_may_be_any_mapping_or_none():
    assert with_usage(Counter({7: 1, np.str_("a"): True}))[1].usage == {"7": 1, "a": 1}
    assert (with_usage(None)[1].error, with_usage(None)[1].usage) == (None, {})


@pytest.mark.parametrize(
    "usage", [[3], *({"n": n} for n in (1.5, np.nan, np.inf, 2**70, "3", None, np.ones(2)))], ids=repr
)
def test_other_usage_fails_its_request_alone(usage):
    good, bad = with_usage(usage)
    assert (good.error, good.usage) == (None, {"tokens": 1})
    assert "context.usage" in bad.error


def test_what_a_runner_says_of_itself_is_converted(capsys):
    runner = Calling(None)
    runner.facts = {
        "dimensions": np.int64(8),
        "mean": np.zeros(2),
        "model": object(),
        "seed": 2**70,
        1: {(1, 2): 3},
    }
    runner.batchable, runner.most_at_once, runner.batch_seconds = np.True_, np.int64(4), np.float32(0.5)
    runner.inputs = [TensorSpec("x", "float32", ("batch", np.int64(3)))]
    described = as_received(factory.describe(pipeline_of(runner)), Description)
    assert described.facts == {"dimensions": 8, "mean": [0, 0], "1": {"1.2": 3}}
    assert (described.batchable, described.most_at_once, described.batch_seconds) == (True, 4, 0.5)
    assert described.inputs[0]["shape"] == ["batch", 3]
    assert 'The fact "model" is left out' in capsys.readouterr().err


def test_a_runner_with_an_attribute_of_the_wrong_type_is_refused():
    runner = Calling(None)
    runner.most_at_once = "four"
    with pytest.raises(BundleError, match="most_at_once"):
        factory.describe(pipeline_of(runner))
