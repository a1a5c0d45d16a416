"""Measure what a request costs on a Ray cluster, beside local workers.

    .venv/bin/python -m benchmarks.cluster

Both nodes run on this machine, in a network namespace that has only loopback.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from serving.cli import loadgen
from tests.cluster.nodes import ADDRESS, ISOLATED, two_nodes
from tests.servers import Server

ROUNDS, SECONDS = 3, 3
HANDLER = """
import time

class Model:
    def predict(self, items, contexts):
        time.sleep(contexts[0].options["seconds"])
        return [len(item) for item in items]
"""
CASES = [  # The model's seconds for a batch, the clients, and the size of an input.
    (0, 1, 10),
    (0, 64, 10),
    (0, 1, 600_000),
    (0.05, 1, 10),
    (0.05, 64, 10),
]


def measure(folder: Path) -> None:
    (folder / "handler.py").write_text(HANDLER)
    with ExitStack() as stack:
        cluster = stack.enter_context(two_nodes())
        servers = [
            Server(folder / "local"),
            Server(folder / "ray", "--cluster", ADDRESS, **cluster.variables),
        ]
        for server, share in zip(servers, ({}, {"cpus": 0.25}), strict=True):
            stack.callback(server.stop)
            model = server.add(folder / "handler.py", "m")
            for seconds in {seconds for seconds, _, _ in CASES}:
                server.client.start(f"b{seconds}", model, workers=2, options={"seconds": seconds}, **share)
        print("model ms, clients, bytes | median ms: local, ray | requests/s: local, ray")
        for seconds, clients, size in CASES:
            bodies, rounds = [json.dumps({"input": "x" * size}).encode()], [[], []]
            for _, (side, server) in itertools.product(range(ROUNDS + 1), enumerate(servers)):
                url = f"{server.url}/api/v1/backends/b{seconds}/predict"
                rounds[side].append(level := loadgen.run(url, None, bodies, clients, SECONDS))
                if level.errors:
                    sys.exit(f"requests failed: {level.first_error}")
            figures = (
                f"{statistics.median(getattr(each, name) for each in side[1:]):9.1f}"  # The first warms up.
                for name in ("p50_ms", "requests_per_second")
                for side in rounds
            )
            print(f"{1000 * seconds:4.0f} {clients:4} {size:8}", *figures, flush=True)


if __name__ == "__main__":
    if sys.argv[1:] != ["inside"]:
        sys.exit(subprocess.call([*ISOLATED, sys.executable, "-m", "benchmarks.cluster", "inside"]))
    with tempfile.TemporaryDirectory() as temporary:
        measure(Path(temporary))
