"""A model that does next to nothing, so that the server is all that is measured."""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import servers
from .load import Request, as_json, repeat, send
from .stage import Stage
from .workload import Contender, Figures, Measure, Target, Turn, Workload, described

RATE = Measure("Requests/s, 64 clients")
LATENCY = Measure("Median ms, 1 client", lower_is_better=True)
PLAIN = {"input": [1, 2, 3, 4]}
TENSOR = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
SIGNATURE = """
input { name: "x" data_type: TYPE_FP32 dims: 4 }
output { name: "y" data_type: TYPE_FP32 dims: 4 }
"""


def contender(
    name: str, launch: Callable[..., None], request: Request, warm_seconds: int = 1, /, **settings: Any
) -> Contender:
    def start(stage: Stage) -> Turn:
        launch(stage, **settings)
        return warmed_up(stage, request, warm_seconds)

    return Contender(name, described(settings), start)


def warmed_up(stage: Stage, request: Request, seconds: int = 1) -> Turn:
    _check(stage, request)
    repeat(stage, request, 64, seconds)
    return partial(_turn, stage, request)


def _check(stage: Stage, request: Request) -> None:
    for answer in send(stage, [request] * 64, clients=16)[1]:  # Several at once, to check batches too.
        if (answer.get("output") or answer["outputs"][0]["data"]) != [2, 4, 6, 8]:
            raise RuntimeError(f"wrong answer: {answer}")


def _turn(stage: Stage, request: Request, seconds: int) -> Figures:
    _check(stage, request)
    latency = repeat(stage, request, 1, max(1, seconds // 3)).median_ms
    return {RATE.label: repeat(stage, request, 64, seconds).per_second, LATENCY.label: latency}


modelbay = partial(
    contender,
    "modelbay",
    partial(servers.modelbay, source=servers.MODELS / "double"),
    as_json("/api/v1/backends/model/predict", PLAIN),
)
triton = partial(
    contender,
    "Triton",
    partial(servers.triton, model="triton_double.py", tensors=SIGNATURE),
    as_json("/v2/models/model/infer", TENSOR),
)
mosec = partial(contender, "mosec", servers.mosec, as_json("/inference", PLAIN))
litserve = partial(contender, "LitServe", servers.litserve, as_json("/predict", PLAIN))
mlserver = partial(contender, "MLServer", servers.mlserver, as_json("/v2/models/model/infer", TENSOR))
# The JVM compiles as it runs, so it needs a longer warm-up.
torchserve = partial(
    contender,
    "TorchServe",
    partial(servers.torchserve, handler="torchserve_double.py"),
    as_json("/predictions/model", PLAIN),
    10,
)

WORKLOAD = Workload(
    "overhead",
    "A Python model that doubles four numbers",
    [RATE, LATENCY],
    [
        modelbay(),
        triton(instances=1, batch=64, threads=1),
        triton(instances=2, batch=32, threads=2),
        triton(instances=1, batch=1, threads=2),
        mosec(workers=1, batch=32, wait_ms=1),
        mosec(workers=2, batch=32, wait_ms=1),
        mosec(workers=1, batch=1, wait_ms=0),
        litserve(workers=2, batch=32, wait_ms=1, fast_queue=True),
        litserve(workers=1, batch=1, wait_ms=0, fast_queue=False),
        mlserver(workers=0, batch=1, wait_ms=0),
        torchserve(workers=1, batch=32, wait_ms=1),
        torchserve(workers=1, batch=1, wait_ms=0),
    ],
    [
        *(Target(RATE, 6, peer) for peer in ("LitServe", "MLServer", "TorchServe")),
        Target(RATE, 1, "Triton"),
        Target(RATE, 1, "mosec", is_aim=True),
        Target(LATENCY, 1.15, "Triton"),
        Target(LATENCY, 1, "Triton", is_aim=True),
    ],
)
