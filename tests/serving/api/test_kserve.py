"""KServe's client on /v2: the messages that it sends, and in a slow test the client itself."""

import json
import sys
import textwrap

import pytest

from tests import bundles
from tests.servers import environment
from tests.test_installing import call

KSERVE = "kserve==0.21.0"
X = {"name": "x", "shape": [1, 2], "datatype": "FP32"}
CLIENT = """
    import asyncio, json, sys
    import httpx
    import numpy as np
    from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
    from kserve.protocol.infer_type import RequestedOutput

    async def main(url):
        # With a transport of its own, httpx takes no proxy from the environment.
        client = InferenceRESTClient(RESTConfig(protocol="v2", transport=httpx.AsyncHTTPTransport()))

        async def infer(model, name, array, datatype, binary, **more):
            tensor = InferInput(name, [*array.shape], datatype, parameters={"unit": "cm"})
            tensor.set_data_from_numpy(array, binary_data=binary)
            reply = await client.infer(url, InferRequest(model, [tensor], "seven", **more), model)
            assert (reply.id, reply.model_name) == ("seven", model)
            return reply.outputs[0].as_numpy().tolist()

        x, texts = np.float32([[1, 2]]), np.array(["é", "b"], object)
        wanted = [RequestedOutput("y", {"binary_data": True, "unit": "cm"})]
        seen = {
            "live": await client.is_server_live(url),
            "ready": await client.is_server_ready(url),
            "models": [await client.is_model_ready(url, name) for name in ("double", "missing")],
            "json": await infer("double", "x", x, "FP32", False),
            "binary": await infer("double", "x", x, "FP32", True, request_outputs=wanted),
            "both": await infer("double", "x", x, "FP32", True, parameters={"binary_data_output": True}),
            "empty": await infer("double", "x", x[:0], "FP32", True),
            "texts": await infer("suffix", "input", texts, "BYTES", True, parameters={"suffix": "!"}),
        }
        try:
            await infer("double", "z", x, "FP32", False)
        except httpx.HTTPStatusError as error:
            seen["error"] = 'unknown input "z"' in str(error)
        print(json.dumps(seen))

    asyncio.run(main(sys.argv[1]))
"""
SUFFIX = """
    class Model:
        def predict(self, items, contexts):
            return [item + context.parameters["suffix"] for item, context in zip(items, contexts)]
"""


@pytest.fixture
def double(server, folder):
    bundle = folder({"model.onnx": bundles.onnx_model().SerializeToString()})
    server.client.start("double", server.add(bundle, "double"))


@pytest.mark.usefixtures("double")
def test_the_messages_of_kserves_client_are_understood(server):
    def outputs(tensor, **more):
        body = {"id": "7", "model_name": "double", "inputs": [tensor], **more}
        reply = server.http.post("/v2/models/double/infer", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()["outputs"]

    assert server.http.get("/v2/health/live").json() == {"status": "ok", "live": True}
    assert server.http.get("/v2/health/ready").json() == {"status": "ok", "ready": True}
    assert server.http.get("/v2/models/double/ready").json() == {
        "status": "ok",
        "name": "double",
        "ready": True,
    }
    own = {"parameters": {"unit": "cm"}}
    doubled = [X | {"name": "y", "data": [2, 4]}]
    assert outputs(X | own | {"data": [1, 2]}, outputs=[own | {"name": "y"}]) == doubled
    empty = X | {"shape": [0, 2], "data": None, "parameters": {"binary_data_size": 0}}
    assert outputs(empty) == [X | {"name": "y", "shape": [0, 2], "data": []}]


@pytest.mark.slow
@pytest.mark.usefixtures("double")
def test_kserves_own_client_uses_v2(server, folder, tmp_path):
    python = tmp_path / "kserve/bin/python"  # It needs an older protobuf than TensorFlow does.
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "kserve")
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", KSERVE)
    server.client.start("suffix", server.add(folder({"handler.py": SUFFIX}), "suffix"))
    printed = call(python, "-c", textwrap.dedent(CLIENT), server.url, env=environment(), cwd=tmp_path)
    assert json.loads(printed.splitlines()[-1]) == {
        "live": True,
        "ready": True,
        "models": [True, False],
        "json": [[2, 4]],
        "binary": [[2, 4]],
        "both": [[2, 4]],
        "empty": [],
        "texts": ["é!", "b!"],
        "error": True,
    }
