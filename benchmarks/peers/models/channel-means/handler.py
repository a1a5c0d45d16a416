import numpy as np

from modelbay import Context

Tensors = dict[str, np.ndarray]


class Model:
    def __init__(self, context: Context) -> None:
        pass

    def predict(self, items: list[Tensors], contexts: list[Context]) -> list[Tensors]:
        return [{"y": item["x"].mean(axis=(2, 3))} for item in items]
