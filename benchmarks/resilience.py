"""Whether the server stays level over many switches, and stays responsive when it is overloaded.

    .venv/bin/python benchmarks/resilience.py

Exits with 1 if a target is missed.
"""

import http.client
import json
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from harness import MB, Server, report, running

HANDLER = """import time

class Model:
    def predict(self, items, contexts):
        time.sleep(contexts[0].options["seconds"])
        return items
"""
SWITCHES = 200
SECONDS_PER_REQUEST = 0.02
OVERLOAD_SECONDS = 15


def add(server: Server, folder: Path, seconds: float) -> str:
    folder.mkdir(exist_ok=True)
    (folder / "handler.py").write_text(HANDLER)
    (folder / "model.yaml").write_text(f"options: {{seconds: {seconds}}}")
    return "m:" + server.client.import_model(folder, name="m")["version"]


def held(server: Server) -> tuple[float, int, int]:
    """The server's memory, threads and open files."""
    time.sleep(1)  # For the last switch's threads to end.
    process = psutil.Process(server.process.pid)
    return process.memory_info().rss / MB, process.num_threads(), process.num_fds()


def switching(server: Server, folder: Path) -> list[bool]:
    models = [add(server, folder, seconds) for seconds in (0, 0.0001)]
    server.client.start("b", models[0])
    ways = [{}, {"strategy": "replace"}, {"canary": 50}, {"shadow": True}, {"probation": 600}]

    def switch(count: int) -> None:
        for number in range(count):
            status = server.client.switch("b", models[1 - number % 2], **ways[number % len(ways)])
            for item in range(10):
                server.client.predict("b", [number, item])
            if status["rollout"]["trial"]:
                server.client.promote("b")

    switch(20)
    before = held(server)
    switch(SWITCHES)
    after = held(server)
    server.client.stop("b")
    print(f"Before {SWITCHES} switches: {before[0]:.0f} MB, {before[1]} threads, {before[2]} open files")
    return [
        report("Memory added by them", after[0] - before[0], "MB", 5),
        report("Threads added", after[1] - before[1], "", 3),
        report("Open files added", after[2] - before[2], "", 3),
    ]


def overload(server: Server, folder: Path) -> list[bool]:
    """Each of the clients keeps to a timetable, and together they offer ten times what the model can do."""
    server.client.start("slow", add(server, folder, SECONDS_PER_REQUEST), max_batch_size=1, max_queue=16)
    clients, start = 100, time.monotonic() + 1
    interval, end = clients * SECONDS_PER_REQUEST / 10, start + OVERLOAD_SECONDS
    times: dict[int | str, list[float]] = {200: [], 429: [], "live": []}

    def send(first: float, every: float, path: str, body: str | None) -> None:
        connection, due = http.client.HTTPConnection("127.0.0.1", server.port), first
        while due < end and time.monotonic() < end:
            time.sleep(max(0, due - time.monotonic()))
            sent, due = time.perf_counter(), due + every
            connection.request("POST" if body else "GET", path, body)
            reply = connection.getresponse()
            reply.read()
            times.setdefault(reply.status if body else "live", []).append(1000 * (time.perf_counter() - sent))

    predict = ("/api/v1/backends/slow/predict", json.dumps({"input": 1}))
    plans = [(start + interval * number / clients, interval, *predict) for number in range(clients)]
    threads = [
        threading.Thread(target=send, args=each) for each in (*plans, (start, 0.02, "/health/live", None))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    others = sum(len(each) for status, each in times.items() if status not in (200, 429, "live"))
    return [
        report(
            "Requests offered, over those answered",
            1 + len(times[429]) / len(times[200]),
            "x",
            9.5,
            at_least=True,
        ),
        report("Answers other than 200 and 429", others, "", 1),
        report("Time to a 429, median", statistics.median(times[429]), "ms"),
        report("Time to a 429, worst", max(times[429]), "ms", 100),
        report("/health/live meanwhile, median", statistics.median(times["live"]), "ms"),
        report("/health/live meanwhile, worst", max(times["live"]), "ms", 100),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, running(Path(folder) / "storage") as server:
        met = [*switching(server, Path(folder) / "m"), *overload(server, Path(folder) / "m")]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
