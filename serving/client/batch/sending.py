"""Send rows in requests that suit the model's speed, several at a time, and give them back in order."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec

from serving.client.batch.rows import MAX_DEPTH, MAX_ROW_BYTES, Row
from serving.client.client import Client
from serving.datasets.input_files import ReadOptions, read_input
from serving.errors import ModelbayError

_OPEN_REQUESTS = 8  # So that a slow model gets whole batches even from requests of one row.
_OPEN_BYTES = 32 << 20
_REQUEST_ROWS = 500
_REQUEST_BYTES = 1 << 20
_ANSWER_BYTES = 2 << 20
_REQUEST_SECONDS = 10.0  # Also about how much work an interruption loses.
_MAX_OUTAGE_SECONDS = 300.0
_MIN_PROXY_TIMEOUT_SECONDS = 20.0  # Longer than a failure to connect takes.
_RETRY_SECONDS = 0.5
_FILES = ReadOptions(MAX_ROW_BYTES, MAX_DEPTH, folder=None)


class _Request(NamedTuple):
    rows: list[Row]
    size: int
    done: Future[int]
    """Gives how many rows the next request should have."""


class Sender:
    """Gets one run's rows answered. The main thread iterates, and each request has a thread of its own."""

    def __init__(
        self, client: Client, backend_id: str, parameters: Mapping[str, Any], note: Callable[[str], None]
    ) -> None:
        self._client = client
        self._backend_id = backend_id
        self._parameters = parameters
        self._note = note

    def answered(self, rows: Iterator[Row]) -> Iterator[list[Row]]:
        """Yield the rows in order, some at a time, each with its output or its error."""
        requests: deque[_Request] = deque()
        count = 1
        while True:
            while len(requests) < _OPEN_REQUESTS and sum(sent.size for sent in requests) < _OPEN_BYTES:
                taken, size = _take(rows, count)
                if not taken:
                    break
                requests.append(_Request(taken, size, Future()))
                # A daemon, so that Ctrl-C need not wait for an answer.
                threading.Thread(target=self._run, args=(requests[-1],), daemon=True).start()
            if not requests:
                return
            oldest = requests.popleft()
            count = oldest.done.result()
            yield oldest.rows

    def _run(self, request: _Request) -> None:
        began = time.monotonic()
        try:
            self._answer([row for row in request.rows if not row.error])
            answer_size = len(msgspec.json.encode([row.output for row in request.rows]))
            request.done.set_result(next_count(len(request.rows), time.monotonic() - began, answer_size))
        except Exception as error:
            request.done.set_exception(error)

    def _answer(self, rows: list[Row]) -> None:
        """A request that is refused for its size or its content is halved, down to the row at fault."""
        if not rows:
            return
        try:
            answer = self._send(rows)
        except ModelbayError as error:
            if error.code != "invalid_input" and error.status != 413:
                raise
            if len(rows) == 1:
                rows[0].fail(error)
            else:
                self._answer(rows[: len(rows) // 2])
                self._answer(rows[len(rows) // 2 :])
            return
        model = "{name}:{version}".format(**answer["model"])
        for row, result in zip(rows, answer["results"], strict=True):
            row.model = model
            row.output = result.get("output")
            if failure := result.get("error"):
                row.fail(ModelbayError(failure["code"], failure["message"]))

    def _send(self, rows: list[Row]) -> dict[str, Any]:
        """Keep trying while the server is full, and for a while when it or the backend is down."""
        body = [{"input": row.input, "parameters": {**row.parameters, **self._parameters}} for row in rows]
        outage_began = None
        while True:
            sent_at = time.monotonic()
            try:
                return self._client.predict_batch(self._backend_id, body)
            except ModelbayError as error:
                now = time.monotonic()
                # A proxy may cut off a request that waits behind live traffic, which is no outage.
                has_waited = now - sent_at > _MIN_PROXY_TIMEOUT_SECONDS and error.code != "not_ready"
                if error.status == 429:
                    outage_began = None
                elif error.code != "connection_failed" and error.status not in (408, 502, 503, 504):
                    raise
                elif outage_began is None or has_waited:
                    outage_began = now
                    self._note(f"Trying again for up to {_MAX_OUTAGE_SECONDS:.0f} s: {error}")
                elif now - outage_began > _MAX_OUTAGE_SECONDS:
                    raise
            time.sleep(_RETRY_SECONDS)


def next_count(count: int, seconds: float, answer_size: int) -> int:
    """How many rows to send next, after a request of `count` rows took this long and gave this many bytes."""
    growth = min(2.0, _REQUEST_SECONDS / max(seconds, 1e-6), _ANSWER_BYTES / answer_size)
    return max(1, min(_REQUEST_ROWS, int(count * growth)))


def _take(rows: Iterator[Row], count: int) -> tuple[list[Row], int]:
    """The next request's rows, with their files read, and their size."""
    taken: list[Row] = []
    size = 0
    while len(taken) < count and size < _REQUEST_BYTES and (row := next(rows, None)):
        if row.file and not row.error:
            try:
                content = read_input(row.file, _FILES)
                row.input = msgspec.json.decode(content)
                row.size += len(content)
            except ModelbayError as error:
                row.fail(error)
            except msgspec.DecodeError as error:  # A number that is out of range.
                row.fail(ModelbayError("invalid_input", f"cannot read {row.file}: {error}"))
        taken.append(row)
        size += row.size
    return taken, size
