"""A switch tries the new version on recent requests first."""

import json

import pytest

from tests.servers import failures, refused, traffic, wait_until

VECTORS = """
    class Model:
        def predict(self, items, contexts):
            return [contexts[0].options["vector"] for item in items]
"""


@pytest.fixture
def bad(server, puppet, tmp_path):
    """Adds a version that loads, and then treats every item as the given one."""

    def add(how="poison", **options):
        (tmp_path / how).write_text(how)
        return server.add(puppet(turns=str(tmp_path / how), **options))

    return add


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["overlap", "replace"])
@pytest.mark.parametrize(
    ("how", "cause"),
    [("poison", "poisoned"), ("refuse", "not this one"), ("nan", "NaN"), ("segfault", "SIGSEGV")],
)
def test_a_version_that_fails_on_traffic_is_refused_and_no_client_meets_it(
    server, puppet, bad, strategy, how, cause
):
    good = server.add(puppet())
    server.client.start("b", good)
    with (
        traffic(server, "b", clients=4) as results,
        refused("replay_refused", f"which {good} answered", cause),
    ):
        server.client.switch("b", bad(how), strategy=strategy)
    assert failures(results) == []
    assert {(answer["model"]["version"], answer["output"]["echo"] == tag) for tag, _, answer in results} == {
        ("1", True)
    }
    status = server.client.backend("b")
    assert (status["state"], len(status["workers"])) == ("Running", 1)
    assert (status["rollout"]["status"], status["rollout"]["replay"]["status"]) == ("failed", "refused")


@pytest.mark.slow
def test_the_refusal_names_the_request_and_force_skips_it(server, puppet, bad):
    server.client.start("b", server.add(puppet()))
    server.http.post("/api/v1/backends/b/predict", json={"inputs": [1, 2]}, headers={"X-Request-Id": "mine"})
    result = server.cli("switch", "b", model := bad())
    assert (result.returncode, "the request mine" in result.stderr, "inputs[0]" in result.stderr) == (
        1,
        True,
        True,
    )
    assert "replay skipped: force was given" in server.cli("switch", "b", model, "--force").stderr
    assert server.client.rollback("b")["model"]["version"] == "1"


@pytest.mark.slow
def test_the_reply_reports_requests_agreement_and_latency(server, puppet):
    server.client.start("b", server.add(puppet(delay=0.02)))
    slower, other = server.add(puppet(delay=0.2)), server.add(puppet(mark="other"))
    with refused("replay_refused", "no requests to compare"):
        server.client.switch("b", slower, min_agreement=0.5)
    for item in (1, 2, 3, 3, 3):
        server.output("b", item)
    with refused("invalid_input"):
        server.output("b", "refuse")
    with refused("replay_refused", "agreement on 3 requests is 0, below 0.5"):
        server.client.switch("b", other, min_agreement=0.5)
    report = server.client.switch("b", slower, min_agreement=1)["rollout"]["replay"]
    assert (report["status"], report["requests"], report["agreement"]) == ("passed", 3, 1)
    assert report["latency_ratio"] > 1
    # No request has come since, so the active version is asked again.
    report = server.client.switch("b", other)["rollout"]["replay"]
    assert (report["status"], report["requests"], report["agreement"]) == ("passed", 3, 0)


def test_with_nothing_to_replay_it_is_skipped_and_sampling_can_be_off(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()))
    report = server.client.switch("b", server.add(puppet(mark=2)))["rollout"]["replay"]
    assert (report["status"], report["requests"], report["agreement"]) == ("skipped", 0, None)
    server.output("b", "before")
    server.client.set("b", sample_size=0)
    server.output("b", "private")
    server.client.set("b", sample_size=2)
    for item in "abc":
        server.output("b", item)
    report = server.client.switch("b", server.add(puppet(notes=str(tmp_path / "notes"))))["rollout"]["replay"]
    seen = (tmp_path / "notes").read_text().split()
    assert (report["requests"], sorted(seen[:2]), set(seen)) == (2, ["b", "c"], {"b", "c"})
    assert len(seen) == 2 or report["timing"]  # A version that seems slow is timed on them too.


def test_nan_that_the_active_version_gives_too_and_plain_null_pass(server, puppet, bad):
    server.client.start("b", bad("nan"))
    assert server.output("b", 1) == {"echo": None}
    assert server.client.switch("b", bad("nan", mark=2))["rollout"]["replay"]["status"] == "passed"
    assert server.client.switch("b", server.add(puppet(mark=None)))["rollout"]["replay"]["status"] == "passed"


@pytest.mark.slow
def test_embeddings_keep_their_dimension_and_low_agreement_is_a_warning(server, folder, name):
    def add(*vector):
        declared = {"task": "embedding", "options": {"vector": vector}}
        return server.add(folder({"handler.py": VECTORS, "model.yaml": json.dumps(declared)}), name)

    server.client.start("b", add(1, 0))
    server.http.post("/v1/embeddings", json={"input": "a"}).raise_for_status()
    with refused("replay_refused", "3 dimensions, not 2"):
        server.client.switch("b", add(1, 0, 0))
    assert server.client.switch("b", add(2, 0.01))["rollout"]["replay"]["warnings"] == []
    assert "WARNING: only 0% of the embeddings agree" in server.cli("switch", "b", add(0, 1)).stderr
    assert server.client.switch("b", add(1, 0, 0), force=True)["state"] == "Running"


def test_a_rollback_cancels_a_replay_that_hangs(server, puppet, bad, tmp_path):
    server.client.start("b", server.add(puppet()))
    server.output("b", 1)
    server.client.switch("b", bad("hang", notes=str(tmp_path / "notes")), wait=False)
    wait_until((tmp_path / "notes").exists)
    status = server.client.rollback("b")
    assert (status["model"]["version"], status["rollout"]["status"], len(status["workers"])) == (
        "1",
        "rolled_back",
        1,
    )


def test_a_sleeping_backend_replays_what_an_earlier_version_answered(server, puppet, bad):
    server.client.start("b", server.add(puppet()), idle_timeout=0.1)
    server.output("b", 1)
    server.client.switch("b", server.add(puppet(mark=2)))
    wait_until(lambda: server.client.backend("b")["state"] == "Cleaned")
    with refused("replay_refused", "poisoned"):
        server.client.switch("b", bad())
