"""Try a loaded candidate on requests that the active version has answered, before any client meets it."""

import asyncio
import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing

import msgspec
from msgspec.structs import replace

from backends.messages import Description
from serving import schemas
from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.pool.pool import Pool
from serving.pool.request import Answer, Purpose
from serving.pool.submit import submit_copies
from serving.rollout import agreement, verdicts
from serving.rollout.replay_buffer import Recorded
from serving.rollout.verdicts import Findings

_MAX_SECONDS = 60.0
_REFRESH_SECONDS = 5.0

_Pair = tuple[Recorded, Answer]
"""A recorded request, and the candidate's answer to it."""


class Replay:
    """The replay of one switch. Owned by its operation, and run by the controller's task."""

    def __init__(self, min_agreement: float | None, *, force: bool) -> None:
        self.report: schemas.Replay | None = None
        self.force = force
        self._min_agreement = min_agreement
        self._recorded: list[Recorded] = []
        self._old_model: Description | None = None
        self._asking: asyncio.Task[tuple[list[_Pair], str | None]] | None = None

    @property
    def summary(self) -> str:
        """A clause to add to the event's reason."""
        if not self.report:
            return ""
        if self.report.status == "skipped":
            return f"; replay was skipped, as {self.report.reason}"
        return "; ".join([f"; replay passed on {self.report.requests} request(s)", *self.report.warnings])

    async def prepare(self, recorded: Sequence[Recorded], old: Pool, old_model: Description | None) -> None:
        """Choose the requests. While the old version still runs, it renews answers that are out of date."""
        self._old_model = old_model
        if self.force:
            return
        self._recorded = [
            replace(entry, outdated=not old.would_answer_alike(entry.answer.version, entry.options))
            for entry in recorded
        ]
        outdated = [entry for entry in self._recorded if entry.outdated]
        if not (old.serving and outdated):
            return

        requests = [entry.request.copy("client") for entry in outdated]
        results = [result async for result in submit_copies(old, requests, _REFRESH_SECONDS)]
        self._recorded = [entry for entry in self._recorded if not entry.outdated]
        for entry, result in zip(outdated, results, strict=True):
            if isinstance(result, Answer):
                self._recorded.append(replace(entry, answer=result, outdated=False))

    async def run(self, candidate: Pool, raise_if_cancelled: Callable[[], None]) -> None:
        """Replay the requests, and write the report. Raises `replay_refused`."""
        if self.force:
            self.report = schemas.Replay("skipped", "force was given")
            return
        is_enabled = candidate.settings.sample_size > 0
        raise_if_cancelled()
        self._asking = asyncio.create_task(self._ask(candidate, self._recorded if is_enabled else []))
        await asyncio.wait([self._asking])
        raise_if_cancelled()
        pairs, fault = self._asking.result()
        size = sum(old.answer.size + new.size for old, new in pairs)
        found = await compute(size, _findings, pairs, fault, self._old_model, candidate.description)
        raise_if_cancelled()

        refusal = verdicts.replay_refusal(found, self._min_agreement)
        reason: str | None
        if refusal:
            status, reason = "refused", refusal
        elif pairs:
            status, reason = "passed", None
        else:
            status, reason = "skipped", "there are no recent requests" if is_enabled else "sample_size is 0"
        warnings = verdicts.replay_warnings(found)
        self.report = schemas.Replay(
            status, reason, found.requests, found.agreement, _latency_ratio(pairs), warnings
        )
        if refusal:
            way_out = 'To switch anyway, use --force ("force": true)'
            raise ModelbayError("replay_refused", f"{refusal.rstrip('.')}. {way_out}")

    def cancel(self) -> None:
        """Withdraw the requests that are out. `run` then raises by its `raise_if_cancelled`."""
        if self._asking:
            self._asking.cancel()

    async def _ask(self, candidate: Pool, left: list[Recorded]) -> tuple[list[_Pair], str | None]:
        """The candidate's answers up to its first fault. They go in batches like the old, for fair times."""
        pairs: list[_Pair] = []
        purpose: Purpose = "client" if candidate.serving else "copy"  # A busy canary has no spare time.
        deadline = time.monotonic() + _MAX_SECONDS
        while left and time.monotonic() < deadline:
            count = max(1, left[0].answer.outcomes[0].batch_size // len(left[0].request.items))
            batch, left = left[:count], left[count:]
            requests = [entry.request.copy(purpose) for entry in batch]
            async with aclosing(submit_copies(candidate, requests)) as results:
                for recorded in batch:
                    result = await anext(results)
                    if fault := agreement.fault_of(result, recorded.answer):
                        old = recorded.answer.version.manifest.ref
                        id = recorded.request.id
                        return pairs, f"it fails the request {id}, which {old} answered: {fault}"
                    assert isinstance(result, Answer)
                    pairs.append((recorded, result))
        return pairs, None


def _latency_ratio(pairs: list[_Pair]) -> float | None:
    ratios = [new.worker_seconds / max(old.answer.worker_seconds, 1e-6) for old, new in pairs]
    return round(statistics.median(ratios), 3) if ratios else None


def _findings(
    pairs: list[_Pair], fault: str | None, old_model: Description | None, new_model: Description | None
) -> Findings:
    task = old_model.task if old_model else None
    votes = [
        vote for old, new in pairs if not old.outdated for vote in agreement.votes(old.answer, new, task)
    ]
    found = Findings(len(pairs) + bool(fault), fault, round(statistics.fmean(votes), 4) if votes else None)
    if not (old_model and new_model and old_model.task == new_model.task == "embedding"):
        return found

    vectors = []
    for recorded, answer in pairs:
        pair = [
            msgspec.json.decode(agreement.as_json(given.outcomes[0])) for given in (recorded.answer, answer)
        ]
        if all(map(agreement.is_vector, pair)):
            vectors.append(pair)
    old_size, new_size = old_model.facts.get("dimensions"), new_model.facts.get("dimensions")
    if vectors and not (old_size and new_size):  # A handler's model declares none.
        old_size, new_size = map(len, vectors[0])
    return dataclasses.replace(
        found,
        cosine=statistics.median(agreement.cosine(*pair) for pair in vectors) if vectors else None,
        dimensions=(old_size, new_size) if old_size and new_size else None,
    )
