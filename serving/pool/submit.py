"""Put requests to one pool, and wait for what becomes of them."""

import math
import time
from collections.abc import AsyncGenerator, Sequence

from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.pool.pool import Pool, unavailable
from serving.pool.request import Request, Result
from serving.pool.ticket import Ticket

_CANCELLED = ModelbayError("cancelled", "the caller has left")


async def submit(pool: Pool, request: Request) -> Result:
    """Run a client's request or a job, and count it in the metrics. Cancelling this withdraws it."""
    timeout = math.inf if request.purpose == "job" else pool.settings.timeout
    result = _enqueue(pool, request, timeout)
    if isinstance(result, Ticket):
        ticket = result
        try:
            result = await _result_of(pool, ticket)
        except BaseException:
            pool.queue.end(ticket, _CANCELLED)
            pool.meter.failed("cancelled")
            raise

    if isinstance(result, ModelbayError):
        pool.meter.failed(result.code)
    elif result:
        pool.meter.answered(time.monotonic() - request.arrived, result.queued, result.inference)
    return result


async def submit_copies(
    pool: Pool, requests: Sequence[Request], timeout: float | None = None
) -> AsyncGenerator[Result, None]:
    """Queue the server's own requests together, and give their results in order. Closing withdraws them."""
    tickets = [_enqueue(pool, request, timeout or pool.settings.timeout) for request in requests]
    try:
        for ticket in tickets:
            yield await _result_of(pool, ticket) if isinstance(ticket, Ticket) else None
    finally:
        for ticket in tickets:
            if isinstance(ticket, Ticket):
                pool.queue.end(ticket, _CANCELLED)


def _enqueue(pool: Pool, request: Request, timeout: float) -> Ticket | Result:
    version = pool.version
    if version is None:  # Lost from the disk, or else deleted since this pool was retired.
        is_retired = pool.queue.closed and not pool.queue.refusal
        return None if is_retired else unavailable(pool.backend_id)
    try:
        return pool.queue.put(request, version, timeout, pool.settings.max_queue)
    except ModelbayError as error:
        return error.with_traceback(None)


async def _result_of(pool: Pool, ticket: Ticket) -> Result:
    request = ticket.request
    try:
        if request.on_pieces:
            await _stream(pool, ticket)
        elif not ticket.ended:
            await ticket.changed(pool.loop)
        answer = ticket.answer(pool.queue.opened_at)
        if answer and request.output_type:
            await compute(answer.size, request.check_outputs, answer.outcomes)
    except ModelbayError as error:
        pool.queue.end(ticket, error)
        return error.with_traceback(None)  # Its frames would hold the request until a collection.
    return answer


async def _stream(pool: Pool, ticket: Ticket) -> None:
    """Hand the caller each piece, until the ticket has ended."""
    request = ticket.request
    assert request.on_pieces
    while True:
        if pieces := ticket.take_pieces():
            await request.on_pieces(pieces)
            ticket.refund(sum(len(piece.outcome.output) for piece in pieces))
        elif ticket.ended:
            return
        else:
            await ticket.changed(pool.loop)
