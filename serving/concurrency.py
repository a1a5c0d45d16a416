"""Helpers for code that runs on the event loop."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

LARGE = 128 << 10
"""From this many bytes on, parsing or encoding would hold up other requests."""

# Few threads for computing, as each takes turns with the loop at the GIL. Many for waiting, so that a slow
# disk or a worker that will not exit cannot use them up. Both kinds start on demand.
_computing = ThreadPoolExecutor(2, "compute")
_waiting = ThreadPoolExecutor(1024, "blocking")
_background_tasks: set[asyncio.Task[Any]] = set()

log = logging.getLogger("modelbay")


async def run_blocking(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that waits for a disk, a process or the network, in a thread."""
    return await asyncio.get_running_loop().run_in_executor(_waiting, function, *arguments)


async def compute(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function whose time grows with `size` bytes: at once if they are few, else in a thread."""
    if size < LARGE:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_computing, function, *arguments)


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a background task. It is kept alive until it ends, and an exception from it is logged."""
    task = asyncio.create_task(coroutine)
    _background_tasks.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _background_tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("unexpected error", exc_info=error)


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> bool:
    """Wait until the event is set or the time is up. Returns whether it is set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    return event.is_set()
