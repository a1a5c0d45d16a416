"""The smallest bundle: any Python code behind `predict`."""

from typing import Any

from modelbay import Context, InputError


def preprocess(item: Any, context: Context) -> list[str]:
    if not isinstance(item, str):
        raise InputError("send a string")
    return item.split()


class Model:
    def __init__(self, context: Context) -> None:
        self.shortest = context.options["shortest"]

    def predict(self, items: list[list[str]], contexts: list[Context]) -> list[dict[str, int]]:
        return [{"words": sum(len(word) >= self.shortest for word in words)} for words in items]
