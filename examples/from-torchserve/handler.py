"""Routes a support ticket by its words. It is a rewrite of a TorchServe handler: see docs/porting.md."""

import json
import re
from typing import Any

import torch

from modelbay import Context, InputError


def preprocess(item: Any, context: Context) -> list[str]:
    # An uploaded body arrives as bytes, and a JSON input as a string.
    text = item.decode(errors="replace") if isinstance(item, bytes) else item
    if not isinstance(text, str) or not text.strip():
        raise InputError("send some text")
    return re.findall(r"\w+", text.lower())


class Model:
    def __init__(self, context: Context) -> None:
        weights = json.loads((context.path / "weights.json").read_text())
        self.vocabulary = list(weights)
        self.weights = torch.tensor(list(weights.values()), device=context.device)

    def predict(self, items: list[list[str]], contexts: list[Context]) -> list[list[float]]:
        counts = [[words.count(word) for word in self.vocabulary] for words in items]
        return (self.weights.new_tensor(counts) @ self.weights).softmax(dim=1).tolist()


def postprocess(output: list[float], context: Context) -> dict[str, float]:
    ranked = sorted(zip(context.labels, output, strict=True), key=lambda pair: -pair[1])
    return dict(ranked[: context.options["top_k"]])
