"""What a trial holds against a new version, and what it does not."""

import itertools

import pytest

from serving.rollout.verdicts import Evidence, Limits, limit_breach
from tests.servers import failures, refused, traffic, wait_until

slow = pytest.mark.slow


def counting():
    numbers = itertools.count()
    return lambda tag: next(numbers)


def rolled_back(parity):
    wait_until(lambda: parity.status["rollout"]["status"] == "rolled_back")
    assert parity.version == "1"
    return parity.status["rollout"]["reason"]


def test_a_running_trial_ends_only_for_a_breach_that_chance_cannot_explain():
    def breaches(**evidence):
        found, limits = Evidence([], 0, **evidence), Limits(min_agreement=0.9, max_latency_ratio=2)
        return [bool(limit_breach("m", found, limits, is_final=is_final)) for is_final in (False, True)]

    assert breaches(votes=[True] * 17 + [False] * 3) == [False, True]
    assert breaches(votes=[True, False] * 20) == [True, True]
    assert breaches(votes=[False]) == breaches(votes=[True] * 9 + [False]) == [False, False]
    assert breaches(ratios=[1, 1, 1, 3, 3, 3, 3, 3]) == [False, True]
    assert breaches(ratios=[3] * 8) == [True, True]
    assert breaches(ratios=[1] * 7 + [50]) == [False, False]


@slow
def test_deaths_count_though_every_retry_succeeds(parity):
    parity.start()
    parity.client.switch("b", parity.add(dies_at=30), probation=600)
    with traffic(parity.server, "b", clients=1, item=counting()) as results:
        assert "died 5 times, where the old version's did not" in rolled_back(parity)
    assert failures(results) == []
    assert parity.client.events("b")[-1]["report"]["trial"]["deaths"] == 5


@slow
def test_deaths_on_rare_inputs_add_up(parity):
    parity.start()
    parity.client.switch("b", parity.add(dies_on=[0, 150]), probation=600, max_failures=2)
    parity.ask(range(151))
    assert "died 2 times" in rolled_back(parity)


@slow
def test_an_input_that_kills_both_versions_counts_against_neither(server, puppet):
    server.client.start("b", server.add(puppet()))
    server.client.switch("b", server.add(puppet(mark=2)), probation=600, max_failures=1)
    with refused("worker_crashed"):
        server.client.predict("b", "segfault")
    server.client.predict("b", 1)
    trial = server.client.backend("b")["rollout"]["trial"]
    assert (trial["deaths"], trial["failures"]) == (0, 0)


@slow
@pytest.mark.parametrize(("sample_size", "second_runs"), [(32, 5), (0, 0)])
def test_requests_that_name_the_version_count_and_keep_their_error(
    server, puppet, tmp_path, sample_size, second_runs
):
    (notes := tmp_path / "notes").touch()
    server.client.start("b", server.add(puppet(notes=str(notes))), sample_size=sample_size)
    server.client.switch("b", server.add(puppet(turns=str(tmp_path))), probation=600)
    body = {"inputs": [{"name": "input", "datatype": "BYTES", "shape": [1], "data": ["x"]}]}
    assert [server.http.post("/v2/models/b/versions/2/infer", json=body).status_code for _ in range(5)] == [
        500
    ] * 5
    rollout = wait_until(
        lambda: (found := server.client.backend("b")["rollout"])["status"] == "rolled_back" and found
    )
    assert "failed 5 of its last 5" in rollout["reason"]
    assert len(notes.read_text().splitlines()) == second_runs


@slow
def test_overload_does_not_roll_back_a_version_that_is_as_fast(parity):
    parity.start(delay=0.05, settings={"max_queue": 2, "max_batch_size": 1})
    parity.client.switch("b", parity.add(delay=0.05, again=True), probation=600)
    with traffic(parity.server, "b", clients=12, item=counting(), pause=0.02):
        wait_until(lambda: parity.status["rollout"]["trial"]["overloaded"] > 30)
    assert (parity.status["rollout"]["status"], parity.status["rollout"]["trial"]["failures"]) == (
        "probation",
        0,
    )


@slow
def test_overload_that_comes_of_being_slower_does(parity):
    parity.start(delay=0.002, settings={"max_queue": 2, "max_batch_size": 1})
    parity.client.switch("b", parity.add(delay=0.2), probation=600)
    with traffic(parity.server, "b", clients=6, item=counting(), pause=0.02):
        assert "queue_full" in rolled_back(parity)


@slow
@pytest.mark.parametrize("trial", [{"canary": 50}, {"probation": 600}, {"shadow": True}])
@pytest.mark.parametrize(
    ("policy", "fault"),
    [({"max_latency_ratio": 5}, {"delay": 0.05}), ({"min_agreement": 0.9}, {"wrong_below": 10**9})],
)
def test_the_policys_limits_hold_in_a_trial(parity, tmp_path, trial, policy, fault):
    parity.start(policy=policy)
    parity.ask(range(3))
    parity.client.switch("b", parity.add(turns=str(tmp_path / "turns"), **fault), **trial)
    (tmp_path / "turns").touch()
    [key] = policy

    def has_warned():
        found = parity.status["rollout"]["trial"]
        return found["warnings"] and found["compared"] >= 5

    with traffic(parity.server, "b", clients=2, item=counting()) as results:
        if "shadow" in trial:
            wait_until(has_warned)
            with refused("replay_refused", key):
                parity.client.promote("b")
        else:
            assert key in rolled_back(parity)
    assert failures(results) == []


@slow
def test_promote_prints_what_the_trial_has_shown(parity):
    parity.start()
    parity.client.switch("b", parity.add(always="odd"), shadow=True)
    for count in range(1, 7):
        parity.ask([count])
        wait_until(lambda count=count: parity.status["rollout"]["trial"]["compared"] == count)
    done = parity.server.cli("promote", "b")
    assert (done.returncode, parity.version) == (0, "2")
    assert "shadow: 6 request(s), 0 failure(s), agreement 0% on 6 outputs" in done.stderr
    assert "WARNING: its output is constant" in done.stderr
