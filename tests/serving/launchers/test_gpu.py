"""A server on a GPU. The device logic is tested on a fake, and under the `gpu` mark on a real card."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from backends.devices.cuda import Cuda
from backends.devices.rocm import Rocm
from tests import bundles
from tests.fakes import gpu
from tests.servers import Server, refused, wait_until

MIB = 1 << 20
REAL = next((each.name for each in (Cuda(), Rocm()) if not each.unavailable()), None)
needs_gpu = pytest.mark.skipif(not REAL, reason="there is no GPU")
on_both = pytest.mark.parametrize(
    "server", ["fake", pytest.param("real", marks=[pytest.mark.gpu, needs_gpu])], indirect=True
)
on_real = pytest.mark.parametrize(
    "server", [pytest.param("real", marks=[pytest.mark.gpu, needs_gpu])], indirect=True
)

HANDLER = """
    import os
    import torch

    class Model:
        def __init__(self, context):
            self.share_at_load = torch.cuda.get_per_process_memory_fraction()
            self.weights = self.take(context.options.get("weights", 64), context)
            self.held_when_emptied = []
            empty_cache = torch.cuda.empty_cache

            def noting():
                self.held_when_emptied.append(torch.cuda.memory_allocated() >> 20)
                empty_cache()

            torch.cuda.empty_cache = noting

        def take(self, size, context):
            return torch.empty(size << 20, dtype=torch.uint8, device=context.device)

        def predict(self, items, contexts):
            device = contexts[0].device
            if "poison" in items:
                torch.ones(1, device=device)[torch.tensor([5], device=device)]
            blocks = [self.take(size, contexts[0]) for size in items if size != "poison"]
            return [self.report(item) for item in items]

        def report(self, item):
            return {
                "item": item,
                "pid": os.getpid(),
                "cards": torch.cuda.device_count(),
                "limit": round(self.share_at_load * torch.cuda.get_device_properties(0).total_memory) >> 20,
                "held_when_emptied": self.held_when_emptied,
                "reserved": torch.cuda.memory_reserved() >> 20,
                "fast": [torch.backends.cudnn.allow_tf32, torch.backends.mha.get_fastpath_enabled()],
            }
