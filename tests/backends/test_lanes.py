"""Splitting a batch among lanes."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.engines.lanes import Lanes


@given(st.lists(st.integers(1, 600), max_size=40), st.integers(2, 16))
def test_every_input_runs_once_and_no_pass_holds_the_other_lanes_up(lengths, count):
    too_long, passes = Lanes(count).split(lengths)
    assert sorted([*too_long, *(position for each in passes for position in each)]) == [*range(len(lengths))]
    tokens = [sum(lengths[position] for position in each) for each in passes]
    assert max(tokens, default=0) * count <= 1.25 * sum(tokens)


def test_each_lane_gets_one_pass_of_equal_work_unless_that_is_too_large():
    lengths = [10, 150, 40, 90, 20, 30, 60]
    _, passes = Lanes(2).split(lengths)
    assert [[lengths[position] for position in each] for each in passes] == [[150, 40, 10], [90, 60, 30, 20]]
    assert [*map(len, Lanes(2).split([100] * 16)[1])] == [4, 4, 4, 4]


def test_a_lone_input_gets_all_the_threads():
    assert Lanes(2).split([50]) == ([0], [])


def test_an_error_waits_for_the_other_passes():
    lanes, failed, ended = Lanes(2), threading.Event(), []

    def run(number):
        if number == 0:
            failed.set()
            raise ValueError("bad input")
        with lanes.in_parallel():
            failed.wait(30)
        ended.append(number)

    with pytest.raises(ValueError, match="bad input"):
        lanes.map(run, range(6))
    assert sorted(ended) == [1, 2, 3, 4, 5]
