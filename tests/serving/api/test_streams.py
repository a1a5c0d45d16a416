"""Streams and the /v1 routes' plumbing, with a plugin whose pace the test controls."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import zstandard

from tests.fakes import ticker as ticks
from tests.scraping import scraped
from tests.servers import Server, is_gone, refused, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    plugins = ticks.install(tmp_path_factory.mktemp("plugins"))
    running = Server(tmp_path_factory.mktemp("server"), PYTHONPATH=plugins)
    yield running
    running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture
def ticker(server, folder, name):
    return lambda mark: server.add(folder(ticks.bundle(mark)), name)


@pytest.fixture
def complete(server):
    def create(prompt, model="b", **more):
        return client.completions.create(model=model, prompt=str(prompt), **more)

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield create


def test_a_switch_lets_an_open_stream_finish_on_the_old_version(server, ticker, complete, name, tmp_path):
    server.client.start("b", ticker("a"), drain_timeout=0)
    old, stream = server.pids("b"), complete(tmp_path / "gate", stream=True)
    with ThreadPoolExecutor() as pool:
        switch = pool.submit(server.client.switch, "b", ticker("b"))
        wait_until(lambda: server.client.backend("b")["state"] == "Cleaning")
        assert complete("/").choices[0].text == "b"
        (tmp_path / "gate").touch()
        chunks = [*stream]
    assert {(each.choices[0].text, each.model_version) for each in chunks[:-1]} == {("a", f"{name}:1")}
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert switch.result()["state"] == "Running"
    assert all(map(is_gone, old))


def test_a_dead_worker_ends_a_stream_with_an_error_and_other_requests_run_again(
    server, ticker, complete, tmp_path
):
    server.client.start("b", ticker("a"))
    stream = complete(tmp_path / "gate", stream=True)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(complete, tmp_path / "gate")
        wait_until(lambda: "2" in server.client.backend("b")["batch_sizes"])
        os.kill(server.pids("b")[0], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="SIGKILL") as caught:
            list(stream)
        (tmp_path / "gate").touch()
    assert caught.value.body["code"] == "worker_crashed"
    assert whole.result().choices[0].finish_reason == "stop"


def test_a_client_that_leaves_stops_its_generation(server, ticker, complete, tmp_path):
    server.client.start("b", ticker("a"), max_batch_size=1, timeout=30)
    complete(tmp_path / "never", stream=True).close()
    assert complete("/").choices[0].text == "a"  # There is room for only one.
    assert scraped(server, "requests_total", code="cancelled") == 1


@pytest.mark.slow
def test_a_stream_may_outlast_the_timeout_while_it_moves(server, ticker, complete, tmp_path):
    server.client.start("b", ticker("a"), timeout=2, worker_timeout=1.9)
    stream = complete(tmp_path / "gate", stream=True)
    with pytest.raises(openai.APIStatusError, match="504"):
        complete(tmp_path / "never")
    (tmp_path / "gate").touch()
    assert [*stream][-1].choices[0].finish_reason == "stop"


def test_a_stream_that_fails_before_its_first_piece_has_a_status(server, ticker, complete):
    server.client.start("b", ticker("a"))
    with pytest.raises(openai.BadRequestError, match="a bad prompt"):
        complete("bad", stream=True)
    with pytest.raises(openai.BadRequestError, match="best_of"):
        complete("/", best_of=2)
    with pytest.raises(openai.BadRequestError, match="logprobs: expected a whole number"):
        complete("/", logprobs=False)
    assert complete("/", max_tokens=5.0, best_of=1, user="someone", seed=None).choices[0].text == "a"


def test_a_model_is_an_id_an_alias_or_the_only_one(server, ticker, puppet, complete):
    def unnamed():
        return server.http.post("/v1/engines/codegen/completions", json={"prompt": "/"})

    server.client.start("b", ticker("a"), aliases=["org/name"])
    server.client.start("other", server.add(puppet()))
    assert complete("/", "org/name").model == unnamed().json()["model"] == "b"
    assert server.http.get("/v1/models/org/name").json()["task"] == "text-generation"
    with pytest.raises(openai.NotFoundError, match="no model 'gpt-4'"):
        complete("/", "gpt-4")
    with pytest.raises(openai.BadRequestError, match="needs text-generation"):
        complete("/", "other")
    with refused("backend_exists", "org/name"):
        server.client.start("c", ticker("c"), aliases=["org/name"])
    server.client.set("b", aliases=None)
    server.client.start("c", ticker("c"), aliases=["org/name"])
    assert complete("/", "org/name").choices[0].text == "c"
    assert "choose from: b, c" in unnamed().json()["error"]["message"]
    with refused("backend_exists", "org/name"):
        server.client.rollback("b")


def test_the_editor_token_opens_nothing(launch):
    server = launch(MODELBAY_TOKEN="secret")
    given = server.http.get("/copilot_internal/v2/token").json()
    assert [*given] == ["token", "expires_at", "refresh_in"]
    assert (
        server.http.get("/v1/models", headers={"Authorization": f"Bearer {given['token']}"}).status_code
        == 401
    )


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (zstandard.compress(b'{"prompt": "/"}'), 200),
        (zstandard.compress(b" " * (65 << 20)), 413),
        (b"{}{}{}{}", 400),
    ],
    ids=["good", "too-large", "not-zstd"],
)
def test_zstd_bodies(server, ticker, content, status):
    server.client.start("b", ticker("a"))
    assert (
        server.http.post("/v1/completions", content=content, headers={"Content-Encoding": "zstd"}).status_code
        == status
    )


def test_a_python_model_can_serve_a_route_whose_task_it_declares(server, folder, complete):
    handler = """
        class Model:
            def predict(self, items, contexts):
                return [{"text": item["prompt"]} if item["prompt"] else 1 for item in items]
    """
    server.client.start(
        "b", server.add(folder({"handler.py": handler, "model.yaml": "task: text-generation"}))
    )
    assert [each.choices[0].text for each in complete("hello", stream=True)] == ["hello"]
    with pytest.raises(openai.InternalServerError, match="does not suit this route"):
        complete("")


@pytest.mark.parametrize("operation", ["stop", "rollback"])
@pytest.mark.slow
def test_an_old_versions_stream_holds_up_neither_stop_nor_rollback(
    server, ticker, complete, tmp_path, operation
):
    server.client.start("b", ticker("a"), drain_timeout=0)
    stream = complete(tmp_path / "never", stream=True)
    server.client.switch("b", ticker("b"), wait=False)
    wait_until(lambda: server.client.backend("b")["state"] == "Cleaning")
    getattr(server.client, operation)("b")
    with pytest.raises(openai.APIError, match=f"ended by a {operation}"):
        list(stream)


@pytest.mark.slow
def test_requests_run_again_together_and_one_that_keeps_crashing_fails_alone(
    server, ticker, complete, tmp_path
):
    def steps_of_two():
        return server.client.backend("b")["batch_sizes"].get("2", 0)

    server.client.start("b", ticker("a"))
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(complete, tmp_path / "gate") for _ in range(2)]
        wait_until(steps_of_two)
        [victim] = server.pids("b")
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: victim not in server.pids("b"))
        before = steps_of_two()
        wait_until(lambda: steps_of_two() > before, 20)
        (tmp_path / "gate").touch()
    assert [each.result().choices[0].finish_reason for each in answers] == ["stop"] * 2
    with pytest.raises(openai.InternalServerError, match="exited with status 1"):
        complete("crash")
    assert complete("/").choices[0].text == "a"


def test_in_probation_a_stream_that_fails_before_its_first_piece_comes_from_the_old_version(
    server, ticker, complete, tmp_path
):
    server.client.start("b", ticker("a"))
    server.client.switch("b", ticker("x"), probation=600, max_failures=1)
    assert "".join(each.choices[0].text for each in complete(tmp_path, stream=True)) == "a"
    wait_until(lambda: server.client.backend("b")["rollout"]["status"] == "rolled_back")
