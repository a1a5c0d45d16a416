"""Decide whether a load has room, and which backends must sleep for it. Pure functions of values."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto


class Standing(Enum):
    """Whether and when memory can be had back."""

    FIXED = auto()
    """Its backend may not sleep."""
    CHANGING = auto()
    """Not before an operation has ended, which may take hours."""
    WAKING = auto()
    """Once its backend has answered the requests that woke it."""
    BUSY = auto()
    IDLE = auto()
    DRAINING = auto()
    """Its backend is falling asleep, and has requests to finish."""
    LEAVING = auto()
    """Its workers are ending."""


_TAKEN_IN_ORDER = (Standing.LEAVING, Standing.IDLE, Standing.DRAINING, Standing.BUSY)


@dataclass(frozen=True)
class Holding:
    """Bytes that a backend has, or has reserved."""

    backend: str
    size: int
    standing: Standing
    last_used: float = 0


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
    STAND_ASIDE = auto()
    """It depends on how an operation ends. Later loads need not wait for that."""
    REFUSE = auto()


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    size: int = 0
    """The bytes that it is given, or waits for."""
    obstacles: tuple[Holding, ...] = ()
    """What a refusal is due to."""


def decide(limit: int, need: Need, holdings: Sequence[Holding], waiting: Collection[str] = ()) -> Decision:
    """`waiting` names the backends whose loads wait for room."""
    holds_memory = any(holding.backend == need.backend for holding in holdings)
    holdings = competing(need, holdings)

    def is_obstacle(holding: Holding) -> bool:
        if holding.standing is Standing.FIXED or holding.backend == need.backend:
            return True
        # Two loads that each waited for the other's memory would wait for ever.
        return holds_memory and holding.backend in waiting

    obstacles = tuple(filter(is_obstacle, holdings))
    if need.required > limit - total(obstacles):
        return Decision(Verdict.REFUSE, obstacles=obstacles)
    kept = total(
        holding for holding in holdings if is_obstacle(holding) or holding.standing is Standing.CHANGING
    )
    if need.required > limit - kept:
        return Decision(Verdict.STAND_ASIDE)
    size = min(need.wanted, limit - kept)
    return Decision(Verdict.ADMIT if size <= limit - total(holdings) else Verdict.WAIT, size)


def competing(need: Need, holdings: Sequence[Holding]) -> list[Holding]:
    """Those that the load has to fit beside."""
    return [holding for holding in holdings if not (need.replaces and holding.backend == need.backend)]


def choose_victims(shortfall: int, holdings: Sequence[Holding], *, may_interrupt: bool) -> list[str]:
    """The backends to put to sleep, to free this many bytes or as many as can be had now.

    The least recently used go first, and busy ones only with `may_interrupt`.
    """
    sources = [holding for holding in holdings if holding.standing in _TAKEN_IN_ORDER]
    sources.sort(key=lambda holding: (_TAKEN_IN_ORDER.index(holding.standing), holding.last_used))
    victims = []
    for holding in sources:
        if shortfall <= 0:
            break
        shortfall -= holding.size
        if holding.standing is Standing.IDLE or (holding.standing is Standing.BUSY and may_interrupt):
            victims.append(holding.backend)
    return victims


def total(holdings: Iterable[Holding]) -> int:
    return sum(holding.size for holding in holdings)
