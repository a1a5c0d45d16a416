"""The batch route: rows fail alone, and take nothing from live traffic."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import bundles
from tests.fakes import ticker
from tests.servers import refused, wait_until

pytestmark = pytest.mark.slow


def rows(*inputs):
    return [{"input": each} for each in inputs]


def codes(answer):
    return [
        result["error"]["code"] if "error" in result else result["output"]["echo"]
        for result in answer["results"]
    ]


def test_each_row_gets_an_output_or_an_error(server, puppet, name):
    server.client.start("b", server.add(puppet()), max_queue=2)
    answer = server.client.predict_batch("b", rows(1, "refuse", None, "poison", 2, "segfault", 3))
    assert codes(answer) == [1, "invalid_input", None, "model_error", 2, "worker_crashed", 3]
    assert answer["results"][1]["error"]["message"] == "not this one"
    assert (answer["model"]["name"], answer["model"]["version"]) == (name, "1")

    for body, status, cause in [
        ({"rows": []}, 400, "at least one row"),
        ({"rows": [1]}, 400, "must be a list of"),
        ({"rows": [{"input": 1, "id": 2}]}, 400, "unknown field `id`"),
        ({"rows": [{"input": 1, "parameters": 2}]}, 400, '"parameters"'),
        ({"inputs": [1]}, 400, "unknown field `inputs`"),
        ({"rows": rows(*range(2001))}, 413, "more than 2,000 rows"),
    ]:
        reply = server.http.post("/api/v1/backends/b/batch", json=body)
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), reply.text
    with refused("backend_not_found"):
        server.client.predict_batch("other", rows(1))


def test_clients_go_first_and_keep_their_room_and_rows_outwait_the_timeout(launch, puppet, tmp_path):
    server = launch(MODELBAY_MAX_REQUESTS="2")
    notes, gate = tmp_path / "notes", tmp_path / "gate"
    server.client.start("b", server.add(puppet(notes=str(notes))), max_queue=2, max_batch_size=1)
    with ThreadPoolExecutor() as threads:
        batch = threads.submit(server.client.predict_batch, "b", rows({"wait": str(gate)}, "r1", "r2", "r3"))
        wait_until((tmp_path / "gate.reached").exists)
        assert server.client.backend("b")["queue"] == 0
        clients = [threads.submit(server.output, "b", "live") for _ in range(2)]
        wait_until(lambda: server.client.backend("b")["queue"] == 2)
        gate.touch()
        assert [client.result()["echo"] for client in clients] == ["live", "live"]
        assert codes(batch.result())[1:] == ["r1", "r2", "r3"]
    assert notes.read_text().splitlines()[1:] == ["live", "live", "r1", "r2", "r3"]

    server.client.set("b", timeout=1, options={"item_delay": 0.05})
    assert codes(server.client.predict_batch("b", rows(*range(25)))) == list(range(25))


def test_rows_stay_out_of_the_replay_sample_and_of_a_canary(server, puppet):
    server.client.start("b", server.add(puppet(mark="old")))
    server.client.predict_batch("b", rows(1, 2))
    assert server.client.backend("b")["sample"] == 0

    server.client.switch("b", server.add(puppet(mark="new")), canary=99, max_failures=1)
    before = server.client.backend("b")["rollout"]
    answer = server.client.predict_batch("b", rows(1, "poison"))
    assert (answer["model"]["version"], answer["results"][0]["output"]["mark"]) == ("1", "old")
    assert server.client.backend("b")["rollout"] == before

    server.client.promote("b", probation=600, force=True)
    answer = server.client.predict_batch("b", rows("poison", "segfault", 1))
    assert (answer["model"]["version"], codes(answer)) == ("2", ["model_error", "worker_crashed", 1])
    rollout = server.client.backend("b")["rollout"]
    assert (rollout["status"], rollout["trial"]["failures"], rollout["trial"]["deaths"]) == (
        "probation",
        0,
        0,
    )


def test_generations_leave_a_place_for_a_client(launch, folder, tmp_path):
    server = launch(PYTHONPATH=ticker.install(tmp_path / "plugins"))
    server.client.start("b", server.add(folder(ticker.bundle("ab")), "ticker"), max_batch_size=4)
    gate = tmp_path / "gate"
    with ThreadPoolExecutor() as threads:
        prompts = [{"prompt": str(gate)}] * 6 + [{"prompt": "bad"}]
        batch = threads.submit(server.client.predict_batch, "b", rows(*prompts))
        try:
            wait_until(lambda: "3" in server.client.backend("b")["batch_sizes"])
            assert server.output("b", {"prompt": "/"}) == {"text": "ab"}
            assert not batch.done()
        finally:
            gate.touch()
        results = batch.result()["results"]
    # The last three began only once the gate was open, so they ended at their first step.
    assert [result["output"]["text"] for result in results[:6]] == ["abab"] * 3 + ["ab"] * 3
    assert results[6]["error"]["message"] == "a bad prompt"


def test_the_inputs_are_listed_unless_a_handler_reads_them_first(server, folder, name):
    model = {"model.onnx": bundles.onnx_model().SerializeToString()}
    server.client.start("b", server.add(folder(model), name))
    assert server.client.inputs("b") == {"inputs": server.client.backend("b")["inputs"], "handler": False}
    assert server.client.inputs("b")["inputs"][0]["name"] == "x"
    handler = {"handler.py": "def preprocess(item, context):\n    return item\n"}
    server.client.switch("b", server.add(folder(model | handler), name))
    assert server.client.inputs("b") == {"inputs": [], "handler": True}
