"""What two versions' answers to the same requests show together: agreement, and signs of a broken model."""

from backends.messages import Outcome
from serving.pool.request import Answer
from serving.rollout import agreement

_EMPTY = {b"null", b'""', b"[]", b"{}", b'{"text":""}'}
_MIN_FOR_CONSTANT = 5


class Outputs:
    """Running counts. `add` may run in a thread, one call at a time; reading is safe meanwhile."""

    def __init__(self) -> None:
        self.compared = 0
        self.agreed = 0
        self._outputs = 0
        self._emptied = 0
        self._first: tuple[Outcome, Outcome] | None = None
        self._old_varies = False
        self._new_varies = False

    @property
    def agreement(self) -> float | None:
        return round(self.agreed / self.compared, 4) if self.compared else None

    def add(self, old: Answer, new: Answer, task: str | None) -> list[bool]:
        """Returns whether the outputs agree, for each pair that can be compared."""
        for old_outcome, new_outcome in zip(old.outcomes, new.outcomes, strict=True):
            self._outputs += 1
            self._emptied += _is_empty(new_outcome) and not _is_empty(old_outcome)
            first_old, first_new = self._first = self._first or (old_outcome, new_outcome)
            self._old_varies = (
                self._old_varies or agreement.outcomes_agree(first_old, old_outcome, task) is False
            )
            self._new_varies = self._new_varies or not agreement.outcomes_agree(first_new, new_outcome, task)
        votes = agreement.votes(old, new, task)
        self.agreed += sum(votes)
        self.compared += len(votes)
        return votes

    def warnings(self) -> list[str]:
        if self._emptied and 2 * self._emptied >= self._outputs:
            return [
                f"{self._emptied} of its {self._outputs} outputs are empty, where the old version's are not"
            ]
        if self._outputs >= _MIN_FOR_CONSTANT and self._old_varies and not self._new_varies:
            return [
                f"its output is constant: the same for all {self._outputs} inputs, unlike the old version's"
            ]
        return []


def _is_empty(outcome: Outcome) -> bool:
    return len(outcome.output) < 20 and (not outcome.output or bytes(outcome.output) in _EMPTY)
