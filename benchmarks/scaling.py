"""Measure what a switch, many backends and a larger request cost. Exits with 1 if a target is missed.

.venv/bin/python benchmarks/scaling.py
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from harness import MB, Server, report, running, timed

from serving.cli import loadgen

ROUNDS = 5
HANDLER = """
import time

class Model:
    def predict(self, items, contexts):
        {pause}
        return [len(item) for item in items]
"""


def add(server: Server, folder: Path, pause: str = "pass") -> str:
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/handler.py").write_text(HANDLER.format(pause=pause))
    return "{name}:{version}".format(**server.client.import_model(folder / "model"))


def under_load(server: Server, id: str, clients: int, seconds: float) -> loadgen.Level:
    url = f"{server.client.url}/api/v1/backends/{id}/predict"
    level = loadgen.run(url, None, [b'{"input": [1, 2, 3, 4]}'], clients, seconds)
    if level.errors:
        sys.exit(f"requests failed: {level.errors}")
    return level


def switching(folder: Path) -> list[bool]:
    steady, during = [], []
    with running(folder / "switching") as server, ThreadPoolExecutor() as background:
        versions = itertools.cycle([add(server, folder, f"time.sleep(0.005)  # {each}") for each in "ab"])
        server.client.start("b", next(versions))
        under_load(server, "b", 16, 1)
        for _ in range(ROUNDS):
            steady.append(under_load(server, "b", 16, 4).max_ms)
            level = background.submit(under_load, server, "b", 16, 4)
            time.sleep(0.2)
            server.client.switch("b", next(versions))
            if level.done():
                sys.exit("the switch outlasted the load")
            during.append(level.result().max_ms)
    report("A 5 ms model, 16 clients: the worst latency", statistics.median(steady), "ms")
    report("  with a switch", statistics.median(during), "ms")
    return [report("  ratio", statistics.median(during) / statistics.median(steady), "", 3)]


def many_backends(folder: Path) -> list[bool]:
    with running(folder / "one") as one, running(folder / "fifty") as fifty:
        for server, count in ((one, 1), (fifty, 50)):
            model = add(server, folder)
            for number in range(count):
                server.client.start(f"b{count - number}", model)
        rounds = [[under_load(each, "b1", 1, 1).p50_ms for each in (one, fifty)] for _ in range(2 * ROUNDS)]
        report("The server's memory for each further backend", (fifty.peak_mb() - one.peak_mb()) / 49, "MB")
    few, many = map(statistics.median, zip(*rounds, strict=True))
    report("The median at 1 client, with 1 backend", few, "ms")
    report("  with 50", many, "ms")
    return [report("  ratio", many / few, "", 1.2)]


def request_of(count: int, *, binary: bool) -> dict[str, object]:
    values = np.random.default_rng(0).random(count, np.float32)
    if not binary:
        return {
            "url": "/api/v1/backends/b/predict",
            "content": json.dumps({"input": values.tolist()}).encode(),
        }
    tensor = {
        "name": "input",
        "datatype": "FP32",
        "shape": [count],
        "parameters": {"binary_data_size": 4 * count},
    }
    head = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    return {"url": "/v2/models/b/infer", "content": head + values.tobytes(), "headers": headers}


def family_peak_mb(server: Server) -> float:
    files = (Path(f"/proc/{each.pid}/status") for each in psutil.Process(server.process.pid).children(True))
    lines = (line for file in files for line in file.read_text().splitlines())
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")) / MB


def larger_request(folder: Path, *, binary: bool) -> list[bool]:
    """Each size has a server of its own, as memory that one has taken would hide the other's need."""
    with running(folder / f"small-{binary}") as small, running(folder / f"large-{binary}") as large:
        sides, megabytes = (
            [(small, request_of(150_000, binary=binary)), (large, request_of(1_500_000, binary=binary))],
            [],
        )
        for server, request in sides:
            server.client.start("b", add(server, folder))
            server.http.post(**request_of(1, binary=binary)).raise_for_status()
            before = family_peak_mb(server)
            server.http.post(**request).raise_for_status()
            megabytes.append(family_peak_mb(server) - before)
        rounds = [[seconds_for(*side) for side in sides] for _ in range(4 * ROUNDS)]
    seconds = [*map(statistics.median, zip(*rounds, strict=True))]
    print(f"150,000 numbers and ten times as many, as {'a binary tensor' if binary else 'JSON'}")
    print("  {:.4f} and {:.4f} s; {:.1f} and {:.1f} MB".format(*seconds, *megabytes))
    return [
        report("  ratio of times", seconds[1] / seconds[0], "", 10),
        report("  ratio of the memory added at the peak", megabytes[1] / megabytes[0], "", 10),
    ]


def seconds_for(server: Server, request: dict[str, object]) -> float:
    return timed(lambda: server.http.post(**request).raise_for_status())


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="modelbay-benchmark-") as name:
        folder = Path(name)
        results = switching(folder) + many_backends(folder)
        results += larger_request(folder, binary=True) + larger_request(folder, binary=False)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
