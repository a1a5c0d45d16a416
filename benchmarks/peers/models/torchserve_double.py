from typing import Any


def handle(data: list[Any] | None, context: Any) -> list[Any] | None:
    if data is None:  # TorchServe calls once without data, to load the model.
        return None
    return [{"output": [2 * number for number in each["body"]["input"]]} for each in data]
