"""What a hung backend costs a healthy one, and what waiting requests and large answers cost the server.

    .venv/bin/python benchmarks/isolation.py

Exits with 1 if a target is missed.
"""

import http.client
import json
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import Server, report, running

MODELS = {
    "healthy": "return items",
    "hung": "__import__('time').sleep(3600)",
    "large": "return ['x' * 1_000_000 for _ in items]",
}
ROUNDS = 5
REQUESTS_PER_ROUND = 3000


def start(server: Server, folder: Path, name: str) -> None:
    (folder / name).mkdir()
    handler = f"class Model:\n    def predict(self, items, contexts):\n        {MODELS[name]}\n"
    (folder / name / "handler.py").write_text(handler)
    server.client.start(name, server.client.import_model(folder / name)["name"], drain_timeout=0)


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


@contextmanager
def waiting_clients(server: Server, count: int) -> Iterator[int]:
    """Each has a connection of its own to the hung backend. Gives the number that wait in its queue."""
    head = b"POST /api/v1/backends/hung/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 12\r\n\r\n"
    with ExitStack() as connections:
        for _ in range(count):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.sendall(head + b'{"input": 1}')
        wait_until(lambda: server.client.backend("hung")["queue"] == count)
        yield server.client.backend("hung")["queue"]
    wait_until(lambda: server.client.backend("hung")["queue"] == 0)


def hang(server: Server, folder: Path) -> None:
    """Start the hung backend, and give its worker a job to hang on."""
    start(server, folder, "hung")
    server.http.post("/api/v1/backends/hung/jobs", json={"input": 1}).raise_for_status()
    wait_until(lambda: bool(server.client.backend("hung")["batch_sizes"]))


def p99_ms(server: Server) -> float:
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    times = []
    for _ in range(REQUESTS_PER_ROUND):
        sent = time.perf_counter()
        connection.request("POST", "/api/v1/backends/healthy/predict", b'{"input": 1}')
        if json.load(connection.getresponse()).get("output") != 1:
            sys.exit("the healthy backend did not answer")
        times.append(1000 * (time.perf_counter() - sent))
    connection.close()
    return statistics.quantiles(times, n=100)[-1]


def hung_neighbour(server: Server, folder: Path) -> Iterator[bool]:
    start(server, folder, "healthy")
    hang(server, folder)
    alone, beside = [], []
    for _ in range(ROUNDS):
        alone.append(p99_ms(server))
        with waiting_clients(server, 500):
            beside.append(p99_ms(server))
    report("A healthy backend's p99, alone", statistics.median(alone), "ms")
    report("The same beside 500 clients of a hung one", statistics.median(beside), "ms")
    yield report("Their ratio", statistics.median(beside) / statistics.median(alone), "x", 2)


def many_waiting(server: Server, folder: Path) -> Iterator[bool]:
    hang(server, folder)
    before = server.peak_mb()
    with waiting_clients(server, 5000) as held:
        yield report("Requests held, of 5,000", held, "", 5000, at_least=True)
        yield report("Peak memory that they add", server.peak_mb() - before, "MB", 150)


def large_answer(server: Server, folder: Path) -> Iterator[bool]:
    start(server, folder, "large")
    before = server.peak_mb()
    with server.http.stream(
        "POST", "/api/v1/backends/large/predict", json={"inputs": [0] * 400}, timeout=60
    ) as reply:
        size = sum(map(len, reply.raise_for_status().iter_raw())) / 1e6
    yield report(
        f"Peak memory added by an answer of {size:.0f} MB", server.peak_mb() - before, "MB", 1.2 * size
    )


def main() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    results: list[bool] = []
    for measure in (hung_neighbour, many_waiting, large_answer):
        with tempfile.TemporaryDirectory() as folder, running(Path(folder) / "storage") as server:
            results += measure(server, Path(folder))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
