"""Whether a policy and a labelled set stop every bad version under load, and let the good ones ship.

    .venv/bin/python benchmarks/releases.py [RUNS] [KIND]...

The models read scikit-learn's handwritten digits. Each run has its own set, its own traffic and its own
faulty inputs. Exits with 1 if a target is missed.
"""

import http.client
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from harness import Server, report, running, timed
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from modelbay import ModelbayError

HANDLER = """import os, random, time, zlib
import numpy as np

class Model:
    def __init__(self, context):
        self.weights = np.load(context.path / "weights.npy")
        self.options = context.options

    def predict(self, items, contexts):
        options = self.options
        time.sleep(options["seconds"])
        for item in items:
            if random.random() < options.get("crashes", 0):
                os._exit(1)
            if zlib.crc32(repr([options["run"], item]).encode()) % 1000 < 1000 * options.get("fails", 0):
                raise RuntimeError("this input breaks it")
        return (np.array(items) @ self.weights[:-1] + self.weights[-1]).argmax(axis=1).tolist()
"""
POLICY = {"max_latency_ratio": 2, "probation": 3}
SET_ROWS = 500
LARGE_SET_ROWS = 100_000
SECONDS_PER_BATCH = 0.002
BAD = ("labels swapped", "constant", "10 points worse", "10 times slower", "crashing", "failing 3%")
GOOD = ("identical", "better", "identical, overloaded")
OVERLOADED = {"max_queue": 8, "max_batch_size": 2}


class Digits:
    """Three models, and the digits that none was trained on."""

    def __init__(self) -> None:
        pictures, labels = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(labels))
        pictures, labels = pictures[order] / 16, labels[order]
        self.pictures, self.labels = pictures[700:], labels[700:]

        def trained(count: int) -> np.ndarray:
            model = LogisticRegression(max_iter=1000).fit(pictures[:count], labels[:count])
            return np.vstack([model.coef_.T, model.intercept_])

        self.active, self.better = trained(200), trained(700)
        noise = np.random.default_rng(0).normal(size=self.active.shape)
        noisy = (self.active + scale * noise for scale in np.arange(0, 2, 0.002))
        self.worse = next(w for w in noisy if self.accuracy(w) <= self.accuracy(self.active) - 0.1)

    def accuracy(self, weights: np.ndarray) -> float:
        return float(np.mean((self.pictures @ weights[:-1] + weights[-1]).argmax(axis=1) == self.labels))

    def version(self, kind: str) -> tuple[np.ndarray, dict[str, Any]]:
        """Its weights and its options."""
        weights = {
            "labels swapped": self.active[:, ::-1],
            "constant": np.zeros_like(self.active),
            "10 points worse": self.worse,
            "better": self.better,
        }
        options = {
            "10 times slower": {"seconds": 10 * SECONDS_PER_BATCH},
            "crashing": {"crashes": 0.02},
            "failing 3%": {"fails": 0.03},
        }
        return weights.get(kind, self.active), options.get(kind, {})


@dataclass
class Outcome:
    stopped_by: str | None
    seconds: float
    statuses: Counter[int]


def add(server: Server, folder: Path, weights: np.ndarray, **options: Any) -> str:
    folder.mkdir(exist_ok=True)
    np.save(folder / "weights.npy", weights)
    (folder / "handler.py").write_text(HANDLER)
    (folder / "model.yaml").write_text(
        json.dumps({"options": {"seconds": SECONDS_PER_BATCH, "run": -1, **options}})
    )
    return "digits:" + server.client.import_model(folder, name="digits")["version"]


@contextmanager
def traffic(
    server: Server, pictures: np.ndarray, seed: int, clients: int, pause: float
) -> Iterator[Counter[int]]:
    """Yields the count of each HTTP status. A broken connection counts as 0."""
    statuses: Counter[int] = Counter()
    finished, lock = threading.Event(), threading.Lock()

    def send(number: int) -> None:
        rng = np.random.default_rng([seed, number])
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        while not finished.wait(rng.exponential(pause)):
            picture = rng.choice(pictures) + rng.normal(0, 0.02, 64)
            try:
                body = json.dumps({"input": picture.round(3).tolist()})
                connection.request("POST", "/api/v1/backends/digits/predict", body)
                reply = connection.getresponse()
                reply.read()
                status = reply.status
            except (OSError, http.client.HTTPException):
                connection.close()
                status = 0
            with lock:
                statuses[status] += 1
        connection.close()

    threads = [threading.Thread(target=send, args=(number,)) for number in range(clients)]
    for thread in threads:
        thread.start()
    try:
        time.sleep(0.5)
        yield statuses
    finally:
        finished.set()
        for thread in threads:
            thread.join()


