"""ResNet-50 on JPEG uploads of 640 by 427 pixels, so that decoding and resizing count too."""

import io
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image

from . import servers
from .load import Request, send
from .stage import Stage
from .weights import RESNET
from .workload import Contender, Figures, Measure, Target, Turn, Workload, described

RATE = Measure("Pictures/s, 8 clients")
LATENCY = Measure("Median ms, 1 client", lower_is_better=True)
UPLOADS = 64


@cache
def _jpegs() -> list[bytes]:
    from sklearn.datasets import load_sample_images  # Two photographs.

    files = []
    for pixels in load_sample_images().images:
        for variant in (pixels, pixels[:, ::-1]):
            Image.fromarray(variant).save(file := io.BytesIO(), "JPEG", quality=90)
            files.append(file.getvalue())
    return files


@cache
def _pipeline() -> Any:
    import transformers  # Slow to import, and only needed here.

    return transformers.pipeline("image-classification", RESNET, device="cpu")


@cache
def _best_scores() -> list[float]:
    return [_pipeline()(Image.open(io.BytesIO(jpeg)))[0]["score"] for jpeg in _jpegs()]


def contender(
    name: str, launch: Callable[..., None], path: str, best_score: Callable[[Any], float], /, **settings: Any
) -> Contender:
    def start(stage: Stage) -> Turn:
        launch(stage, **settings)
        repeats = UPLOADS // len(_jpegs())
        requests = [Request(path, jpeg, {"Content-Type": "image/jpeg"}) for jpeg in _jpegs()] * repeats
        send(stage, requests, clients=8)

        def turn(seconds: int) -> Figures:
            load, answers = send(stage, requests, clients=8)
            if not np.allclose([*map(best_score, answers)], _best_scores() * repeats, atol=0.01):
                raise RuntimeError("a picture's best score is not that of transformers' pipeline")
            return {RATE.label: load.per_second, LATENCY.label: send(stage, requests[:8])[0].median_ms}

        return turn

    return Contender(name, described(settings), start)


def _torchserve(stage: Stage, **settings: int) -> None:
    """With the model traced and frozen, in the channels-last order that is fastest on a CPU."""
    import torch

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = _pipeline().model

        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            return self.model(pixels).logits

    module = Logits().eval().to(memory_format=torch.channels_last)
    torch.jit.freeze(torch.jit.trace(module, torch.zeros(1, 3, 224, 224))).save(
        file := stage.folder / "resnet.pt"
    )
    servers.torchserve(stage, "torchserve_pictures.py", "--serialized-file", file, **settings)


modelbay = partial(
    contender,
    "modelbay",
    partial(servers.modelbay, source=f"hf:{RESNET}"),
    "/api/v1/backends/model/predict",
    lambda answer: answer["output"][0]["score"],
)
torchserve = partial(
    contender, "TorchServe", _torchserve, "/predictions/model", lambda answer: answer["scores"][0]
)

WORKLOAD = Workload(
    "pictures",
    "ResNet-50: one JPEG a request",
    [RATE, LATENCY],
    [
        modelbay(),
        torchserve(workers=2, batch=1, wait_ms=0),
        torchserve(workers=1, batch=1, wait_ms=0),
        torchserve(workers=1, batch=4, wait_ms=5),
    ],
    [Target(RATE, 1, "TorchServe")],
)
