"""Decisions that need no process, on generated input."""

import asyncio
import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.messages import Item, Outcome
from serving import revisions
from serving.json_text import deeper_than, longer_than
from serving.launchers.cores import usable_cores
from serving.lifecycle.states import TRANSITIONS, advance
from serving.pool.batcher import fair_share
from serving.pool.queue import Queue
from serving.pool.request import Answer, Request
from serving.schemas import State
from storage.records import Distro, Version
from tests import bundles

TEXT = st.text('[]{}",\\a')
JSON = st.recursive(TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


SLICES = st.sampled_from([1, 2, 7, 1 << 16])


@given(JSON, st.integers(0, 6), SLICES)
def test_depth_is_measured_without_parsing(value, limit, size):
    with patch("serving.json_text._SLICE", size):
        assert deeper_than(json.dumps(value).encode(), limit) == (depth(value) > limit)


@given(st.lists(JSON, max_size=6), st.integers(1, 6), SLICES)
def test_length_is_measured_without_parsing(values, limit, size):
    with patch("serving.json_text._SLICE", size):
        assert longer_than(json.dumps(values, separators=(",", ":")).encode(), limit) == (len(values) > limit)


@given(
    requests=st.lists(st.tuples(st.integers(1, 9), st.sampled_from("ab")), min_size=1),
    workers=st.integers(1, 4),
    limit=st.integers(1, 8),
)
def test_every_item_runs_once_in_batches_of_one_distro_and_fair_size(requests, workers, limit):
    async def run_all():
        queue, taken = Queue(on_work=lambda: None), []
        queue.open()
        tickets = []
        for count, disthash in requests:
            request = Request("id", [Item(b"1", True)] * count)
            tickets.append(queue.admit(request, Version(None, Distro(), disthash), 60, 10**6))
            queue.enqueue(tickets[-1])
        while waiting := queue.waiting:
            batch = queue.take("client", fair_share(waiting, workers, limit))
            assert 1 <= len(batch) <= min(limit, (waiting + workers - 1) // workers)
            assert len({ticket.version.disthash for ticket, _ in batch}) == 1
            for ticket, index in batch:
                queue.deliver(ticket, index, Outcome(0))
            taken += batch
        return tickets, taken

    tickets, taken = asyncio.run(run_all())
    assert len(taken) == len(set(taken)) == sum(count for count, _ in requests)
    assert all(ticket.ended and isinstance(ticket.result(opened_at=0), Answer) for ticket in tickets)
    assert [ticket for ticket, _ in taken[: len(tickets)]] == tickets  # A long list holds up nobody.


@given(st.lists(st.sampled_from("abc"), max_size=15))
def test_rolling_back_visits_earlier_revisions_in_reverse(models):
    history, distinct = (revisions.Revision("a", "", {}),), ["a"]
    for model in models:
        history = revisions.extended(history, revisions.Revision(model, "", {}))
        distinct += [model] if model != distinct[-1] else []
    visited = []
    while history:
        visited.append(history[-1].model)
        history = revisions.stepped_back(history, lambda _: True)
    assert visited == distinct[::-1]


@pytest.mark.parametrize("state", State)
def test_every_state_can_reach_exited_and_none_leaves_it(state):
    reached = {state}
    for _ in State:
        reached |= {following for each in reached for following in TRANSITIONS[each]}
    assert State.EXITED in reached
    with pytest.raises(RuntimeError):
        advance(State.EXITED, state)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "50000 100000"}, 1),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            4,
        ),
    ],
)
def test_usable_cores_heed_a_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    assert usable_cores(bundles.write(tmp_path, files)) == cores
