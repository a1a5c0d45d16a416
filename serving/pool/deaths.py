"""Count a pool's lost workers, and tell those that a request is to blame for from the others."""

import asyncio
from collections.abc import Callable, Iterable

from serving.concurrency import spawn
from serving.pool.ticket import Ticket

_ANSWERED_BY_A_WORKER = ("invalid_input", "model_error")


class Deaths:
    """Owned by a pool, on the event loop.

    A death is unexplained if the worker was idle, or if all that it held ran well at the next try. No client
    sees such a death, so no count of failed requests does either.
    """

    def __init__(self) -> None:
        self.total = 0
        self.unexplained = 0
        self.last_cause = ""
        self.on_unexplained: Callable[[str], None] | None = None
        """Is given the cause."""
        self._changed = asyncio.Event()

    def record(self, cause: str, held: Iterable[Ticket]) -> None:
        """Call once the tickets have been put back in the queue, or failed."""
        self.total += 1
        self.last_cause = cause
        self._changed.set()
        spawn(self._explain(cause, set(held)))

    async def wait_for_total(self, total: int) -> None:
        while self.total < total:
            self._changed.clear()
            await self._changed.wait()

    async def _explain(self, cause: str, held: set[Ticket]) -> None:
        if held:
            await asyncio.wait([ticket.changed for ticket in held])
        if not any(map(_may_be_to_blame, held)):
            self.unexplained += 1
            if self.on_unexplained:
                self.on_unexplained(cause)


def _may_be_to_blame(ticket: Ticket) -> bool:
    """Whether it has killed a worker again, or was withdrawn before that could be seen."""
    if ticket.changed.cancelled():
        return True
    errors = [ticket.error, *(ticket.item_errors or {}).values()]
    return any(error and error.code not in _ANSWERED_BY_A_WORKER for error in errors)
