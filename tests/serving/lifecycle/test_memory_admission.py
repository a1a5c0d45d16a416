"""Whether a load has room, and who sleeps for it, on plain values."""

import pytest

from serving.lifecycle.memory.admission import Holding, Need, Standing, Verdict, choose_victims, decide

FIXED, CHANGING, WAKING, BUSY, IDLE, DRAINING, LEAVING = Standing
ADMIT, WAIT, STAND_ASIDE, REFUSE = Verdict


def held(**holdings):
    """Each was used later than the one before it."""
    return [Holding(id, *holding, last_used=turn) for turn, (id, holding) in enumerate(holdings.items())]


@pytest.mark.parametrize(
    ("need", "holdings", "verdict", "size"),
    [
        (Need("new", 4, 4), held(a=(6, FIXED)), ADMIT, 4),
        (Need("new", 5, 5), held(a=(6, FIXED)), REFUSE, 0),
        (Need("new", 11, 11), [], REFUSE, 0),
        (Need("new", 5, 5), held(a=(6, IDLE)), WAIT, 5),
        (Need("new", 5, 5), held(a=(6, WAKING)), WAIT, 5),
        (Need("new", 5, 5), held(a=(6, LEAVING)), WAIT, 5),
        (Need("new", 5, 5), held(a=(6, CHANGING)), STAND_ASIDE, 0),
        (Need("new", 5, 5), held(a=(6, FIXED), b=(4, IDLE)), REFUSE, 0),
        # Room is made for a peak, but none is refused for it.
        (Need("new", 2, 6), held(a=(6, IDLE)), WAIT, 6),
        (Need("new", 2, 60), held(a=(6, FIXED)), ADMIT, 4),
        (Need("new", 2, 60), held(a=(6, CHANGING), b=(1, IDLE)), WAIT, 4),
        # A backend's own running version cannot sleep for its next one.
        (Need("a", 5, 5), held(a=(6, CHANGING)), REFUSE, 0),
        (Need("a", 5, 5, replaces=True), held(a=(6, FIXED), b=(4, FIXED)), ADMIT, 5),
        (Need("a", 7, 7, replaces=True), held(a=(6, FIXED), b=(4, FIXED)), REFUSE, 0),
    ],
)
def test_a_load_in_a_budget_of_ten(need, holdings, verdict, size):
    decision = decide(10, need, holdings)
    assert (decision.verdict, decision.size) == (verdict, size)


def test_two_switches_never_wait_for_each_other():
    holdings = held(a=(4, CHANGING), b=(4, CHANGING))
    assert decide(10, Need("a", 4, 4), holdings, waiting={"a", "b"}).verdict is REFUSE
    assert decide(10, Need("b", 4, 4), holdings, waiting={"b"}).verdict is STAND_ASIDE
    assert decide(10, Need("c", 4, 4), holdings, waiting={"a", "b", "c"}).verdict is STAND_ASIDE


@pytest.mark.parametrize(
    ("shortfall", "holdings", "at_first", "later"),
    [
        (0, held(a=(2, IDLE)), "", ""),
        (3, held(a=(2, IDLE), b=(2, IDLE), c=(2, IDLE)), "ab", "ab"),
        (3, held(c=(2, IDLE), b=(2, IDLE), a=(2, IDLE))[::-1], "cb", "cb"),
        (2, held(a=(2, BUSY), b=(2, IDLE)), "b", "b"),
        (4, held(a=(2, BUSY), b=(2, BUSY), c=(2, IDLE)), "c", "ca"),
        (2, held(a=(2, IDLE), b=(2, LEAVING)), "", ""),
        (2, held(a=(2, BUSY), b=(2, DRAINING)), "", ""),
        (2, held(a=(2, DRAINING), b=(2, IDLE)), "b", "b"),
        (9, held(a=(2, FIXED), b=(2, CHANGING), c=(2, WAKING)), "", ""),
    ],
)
def test_the_least_recently_used_sleep_and_idle_ones_first(shortfall, holdings, at_first, later):
    assert choose_victims(shortfall, holdings, may_interrupt=False) == [*at_first]
    assert choose_victims(shortfall, holdings, may_interrupt=True) == [*later]
