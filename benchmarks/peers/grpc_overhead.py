"""The model that does next to nothing, over gRPC. Both servers run the same Triton model folder."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from . import servers
from .load import repeat_grpc
from .overhead import LATENCY, RATE, SIGNATURE
from .stage import HOST, Stage
from .workload import Contender, Figures, Target, Turn, Workload, described

METHOD = "/inference.GRPCInferenceService/ModelInfer"
REQUEST = service_pb2.ModelInferRequest(
    model_name="model",
    inputs=[{"name": "x", "datatype": "FP32", "shape": [1, 4]}],
    raw_input_contents=[struct.pack("<4f", 1, 2, 3, 4)],
).SerializeToString()


def contender(name: str, launch: Callable[..., None], **settings: Any) -> Contender:
    def start(stage: Stage) -> Turn:
        launch(stage, model="triton_double.py", tensors=SIGNATURE, **settings)
        _turn(stage, 1)
        return partial(_turn, stage)

    return Contender(name, described(settings), start)


def _checked_answer(stage: Stage) -> bytes:
    with grpc.insecure_channel(f"{HOST}:{stage.grpc_port}") as channel:
        call = channel.unary_unary(METHOD)
        answers = [future.result() for future in [call.future(REQUEST) for _ in range(64)]]
    for answer in map(service_pb2.ModelInferResponse.FromString, answers):
        if answer.raw_output_contents != [struct.pack("<4f", 2, 4, 6, 8)]:
            raise RuntimeError(f"wrong answer: {answer}")
    return answers[0]


def _turn(stage: Stage, seconds: int) -> Figures:
    load = partial(repeat_grpc, stage, METHOD, REQUEST, len(_checked_answer(stage)))
    return {
        RATE.label: load(64, seconds).per_second,
        LATENCY.label: load(1, max(1, seconds // 3)).median_ms,
    }


triton = partial(contender, "Triton", partial(servers.triton, threads=1, speaks_grpc=True))

WORKLOAD = Workload(
    "grpc",
    "A Triton Python model that doubles four numbers, over gRPC",
    [RATE, LATENCY],
    [
        contender("modelbay", servers.modelbay_as_triton, instances=1, batch=64),
        contender("modelbay", servers.modelbay_as_triton, instances=1, batch=32),
        triton(instances=1, batch=64),
        triton(instances=2, batch=32),
        triton(instances=1, batch=1),
    ],
    [Target(RATE, 0.7, "Triton")],
)
