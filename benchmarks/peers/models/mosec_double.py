import json
import os

from mosec import Server, Worker

Message = dict[str, list[float]]


class Double(Worker):
    def forward(self, data: Message) -> Message:
        return {"output": [2 * number for number in data["input"]]}


class DoubleBatch(Worker):
    def forward(self, data: list[Message]) -> list[Message]:
        return [{"output": [2 * number for number in each["input"]]} for each in data]


if __name__ == "__main__":
    settings = json.loads(os.environ["SETTINGS"])
    server = Server()
    server.append_worker(DoubleBatch if settings["max_batch_size"] > 1 else Double, **settings)
    server.run()
