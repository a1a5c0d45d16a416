"""Put requests to one pool, and wait for what becomes of them."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.pool.pool import Pool
from serving.pool.request import Answer, Request, Result, Run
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
        _record_failure(pool, request, None, error)
        return error.with_traceback(None)  # Its frames would hold the request until a collection.
    if not ticket:
        return None
    if ticket.error:  # The queue is closed.
        _record_failure(pool, request, None, ticket.error)
        return ticket.error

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
        _record_failure(pool, request, ticket, _CANCELLED)
        raise

    if type(result) is Answer:
        pool.meter.answered(ticket.ended_at - request.arrived, result.queued, result.inference)
        for outcome in result.outcomes:
            if outcome.usage and not request.is_copy:
                pool.meter.used(outcome.usage)
        if request.runs is not None:
            request.runs.append(_answered_run(pool, ticket, result))
    elif isinstance(result, ModelbayError):
        _record_failure(pool, request, ticket, result)
    return result


async def submit_copies(
    pool: Pool,
    requests: Sequence[Request],
    timeout: float | None = None,
    version: Version | None = None,
    until: asyncio.Future[None] | None = None,
) -> AsyncGenerator[Result, None]:
    """Queue the server's own requests together, and give their results in order. Closing withdraws them.

    Once `until` is done, nothing more is waited for: a request that has not ended is withdrawn.
    """
    tickets: list[Ticket | None] = [None] * len(requests)
    with suppress(ModelbayError):  # The version is gone from the disk.
        tickets = [pool.put(request, timeout or pool.settings.timeout, version) for request in requests]
    try:
        for ticket in tickets:
            if ticket:
                if until and not ticket.ended:
                    await asyncio.wait([ticket.changed, until], return_when=asyncio.FIRST_COMPLETED)
                    pool.queue.end(ticket, _CANCELLED)
                await ticket.changed
                yield await _checked(ticket.request, ticket.result(pool.queue.opened_at))
            else:
                yield None
    finally:
        for ticket in filter(None, tickets):
            pool.queue.end(ticket, _CANCELLED)


def _record_failure(pool: Pool, request: Request, ticket: Ticket | None, error: ModelbayError) -> None:
    pool.meter.failed(error.code)
    if request.runs is not None:
        request.runs.append(replace(_run(pool, request, ticket), error_code=error.code))


def _answered_run(pool: Pool, ticket: Ticket, answer: Answer) -> Run:
    return replace(
        _run(pool, ticket.request, ticket),
        preprocess=sum(outcome.preprocess for outcome in answer.outcomes),
        inference=answer.inference,
        postprocess=sum(outcome.postprocess for outcome in answer.outcomes),
        batch_size=max(outcome.batch_size for outcome in answer.outcomes),
        usage=answer.usage,
    )


def _run(pool: Pool, request: Request, ticket: Ticket | None) -> Run:
    """Without a ticket, the queue has turned the request away."""
    ended_at = ticket.ended_at if ticket else time.monotonic()
    opened_at = (pool.queue.opened_at or ended_at) if ticket else 0.0
    return Run(
        backend=pool.backend_id,
        model=pool.revision.model,
        items=len(request.items),
        arrived=request.arrived,
        loaded_at=max(request.arrived, min(opened_at, ended_at)),
        started_at=ticket.started_at if ticket and ticket.started_at else None,
        first_token_at=ticket.first_token_at if ticket and ticket.first_token_at else None,
        ended_at=ended_at,
    )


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
