"""Decide whether a load has room, and which backends must sleep for it. Pure functions of values."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto


class AllocationState(Enum):
    """Whether and when memory can be had back."""

    PINNED = auto()
    """Its backend may not sleep."""
    CHANGING = auto()
    """Not before an operation has ended, which may take hours."""
    WAKING = auto()
    """Once its backend has answered the requests that woke it, and is idle or has had its time slice."""
    BUSY = auto()
    IDLE = auto()
    DRAINING = auto()
    """Its backend is falling asleep, and has requests to finish."""
    UNLOADING = auto()
    """Its workers are ending."""


_EVICTION_ORDER = (
    AllocationState.UNLOADING,
    AllocationState.IDLE,
    AllocationState.DRAINING,
    AllocationState.BUSY,
)


@dataclass(frozen=True)
class Allocation:
    """Bytes that a backend has, or has reserved."""

    backend: str
    size: int
    state: AllocationState
    last_used: float = 0
    has_long_request: bool = False
    """Such as an open stream, which may go on for any time."""


@dataclass(frozen=True)
class Need:
    """The bytes that a load asks for."""

    backend: str
    required: int
    """With less, it is refused."""
    wanted: int
    """Room is made for up to this much."""
    replaces: bool = False
    """Whether it takes the place of what its backend holds."""


class Verdict(Enum):
    ADMIT = auto()
    WAIT = auto()
    """Room is on its way. Later loads wait behind this one, or small ones could starve a large one."""
    DEFER = auto()
    """It depends on how an operation ends. Later loads need not wait for that."""
    DRAIN = auto()
    """It depends on long requests. Later loads need not wait for those either."""
    REFUSE = auto()


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    size: int = 0
    """The bytes that it is given, or waits for."""
    obstacles: tuple[Allocation, ...] = ()
    """What a refusal is due to."""
    victims: tuple[str, ...] = ()
    """The backends with long requests that must sleep for it."""


def decide(
    limit: int, need: Need, allocations: Sequence[Allocation], waiting: Collection[str] = ()
) -> Decision:
    """`waiting` names the backends whose loads wait for room."""
    holds_memory = any(allocation.backend == need.backend for allocation in allocations)
    allocations = competing(need, allocations)

    def is_obstacle(allocation: Allocation) -> bool:
        if allocation.state is AllocationState.PINNED or allocation.backend == need.backend:
            return True
        # Two loads that each waited for the other's memory would wait for ever.
        return holds_memory and allocation.backend in waiting

    obstacles = tuple(filter(is_obstacle, allocations))
    if need.required > limit - total(obstacles):
        return Decision(Verdict.REFUSE, obstacles=obstacles)
    kept = [
        allocation
        for allocation in allocations
        if is_obstacle(allocation) or allocation.state is AllocationState.CHANGING
    ]
    if need.required > limit - total(kept):
        return Decision(Verdict.DEFER)
    slow = [
        allocation for allocation in allocations if allocation.has_long_request and allocation not in kept
    ]
    available = limit - total(kept) - total(slow)
    if need.required > available:
        victims = choose_victims(need.required - available, slow, may_preempt=True)
        return Decision(Verdict.DRAIN, victims=tuple(victims))
    size = min(need.wanted, available)
    return Decision(Verdict.ADMIT if size <= limit - total(allocations) else Verdict.WAIT, size)


def competing(need: Need, allocations: Sequence[Allocation]) -> list[Allocation]:
    """Those that the load has to fit beside."""
    return [
        allocation for allocation in allocations if not (need.replaces and allocation.backend == need.backend)
    ]


def choose_victims(shortfall: int, allocations: Sequence[Allocation], *, may_preempt: bool) -> list[str]:
    """The backends to put to sleep, to free this many bytes or as many as can be had now.

    The least recently used go first, and busy ones only with `may_preempt`. Any with a long request go last.
    """
    sources = [allocation for allocation in allocations if allocation.state in _EVICTION_ORDER]
    sources.sort(
        key=lambda source: (source.has_long_request, _EVICTION_ORDER.index(source.state), source.last_used)
    )
    victims = []
    for allocation in sources:
        if shortfall <= 0:
            break
        shortfall -= allocation.size
        if allocation.state is AllocationState.IDLE or (
            allocation.state is AllocationState.BUSY and may_preempt
        ):
            victims.append(allocation.backend)
    return victims


def total(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.size for allocation in allocations)
