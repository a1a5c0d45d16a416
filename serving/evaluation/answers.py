"""Get one version's answers to a set: from the cache, or else from its workers, in their spare time."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from backends.messages import Item
from backends.plugins.metric import Metric
from serving.concurrency import run_blocking, spawn
from serving.datasets.rows import Row, decode_row
from serving.evaluation.sets import LabelledSet
from serving.pool.pool import Pool
from serving.pool.request import Answer, Request, Result
from serving.pool.submit import submit_copies
from serving.previews import preview, preview_value
from storage.records import Distro, Version, canonical_hash

_FIRST_CHUNK_ROWS = 4
_MAX_CHUNK_ROWS = 256
_CHUNK_BYTES = 8 << 20
_CHUNK_SECONDS = 1.0
_SETTINGS_IN_CACHE_KEY = ("options", "device", "environment", "strict_math")
_PARTIAL = ".partial"


class Answered(msgspec.Struct, array_like=True):
    """One row and a version's answer to it, both as the metric has read them. It is a line of a file."""

    row: str
    input: str
    """Only its start."""
    expected: Any
    answer: Any = None
    error: str | None = None
    fault: Literal["transient", "fatal"] | None = None
    """A transient error may have a cause outside the version, so the row is tried again. A fatal one killed
    its worker, so it never is."""
    seconds: float = 0.0


class CannotAnswer(Exception):
    """The version cannot get through the set. The message says why."""


def read_answers(path: Path) -> Iterator[Answered]:
    with path.open("rb") as file:
        yield from map(msgspec.json.Decoder(Answered).decode, file)


def request_for(row: Row) -> Request:
    item = Item(bytes(row.input), is_json=True)
    return Request("evaluation", [item], bytes(row.parameters), purpose="copy", admitted=True)


class EvaluationRun:
    """One pool's run through a set. A task on the event loop owns it; threads read and write its files."""

    def __init__(self, labelled: LabelledSet, pool: Pool, version: Version) -> None:
        self.deaths = 0
        """Of the pool's workers, during the run."""
        self._labelled = labelled
        self._pool = pool
        distro = Distro(version.distro.threshold)  # Labels are compared before the mapping renames them.
        self._version = Version(version.manifest, distro, canonical_hash(distro))
        settings = {key: getattr(pool.settings, key) for key in _SETTINGS_IN_CACHE_KEY}
        self._key = canonical_hash([version.manifest.digest, distro, settings, labelled.stored.metric])
        self._has_transient_faults = False
        self._deaths_before = 0
        self._max_deaths = 0

    async def cached(self, *, is_partial: bool = False) -> Path | None:
        """An earlier run's answers. A partial run has rows to try again."""
        key = self._key + _PARTIAL if is_partial else self._key
        return await run_blocking(self._labelled.store.cached_answers, self._labelled.stored, key)

    async def run(self, max_deaths: int, on_progress: Callable[[int], None]) -> Path:
        """Run the rows that have no answer yet. Returns a file for `read_answers`. Raises `CannotAnswer`."""
        store, stored = self._labelled.store, self._labelled.stored
        self._deaths_before, self._max_deaths = self._pool.deaths.total, max_deaths
        partial = await self.cached(is_partial=True)
        with ExitStack() as held:
            draft = await run_blocking(store.draft_answers)
            held.callback(draft.unlink, missing_ok=True)
            rows = held.enter_context(await run_blocking(store.open_rows, stored))
            earlier = held.enter_context(partial.open("rb")) if partial else None
            with draft.open("wb") as answers:
                done, count = 0, _FIRST_CHUNK_ROWS
                while chunk := await run_blocking(_read_chunk, rows, earlier, count):
                    on_progress(done)
                    count = await self._answer_chunk(chunk, answers)
                    done += len(chunk)
            key = self._key + _PARTIAL if self._has_transient_faults else self._key
            return await run_blocking(store.keep_answers, stored, key, draft)

    async def _answer_chunk(self, chunk: list[Row | Answered], answers: BinaryIO) -> int:
        """Returns how many rows the next chunk should have, to keep its outputs small and its time short."""
        pool, began = self._pool, time.monotonic()
        results = await self._ask([row for row in chunk if isinstance(row, Row)])
        labels = self._version.manifest.declared.labels
        answered = await run_blocking(_write_chunk, answers, chunk, results, self._labelled.metric, labels)
        self._has_transient_faults |= any(row.fault == "transient" for row in answered)

        if pool.serving and pool.description and pool.description.streams:
            return _FIRST_CHUNK_ROWS  # They stay in the batch beside the clients' for many steps.
        size = sum(result.size for result in results if isinstance(result, Answer))
        growth = min(2.0, _CHUNK_BYTES / max(size, 1), _CHUNK_SECONDS / (time.monotonic() - began))
        return max(_FIRST_CHUNK_ROWS, min(_MAX_CHUNK_ROWS, int(len(chunk) * growth)))

    async def _ask(self, rows: list[Row]) -> list[Result]:
        pool = self._pool
        results: list[Result] = []
        requests = [request_for(row) for row in rows]
        # A row can kill several workers before it has a result.
        too_many_deaths = spawn(pool.deaths.wait_for_total(self._deaths_before + self._max_deaths))
        pending = submit_copies(pool, requests, math.inf, self._version, until=too_many_deaths)
        try:
            async for result in pending:
                if pool.queue.closed:
                    raise CannotAnswer(pool.fault or "its workers were ended")
                self.deaths = pool.deaths.total - self._deaths_before
                if self.deaths >= self._max_deaths:
                    raise CannotAnswer(
                        f"its workers died {self.deaths} times by {rows[len(results)].name} of the set; "
                        f"the last: {pool.deaths.last_cause}"
                    )
                results.append(result)
        finally:
            too_many_deaths.cancel()
            await pending.aclose()
        return results


def _read_chunk(rows: BinaryIO, earlier: BinaryIO | None, count: int) -> list[Row | Answered]:
    """The next rows. One whose earlier answer stands is given as that."""
    chunk: list[Row | Answered] = []
    size = 0
    for line in itertools.islice(rows, count):
        answered = msgspec.json.decode(earlier.readline(), type=Answered) if earlier else None
        chunk.append(answered if answered and answered.fault != "transient" else decode_row(line))
        if (size := size + len(line)) >= _CHUNK_BYTES:
            break
    return chunk


def _write_chunk(
    file: BinaryIO, chunk: list[Row | Answered], results: list[Result], metric: Metric, labels: Sequence[str]
) -> list[Answered]:
    fresh = iter(results)
    answered = [_answered(row, next(fresh), metric, labels) if isinstance(row, Row) else row for row in chunk]
    file.write(msgspec.json.Encoder().encode_lines(answered))
    return answered


def _answered(row: Row, result: Result, metric: Metric, labels: Sequence[str]) -> Answered:
    answered = Answered(row.name, preview(bytes(row.input)), metric.read_expected(row.expected))
    if not isinstance(result, Answer):
        answered.error = preview_value(str(result))
        if result and result.code in ("worker_crashed", "deadline_exceeded"):  # With no timeout, it hung.
            answered.fault = "fatal"
        elif not (result and result.code == "invalid_input"):
            answered.fault = "transient"
        return answered

    answered.seconds = result.worker_seconds
    if result.non_finite:
        answered.error = "it gave NaN or an infinity"
        return answered
    output = bytes(result.outcomes[0].output)
    try:
        answered.answer = metric.read_answer(msgspec.json.decode(output), row.expected, labels)
    except Exception as error:  # A plugin's metric may meet any output.
        answered.error = preview_value(f"{error}: {preview(output)}")
    return answered
