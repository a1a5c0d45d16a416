"""A picture-sized tensor in, as binary: every server gets the same Open Inference Protocol request."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import servers
from .load import Request, repeat, send
from .stage import Stage
from .workload import Contender, Figures, Measure, Target, Turn, Workload, described

RATE = Measure("Requests/s, 8 clients")
PICTURE = np.random.default_rng(0).random((1, 3, 224, 224), dtype=np.float32)
SIGNATURE = """
input { name: "x" data_type: TYPE_FP32 dims: [3, 224, 224] }
output { name: "y" data_type: TYPE_FP32 dims: 3 }
"""


def contender(name: str, launch: Callable[..., None], /, **settings: Any) -> Contender:
    def start(stage: Stage) -> Turn:
        launch(stage, **settings)
        _turn(stage, 1)
        return partial(_turn, stage)

    return Contender(name, described(settings), start)


def _request() -> Request:
    size = {"binary_data_size": PICTURE.nbytes}
    tensor = {"name": "x", "datatype": "FP32", "shape": PICTURE.shape, "parameters": size}
    head = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(len(head))}
    return Request("/v2/models/model/infer", head + PICTURE.tobytes(), headers)


def _turn(stage: Stage, seconds: int) -> Figures:
    for answer in send(stage, [_request()] * 16, clients=8)[1]:
        if not np.allclose(answer["outputs"][0]["data"], PICTURE.mean(axis=(2, 3)), rtol=1e-5):
            raise RuntimeError(f"wrong answer: {answer}")
    return {RATE.label: repeat(stage, _request(), 8, seconds).per_second}


modelbay = partial(contender, "modelbay", partial(servers.modelbay, source=servers.MODELS / "channel-means"))
triton = partial(
    contender, "Triton", partial(servers.triton, model="triton_channel_means.py", tensors=SIGNATURE)
)

WORKLOAD = Workload(
    "tensor",
    "A 602 KB FP32 tensor in, as binary; each channel's mean out",
    [RATE],
    [modelbay(), triton(instances=1, batch=8, threads=1), triton(instances=2, batch=1, threads=2)],
    [Target(RATE, 0.9, "Triton"), Target(RATE, 1, "Triton", is_aim=True)],
)
