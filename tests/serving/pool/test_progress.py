"""A request that reports progress, with a plugin whose pace the test controls."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import refused, wait_until

pytestmark = pytest.mark.slow

PLUGIN = """
    import os, time
    from modelbay import Runtime, Step, StreamingRunner, hookimpl

    class Waiter(StreamingRunner):
        def step(self, items, contexts):
            time.sleep(0.01)
            mark = contexts[0].options["mark"]
            return [Step(None, os.path.exists(item["gate"]), mark, item["progress"]) for item in items]

    class Waits(Runtime):
        name = "waits"

        def load(self, bundle, context):
            return Waiter()

    @hookimpl
    def modelbay_runtimes():
        return [Waits()]
"""


def test_progress_outlasts_the_timeout_a_crash_and_a_switch_and_is_not_replayed(launch, folder, tmp_path):
    files = {
        "waits.py": PLUGIN,
        "waits-1.dist-info/METADATA": "Name: waits\nVersion: 1\n",
        "waits-1.dist-info/entry_points.txt": "[modelbay]\nwaits = waits\n",
    }
    server = launch(PYTHONPATH=str(folder(files)))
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
