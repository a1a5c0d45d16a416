"""The metrics for tokens, trials, rollouts and denials."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fakes import talker
from tests.scraping import scraped
from tests.servers import Server, refused, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    plugins = talker.install(tmp_path_factory.mktemp("plugins"))
    running = Server(tmp_path_factory.mktemp("server"), PYTHONPATH=plugins, MODELBAY_TOKEN="admin")
    running.http.headers["authorization"] = "Bearer admin"
    yield running
    running.kill()
    assert "unexpected error" not in running.log


def complete(server, prompt, **more):
    reply = server.http.post("/v1/completions", json={"model": "b", "prompt": prompt, **more})
    return reply.raise_for_status()


def tokens(server, **labels):
    return [
        scraped(server, "tokens_total", kind=kind, **labels) for kind in ("prompt", "completion", "cached")
    ]


def first_tokens(server, **labels):
    return scraped(server, "time_to_first_token_seconds_count", **labels)


def test_a_first_token_counts_once_and_when_it_is_made(server, folder, name, tmp_path):
    server.client.start("b", server.add(folder(talker.bundle()), name))
    assert (tokens(server), first_tokens(server)) == ([0, 0, 0], 0)
    assert (
        scraped(server, "requests_total", code="model_error") == scraped(server, "worker_restarts_total") == 0
    )

    for earlier, stream in enumerate((False, True)):
        before, after = tmp_path / f"before{stream}", tmp_path / f"after{stream}"
        steps = scraped(server, "batch_size_count")
        with ThreadPoolExecutor() as pool:
            try:
                reply = pool.submit(complete, server, f"{before} a b {after} c", stream=stream, n=2)
                wait_until(lambda steps=steps: scraped(server, "batch_size_count") > steps + 2)
                assert first_tokens(server) == earlier
                before.touch()
                wait_until(lambda earlier=earlier: first_tokens(server) > earlier)
                assert not reply.done()
            finally:
                before.touch()
                after.touch()
        reply.result()
        assert first_tokens(server) == earlier + 1
    assert tokens(server) == [20, 24, 4]

    server.client.job(server.client.submit("b", {"prompt": "a job"})["id"], wait=True)
    assert (tokens(server), first_tokens(server)) == ([22, 28, 5], 2)


def test_the_copies_of_a_replay_and_a_shadow_are_not_counted_as_tokens(server, folder, name):
    server.client.start("b", server.add(folder(talker.bundle()), name))
    complete(server, "one two")
    status = server.client.switch("b", server.add(folder(talker.bundle("b")), name), shadow=True)
    assert status["rollout"]["replay"]["requests"] == 1
    complete(server, "one two three")
    wait_until(lambda: scraped(server, "trial_compared_total") == 1)

    assert (tokens(server, version="1"), first_tokens(server, version="1")) == ([5, 10, 2], 2)
    assert (tokens(server, version="2"), first_tokens(server, version="2")) == ([0, 0, 0], 0)
    assert scraped(server, "trial_share", mode="shadow", version="2") == 0
    assert scraped(server, "trial_agreement") == 1


def test_a_probe_for_a_client_that_has_left_is_not_counted_as_tokens(server, folder, name, tmp_path):
    server.client.start("b", server.add(folder(talker.bundle()), name))
    server.client.switch("b", server.add(folder(talker.bundle("b")), name), canary=100)
    client = http.client.HTTPConnection(server.url.removeprefix("http://"))
    body = json.dumps({"model": "b", "prompt": f"{tmp_path}/gate one"})
    client.request("POST", "/v1/completions", body, {"authorization": "Bearer admin"})
    wait_until(lambda: scraped(server, "batch_size_count", version="2"))
    client.close()
    wait_until(lambda: scraped(server, "requests_total", code="cancelled"))
    (tmp_path / "gate").touch()
    wait_until(lambda: scraped(server, "requests_total", code="ok", version="2"))
    assert (tokens(server), first_tokens(server)) == ([0, 0, 0], 0)


def test_a_first_token_counts_once_if_the_old_version_steps_in(server, folder, name):
    server.client.start("b", server.add(folder(talker.bundle()), name))
    server.client.switch("b", server.add(folder(talker.bundle("break-two")), name), canary=100)
    assert complete(server, "one two").json()["choices"][0]["text"] == "onetwo"
    assert scraped(server, "requests_total", code="model_error", version="2") == 1
    assert (tokens(server), first_tokens(server)) == ([2, 4, 1], 1)


def test_a_backend_that_has_not_loaded_has_counters_but_no_histograms(server, puppet):
    server.client.start("b", server.add(puppet()), lazy=True)
    assert (scraped(server, "requests_total"), scraped(server, "request_duration_seconds_count")) == (0, None)
    assert scraped(server, "backend_state", state="Running") == 0  # ModelbayFirstTokenSlow relies on this.
    server.output("b", "x")
    assert scraped(server, "request_duration_seconds_count") == 1


def test_a_request_over_max_requests_is_shed_and_one_over_max_queue_is_not(launch, puppet, tmp_path):
    own = launch(MODELBAY_MAX_REQUESTS="3")
    own.client.start("b", own.add(puppet()), max_queue=1)

    def refusals():
        return scraped(own, "requests_total", code="queue_full"), scraped(own, "shed_requests_total")

    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(own.output, "b", {"wait": str(tmp_path / "gate")})
            wait_until((tmp_path / "gate.reached").exists)
            pool.submit(own.output, "b", "waits")
            wait_until(lambda: scraped(own, "queue_items"))
            with refused("queue_full"):
                own.output("b", "x")
            assert refusals() == (1, 0)

            own.client.set("b", max_queue=9)
            pool.submit(own.output, "b", "waits")
            wait_until(lambda: scraped(own, "queue_items") == 2)
            with refused("queue_full"):
                own.output("b", "x")
            assert refusals() == (1, 1)
        finally:
            (tmp_path / "gate").touch()


def test_a_trial_is_shown_while_it_lasts_and_each_rollout_counts_once(server, puppet, tmp_path):
    def rollouts():
        outcomes = ("succeeded", "refused", "failed", "rolled_back")
        return [scraped(server, "rollouts_total", backend="b", outcome=outcome) for outcome in outcomes]

    turns = tmp_path / "turns"
    server.client.start("b", server.add(puppet()))
    server.output("b", "x")
    candidate = server.add(puppet(turns=str(turns)))
    server.client.switch("b", candidate, canary=100, max_failures=2)
    server.output("b", "y")
    turns.touch()
    server.output("b", "z")
    assert scraped(server, "trial_share", mode="canary", version="2") == 1
    sides = [{"side": "old", "version": "1"}, {"side": "new", "version": "2"}]
    assert [scraped(server, "trial_requests_total", **side) for side in sides] == [1, 2]
    assert [scraped(server, "trial_errors_total", **side) for side in sides] == [0, 1]
    assert (scraped(server, "trial_failures_total"), rollouts()) == (1, [0, 0, 0, 0])
    assert [scraped(server, "fallbacks_total", version=each, code="model_error") for each in "12"] == [
        None,
        1,
    ]

    server.output("b", "z")
    wait_until(lambda: rollouts() == [0, 0, 0, 1])
    assert scraped(server, "trial_share") is None
    with refused("replay_refused"):
        server.client.switch("b", candidate)
    with refused("load_failed"):
        server.client.switch("b", server.add(puppet(fail="no")))
    turns.unlink()
    server.client.switch("b", candidate, probation=600)
    assert (scraped(server, "trial_share", mode="probation", version="2"), rollouts()) == (1, [0, 1, 1, 1])
    server.client.promote("b")
    assert rollouts() == [1, 1, 1, 1]

    server.client.stop("b")
    assert rollouts() == [None] * 4
    server.client.start("b", candidate, lazy=True)
    assert rollouts() == [0] * 4


def test_denials_count_by_key_and_only_for_keys_that_exist(server):
    def denied(token=None, **labels):
        return scraped(server, "denied_requests_total", token, **labels)

    def get(path, token):
        return server.http.get(path, headers={"authorization": f"Bearer {token}"}).status_code

    slow = server.client.add_key("slow", "predict", rate=0.001)["token"]
    assert denied(key="slow", code="forbidden") == denied(key="slow", code="rate_limited") == denied() == 0
    assert [get(path, slow) for path in ("/health", "/v1/models", "/v1/models")] == [403, 200, 429]
    assert [get("/v1/models", token) for token in ("wrong", "other")] == [401, 401]
    assert denied(key="slow", code="forbidden") == denied(key="slow", code="rate_limited") == 1
    assert denied(key="anonymous", code="unauthorized") == 2

    assert denied(server.client.add_key("all", "read")["token"]) == 4
    assert denied(server.client.add_key("team", "read", backends="team-*")["token"]) is None
    server.client.revoke_key("slow")
    assert denied(key="slow") is None
