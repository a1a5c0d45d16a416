from modelbay import Context


class Model:
    def __init__(self, context: Context) -> None:
        pass

    def predict(self, items: list[list[float]], contexts: list[Context]) -> list[list[float]]:
        return [[2 * number for number in item] for item in items]
