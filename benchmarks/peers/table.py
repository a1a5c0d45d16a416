"""A workload's results as Markdown."""

import os
import platform
import re
from pathlib import Path

from .standings import achieved, figure, is_met, standings
from .workload import Measure, Result, Target, Workload


def hardware() -> str:
    cpu = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    name = cpu[1] if cpu else platform.machine()
    return f"{cores} cores of {name}, shared with the clients; Python {platform.python_version()}"


def table(workload: Workload, results: list[Result]) -> str:
    targets = [_target(results, each) for each in workload.targets]
    blocks = [
        f"## {workload.title}",
        *(_measure(results, each) for each in workload.measures),
        _grid(["Target", "Measured", "Verdict"], targets),
        "\n".join(
            f"- FAILED: {each.name} ({each.settings}): {each.failure}" for each in results if each.failure
        ),
    ]
    return "\n\n".join(filter(None, blocks))


def _measure(results: list[Result], measure: Measure) -> str:
    ranked = standings(results, measure)
    if not measure.is_speed:
        return _grid(["Server", measure.label], [[each.name, f"{each.value:.5g}"] for each in ranked])
    ours = sorted((each for each in ranked if each.is_ours), key=lambda each: each.name)
    rows = [
        [
            each.name,
            figure(each.value),
            *("" if each.is_ours else f"{own.value / each.value:.2f}" for own in ours),
            each.settings,
        ]
        for each in ranked
    ]
    return _grid(["Server", measure.label, *(f"{own.name} / this" for own in ours), "Settings"], rows)


def _target(results: list[Result], target: Target) -> list[str]:
    bound = f"{'at most' if target.measure.lower_is_better else 'at least'} {target.bound:g}"
    wording = f"{target.measure.label}: {target.ours} {bound}" + (
        f" times {target.peer}" if target.peer else ""
    )
    if target.is_aim:
        wording += " (an aim)"
    if (value := achieved(results, target)) is None:
        return [wording, "", "not measured"]
    return [wording, f"{value:.3f}", "met" if is_met(target, value) else "MISSED"]


def _grid(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
