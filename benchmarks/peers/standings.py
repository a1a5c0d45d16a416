"""From rounds to medians, each server's best variant, and verdicts."""

import statistics
from dataclasses import dataclass

from .workload import Measure, Result, Target


@dataclass(frozen=True)
class Standing:
    name: str
    settings: str
    value: float

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("modelbay")


def standings(results: list[Result], measure: Measure) -> list[Standing]:
    """Each server once, at its best variant for this measure, the best server first."""
    medians = [
        Standing(each.name, each.settings, statistics.median(turn[measure.label] for turn in each.rounds))
        for each in results
        if not each.failure and measure.label in each.rounds[0]
    ]
    best: dict[str, Standing] = {}
    for each in sorted(medians, key=lambda each: each.value, reverse=not measure.lower_is_better):
        best.setdefault(each.name, each)
    return [*best.values()]


def achieved(results: list[Result], target: Target) -> float | None:
    ranked = standings(results, target.measure)
    ours = next((each.value for each in ranked if each.name == target.ours), None)
    if ours is None or target.peer is None:
        return ours
    return next((ours / each.value for each in ranked if each.name.startswith(target.peer)), None)


def is_met(target: Target, value: float) -> bool:
    return value <= target.bound if target.measure.lower_is_better else value >= target.bound


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