"""


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    variables = gpu.install(tmp_path_factory.mktemp("gpu")) if request.param == "fake" else {}
    running = Server(tmp_path_factory.mktemp("server"), **variables)
    running.device = "cuda" if variables else REAL
    yield running
    running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture
def start(server, folder, name):
    model = server.add(folder({"handler.py": HANDLER}), name)
    return lambda **settings: server.client.start("b", model, **settings)


@on_both
def test_auto_takes_the_gpu_and_the_cap_comes_before_the_model(server, start):
    status = start(memory_limit="1GiB", strict_math=True)
    assert status["device"] == f"{server.device}:0"
    assert "GiB), auto" in status["device_reason"]
    seen = server.output("b", 0)
    assert (seen["cards"], seen["limit"], seen["fast"]) == (1, 1024, [False, False])


@pytest.mark.parametrize("server", ["fake"], indirect=True)
def test_workers_spread_over_the_cards_and_a_new_one_keeps_its_place(server, start):
    def places():
        return [
            each["device"] for each in server.client.backend("b")["workers"] if each["state"] == "Running"
        ]

    status = start(workers=3)
    assert (places(), status["device"]) == (["cuda:0", "cuda:1", "cuda:0"], "cuda:0, cuda:1")
    assert "Card 2" in status["device_reason"]
    os.kill(victim := status["workers"][1]["pid"], 9)
    wait_until(lambda: victim not in server.pids("b") and places() == ["cuda:0", "cuda:1", "cuda:0"])


@on_both
def test_a_limit_above_the_card_or_below_the_model_is_refused(start):
    with refused("load_failed", "memory_limit is 1024 GiB"):
        start(memory_limit="1TiB")
    with refused("load_failed", "OutOfMemoryError", "raise memory_limit"):
        start(memory_limit="256MiB", options={"weights": 300})


@on_both
def test_a_batch_that_does_not_fit_is_freed_and_run_in_parts(server, start):
    [worker] = start(memory_limit="1GiB")["workers"]
    outputs = server.client.predict_many("b", [400, 402, 404, 406])["outputs"]
    assert [each["item"] for each in outputs] == [400, 402, 404, 406]
    assert outputs[0]["held_when_emptied"][0] == 64
    reply = server.http.post("/api/v1/backends/b/predict", json={"inputs": [2, 1000]})
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"]) == (503, "out_of_memory", "inputs[1]")
    assert "Process" not in error["message"]
    assert server.output("b", 900)["pid"] == worker["pid"]


@pytest.mark.slow
@on_both
def test_the_cache_is_released_after_a_burst_but_not_within_the_slack(server, start):
    def after_a_pause():
        time.sleep(1.5)  # The worker has to hear nothing for a while, so this cannot be polled.
        return server.output("b", 0)

    start()
    assert server.output("b", 100)["reserved"] >= 164
    assert after_a_pause()["held_when_emptied"] == []
    assert server.output("b", 1000)["reserved"] >= 1064
    assert wait_until(lambda: after_a_pause()["reserved"] < 100)
    assert server.output("b", 1000)["reserved"] >= 1064
    assert wait_until(lambda: server.output("b", 1)["reserved"] < 100)  # With no pause at all.


@on_both
def test_an_error_that_spoils_the_context_replaces_the_worker_and_fails_one_request(server, start):
    [worker] = start()["workers"]
    with ThreadPoolExecutor(8) as pool:
        poison = pool.submit(server.output, "b", "poison")
        others = [pool.submit(server.output, "b", size) for size in range(7)]
        assert [each.result()["item"] for each in others] == [*range(7)]
        with refused("worker_crashed"):
            poison.result()
    assert server.output("b", 1)["pid"] != worker["pid"]


@on_real
@pytest.mark.parametrize(
    ("source", "item"),
    [
        ("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english", "I love it"),
        ("hf:sentence-transformers/all-MiniLM-L6-v2", "I love it"),
        ("hf:distilbert/distilgpt2", "Once upon a time"),
        ("onnx", [[1.5, 2]]),
        ("torch", [[1.5, 2]]),
    ],
)
def test_each_runtime_answers_as_on_the_cpu(server, tmp_path, name, source, item):
    import torch

    from backends.execution.comparing import difference

    if source == "onnx":
        (source := tmp_path / "m.onnx").write_bytes(bundles.onnx_model().SerializeToString())
    elif source == "torch":
        program = torch.export.export(torch.nn.Linear(2, 3).eval(), (torch.ones(1, 2),))
        torch.export.save(program, source := tmp_path / "m.pt2")
    parameters = {"temperature": 0, "max_tokens": 8} if "gpt" in str(source) else {}
    model, answers = server.add(source, name), []
    for device in ("cpu", server.device):
        assert server.client.start(device, model, device=device, strict_math=True)["device"].startswith(
            device
        )
        answers.append(server.output(device, item, **parameters))
    assert difference(*answers, tolerance=1e-3) is None


@on_real
def test_batched_generation_over_a_shared_prefix_equals_the_cpus(server, name):
    model = server.add("hf:HuggingFaceTB/SmolLM2-135M-Instruct", name)
    prompts = [f"{'It rained all day. ' * count}In the evening," for count in (1, 5, 80, 81)]
    answers = []
    for device in ("cpu", server.device):
        server.client.start(device, model, device=device, strict_math=True, options={"dtype": "float32"})
        with ThreadPoolExecutor(len(prompts)) as clients:
            asked = [
                clients.submit(server.output, device, each, temperature=0, max_tokens=8)
                for each in prompts * 2
            ]
        answers.append([each.result() for each in asked])
    assert answers[0] == answers[1]
