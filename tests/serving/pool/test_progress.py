"""A request that reports progress, with models whose pace the test controls."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests import bundles
from tests.servers import refused, wait_until

pytestmark = pytest.mark.slow

PLUGIN = """
    import os, time
    from modelbay import Runtime, Step, StreamingRunner, hookimpl

    class Waiter(StreamingRunner):
        def step(self, items, contexts):
            time.sleep(0.1)  # Longer than a queue needs to find that a request is overdue.
            mark = contexts[0].options["mark"]
            for item, context in zip(items, contexts):
                if item["progress"]:
                    context.report_progress()
            return [Step(None, os.path.exists(item["gate"]), mark) for item in items]

    class Waits(Runtime):
        name = "waits"

        def load(self, bundle, context):
            return Waiter()

    @hookimpl
    def modelbay_runtimes():
        return [Waits()]
"""


def test_progress_outlasts_the_timeout_a_crash_and_a_switch_and_is_not_replayed(launch, folder, tmp_path):
    server = launch(PYTHONPATH=str(folder(bundles.plugin("waits", PLUGIN))))
    old, new = (
        server.add(folder({"model.yaml": f"impl: waits\noptions: {{mark: {mark}}}", "a": ""}), "m")
        for mark in ("old", "new")
    )
    server.client.start("b", old, timeout=2, worker_timeout=1.9, drain_timeout=0)
    gate = tmp_path / "gate"
    with ThreadPoolExecutor() as pool:
        try:
            moving = pool.submit(server.output, "b", {"gate": str(gate), "progress": True})
            wait_until(lambda: server.client.backend("b")["batch_sizes"])
            with refused("deadline_exceeded"):
                server.output("b", {"gate": str(gate), "progress": False})
            [worker] = server.pids("b")
            os.kill(worker, signal.SIGKILL)
            wait_until(lambda: server.output("b", {"gate": "/", "progress": False}))
            server.client.switch("b", new)
            with refused("deadline_exceeded"):
                server.output("b", {"gate": str(gate), "progress": False})
        finally:
            gate.touch()
    assert moving.result() == "new"

    gate.unlink()  # A replay of the long request would now never end.
    assert server.client.switch("b", old)["state"] == "Running"


def test_a_handler_that_reports_progress_outlasts_both_timeouts(server, folder, name):
    handler = """
        import pickle, time
        from concurrent.futures import ThreadPoolExecutor

        class Model:
            first = None

            def predict(self, items, contexts):
                self.first = self.first or contexts[0]
                pickle.loads(pickle.dumps(contexts[0])).report_progress()
                if items == ["thread"]:
                    ThreadPoolExecutor().submit(contexts[0].report_progress).result()
                for _ in range(items[0]):
                    time.sleep(0.1)
                    contexts[0].report_progress()
                    self.first.report_progress()
                return items
    """
    server.client.start("b", server.add(folder({"handler.py": handler}), name), timeout=2, worker_timeout=1.5)
    workers = server.pids("b")
    assert [server.output("b", tenths) for tenths in (0, 25)] == [0, 25]
    with refused("model_error", "on the thread"):
        server.output("b", "thread")
    assert server.pids("b") == workers

    with pytest.raises(httpx.ReadTimeout):  # Reports on a request that has been given up do not count.
        server.http.post("/api/v1/backends/b/predict", json={"input": 10**6}, timeout=0.5)
    wait_until(lambda: workers[0] not in server.pids("b"))
