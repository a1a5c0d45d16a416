"""A backend's stored policy, and what a switch says without one."""

import json

import pytest

from serving.rollout.rules import rules_for
from settings.guards import Guards
from settings.policy import Policy
from tests.servers import refused, wait_until
from tests.serving.evaluation.parity import Parity

slow = pytest.mark.slow


def test_guards_only_tighten_a_policy():
    policy = Policy(max_latency_ratio=2, min_score=0.8, probation=60)
    rules = rules_for(policy, Guards(max_latency_ratio=3, min_score=0.9, probation=5, max_failures=20))
    limits = rules.limits
    assert (limits.max_latency_ratio, limits.min_score, limits.probation, limits.max_failures) == (
        2,
        0.9,
        60,
        5,
    )
    assert [warning.split()[0] for warning in rules.warnings] == [
        "max_latency_ratio",
        "probation",
        "max_failures",
    ]
    assert rules_for(Policy(), Guards(canary=1, max_failures=20)).limits.max_failures == 20
    assert rules_for(policy, Guards(min_score=0.9), higher_is_better=False).limits.min_score == 0.8
    assert rules_for(Policy(max_failures=5), Guards(canary=1, max_failures=20)).limits.max_failures == 5
    assert rules_for(policy, Guards(force=True)).limits == Policy()


@slow
def test_a_policy_lies_over_the_servers_and_outlasts_a_rollback_and_a_restart(launch, folder, name):
    defaults = {"MODELBAY_POLICY": "{max_failures: 3, min_agreement: 0.5}"}
    parity = Parity(launch(**defaults), folder, name)
    parity.start()
    parity.client.switch("b", parity.add(delay=0))
    done = parity.server.cli("policy", "b", "max-failures=9", "min_agreement=0.7", "--json")
    assert json.loads(done.stdout) == Policy(max_failures=9, min_agreement=0.7).model_dump()
    with refused("invalid_input", 'did you mean "probation"'):
        parity.client.set_policy("b", probaton=1)
    parity.client.set_policy("b", min_agreement=None)
    parity.client.rollback("b")
    parity.server.stop()

    server = launch(**defaults)
    assert server.client.policy("b") == Policy(max_failures=9, min_agreement=0.5).model_dump()
    assert server.http.put("/api/v1/backends/b/policy", content="\n").status_code == 400
    replaced = server.http.put("/api/v1/backends/b/policy", json={"probation": 4}).json()
    assert replaced == Policy(max_failures=3, min_agreement=0.5, probation=4).model_dump()


@slow
def test_a_policy_binds_every_way_in(parity, name):
    parity.start(policy={"min_agreement": 0.9})
    parity.ask(range(10))
    model = parity.add(wrong_below=5)
    with refused("replay_refused", "0.5, below 0.9"):
        parity.client.switch("b", model, min_agreement=0.1, sample_size=0)
    reply = parity.server.http.post("/v2/repository/models/b/load", json={})
    assert (reply.status_code, "below 0.9" in reply.text) == (422, True)
    with refused("replay_refused", "below 0.9"):
        parity.client.set("b", options={"wrong_below": 5})
    assert (parity.version, parity.status["settings"]["options"]) == ("1", {})
    assert parity.client.set("b", options={"wrong_below": 5}, force=True)["settings"]["options"]


@slow
def test_an_option_that_changes_only_its_type_is_judged_too(parity):
    parity.start(policy={"min_agreement": 0.9}, settings={"options": {"always": 1}})
    parity.ask(range(10))
    assert parity.client.set("b", options={"always": 1.0})["rollout"]["replay"]["requests"] == 10


@slow
def test_a_declaration_is_judged_by_the_kept_sample(launch, folder, name, tmp_path):
    parity = Parity(launch(), folder, name)
    parity.start(policy={"min_agreement": 0.9, "keep_sample": True})
    parity.ask(range(10))
    (tmp_path / "settings.yaml").write_text(
        json.dumps({"backends": [{"id": "b", "model": parity.add(wrong_below=5)}]})
    )
    parity.server.stop()

    parity = Parity(launch("--config", tmp_path / "settings.yaml"), folder, name)
    assert (parity.version, parity.status["ready"], parity.status["sample"]) == ("1", True, 10)
    assert "on 10 requests is 0.5" in parity.status["rollout"]["reason"]
    parity.client.set_policy("b", keep_sample=False)
    assert list(parity.server.storage.glob("samples/*")) == []


