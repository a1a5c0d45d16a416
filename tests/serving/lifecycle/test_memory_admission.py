"""Whether a load has room, and who sleeps for it, on plain values."""

import pytest

from serving.lifecycle.memory.admission import (
    Allocation,
    AllocationState,
    Need,
    Verdict,
    choose_victims,
    decide,
)

PINNED, CHANGING, WAKING, BUSY, IDLE, DRAINING, UNLOADING = AllocationState
ADMIT, WAIT, DEFER, DRAIN, REFUSE = Verdict


def held(**allocations):
    """Each was used later than the one before it."""
    return [
        Allocation(id, *allocation, last_used=turn)
        for turn, (id, allocation) in enumerate(allocations.items())
    ]


@pytest.mark.parametrize(
    ("need", "allocations", "verdict", "size"),
    [
        (Need("new", 4, 4), held(a=(6, PINNED)), ADMIT, 4),
        (Need("new", 5, 5), held(a=(6, PINNED)), REFUSE, 0),
        (Need("new", 11, 11), [], REFUSE, 0),
        (Need("new", 5, 5), held(a=(6, IDLE)), WAIT, 5),
        (Need("new", 5, 5), held(a=(6, WAKING)), WAIT, 5),
        (Need("new", 5, 5), held(a=(6, UNLOADING)), WAIT, 5),
        (Need("new", 5, 5), held(a=(6, CHANGING)), DEFER, 0),
        (Need("new", 5, 5), held(a=(6, PINNED), b=(4, IDLE)), REFUSE, 0),
        # Room is made for a peak, but none is refused for it.
        (Need("new", 2, 6), held(a=(6, IDLE)), WAIT, 6),
        (Need("new", 2, 60), held(a=(6, PINNED)), ADMIT, 4),
        (Need("new", 2, 60), held(a=(6, CHANGING), b=(1, IDLE)), WAIT, 4),
        # A backend's own running version cannot sleep for its next one.
        (Need("a", 5, 5), held(a=(6, CHANGING)), REFUSE, 0),
        (Need("a", 5, 5, replaces=True), held(a=(6, PINNED), b=(4, PINNED)), ADMIT, 5),
        (Need("a", 7, 7, replaces=True), held(a=(6, PINNED), b=(4, PINNED)), REFUSE, 0),
    ],
)
def test_a_load_in_a_budget_of_ten(need, allocations, verdict, size):
    decision = decide(10, need, allocations)
    assert (decision.verdict, decision.size) == (verdict, size)


def streaming(id, size, state=BUSY):
    return Allocation(id, size, state, last_used=-1, has_long_request=True)


@pytest.mark.parametrize(
    ("need", "allocations", "verdict", "size", "victims"),
    [
        (Need("new", 4, 4), [streaming("s", 4), *held(a=(4, WAKING))], WAIT, 4, ""),
        (Need("new", 2, 8), [streaming("s", 6)], ADMIT, 4, ""),
        (Need("new", 7, 7), [streaming("s", 4), *held(a=(4, IDLE))], DRAIN, 0, "s"),
        (Need("new", 5, 5), [streaming("s", 4), streaming("t", 4, DRAINING)], DRAIN, 0, ""),
        (Need("new", 7, 7), [streaming("s", 4), *held(a=(4, CHANGING))], DEFER, 0, ""),
    ],
)
def test_a_load_waits_for_a_long_request_only_if_it_must(need, allocations, verdict, size, victims):
    decision = decide(10, need, allocations)
    assert (decision.verdict, decision.size, decision.victims) == (verdict, size, (*victims,))


def test_two_switches_never_wait_for_each_other():
    allocations = held(a=(4, CHANGING), b=(4, CHANGING))
    assert decide(10, Need("a", 4, 4), allocations, waiting={"a", "b"}).verdict is REFUSE
    assert decide(10, Need("b", 4, 4), allocations, waiting={"b"}).verdict is DEFER
    assert decide(10, Need("c", 4, 4), allocations, waiting={"a", "b", "c"}).verdict is DEFER


@pytest.mark.parametrize(
    ("shortfall", "allocations", "at_first", "later"),
    [
        (0, held(a=(2, IDLE)), "", ""),
        (3, held(a=(2, IDLE), b=(2, IDLE), c=(2, IDLE)), "ab", "ab"),
        (3, held(c=(2, IDLE), b=(2, IDLE), a=(2, IDLE))[::-1], "cb", "cb"),
        (2, held(a=(2, BUSY), b=(2, IDLE)), "b", "b"),
        (4, held(a=(2, BUSY), b=(2, BUSY), c=(2, IDLE)), "c", "ca"),
        (2, held(a=(2, IDLE), b=(2, UNLOADING)), "", ""),
        (2, held(a=(2, BUSY), b=(2, DRAINING)), "", ""),
        (2, held(a=(2, DRAINING), b=(2, IDLE)), "b", "b"),
        (2, [streaming("s", 2), *held(a=(2, BUSY))], "", "a"),
        (2, [streaming("s", 2, DRAINING), *held(a=(2, BUSY))], "", "a"),
        (9, held(a=(2, PINNED), b=(2, CHANGING), c=(2, WAKING)), "", ""),
    ],
)
def test_the_least_recently_used_sleep_and_idle_ones_first(shortfall, allocations, at_first, later):
    assert choose_victims(shortfall, allocations, may_preempt=False) == [*at_first]
    assert choose_victims(shortfall, allocations, may_preempt=True) == [*later]
