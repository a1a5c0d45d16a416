"""Decide what becomes of the items that a worker held when it was lost."""

import time
from typing import Literal, NamedTuple

from serving.errors import ModelbayError
from serving.pool.queue import Queue
from serving.pool.request import OUT_OF_MEMORY
from serving.pool.ticket import Entry, Ticket

LossKind = Literal["crashed", "stalled", "over_limit", "stranded", "unread"]

_MAX_STRANDINGS = 8  # After that, the request may be the cause after all.


class Loss(NamedTuple):
    """How a worker was lost.

    `stranded` items are not to blame: the worker went with its node. `unread` means that it had not read its
    last batch, so that batch's items are stranded, and any others have crashed it.
    """

    kind: LossKind
    cause: str


def _is_suspect(ticket: Ticket, index: int, *, streams: bool) -> bool:
    """Whether an item must run alone, so that another crash can be put down to it."""
    return ticket.crashes.get(index, 0) >= _crashes_until_suspect(streams)


def retry_or_fail(queue: Queue, held: list[Entry], loss: Loss, stall_limit: float, *, streams: bool) -> None:
    """Put each item back in the queue, unless it has now crashed a worker alone, or cannot start again."""
    if loss.kind == "stranded":
        for ticket in {ticket for ticket, _ in held}:
            ticket.count_stranding()

    # A retry goes to the front of its lane, and a suspect to the back of the suspects.
    if streams:
        held = held[::-1]
    for ticket, index in held:
        if ticket.request.streaming:
            message = f"the stream cannot go on: {loss.cause}"
            queue.end(ticket, ticket.request.error("worker_crashed", message, index))
            continue
        if loss.kind != "stranded" or ticket.strandings > _MAX_STRANDINGS:
            ran_alone = _is_suspect(ticket, index, streams=streams)
            time_left = queue.deadlines.deadline_of(ticket) - time.monotonic()
            would_time_out = loss.kind == "stalled" and len(held) == 1 and time_left < stall_limit
            if ran_alone or would_time_out:
                queue.fail(ticket, index, _failure(ticket, index, loss))
                continue
            ticket.count_crash(index)

        if _is_suspect(ticket, index, streams=streams):
            queue.retry_alone(ticket, index)
        else:
            queue.retry(ticket, index)


def _crashes_until_suspect(streams: bool) -> int:
    """Generations run one at a time would take too long, so they get one more try together."""
    return 2 if streams else 1


def _failure(ticket: Ticket, index: int, loss: Loss) -> ModelbayError:
    if loss.kind == "stalled":
        return ticket.request.error("deadline_exceeded", f"the model hung: {loss.cause}", index)
    if loss.kind == "over_limit":
        return ticket.request.error("out_of_memory", OUT_OF_MEMORY, index)
    message = f"this input caused a crash twice: {loss.cause}; see `modelbay logs`"
    return ticket.request.error("worker_crashed", message, index)
