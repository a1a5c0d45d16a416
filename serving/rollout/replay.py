"""Try a loaded candidate on requests that the active version has answered, before any client meets it."""

import dataclasses
import statistics
import time
from collections.abc import Iterable, Sequence
from contextlib import aclosing

import msgspec
from msgspec.structs import replace

from backends.messages import Description, Outcome
from serving.concurrency import compute
from serving.pool.pool import Pool
from serving.pool.request import Answer, Purpose, Request, Result
from serving.pool.submit import submit_copies
from serving.previews import preview_input, preview_output
from serving.rollout import agreement, timing, verdicts
from serving.rollout.outputs import Outputs
from serving.rollout.replay_buffer import Recorded, ReplayBuffer
from serving.rollout.verdicts import Findings
from serving.schemas import Difference

_MAX_SECONDS = 60.0
_REFRESH_SECONDS = 5.0

_Pair = tuple[Recorded, Answer]
"""A recorded request, and the candidate's answer to it."""


class Replay:
    """The replay of one switch. Owned by its checks, on the event loop.

    With no recent requests, the active version's examples stand in. Nobody chose them as a test of other
    versions, so what they show is only a warning.
    """

    def __init__(self, sample: ReplayBuffer, max_differences: int) -> None:
        self.differences: list[Difference] = []
        self.why_skipped: str | None = None
        self._sample = sample
        self._recorded: list[Recorded] = []
        self._examples: list[Request] = []
        self._answered_examples: list[Recorded] = []
        self._old_model: Description | None = None
        self._max_differences = max_differences

    @property
    def has_unanswered_requests(self) -> bool:
        """Whether there are requests from before a restart, which the active version has to answer first."""
        return bool(self._sample.restored)

    @property
    def has_recent_requests(self) -> bool:
        return bool(self._recorded)

    def requests(self) -> list[Request]:
        return [entry.request for entry in self._recorded] or self._examples

    async def prepare(self, old: Pool, old_model: Description | None) -> None:
        """Choose the requests. While the old version still runs, it renews answers that are out of date."""
        self._old_model = old_model
        recorded = [
            replace(entry, outdated=not old.would_answer_alike(entry.answer.version, entry.options))
            for entry in self._sample.newest_first()
        ]
        if old.serving:
            unanswered = [entry.request for entry in recorded if entry.outdated] + self._sample.restored
            recorded = [entry for entry in recorded if not entry.outdated] + await _answered(old, unanswered)
        self._recorded = recorded
        if not recorded:
            self._examples = await old.examples()
            if old.serving:
                self._answered_examples = await _answered(old, self._examples)

    async def run(self, candidate: Pool, *, is_required: bool) -> Findings:
        """Unless it `is_required` by a limit, the switch's own `sample_size: 0` turns it off."""
        deaths_before = candidate.deaths.total
        if not (candidate.settings.sample_size or (is_required and self._recorded)):
            self.why_skipped = "sample_size is 0"
            self._recorded, self._examples = [], []
            return Findings()
        if self._recorded:
            found = await self._findings(*await _ask(candidate, self._recorded), candidate)
        else:
            found = await self._run_examples(candidate)
        if (deaths := candidate.deaths.total - deaths_before) and not found.fault:
            found.warnings.append(
                f"its workers died {deaths} time(s); the last: {candidate.deaths.last_cause}"
            )
        return found

    async def _run_examples(self, candidate: Pool) -> Findings:
        self.why_skipped = "there are no recent requests"
        old_answers = {entry.request.id: entry for entry in self._answered_examples}
        pairs: list[_Pair] = []
        faults = []
        for example, result in zip(self._examples, await _results(candidate, self._examples), strict=True):
            old = old_answers.get(example.id)
            if fault := agreement.fault_of(result, old.answer if old else None):
                faults.append(f"{example.id}: {fault}")
            elif old and isinstance(result, Answer):
                pairs.append((old, result))

        found = await self._findings(pairs, None, candidate)
        warnings = [
            f"on the old version's examples, {warning}" for warning in verdicts.replay_warnings(found)
        ]
        if faults:
            count = f"{len(faults)} of the old version's {len(self._examples)} example(s)"
            warnings.insert(0, f"it fails {count}; the first is {faults[0]}")
        return Findings(dimensions=_dimensions(self._old_model, candidate.description, []), warnings=warnings)

    async def _findings(self, pairs: list[_Pair], fault: str | None, candidate: Pool) -> Findings:
        size = sum(old.answer.size + new.size for old, new in pairs)
        found, self.differences = await compute(
            size, _compare, pairs, self._old_model, candidate.description, self._max_differences
        )
        return dataclasses.replace(found, requests=len(pairs) + bool(fault), fault=fault)


