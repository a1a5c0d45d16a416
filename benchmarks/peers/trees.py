"""A gradient-boosted classifier, one record a request: each server runs it with its own XGBoost runtime."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from . import servers
from .load import Request, as_json, repeat, send
from .stage import Stage
from .workload import Contender, Figures, Measure, Target, Turn, Workload, described

RATE = Measure("Records/s, 64 clients")
LATENCY = Measure("Median ms, 1 client", lower_is_better=True)
ROWS, COLUMNS, TREES, DEPTH, CHECKED = 20_000, 20, 200, 6, 128


class Trained(NamedTuple):
    classifier: Any
    records: list[list[float]]
    probabilities: np.ndarray


class Api(NamedTuple):
    """How a server is asked for one record's class probabilities."""

    request: Callable[[list[float]], Request]
    probabilities: Callable[[Any], list[float]]


@cache
def trained() -> Trained:
    import xgboost
    from sklearn.datasets import make_classification

    rows, classes = make_classification(ROWS + CHECKED, COLUMNS, n_informative=12, random_state=0)
    classifier = xgboost.XGBClassifier(n_estimators=TREES, max_depth=DEPTH, learning_rate=0.05)
    classifier.fit(rows[CHECKED:], classes[CHECKED:])
    records = rows[:CHECKED].round(4)
    return Trained(classifier, records.tolist(), classifier.predict_proba(records))


def _as_tensor(record: list[float]) -> Request:
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, COLUMNS], "data": record}
    return as_json("/v2/models/model/infer", {"inputs": [tensor], "outputs": [{"name": "predict_proba"}]})


NATIVE = Api(
    lambda record: as_json("/api/v1/backends/model/predict", {"input": record}),
    lambda answer: [entry["score"] for entry in sorted(answer["output"], key=lambda entry: entry["label"])],
)
OPEN_INFERENCE = Api(_as_tensor, lambda answer: answer["outputs"][0]["data"])


def contender(name: str, launch: Callable[..., None], api: Api, /, **settings: Any) -> Contender:
    def start(stage: Stage) -> Turn:
        file = stage.folder / "model.json"
        trained().classifier.save_model(file)
        launch(stage, file, **settings)
        _turn(stage, api, 1)
        return partial(_turn, stage, api)

    return Contender(name, described(settings), start)


def _turn(stage: Stage, api: Api, seconds: int) -> Figures:
    requests = [*map(api.request, trained().records)]
    answers = send(stage, requests, clients=32)[1]  # Different records at once, to check batches too.
    for answer, expected in zip(answers, trained().probabilities, strict=True):
        if not np.allclose(api.probabilities(answer), expected, rtol=0, atol=1e-6):
            raise RuntimeError(f"wrong answer: {answer}, where XGBoost gives {expected}")
    latency = repeat(stage, requests[0], 1, max(1, seconds // 3)).median_ms
    return {RATE.label: repeat(stage, requests[0], 64, seconds).per_second, LATENCY.label: latency}


modelbay = partial(contender, "modelbay", servers.modelbay, NATIVE)
mlserver = partial(contender, "MLServer", servers.mlserver_xgboost, OPEN_INFERENCE)

WORKLOAD = Workload(
    "trees",
    f"An XGBoost classifier of {TREES} trees; one record of {COLUMNS} columns in, its probabilities out",
    [RATE, LATENCY],
    [
        modelbay(),
        *(
            mlserver(workers=workers, batch=batch, wait_ms=wait_ms)
            for workers in (0, 1, 2)
            for batch, wait_ms in ((1, 0), (16, 1), (32, 5), (64, 1), (64, 10))
        ),
    ],
    [Target(RATE, 3, "MLServer")],
)
