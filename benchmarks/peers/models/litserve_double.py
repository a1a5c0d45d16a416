import json
import os
from typing import Any

from fastapi import Request
from litserve import LitAPI, LitServer


class Double(LitAPI):
    def decode_request(self, request: Request) -> list[float]:
        return request["input"]

    def predict(self, x: list[Any]) -> list[Any]:
        if self.max_batch_size > 1:
            return [[2 * number for number in item] for item in x]
        return [2 * number for number in x]

    def encode_response(self, output: list[float]) -> Any:
        return {"output": output}


if __name__ == "__main__":
    settings = json.loads(os.environ["SETTINGS"])
    api = Double(max_batch_size=settings["batch"], batch_timeout=settings["wait_ms"] / 1000)
    server = LitServer(
        api, accelerator="cpu", workers_per_device=settings["workers"], fast_queue=settings["fast_queue"]
    )
    server.run(settings["host"], settings["port"], log_level="error", generate_client_file=False)
