"""What a comparison is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .stage import Stage

Figures = dict[str, float]
Turn = Callable[[int], Figures]
"""Measures once, checking the answers. It takes the seconds for a load that is not a fixed amount of work."""


@dataclass(frozen=True)
class Measure:
    label: str
    lower_is_better: bool = False
    is_speed: bool = True


@dataclass(frozen=True)
class Contender:
    """One server at one choice of settings. Contenders that share a name are variants of it."""

    name: str
    settings: str
    start: Callable[[Stage], Turn]


@dataclass(frozen=True)
class Target:
    """Bounds the ratio to the best peer whose name starts with `peer`, or without one the figure itself."""

    measure: Measure
    bound: float
    peer: str | None = None
    ours: str = "modelbay"
    is_aim: bool = False


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    measures: list[Measure]
    contenders: list[Contender]
    targets: list[Target]


@dataclass
class Result:
    name: str
    settings: str
    rounds: list[Figures] = field(default_factory=list)
    failure: str | None = None


def described(settings: dict[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items()) or "defaults"
