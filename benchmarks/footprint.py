"""Measure the server's start-up time and memory, large transfers, and listing a large registry.

    .venv/bin/python benchmarks/footprint.py

Needs Linux and 7 GB of free disk. Exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import MB, report, running, timed

HANDLER = "class Model:\n    def predict(self, items, contexts):\n        return items\n"


def start_up(folder: Path) -> Iterator[bool]:
    rounds = []
    for number in range(5):
        with running(folder / str(number)) as server:
            rounds.append((server.seconds_to_ready, server.peak_mb()))
    yield report("ready, median of 5", statistics.median(each[0] for each in rounds), "s", 2)
    yield report("peak memory when ready", max(each[1] for each in rounds), "MB", 120)


def transfers(folder: Path, megabytes: int) -> Iterator[bool]:
    (folder / "big").mkdir()
    (folder / "big/handler.py").write_text(HANDLER)
    with (folder / "big/weights.bin").open("wb") as weights:
        weights.writelines(os.urandom(MB) for _ in range(megabytes))
    with running(folder / "storage") as server:
        before = server.peak_mb()
        report(f"import {megabytes} MB", timed(lambda: server.client.import_model(folder / "big")), "s")
        report(
            f"export {megabytes} MB",
            timed(lambda: server.client.export_model("big", folder / "big.tar")),
            "s",
        )
        yield report("peak memory added by both", server.peak_mb() - before, "MB", 50)


def listing(folder: Path, versions: int) -> Iterator[bool]:
    (folder / "small").mkdir()
    (folder / "small/handler.py").write_text(HANDLER)
    (folder / "small/model.yaml").write_text(f"labels: {[f'label {number}' for number in range(10)]}")
    with running(folder / "storage") as server:
        for number in range(versions):
            (folder / "small/weights.txt").write_text(str(number))
            server.client.import_model(folder / "small", name=f"model{number % 100}")
    starts = []
    for _ in range(5):
        with running(folder / "storage") as server:
            starts.append(server.seconds_to_ready)
    with running(folder / "storage") as server:
        seconds = statistics.median(timed(server.client.models) for _ in range(5))
        yield report(f"list {len(server.client.models())} versions, median of 5", seconds, "s", 0.3)
        yield report("ready with those versions, median of 5", statistics.median(starts), "s", 2)
        yield report("peak memory with those versions", server.peak_mb(), "MB", 120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--versions", type=int, default=2000)
    size = parser.parse_args()
    results: list[bool] = []
    for measure, *arguments in ((start_up,), (transfers, size.megabytes), (listing, size.versions)):
        with tempfile.TemporaryDirectory(prefix="modelbay-benchmark-") as folder:
            results += measure(Path(folder), *arguments)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