def ship(server: Server, folder: Path, digits: Digits, kind: str, run: int) -> Outcome:
    client, rng = server.client, random.Random(f"{kind} {run}")
    rows = rng.sample(range(len(digits.labels)), len(digits.labels))
    labelled = (
        {"input": digits.pictures[row].tolist(), "expected": int(digits.labels[row])}
        for row in rows[:SET_ROWS]
    )
    (folder / "set.jsonl").write_text("\n".join(map(json.dumps, labelled)))
    weights, options = digits.version(kind)
    candidate = add(server, folder / "bundle", weights, run=run, **options)

    is_overloaded = kind.endswith("overloaded")
    active = add(server, folder / "bundle", digits.active)
    client.start("digits", active, **OVERLOADED if is_overloaded else {})
    client.set_policy("digits", **POLICY)
    client.set_evaluation("digits", folder / "set.jsonl")
    clients = rng.randint(32, 48) if is_overloaded else rng.randint(2, 8)
    pause = rng.uniform(0.002, 0.01)
    with traffic(server, digits.pictures[rows[SET_ROWS:]], rng.getrandbits(32), clients, pause) as statuses:
        started, stopped_by = time.perf_counter(), None
        try:
            client.switch("digits", candidate)
            client.await_verdict("digits", candidate)
        except ModelbayError as error:
            stopped_by = _check_that_stopped(error)
            if kind in GOOD:
                print(f"  {kind}, run {run}: {error}", file=sys.stderr)
        seconds = time.perf_counter() - started
    serving = client.stop("digits")["model"]
    assert "{name}:{version}".format(**serving) == (active if stopped_by else candidate)
    return Outcome(stopped_by, seconds, statuses)


def _check_that_stopped(error: ModelbayError) -> str:
    if error.code == "replay_refused":
        return "timing" if "max_latency_ratio" in error.message else "replay"
    return {"evaluation_refused": "evaluation", "rolled_back": "probation"}[error.code]


def score_a_large_set(folder: Path, digits: Digits) -> None:
    with (folder / "set.jsonl").open("w") as file:
        for row in np.arange(LARGE_SET_ROWS) % len(digits.labels):
            print(
                json.dumps({"input": digits.pictures[row].tolist(), "expected": int(digits.labels[row])}),
                file=file,
            )
    with running(folder / "large") as server:
        server.client.start("digits", add(server, folder / "bundle", digits.active))
        better, before = add(server, folder / "bundle", digits.better), server.peak_mb()
        seconds = timed(lambda: server.client.set_evaluation("digits", folder / "set.jsonl"))
        report(f"Uploading {LARGE_SET_ROWS:,} rows", seconds, "s")
        report("Scoring both versions on them", timed(lambda: server.client.switch("digits", better)), "s")
        assert server.client.backend("digits")["rollout"]["evaluation"]["active"] > 0.9
        report("Added to the server's peak memory", server.peak_mb() - before, "MB")


def main(runs: int, kinds: list[str]) -> bool:
    digits, all_met = Digits(), True
    for name in ("active", "better", "worse"):
        print(f"accuracy of the {name} model: {digits.accuracy(getattr(digits, name)):.3f}")
    print("| Version | Stopped | By | Median seconds | Requests | Turned away (429) | Other errors |")
    with tempfile.TemporaryDirectory() as folder, running(Path(folder, "storage")) as server:
        for kind in kinds:
            outcomes = [ship(server, Path(folder), digits, kind, run) for run in range(runs)]
            checks = Counter(outcome.stopped_by for outcome in outcomes if outcome.stopped_by)
            statuses = sum((outcome.statuses for outcome in outcomes), Counter())
            errors = statuses.total() - statuses[200] - statuses[429]
            if kind in BAD:
                is_met = checks.total() == runs and statuses[200] == statuses.total()
            else:
                was_overloaded = all(outcome.statuses[429] for outcome in outcomes)
                is_met = (
                    20 * checks.total() <= runs
                    and not errors
                    and was_overloaded == kind.endswith("overloaded")
                )
            all_met &= is_met
            by = ", ".join(f"{check} {count}" for check, count in checks.most_common())
            seconds = np.median([outcome.seconds for outcome in outcomes])
            counts = f"{statuses.total():,} | {statuses[429]:,} | {errors}"
            verdict = "" if is_met else " MISSED"
            print(
                f"| {kind} | {checks.total()} of {runs} | {by} | {seconds:.1f} | {counts} |{verdict}",
                flush=True,
            )
        score_a_large_set(Path(folder), digits)
    return all_met


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 20, sys.argv[2:] or [*BAD, *GOOD]))
