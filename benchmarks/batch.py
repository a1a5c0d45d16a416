"""Measure `modelbay batch` on a gradient-boosted classifier: its speed, and that its memory stays level.

    .venv/bin/python benchmarks/batch.py

Needs Linux and the `tabular` extra. Exits with 1 if a million rows take much more memory than 20,000.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import MB, Server, report, running

COLUMNS = [f"x{number}" for number in range(8)]
TRAIN = f"""
import joblib, numpy, pandas, sys
from sklearn.ensemble import HistGradientBoostingClassifier
table = pandas.DataFrame(numpy.random.default_rng(0).normal(size=(2000, 8)), columns={COLUMNS})
joblib.dump(HistGradientBoostingClassifier().fit(table, table.sum(axis=1) > 0), sys.argv[1])
"""


def run(server: Server, folder: Path, rows: int) -> tuple[float, float]:
    """The peak memory of the command and of the server."""
    source = folder / f"{rows}.csv"
    with source.open("w") as file:
        print("id", *COLUMNS, sep=",", file=file)
        for row in range(rows):
            print(f"r{row}", *(f"{random.gauss():.4f}" for _ in COLUMNS), sep=",", file=file)
    command = [Path(sys.executable).with_name("modelbay"), "batch", "trees", source]
    started = time.perf_counter()
    process = subprocess.Popen([*command, "-o", folder / f"{rows}-out.csv", "--url", server.client.url])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the batch failed")
    report(f"{rows:,} rows", time.perf_counter() - started, "s")
    report(f"{rows:,} rows, the command's CPU time", usage.ru_utime + usage.ru_stime, "s")
    return usage.ru_maxrss * 1024 / MB, server.peak_mb()


def main() -> None:
    with tempfile.TemporaryDirectory() as name, running(Path(name) / "storage") as server:
        folder = Path(name)
        # In a process of its own, as a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, "-c", TRAIN, folder / "trees.joblib"], check=True)
        server.client.import_model(folder / "trees.joblib")
        server.client.start("trees", "trees", max_batch_size=512)
        small, large = run(server, folder, 20_000), run(server, folder, 1_000_000)
    met = []
    for who, before, after in zip(("command", "server"), small, large, strict=True):
        report(f"peak memory of the {who}, 20,000 rows", before, "MB")
        met.append(report(f"peak memory of the {who}, 1,000,000 rows", after, "MB", 1.25 * before))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
