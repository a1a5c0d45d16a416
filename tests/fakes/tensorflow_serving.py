"""TensorFlow Serving's REST API, as its documentation describes it, for a few fixed models."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np


def tensor(kind, *sizes):
    return {"dtype": f"DT_{kind}", "tensor_shape": {"dim": [{"size": str(n), "name": ""} for n in sizes]}}


def divide(inputs, version):
    x = np.array(inputs["x"] if isinstance(inputs, dict) else inputs, float)
    if x.min() < 0:
        raise ValueError("assertion failed: [x >= 0]")
    with np.errstate(invalid="ignore"):
        return {"y": (version * x / x.sum(1, keepdims=True)).tolist()}


def measure(inputs, version):
    files = [
        base64.b64decode(each["b64"]) if isinstance(each, dict) else each.encode() for each in inputs["file"]
    ]
    heads = [{"b64": base64.b64encode(each[:2]).decode()} for each in files]
    return {"size": [*map(len, files)], "head_bytes": heads}


MODELS = {
    "share": (divide, {"x": tensor("FLOAT", -1, 2)}, {"y": tensor("FLOAT", -1, 2)}),
    "files": (
        measure,
        {"file": tensor("STRING", -1)},
        {"size": tensor("INT64", -1), "head_bytes": tensor("STRING", -1)},
    ),
}
SIGNATURES = ("serving_default", "predict")
ROUTE = re.compile(r"/v1/models/([^/:]+)(?:/versions/(\d+))?(/metadata|:predict)")


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        route = ROUTE.fullmatch(self.path)
        if not route or route[1] not in MODELS or route[2] not in (None, "1", "2"):
            return 404, {"error": f"Servable not found for request: {self.path}"}
        run, inputs, outputs = MODELS[route[1]]
        if route[3] == "/metadata":
            signatures = {name: {"inputs": inputs, "outputs": outputs} for name in SIGNATURES}
            signatures["__saved_model_init_op"] = {"inputs": {}, "outputs": {}}
            return 200, {"metadata": {"signature_def": {"signature_def": signatures}}}
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        try:
            results = run(request["inputs"], int(route[2] or 1))
        except ValueError as error:
            return 400, {"error": str(error)}
        return 200, {"outputs": next(iter(results.values())) if len(results) == 1 else results}

    def do_GET(self):
        status, content = self.answer()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def running():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
