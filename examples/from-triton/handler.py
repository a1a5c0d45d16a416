"""Flags unusual sensor readings. It is a rewrite of a Triton model: see docs/porting.md."""

from typing import Any

import numpy as np

from modelbay import Context, InputError


def preprocess(item: Any, context: Context) -> np.ndarray:
    # Triton checked names, types and shapes against config.pbtxt. Here the handler does.
    try:
        rows = np.asarray(item["READINGS"], np.float32)  # An array from /v2; lists from JSON and examples.
    except (LookupError, TypeError, ValueError):
        raise InputError("send a tensor of numbers called READINGS") from None
    width = len(context.options["mean"])
    if rows.ndim != 2 or rows.shape[1] != width:
        raise InputError(f"READINGS must have the shape [-1, {width}], not {list(rows.shape)}")
    if not np.isfinite(rows).all():
        raise InputError("READINGS must be finite")
    return rows


class Model:
    def __init__(self, context: Context) -> None:
        self.mean = np.array(context.options["mean"], np.float32)
        self.deviation = np.array(context.options["deviation"], np.float32)
        self.limit = context.options["limit"]

    def predict(self, items: list[np.ndarray], contexts: list[Context]) -> list[dict[str, np.ndarray]]:
        return [self.score(rows) for rows in items]

    def score(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        scores = (rows - self.mean) / self.deviation
        return {"SCORES": scores, "ALARM": (np.abs(scores) > self.limit).any(axis=1, keepdims=True)}
