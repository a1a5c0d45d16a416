"""The errors of a load that has no room.

They give figures, but name no other backend: whoever reads one may have a key for this backend only.
"""

from collections.abc import Sequence

from serving.errors import ModelbayError
from serving.lifecycle.memory.admission import Allocation, AllocationState, Need, total

_WAYS_OUT = "stop a backend, make one lazy so that it may sleep, or raise memory_budget"


class NoRoom(ModelbayError):
    """The memory budget has refused a load."""

    def __init__(self, message: str) -> None:
        super().__init__("load_failed", message)


class NoRoomInTime(NoRoom):
    """It might have had room later."""


def refusal(limit: int, need: Need, obstacles: Sequence[Allocation], *, is_guess: bool) -> NoRoom:
    message = f"it needs {'an estimated ' if is_guess else ''}{mib(need.required)}, "
    if need.required > limit:
        message += f"more than the whole memory_budget of {mib(limit)}; raise that, or use fewer workers"
    else:
        message += f"but memory_budget is {mib(limit)}, and {_describe(need, obstacles)}. "
        others = [allocation for allocation in obstacles if allocation.backend != need.backend]
        if need.required <= limit - total(others):
            message += f"Unload the running version first, with --strategy replace; or {_WAYS_OUT}"
        else:
            message += _WAYS_OUT[0].upper() + _WAYS_OUT[1:]
    if is_guess:
        message += ". If the estimate is too high, set memory_limit"
    return NoRoom(message)


def timed_out(limit: int, need: Need, used: int, seconds: float) -> NoRoomInTime:
    return NoRoomInTime(
        f"it needs {mib(need.required)}, but after {seconds:g} s, backends that are loading, changing or "
        f"busy still hold {mib(used)} of the memory_budget of {mib(limit)}; try again later"
    )


def cannot_wake(backend_id: str) -> ModelbayError:
    """The error for predict callers. A job that gets it stays queued."""
    message = (
        f'the backend "{backend_id}" is asleep, and the server has no memory to wake it; '
        f"`modelbay status {backend_id}` shows why"
    )
    return ModelbayError("not_ready", message)


def mib(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"


def _describe(need: Need, obstacles: Sequence[Allocation]) -> str:
    own = [allocation for allocation in obstacles if allocation.backend == need.backend]
    others = [allocation for allocation in obstacles if allocation.backend != need.backend]
    pinned = [allocation for allocation in others if allocation.state is AllocationState.PINNED]
    waiting = [allocation for allocation in others if allocation.state is not AllocationState.PINNED]
    parts = []
    if own:
        parts.append(f"its running version holds {mib(total(own))}")
    for allocations, kind in ((pinned, "that may not sleep"), (waiting, "in the middle of a change")):
        count = len({allocation.backend for allocation in allocations})
        if count == 1:
            parts.append(f"1 backend {kind} holds {mib(total(allocations))}")
        elif count:
            parts.append(f"{count} backends {kind} hold {mib(total(allocations))}")
    return " and ".join(parts)