def _copies_for(pool: Pool, requests: Iterable[Request]) -> list[Request]:
    purpose: Purpose = "client" if pool.serving else "copy"  # A busy pool has little spare time.
    return [request.copy(purpose) for request in requests]


async def _results(pool: Pool, requests: Sequence[Request], timeout: float | None = None) -> list[Result]:
    async with aclosing(submit_copies(pool, _copies_for(pool, requests), timeout)) as results:
        return [result async for result in results]


async def _answered(pool: Pool, requests: Sequence[Request]) -> list[Recorded]:
    """Those of the requests that the pool answers."""
    results = await _results(pool, requests, _REFRESH_SECONDS)
    return [
        Recorded(request, result, pool.settings.options)
        for request, result in zip(requests, results, strict=True)
        if isinstance(result, Answer)
    ]


async def _ask(candidate: Pool, left: list[Recorded]) -> tuple[list[_Pair], str | None]:
    """The candidate's answers up to its first fault. Batch sizes match the old, so times compare."""
    pairs: list[_Pair] = []
    deadline = time.monotonic() + _MAX_SECONDS
    while left and time.monotonic() < deadline:
        count = max(1, left[0].answer.outcomes[0].batch_size // len(left[0].request.items))
        batch, left = left[:count], left[count:]
        requests = _copies_for(candidate, (entry.request for entry in batch))
        async with aclosing(submit_copies(candidate, requests)) as results:
            for recorded in batch:
                result = await anext(results)
                if fault := agreement.fault_of(result, recorded.answer):
                    old = recorded.answer.version.manifest.ref
                    return pairs, f"it fails the request {recorded.request.id}, which {old} answered: {fault}"
                assert isinstance(result, Answer)
                pairs.append((recorded, result))
    return pairs, None


def _compare(
    pairs: list[_Pair], old_model: Description | None, new_model: Description | None, max_differences: int
) -> tuple[Findings, list[Difference]]:
    task = old_model.task if old_model else None
    outputs = Outputs()
    differences: list[Difference] = []
    for old, new in pairs:
        votes = [] if old.outdated else outputs.add(old.answer, new, task)
        if not all(votes) and len(differences) < max_differences:
            differences.append(_difference(old, new, task))

    times = [(old.answer.worker_seconds, new.worker_seconds) for old, new in pairs]
    vectors = _vectors(pairs) if _are_embedders(old_model, new_model) else []
    found = Findings(
        agreement=outputs.agreement,
        dimensions=_dimensions(old_model, new_model, vectors),
        cosine=statistics.median(agreement.cosine(*pair) for pair in vectors) if vectors else None,
        latency_ratio=round(statistics.median(new / max(old, 1e-6) for old, new in times), 3)
        if times
        else None,
        seems_slow=bool(times) and statistics.median(map(timing.ratio, times)) > verdicts.LARGE_SLOWDOWN,
        warnings=outputs.warnings(),
    )
    return found, differences


def _difference(old: Recorded, new: Answer, task: str | None) -> Difference:
    """The first item that they disagree on."""

    def shown(outcome: Outcome) -> str:
        return preview_output(bytes(agreement.as_json(outcome)))

    return next(
        Difference(old.request.id, preview_input(item), shown(first), shown(second))
        for item, first, second in zip(old.request.items, old.answer.outcomes, new.outcomes, strict=True)
        if agreement.outcomes_agree(first, second, task) is False
    )


def _are_embedders(old_model: Description | None, new_model: Description | None) -> bool:
    return bool(old_model and new_model and old_model.task == new_model.task == "embedding")


def _vectors(pairs: list[_Pair]) -> list[list[list[float]]]:
    decoded = (
        [msgspec.json.decode(agreement.as_json(given.outcomes[0])) for given in (recorded.answer, answer)]
        for recorded, answer in pairs
    )
    return [pair for pair in decoded if all(map(agreement.is_vector, pair))]


def _dimensions(
    old_model: Description | None, new_model: Description | None, vectors: list[list[list[float]]]
) -> tuple[int, int] | None:
    if not (old_model and new_model and _are_embedders(old_model, new_model)):
        return None
    old_size, new_size = old_model.facts.get("dimensions"), new_model.facts.get("dimensions")
    if vectors and not (old_size and new_size):  # A handler's model declares none.
        old_size, new_size = map(len, vectors[0])
    return (old_size, new_size) if old_size and new_size else None
