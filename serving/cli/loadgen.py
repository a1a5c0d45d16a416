"""Keep some clients sending to one route, and time the answers."""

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
    """One concurrency. Figures are of the requests that were answered; times are in milliseconds."""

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
    """The share of one core that the clients took. Near 1, they were the limit."""


def percentile(ordered: Sequence[float], share: float) -> float | None:
    return round(1000 * ordered[math.ceil(share * len(ordered)) - 1], 3) if ordered else None


def run(
    url: str,
    token: str | None,
    bodies: Sequence[bytes],
    clients: int,
    seconds: float,
    trusted: ssl.SSLContext | None = None,
) -> Level:
    """Each client sends its next request when it has its answer. The last answers are waited for.

    This is http.client, because httpx takes longer over a request than a small model does.
    """
    address = urlsplit(url)
    secure = functools.partial(http.client.HTTPSConnection, context=trusted)
    connect = secure if address.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    turns, times, errors = itertools.cycle(enumerate(bodies, start=1)), list[float](), list[tuple[str, str]]()

    def send() -> None:
        with closing(connect(address.hostname or "", address.port)) as connection:
            while (sent := time.perf_counter()) < started + seconds:
                number, body = next(turns)
                if error := _ask(connection, address.path, body, headers):
                    errors.append((error[0], f"input {number}: {error[1]}"))
                    time.sleep(0.01)  # A refusal is quick, and a flood of them would starve the others.
                else:
                    times.append(time.perf_counter() - sent)

    threads = [threading.Thread(target=send, daemon=True) for _ in range(clients)]
    started, cpu = time.perf_counter(), time.process_time()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    elapsed = time.perf_counter() - started
    times.sort()
    p50, p90, p99, worst = (percentile(times, share) for share in (0.5, 0.9, 0.99, 1))
    busy = round((time.process_time() - cpu) / elapsed, 2)
    return Level(
        clients,
        len(times),
        round(len(times) / elapsed, 2),
        p50,
        p90,
        p99,
        worst,
        {**Counter(code for code, _ in errors)},
        errors[0][1] if errors else None,
        busy,
    )


def _ask(
    connection: http.client.HTTPConnection, path: str, body: bytes, headers: dict[str, str]
) -> tuple[str, str] | None:
    """The error's code and message, if there is one."""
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
