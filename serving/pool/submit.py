"""Put requests to one pool, and wait for what becomes of them."""

import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.pool.pool import Pool
from serving.pool.request import Answer, Request, Result
from serving.pool.ticket import Ticket
from storage.records import Version

_CANCELLED = ModelbayError("cancelled", "the caller has left")


async def submit(pool: Pool, request: Request) -> Result:
    """Run a client's request or a job, and count it in the metrics. Cancelling this withdraws it."""
    timeout = math.inf if request.purpose == "job" else pool.settings.timeout
    result: Result
    try:
        ticket = pool.put(request, timeout)
    except ModelbayError as error:
        pool.meter.failed(error.code)
        return error.with_traceback(None)  # Its frames would hold the request until a collection.
    if not ticket:
        return None

    try:
        if request.on_pieces:
            await _stream(ticket)
        else:
            await ticket.changed
        result = ticket.result(pool.queue.opened_at)
        if request.output_type:
            result = await _checked(request, result)
    except BaseException:
        pool.queue.end(ticket, _CANCELLED)
        ticket.refund_all()
        pool.meter.failed("cancelled")
        raise

    if type(result) is Answer:
        pool.meter.answered(ticket.ended_at - request.arrived, result.queued, result.inference)
    elif isinstance(result, ModelbayError):
        pool.meter.failed(result.code)
    return result


async def submit_copies(
    pool: Pool, requests: Sequence[Request], timeout: float | None = None, version: Version | None = None
) -> AsyncGenerator[Result, None]:
    """Queue the server's own requests together, and give their results in order. Closing withdraws them."""
    tickets: list[Ticket | None] = [None] * len(requests)
    with suppress(ModelbayError):  # The version is gone from the disk.
        tickets = [pool.put(request, timeout or pool.settings.timeout, version) for request in requests]
    try:
        for ticket in tickets:
            if ticket:
                await ticket.changed
                yield await _checked(ticket.request, ticket.result(pool.queue.opened_at))
            else:
                yield None
    finally:
        for ticket in filter(None, tickets):
            pool.queue.end(ticket, _CANCELLED)


async def _checked(request: Request, result: Result) -> Result:
    """An answer that does not suit the request's route becomes an error."""
    if request.output_type and isinstance(result, Answer):
        try:
            await compute(result.size, request.check_outputs, result.outcomes)
        except ModelbayError as error:
            request.budget.refund(result.size)
            return error.with_traceback(None)
    return result


async def _stream(ticket: Ticket) -> None:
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
            await ticket.changed
