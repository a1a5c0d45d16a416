"""Measure modelbay beside its peers. Exits with 1 if a contender fails or a target is missed."""

import argparse
import json
import signal
import sys
from dataclasses import asdict

from . import embeddings, generation, grpc_overhead, keys, overhead, pictures, sharing, tensor, trees
from .chart import chart
from .environments import HOME
from .rounds import race
from .standings import achieved, is_met
from .table import hardware, table
from .workload import Result, Workload

WORKLOADS = {
    each.WORKLOAD.name: each.WORKLOAD
    for each in (overhead, grpc_overhead, keys, tensor, trees, embeddings, generation, pictures, sharing)
}
RESULTS = HOME / "results"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--only", default="", metavar="NAME,NAME", help="parts of contenders' names")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--seconds", type=int, default=3, help="of each load from wrk; default: 3")
    given = parser.parse_args()
    if unknown := set(given.workloads) - WORKLOADS.keys():
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if min(given.rounds, given.seconds) < 1:
        parser.error("--rounds and --seconds must be at least 1")
    return given


def write(runs: list[tuple[Workload, list[Result]]], caption: str) -> None:
    raw = {workload.name: [*map(asdict, results)] for workload, results in runs}
    (RESULTS / "results.json").write_text(json.dumps({"run": caption, "workloads": raw}, indent=1) + "\n")
    (RESULTS / "results.md").write_text("\n\n".join([*(table(*run) for run in runs), caption]) + "\n")
    (RESULTS / "results.svg").write_text(chart(runs, caption))


def passed(workload: Workload, results: list[Result]) -> bool:
    measured = ((each, achieved(results, each)) for each in workload.targets if not each.is_aim)
    met = all(value is None or is_met(target, value) for target, value in measured)
    return met and not any(each.failure for each in results)


def main() -> None:
    given = arguments()
    for each in (signal.SIGTERM, signal.SIGHUP):  # Frozen servers would otherwise be left behind.
        signal.signal(each, signal.default_int_handler)
    caption = f"{hardware()}. Medians of interleaved rounds: {given.rounds}."
    parts, runs = [*filter(None, given.only.lower().split(","))] or [""], []
    for workload in (WORKLOADS[name] for name in given.workloads or WORKLOADS):
        if chosen := [
            each for each in workload.contenders if any(part in each.name.lower() for part in parts)
        ]:
            runs.append(
                (workload, race(chosen, given.rounds, given.seconds, RESULTS / "logs" / workload.name))
            )
            print(f"\n{table(*runs[-1])}\n", flush=True)
            write(runs, caption)
    if not runs:
        sys.exit(f"--only {given.only} matches no contender")
    print(f"{caption}\nThe tables, chart, raw figures and logs are in {RESULTS}")
    sys.exit(not all(passed(*run) for run in runs))


if __name__ == "__main__":
    main()
