"""Texts of mixed lengths, one a request. Every pass has the same texts, so all do equal work."""

import random
from collections.abc import Callable
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from . import servers
from .environments import processor
from .load import as_json, send
from .stage import Stage
from .weights import MINILM
from .workload import Contender, Figures, Measure, Target, Turn, Workload, described

RATE = Measure("Texts/s, 32 clients")
LATENCY = Measure("Median ms, 1 client", lower_is_better=True)
COSINE = Measure("Mean cosine to sentence-transformers", is_speed=False)
PARAGRAPHS = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
TEXTS = random.Random(0).sample(sorted(each for each in PARAGRAPHS if len(each) > 40), 384)


def contender(name: str, launch: Callable[..., None], exact: bool = True, /, **settings: Any) -> Contender:
    def start(stage: Stage) -> Turn:
        _expected()
        launch(stage, **settings)
        requests = [as_json("/v1/embeddings", {"model": "model", "input": each}) for each in TEXTS]
        send(stage, requests[-32:], clients=32)

        def turn(seconds: int) -> Figures:
            load, answers = send(stage, requests, clients=32)
            cosines = _cosines([each["data"][0]["embedding"] for each in answers])
            if not cosines.min() > (0.9999 if exact else 0.9):
                raise RuntimeError(f"a vector's cosine to sentence-transformers' is {cosines.min():.5f}")
            latency = send(stage, requests[:32])[0].median_ms
            return {RATE.label: load.per_second, LATENCY.label: latency, COSINE.label: float(cosines.mean())}

        return turn

    return Contender(name, described(settings), start)


@cache
def _expected() -> np.ndarray:
    from sentence_transformers import SentenceTransformer  # Slow to import, and only needed here.

    return SentenceTransformer(MINILM, device="cpu").encode(TEXTS, batch_size=8, normalize_embeddings=True)


def _cosines(vectors: list[list[float]]) -> np.ndarray:
    return (np.array(vectors) * _expected()).sum(axis=1) / np.linalg.norm(vectors, axis=1)


modelbay = partial(servers.modelbay, source=f"hf:{MINILM}")
torch = partial(contender, "Infinity torch", partial(servers.infinity, engine="torch"))
optimum = partial(contender, "Infinity optimum", partial(servers.infinity, engine="optimum"))
BFLOAT16 = contender("modelbay bfloat16", modelbay, False, options={"precision": "bfloat16"})

WORKLOAD = Workload(
    "embeddings",
    "all-MiniLM-L6-v2: 384 paragraphs of mixed lengths, one a request",
    [RATE, LATENCY, COSINE],
    [
        contender("modelbay", modelbay),
        contender("modelbay tuned", modelbay, workers=2),
        *([BFLOAT16] if "bf16" in processor() else []),  # Without those instructions it would run in float32.
        contender("modelbay int8", modelbay, False, workers=2, options={"precision": "int8"}),
        torch(batch=4),
        optimum(batch=1),
    ],
    [
        Target(RATE, 1.6, "Infinity"),
        Target(RATE, 0.95, "modelbay tuned", is_aim=True),
        Target(RATE, 1.9, "Infinity", ours="modelbay tuned"),
        Target(RATE, 3, "Infinity", ours="modelbay int8"),
        Target(LATENCY, 1, "Infinity"),
        Target(COSINE, 0.99, ours="modelbay int8"),
    ],
)
