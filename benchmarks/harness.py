"""What the benchmarks share: a real server, a stopwatch, and a line for each figure."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from modelbay import Client

MB = 10**6


class Server:
    def __init__(self, storage: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.client = Client(f"127.0.0.1:{self.port}")
        self.http = httpx.Client(base_url=self.client.url, trust_env=False)
        command = [Path(sys.executable).with_name("modelbay"), "serve", "--log-level", "error"]
        started = time.perf_counter()
        self.process = subprocess.Popen(
            [*command, "--port", str(self.port), "--storage", storage], stdout=subprocess.DEVNULL
        )
        while not self._ready():
            time.sleep(0.01)
        self.seconds_to_ready = time.perf_counter() - started

    def _ready(self) -> bool:
        if self.process.poll() is not None:
            sys.exit("the server did not start")
        try:
            return self.http.get("/health/ready").is_success
        except httpx.TransportError:
            return False

    def peak_mb(self) -> float:
        """The server's peak resident memory, without its workers."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")) / MB


@contextmanager
def running(storage: Path) -> Iterator[Server]:
    server = Server(storage)
    try:
        yield server
    finally:
        server.process.terminate()
        server.process.wait()


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def report(
    what: str, value: float, unit: str, target: float | None = None, *, at_least: bool = False
) -> bool:
    met = target is None or (value >= target if at_least else value < target)
    verdict = (
        ""
        if target is None
        else f"(target: {'at least' if at_least else 'under'} {target:.3g}){'' if met else ' MISSED'}"
    )
    print(f"{what:<52}{value:8.2f} {unit:<3}{verdict}", flush=True)
    return met
