"""Run a workload's contenders in turn, round after round, as a machine's speed drifts."""

import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .stage import Stage
from .workload import Contender, Result, Turn


def race(contenders: list[Contender], rounds: int, seconds: int, logs: Path) -> list[Result]:
    logs.mkdir(parents=True, exist_ok=True)
    results = [Result(each.name, each.settings) for each in contenders]
    started: list[tuple[Result, Stage, Turn]] = []
    with ExitStack() as stack:
        for contender, result in zip(contenders, results, strict=True):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            stage = Stage(folder, logs / (re.sub(r"\W+", "-", f"{result.name} {result.settings}") + ".log"))
            stack.callback(stage.close)
            with _awake(stage, result):
                started.append((result, stage, contender.start(stage)))
                result.settings += f"; {stage.remark}" if stage.remark else ""
        for _ in range(rounds):
            for result, stage, turn in started:
                if not result.failure:
                    with _awake(stage, result):
                        result.rounds.append(turn(seconds))
    return results


@contextmanager
def _awake(stage: Stage, result: Result) -> Iterator[None]:
    stage.thaw()
    try:
        yield
    except Exception as error:  # One contender's failure must not cost the others their figures.
        result.failure = " ".join(str(error).split()) or type(error).__name__
        stage.close()
    stage.freeze()
    latest = ", ".join(f"{label} {value:.5g}" for each in result.rounds[-1:] for label, value in each.items())
    print(f"{result.name} ({result.settings}): {result.failure or latest or 'ready'}", file=sys.stderr)
