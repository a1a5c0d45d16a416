"""Put requests to one pool, and wait for what becomes of them."""

import math
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from operator import attrgetter
from queue import Empty
from typing import Any, cast

from serving.errors import ModelbayError
from serving.pool.pool import Pool, unavailable
from serving.pool.request import Answer, Piece, Request, Result, Ticket, too_many_inputs

_INFERENCE = attrgetter("inference")


def answer(pool: Pool, request: Request) -> Generator[Piece, None, Answer | None]:
    """Gives a stream's pieces, then returns. None means that the pool was retired: ask the next one."""
    ticket = _submit(pool, request, math.inf if request.purpose == "job" else pool.settings.timeout)
    try:
        return (yield from _collect(pool, ticket)) if ticket else None
    except GeneratorExit:
        _withdraw(pool, [ticket])
        pool.meter.failed("cancelled")
        raise


def try_all(
    pool: Pool, requests: Sequence[Request], seconds: float | None = None
) -> Generator[Result, None, None]:
    """Queue requests that do not stream, all at once, and give their results in order."""
    tickets: list[Ticket | None] = []
    with suppress(ModelbayError):  # The version is gone from the disk.
        tickets += (_submit(pool, request, seconds or pool.settings.timeout) for request in requests)
    try:
        for ticket in tickets + [None] * (len(requests) - len(tickets)):
            try:
                yield (yield from cast(Any, _collect(pool, ticket))) if ticket else None
            except ModelbayError as error:
                yield error
    finally:
        _withdraw(pool, tickets)


def _submit(pool: Pool, request: Request, seconds: float) -> Ticket | None:
    limit = pool.settings.max_queue
    if len(request.items) > limit and not request.admitted:
        raise too_many_inputs(limit)
    version = pool.version
    if version is None:  # Lost from the disk, or else deleted since this pool was retired.
        if pool.queue.closed and not pool.queue.refusal:
            return None
        raise unavailable(pool.backend)
    ticket = Ticket(request, version, request.arrived + seconds)
    pool.queue.put(ticket, limit)
    if request.progress:
        request.progress.follow(ticket, lambda: _withdraw(pool, [ticket]))
    return ticket


def _collect(pool: Pool, ticket: Ticket) -> Generator[Piece, None, Answer | None]:
    request, timeout = ticket.request, pool.settings.timeout
    try:
        while piece := ticket.next_piece():
            request.check(piece.outcome)
            request.begun = True
            yield piece
            ticket.deadline = time.monotonic() + timeout  # A stream may go on while it moves.
    except ModelbayError as error:
        pool.queue.fail(ticket, error)
        raise
    except Empty:
        stage = "running" if ticket.started else "waiting"
        message = f"the request was still {stage} after {timeout:g} s, the backend's timeout"
        pool.queue.fail(ticket, ModelbayError("deadline_exceeded", message))
    if ticket.error:
        raise ModelbayError(*ticket.error.args)  # A copy, as several requests may share one error.
    if not ticket.answered:
        return None
    loading = max(0.0, pool.queue.opened_at - request.arrived)
    outcomes = [*map(ticket.outcomes.__getitem__, range(len(request.items)))]
    for outcome in outcomes if request.gives else ():
        request.check(outcome)
    queued, running = ticket.started - request.arrived - loading, ticket.finished - ticket.started
    # Batch mates report the same time, and items that run side by side overlap.
    inference = min(sum(set(map(_INFERENCE, outcomes))), running)
    return Answer(ticket.version, outcomes, queued, running, loading, inference)


def _withdraw(pool: Pool, tickets: Sequence[Ticket | None]) -> None:
    for ticket in filter(None, tickets):
        pool.queue.fail(ticket, ModelbayError("cancelled", "the caller has left"))