@slow
@pytest.mark.parametrize("strategy", ["overlap", "replace"])
def test_a_slow_version_is_refused(parity, strategy):
    parity.start(delay=0.002, policy={"max_latency_ratio": 10})
    parity.ask(range(3))
    with refused("replay_refused", "times as long", "max_latency_ratio is 10"):
        parity.client.switch("b", parity.add(delay=0.2), strategy=strategy)
    replay = parity.client.switch("b", parity.add(), strategy=strategy)["rollout"]["replay"]
    assert replay["timing"]["requests"] >= 4


@slow
def test_a_limit_that_cannot_be_checked_warns_unless_evidence_is_required(parity):
    parity.start(policy={"min_agreement": 0.9, "max_latency_ratio": 2, "min_score": 0.5})
    warnings = parity.client.switch("b", parity.add(delay=0))["rollout"]["replay"]["warnings"]
    unchecked = [warning.partition(" was not checked")[0] for warning in warnings]
    assert unchecked == ["max_latency_ratio", "min_score", "min_agreement"]
    parity.server.http.put("/api/v1/backends/b/policy", json={"require_evidence": True})
    with refused("replay_refused", "no evaluation set and no recent request"):
        parity.client.switch("b", parity.add())
    with refused("invalid_input", "needs an evaluation set"):
        parity.client.switch("b", parity.add(), min_score=0.5)
    parity.ask([1])
    assert parity.client.switch("b", parity.add())["rollout"]["status"] == "succeeded"


@slow
def test_a_policys_probation_needs_no_flag_and_only_force_cuts_it_short(parity):
    parity.start(policy={"probation": 600})
    model = parity.add(delay=0)
    with refused("invalid_input", "overlap"):
        parity.client.switch("b", model, strategy="replace")
    assert parity.client.switch("b", model, probation=1)["rollout"]["trial"]["seconds_left"] > 500
    with refused("replay_refused", "600 s of probation"):
        parity.client.promote("b")
    assert parity.client.promote("b", force=True)["rollout"]["status"] == "succeeded"

    parity.client.set_policy("b", probation=0.2)
    done = parity.server.cli("switch", "b", parity.add())
    assert (done.returncode, "passed 0.2 s of probation" in done.stderr) == (0, True)


@slow
def test_a_policys_probation_does_not_keep_a_broken_version_in_place(launch, puppet, tmp_path):
    server = launch()
    server.client.start("b", server.add(puppet(fuse=str(tmp_path / "fuse"))))
    server.client.set_policy("b", probation=600)
    sound = server.add(puppet())
    server.stop()
    (tmp_path / "fuse").touch()
    server = launch()
    wait_until(lambda: server.client.backend("b")["state"] == "Error")
    status = server.client.switch("b", sound)
    assert (status["state"], status["rollout"]["status"]) == ("Running", "succeeded")


@slow
@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"wrong_below": 100}, "WARNING: its agreement with the old version is only 0%"),
        ({"always": "odd"}, "WARNING: its output is constant"),
        ({"always": []}, "WARNING: 6 of its 6 outputs are empty"),
        ({"delay": 0.05}, "times as long as the old version"),
    ],
)
def test_with_no_policy_a_doubtful_version_ships_with_a_warning(parity, options, warning):
    parity.start()
    parity.ask(range(6))
    done = parity.server.cli("switch", "b", parity.add(**options))
    assert (done.returncode, parity.version) == (0, "2")
    assert "replay passed on 6 request(s)" in done.stderr
    assert warning in done.stderr


def test_with_no_requests_the_old_versions_examples_stand_in(parity):
    parity.start(metadata={"examples": [{"input": 1}, {"input": 2}]})
    done = parity.server.cli("switch", "b", parity.add(fails=[2]))
    assert (done.returncode, parity.version) == (0, "2")
    assert "WARNING: replay skipped: there are no recent requests" in done.stderr
    assert "WARNING: it fails 1 of the old version's 2 example(s); the first is example 2" in done.stderr
    loaded = [event["reason"] for event in parity.client.events("b") if event["state"] == "Loaded"]
    assert ["passed its examples" in reason for reason in loaded] == [True, False]
