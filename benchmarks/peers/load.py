"""Clients. They share the cores with the servers, so they do as little as they can."""

import json
import re
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from .environments import installed, run
from .stage import HOST, Stage


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    headers: dict[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})


@dataclass(frozen=True)
class Load:
    per_second: float
    median_ms: float


def as_json(path: str, body: Any) -> Request:
    return Request(path, json.dumps(body).encode())


def repeat(stage: Stage, request: Request, clients: int, seconds: int) -> Load:
    """Send one request over and over, with wrk."""
    body = stage.folder / "request"
    body.write_bytes(request.body)
    output = run(
        installed("wrk") / "bin/wrk",
        *("-t1", f"-c{clients}", f"-d{seconds}s", "--timeout", "30s"),
        *(f"-H{name}: {value}" for name, value in request.headers.items()),
        *("-s", Path(__file__).with_name("post.lua"), stage.url + request.path, "--", body),
    )
    answered, microseconds, median, refused, broken = map(float, output.splitlines()[-1].split())
    if refused or broken or not answered:
        raise RuntimeError(
            f"{refused:.0f} error statuses, {broken:.0f} socket errors, {answered:.0f} answers"
        )
    return Load(answered / microseconds * 1e6, median / 1e3)


def repeat_grpc(
    stage: Stage, method: str, message: bytes, answer_size: int, clients: int, seconds: int
) -> Load:
    """Send one message over and over, with h2load. Each client has a connection of its own."""
    if not shutil.which("h2load"):
        raise RuntimeError("gRPC is measured with h2load; install nghttp2's client programs")
    body, log = stage.folder / "request", stage.folder / "latencies"
    body.write_bytes(b"\0" + len(message).to_bytes(4) + message)
    log.unlink(missing_ok=True)
    output = run(
        *("h2load", f"-c{clients}", "-m1", f"-D{seconds}", f"--log-file={log}", "-d", body),
        *("-Hcontent-type: application/grpc", "-Hte: trailers", f"http://{HOST}:{stage.grpc_port}{method}"),
    )
    microseconds = [int(line.split()[2]) for line in log.read_text().splitlines()]
    # h2load does not read gRPC's status. A failed call has no message, so the bytes tell.
    received = re.search(r"\((\d+)\) data", output)
    if not (microseconds and received) or int(received[1]) < len(microseconds) * (5 + answer_size):
        raise RuntimeError(f"some of {len(microseconds)} calls failed")
    return Load(len(microseconds) / seconds, statistics.median(microseconds) / 1e3)


def send(stage: Stage, requests: list[Request], clients: int = 1) -> tuple[Load, list[Any]]:
    """Send each request once. The answers are parsed after the clock stops."""
    connections: SimpleQueue[HTTPConnection] = SimpleQueue()
    for _ in range(clients):
        connections.put(HTTPConnection(HOST, stage.port, timeout=120))

    def exchange(request: Request) -> tuple[float, bytes]:
        connection, sent = connections.get(), time.perf_counter()
        try:
            connection.request("POST", request.path, request.body, request.headers)
            with closing(connection.getresponse()) as response:
                body = response.read()
        finally:
            connections.put(connection)
        if response.status != 200:
            raise RuntimeError(f"answered {response.status}: {body[:200].decode(errors='replace')}")
        return time.perf_counter() - sent, body

    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        latencies, bodies = zip(*pool.map(exchange, requests), strict=True)
        elapsed = time.perf_counter() - started
    while not connections.empty():
        connections.get().close()
    return Load(len(requests) / elapsed, statistics.median(latencies) * 1e3), [*map(json.loads, bodies)]
