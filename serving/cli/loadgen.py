"""A closed-loop load generator: concurrent clients send to one route and time the responses."""

import functools
import http.client
import itertools
import json
import math
import ssl
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Level:
    """The results at one concurrency. Counts and latencies cover successful requests only."""

    clients: int
    requests: int
    requests_per_second: float
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    errors: dict[str, int]
    """How many requests failed, by error code."""
    first_error: str | None
    client_cpu: float
    """The share of one core that the clients used. Near 1, they were the bottleneck."""


def percentile(ordered: Sequence[float], share: float) -> float | None:
    """Return a percentile, in milliseconds, of sorted latencies in seconds. None if there are none."""
    return round(1000 * ordered[math.ceil(share * len(ordered)) - 1], 3) if ordered else None


def run(
    url: str,
    token: str | None,
    bodies: Sequence[bytes],
    clients: int,
    seconds: float,
    trusted: ssl.SSLContext | None = None,
) -> Level:
    """Send `bodies` in turn from `clients` threads for `seconds`, then wait for the last responses.

    Each client sends its next request as soon as it has a response. This uses http.client, because httpx
    spends more time on a request than a small model does.
    """
    address = urlsplit(url)
    secure = functools.partial(http.client.HTTPSConnection, context=trusted)
    connect = secure if address.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    numbered_bodies = itertools.cycle(enumerate(bodies, start=1))
    latencies: list[float] = []
    errors: list[tuple[str, str]] = []

    def send() -> None:
        with closing(connect(address.hostname or "", address.port)) as connection:
            while (sent := time.perf_counter()) < started + seconds:
                number, body = next(numbered_bodies)
                if error := _post(connection, address.path, body, headers):
                    code, message = error
                    errors.append((code, f"input {number}: {message}"))
                    time.sleep(0.01)  # A refusal is quick, and a flood of them would starve the others.
                else:
                    latencies.append(time.perf_counter() - sent)

    threads = [threading.Thread(target=send, daemon=True) for _ in range(clients)]
    started = time.perf_counter()
    cpu_at_start = time.process_time()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    elapsed = time.perf_counter() - started
    latencies.sort()
    p50, p90, p99, worst = (percentile(latencies, share) for share in (0.5, 0.9, 0.99, 1))
    busy = round((time.process_time() - cpu_at_start) / elapsed, 2)
    return Level(
        clients=clients,
        requests=len(latencies),
        requests_per_second=round(len(latencies) / elapsed, 2),
        p50_ms=p50,
        p90_ms=p90,
        p99_ms=p99,
        max_ms=worst,
        errors=dict(Counter(code for code, _ in errors)),
        first_error=next((message for _, message in errors), None),
        client_cpu=busy,
    )


def _post(
    connection: http.client.HTTPConnection, path: str, body: bytes, headers: dict[str, str]
) -> tuple[str, str] | None:
    """Send one request. Return the error's code and message, or None on success."""
    try:
        connection.request("POST", path, body, headers)
        reply = connection.getresponse()
        content = reply.read()
    except (OSError, http.client.HTTPException) as cause:
        connection.close()
        return "connection_failed", str(cause)
    if reply.status == http.HTTPStatus.OK:
        return None
    with suppress(ValueError, KeyError, TypeError):
        error = json.loads(content)["error"]
        return error["code"], error["message"]
    return "unexpected_response", f"status {reply.status}"
