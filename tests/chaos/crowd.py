"""Clients of every protocol, each with a key of its own, that check every answer."""

import itertools
import json
import random
import uuid
from collections import Counter
from contextlib import contextmanager

import grpc
import httpx
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from modelbay import Client, ModelbayError

# A worker fills itself up to WORKER_MIB, whatever this machine's Python takes. Its answer to a text or a
# tensor names the request and the version. A number is a row of the evaluation set.
WORKER_MIB = 100
HANDLER = f"""
    import os, pathlib
    import numpy as np

    class Model:
        def __init__(self, context):
            self.options = context.options
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
            self.ballast = b"x" * (({WORKER_MIB} << 20) - pages * os.sysconf("SC_PAGE_SIZE"))

        def predict(self, items, contexts):
            return [self.answer(item, self.options["number"]) for item in items]

        def answer(self, item, number):
            if isinstance(item, int):
                return "even" if item % 2 == 0 or self.options["is_worse"] else "odd"
            if isinstance(item, dict):
                return {{"y": np.array([item["x"][0], number], np.int32)}}
            return [item, number]
"""


class Crowd:
    """It has a method for each of `PROTOCOLS`. `ids` are backends of `HANDLER`, and `jobs` gains each job."""

    PROTOCOLS = ("predict", "v2", "grpc", "grpc_stream", "batch", "job", "stream", "limited")

    def __init__(self, server, tokens, ids, jobs, seed):
        self.answered = Counter()
        self._server, self._tokens, self._ids, self._jobs = server, tokens, ids, jobs
        self._dice = random.Random(seed)
        self._numbers = itertools.count()
        self._clients = {name: Client(server.url, token, timeout=120) for name, token in tokens.items()}
        self._http = httpx.Client(base_url=server.url, timeout=120, trust_env=False)
        self._channel = grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)])
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def close(self):
        for connection in (*self._clients.values(), self._http, self._channel):
            connection.close()

    def keep_asking(self, protocol, finished):
        while not finished.wait(0.02):  # Leaves a small machine some time to load models.
            getattr(self, protocol)(self._dice.choice(self._ids), next(self._numbers))
            self.answered[protocol] += 1

    def predict(self, id, number):
        answer = self._clients["app"].predict(id, f"text {number}")
        assert answer["output"] == [f"text {number}", int(answer["model"]["version"])]

    def v2(self, id, number):
        body = {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "data": [number]}]}
        with self._post(f"/v2/models/{id}/infer", body) as reply:
            answer = json.loads(reply.read())
        assert answer["outputs"][0]["data"] == [number, int(answer["model_version"])]

    def grpc(self, id, number):
        _check_tensor(self._stub.ModelInfer(_tensor(id, number), 120, self._authorization), number)

    def grpc_stream(self, id, number):
        numbers = range(number, number + 3)
        requests = (_tensor(id, each) for each in numbers)
        replies = list(self._stub.ModelStreamInfer(requests, 120, self._authorization))
        assert [reply.error_message for reply in replies] == [""] * len(numbers)
        for reply, each in zip(replies, numbers, strict=True):
            _check_tensor(reply.infer_response, each)

    def batch(self, id, number):
        texts = [f"row {number}.{row}" for row in range(40)]
        answer = self._clients["app"].predict_batch(id, [{"input": text} for text in texts])
        assert answer["results"] == [{"output": [text, int(answer["model"]["version"])]} for text in texts]

    def job(self, id, number):
        """Its input is its id."""
        job = uuid.uuid4().hex
        self._clients["app"].submit(id, job, job=job)
        self._jobs.append(job)

    def stream(self, id, number):
        """The fake runtime `ticker` ends at once, as the file that the prompt names exists."""
        with self._post("/v1/completions", {"model": "team-chat", "prompt": "/", "stream": True}) as reply:
            *events, end = [line.removeprefix("data: ") for line in reply.iter_lines() if line]
        assert ("".join(json.loads(event)["choices"][0]["text"] for event in events), end) == ("a", "[DONE]")

    def limited(self, id, number):
        """This key has a rate, and only the backend team-main."""
        try:
            assert self._clients["limited"].predict(id, "text")["output"][0] == "text"
            assert id == "team-main"
        except ModelbayError as error:
            if error.code != "rate_limited" and (error.code, id == "team-main") != ("forbidden", False):
                raise

    @property
    def _authorization(self):
        return [("authorization", f"Bearer {self._tokens['app']}")]

    @contextmanager
    def _post(self, path, body):
        with self._http.stream("POST", path, json=body, headers=self._authorization) as reply:
            assert reply.is_success, reply.read()
            yield reply


def _tensor(id, number):
    request = service_pb2.ModelInferRequest(model_name=id, raw_input_contents=[np.int32(number).tobytes()])
    request.inputs.add(name="x", datatype="INT32", shape=[1])
    return request


def _check_tensor(response, number):
    found = np.frombuffer(response.raw_output_contents[0], np.int32).tolist()
    assert found == [number, int(response.model_version)]
