"""Get one version's answers to a set: from the cache, or else from its workers, in their spare time."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from backends.messages import Item
from backends.plugins.metric import Metric
from serving.concurrency import run_blocking
from serving.datasets.rows import Row, decode_row
from serving.errors import ModelbayError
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
_CHANGES_ANSWERS = ("options", "device", "environment", "strict_math")
_WITH_FAILURES = ".failures"


class Answered(msgspec.Struct, array_like=True):
    """One row and a version's answer to it, both as the metric has read them. It is a line of a file."""

    row: str
    input: str
    """Only its start."""
    expected: Any
    answer: Any = None
    error: str | None = None


class CannotAnswer(Exception):
    """The version cannot get through the set. The message says why."""


def read_answers(path: Path) -> Iterator[Answered]:
    with path.open("rb") as file:
        yield from map(msgspec.json.Decoder(Answered).decode, file)


def request_for(row: Row) -> Request:
    item = Item(bytes(row.input), is_json=True)
    return Request("evaluation", [item], bytes(row.parameters), purpose="copy", admitted=True)


class Answering:
    """One pool's run through a set. A task on the event loop owns it; threads read and write its files."""

    def __init__(self, labelled: LabelledSet, pool: Pool, version: Version) -> None:
        self.deaths = 0
        """Of the pool's workers, during the run."""
        self._labelled = labelled
        self._pool = pool
        distro = Distro(version.distro.threshold)  # Labels are compared before the mapping renames them.
        self._version = Version(version.manifest, distro, canonical_hash(distro))
        settings = {key: getattr(pool.settings, key) for key in _CHANGES_ANSWERS}
        self._key = canonical_hash([version.manifest.digest, distro, settings, labelled.stored.metric])
        self._error_codes: set[str] = set()

    async def cached(self, *, with_failures: bool) -> Path | None:
        """A candidate that failed rows is run again, as the cause may have been outside it, and be mended."""
        store, stored = self._labelled.store, self._labelled.stored
        found = await run_blocking(store.cached_answers, stored, self._key)
        if with_failures and not found:
            found = await run_blocking(store.cached_answers, stored, self._key + _WITH_FAILURES)
        return found

    async def run(self, max_deaths: int, on_progress: Callable[[int], None]) -> Path:
        """Returns a file for `read_answers`. Raises `CannotAnswer`."""
        store, stored, deaths = self._labelled.store, self._labelled.stored, self._pool.deaths
        deaths_before = deaths.total
        draft = await run_blocking(store.draft_answers)
        try:
            with await run_blocking(store.open_rows, stored) as rows, draft.open("wb") as answers:
                done, count = 0, _FIRST_CHUNK_ROWS
                while chunk := await run_blocking(_read_chunk, rows, count):
                    on_progress(done)
                    count = await self._answer_chunk(chunk, answers)
                    done += len(chunk)
                    self.deaths = deaths.total - deaths_before
                    if self.deaths >= max_deaths:
                        raise CannotAnswer(
                            f"its workers died {self.deaths} times in the set's first {done:,} rows; "
                            f"the last: {deaths.last_cause}"
                        )
            key = self._cache_key()
            return await run_blocking(store.keep_answers, stored, key, draft)
        finally:
            draft.unlink(missing_ok=True)

    def _cache_key(self) -> str:
        """A run that may go otherwise next time gets a key that nobody will ask for."""
        if self.deaths or self._error_codes - {"invalid_input", "model_error"}:
            return uuid.uuid4().hex
        return self._key + _WITH_FAILURES if "model_error" in self._error_codes else self._key

    async def _answer_chunk(self, rows: list[Row], answers: BinaryIO) -> int:
        """Returns how many rows the next chunk should have, to keep its outputs small and its time short."""
        pool, began = self._pool, time.monotonic()
        requests = [request_for(row) for row in rows]
        async with aclosing(submit_copies(pool, requests, math.inf, self._version)) as pending:
            results = [result async for result in pending]
        if pool.queue.closed:
            raise CannotAnswer(pool.fault or "its workers were ended")
        self._error_codes.update(result.code for result in results if isinstance(result, ModelbayError))
        labels = self._version.manifest.declared.labels
        await run_blocking(_write_chunk, answers, rows, results, self._labelled.metric, labels)

        if pool.serving and pool.description and pool.description.streams:
            return _FIRST_CHUNK_ROWS  # They stay in the batch beside the clients' for many steps.
        size = sum(result.size for result in results if isinstance(result, Answer))
        room = min(2.0, _CHUNK_BYTES / max(size, 1), _CHUNK_SECONDS / (time.monotonic() - began))
        return max(_FIRST_CHUNK_ROWS, min(_MAX_CHUNK_ROWS, int(len(rows) * room)))


def _read_chunk(file: BinaryIO, count: int) -> list[Row]:
    rows: list[Row] = []
    size = 0
    while len(rows) < count and size < _CHUNK_BYTES and (line := file.readline()):
        rows.append(decode_row(line))
        size += len(line)
    return rows


def _write_chunk(
    file: BinaryIO, rows: list[Row], results: list[Result], metric: Metric, labels: Sequence[str]
) -> None:
    answered = [_answered(row, result, metric, labels) for row, result in zip(rows, results, strict=True)]
    file.write(msgspec.json.Encoder().encode_lines(answered))


def _answered(row: Row, result: Result, metric: Metric, labels: Sequence[str]) -> Answered:
    answered = Answered(row.name, preview(bytes(row.input)), metric.read_expected(row.expected))
    if not isinstance(result, Answer):
        answered.error = preview_value(str(result))
    elif result.non_finite:
        answered.error = "it gave NaN or an infinity"
    else:
        output = bytes(result.outcomes[0].output)
        try:
            answered.answer = metric.read_answer(msgspec.json.decode(output), row.expected, labels)
        except Exception as error:  # A plugin's metric may meet any output.
            answered.error = preview_value(f"{error}: {preview(output)}")
    return answered
