"""Try a loaded candidate on requests that the active version has answered, before any client meets it."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing

import msgspec
from msgspec.structs import replace

from backends.messages import Description
from serving import schemas
from serving.errors import ModelbayError
from serving.pool.pool import Pool
from serving.pool.request import Answer, Purpose
from serving.pool.submit import try_all
from serving.rollout import agreement, verdicts
from serving.rollout.agreement import fault_of
from serving.rollout.replay_buffer import Recorded
from serving.rollout.verdicts import Findings

_MOST_SECONDS = 60.0
_REFRESH_SECONDS = 5.0


class Replay:
    def __init__(self, min_agreement: float | None, *, force: bool) -> None:
        self.report: schemas.Replay | None = None
        self._min_agreement, self.force = min_agreement, force
        self._sample: list[Recorded] = []
        self._before: Description | None = None

    @property
    def summary(self) -> str:
        report = self.report
        if not report or report.status == "skipped":
            return f"; replay was skipped, as {report.reason}" if report else ""
        return "; ".join([f"; replay passed on {report.requests} request(s)", *report.warnings])

    def prepare(self, sample: Sequence[Recorded], active: Pool, described: Description | None) -> None:
        """Call while the active version still runs: answers from before a switch or an edit are renewed."""
        self._before = described
        if self.force:
            return
        self._sample = [
            replace(each, outdated=not active.would_give(each.answer.version, each.options))
            for each in sample
        ]
        if active.serving and (stale := [each for each in self._sample if each.outdated]):
            results = try_all(active, [each.request.again("client") for each in stale], _REFRESH_SECONDS)
            self._sample = [each for each in self._sample if not each.outdated] + [
                replace(each, answer=new, outdated=False)
                for each, new in zip(stale, results, strict=True)
                if isinstance(new, Answer)
            ]

    def run(self, candidate: Pool, raise_if_cancelled: Callable[[], None]) -> None:
        """Raises `replay_refused`."""
        if self.force:
            self.report = schemas.Replay("skipped", "force was given")
            return
        is_on = candidate.settings.sample_size > 0
        pairs, fault = self._answers(candidate, raise_if_cancelled) if is_on else ([], None)
        raise_if_cancelled()
        found = self._findings(pairs, fault, candidate.description)
        refusal = verdicts.replay_refusal(found, self._min_agreement)
        idle = "there are no recent requests" if is_on else "sample_size is 0"
        self.report = schemas.Replay(
            "refused" if refusal else "passed" if pairs else "skipped",
            refusal or (None if pairs else idle),
            found.requests,
            found.agreement,
            round(statistics.median(new.work / max(old.answer.work, 1e-6) for old, new in pairs), 3)
            if pairs
            else None,
            verdicts.replay_warnings(found),
        )
        if refusal:
            way_out = 'To switch anyway, use --force ("force": true)'
            raise ModelbayError("replay_refused", f"{refusal.rstrip('.')}. {way_out}")

    def _answers(
        self, candidate: Pool, raise_if_cancelled: Callable[[], None]
    ) -> tuple[list[tuple[Recorded, Answer]], str | None]:
        """Old and new answers, up to the first fault. They go in batches like the old, for fair times."""
        pairs: list[tuple[Recorded, Answer]] = []
        lane: Purpose = "client" if candidate.serving else "copy"  # A busy canary has no spare time.
        left, deadline = self._sample, time.monotonic() + _MOST_SECONDS
        while left and time.monotonic() < deadline:
            raise_if_cancelled()
            count = max(1, left[0].answer.outcomes[0].batch_size // len(left[0].request.items))
            wave, left = left[:count], left[count:]
            with closing(try_all(candidate, [each.request.again(lane) for each in wave])) as results:
                for recorded, result in zip(wave, results, strict=True):
                    if fault := fault_of(result, recorded.answer):
                        old = recorded.answer.version.manifest.ref
                        return (
                            pairs,
                            f"it fails the request {recorded.request.id}, which {old} answered: {fault}",
                        )
                    assert isinstance(result, Answer)
                    pairs.append((recorded, result))
        return pairs, None

    def _findings(
        self, pairs: list[tuple[Recorded, Answer]], fault: str | None, after: Description | None
    ) -> Findings:
        before, task = self._before, self._before and self._before.task
        current = [(old.answer, new) for old, new in pairs if not old.outdated]
        votes = [vote for old, new in current for vote in agreement.votes(old, new, task or None)]
        found = Findings(
            len(pairs) + bool(fault), fault, round(statistics.fmean(votes), 4) if votes else None
        )
        if not (before and after and before.task == after.task == "embedding"):
            return found
        declared = (before.facts.get("dimensions"), after.facts.get("dimensions"))
        outputs = (
            [msgspec.json.decode(agreement.as_json(each.outcomes[0])) for each in (old.answer, new)]
            for old, new in pairs
        )
        vectors = [
            (old, new) for old, new in outputs if agreement.is_vector(old) and agreement.is_vector(new)
        ]
        # A handler's model declares none.
        old, new = declared if all(declared) or not vectors else map(len, vectors[0])
        cosine = statistics.median(agreement.cosine(*pair) for pair in vectors) if vectors else None
        return dataclasses.replace(found, cosine=cosine, dimensions=(old, new) if old and new else None)
