"""Two backends of one model with one client each, against one of them alone, at the default settings."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import servers
from .embeddings import TEXTS
from .generation import GREEDY, PROMPTS
from .load import as_json, send
from .stage import Stage
from .weights import MINILM, SMOL
from .workload import Contender, Figures, Measure, Target, Turn, Workload, described

SHARE = Measure("Work of two busy backends together, as a share of one's alone", is_speed=False)
IDS = ("first", "second")


def contender(name: str, model: str, path: str, body: dict[str, Any], /, **settings: Any) -> Contender:
    def start(stage: Stage) -> Turn:
        servers.modelbay(stage, f"hf:{model}", IDS, **settings)

        def rate(backend_id: str, seconds: int) -> float:
            started, answered = time.perf_counter(), 0
            while time.perf_counter() - started < seconds:
                answered += len(send(stage, [as_json(path, body | {"model": backend_id})] * 2)[1])
            return answered / (time.perf_counter() - started)

        def turn(seconds: int) -> Figures:
            alone = rate(IDS[0], seconds)
            with ThreadPoolExecutor(len(IDS)) as clients:
                together = sum(clients.map(rate, IDS, [seconds] * len(IDS)))
            return {SHARE.label: together / alone}

        return turn

    return Contender(name, described(settings), start)


COMPLETION = GREEDY | {"prompt": PROMPTS[0], "max_tokens": 4}
CONTENDERS = [
    contender("modelbay, SmolLM2 on torch", SMOL, "/v1/completions", COMPLETION),
    contender(
        "modelbay, SmolLM2 on OpenVINO", SMOL, "/v1/completions", COMPLETION, options={"engine": "openvino"}
    ),
    contender("modelbay, MiniLM on ONNX Runtime", MINILM, "/v1/embeddings", {"input": TEXTS[0]}),
]

WORKLOAD = Workload(
    "sharing",
    "Two backends on the same cores",
    [SHARE],
    CONTENDERS,
    [Target(SHARE, 0.9, ours=each.name) for each in CONTENDERS],
)
