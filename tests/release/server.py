"""What a running server shows: its routes, metrics and plugins, and the keys of model.yaml."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests import bundles
from tests.release.command import NONSENSE, names_offered
from tests.release.shapes import json_schema, json_value
from tests.servers import Server

PLUGIN = {
    "probe-1.dist-info/METADATA": "Name: probe\nVersion: 1\n",
    "probe-1.dist-info/entry_points.txt": "[modelbay]\nprobe = probe\n",
    "probe.py": """
        import os, pathlib
        from modelbay import Device, Runner, Runtime, TensorSpec, hookimpl

        class Writer(Runner):
            task = "text-generation"
            inputs = outputs = [TensorSpec("x")]

            def predict(self, items, contexts):
                crashed = pathlib.Path(items[0].get("crash once", "/"))
                if not crashed.exists():
                    crashed.touch()
                    os._exit(1)
                token = {"token": "a", "logprob": -1.0, "bytes": [97]}
                return [{"text": "a", "logprobs": [token | {"top_logprobs": [token]}]} for _ in items]

        class ProbeRuntime(Runtime):
            name = "probe"

            def load(self, bundle, context):
                return Writer()

        class ProbeDevice(Device):
            name, priority = "probe-device", -100

            def prepare(self, placement):
                return "cpu"

        @hookimpl
        def modelbay_runtimes():
            return [ProbeRuntime()]

        @hookimpl
        def modelbay_devices():
            return [ProbeDevice()]
    """,
}
HOOKS = {"probe": "modelbay_runtimes", "probe-device": "modelbay_devices"}
UNDESCRIBED_ROUTES = ("/", "/console/main.js", "/openapi.json")
# Keys of other APIs that a route accepts and ignores. Its schema leaves them out.
IGNORED_KEYS = {
    "/v1/completions": "best_of extra nwo user",
    "/v1/chat/completions": "audio function_call functions metadata modalities moderation "
    "parallel_tool_calls prediction prompt_cache_key reasoning_effort response_format safety_identifier "
    "service_tier store tool_choice tools user verbosity web_search_options",
    "/v1/embeddings": "user",
    "/v1/rerank": "max_chunks_per_doc rank_fields user",
    "/v1/systemone": "user",
    "/v1/decision/batches": "user",
}
BODIES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["a"]},
    "/v1/systemone": {"state": "a", "questions": {"a": {}}},
    "/v1/decision/batches": {"states": [{"id": 1, "state": "a"}], "questions": {"a": {}}},
}


def facts(folder):
    server = Server(folder / "server", PYTHONPATH=str(bundles.write(folder / "plugin", PLUGIN)))
    try:
        yield from _described_routes(server.http.get("/openapi.json").json())
        yield from _undescribed_requests(server)
        yield from _model_yaml(server)
        yield from _plugins(server)
        server.upload(bundles.tar({"model.yaml": "impl: probe", "a": ""}), name="probe")
        server.client.start("b", "probe")
        yield from _undescribed_answers(server)
        server.client.predict("b", {"crash once": str(folder / "crashed")})
        yield from _metrics(server)
    finally:
        server.kill()


def _described_routes(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"route {method.upper()} {re.sub(r'{[^}]*}', '{}', path)}"
            yield f"{route}: exists"
            if not operation["security"]:
                yield f"{route}: needs no token"
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "query":
                    argument = f"{route} ?{parameter['name']}"
                    yield from json_schema(argument, parameter["schema"], document, is_input=True)
                    if parameter.get("required"):
                        yield f"{argument}: required"
            if body := operation.get("requestBody"):
                yield from _content(f"{route} request", body, document, is_input=True)
                if body.get("required"):
                    yield f"{route} request: required"
            for status, response in operation["responses"].items():
                if status.startswith("2"):
                    yield f"{route}: status {status}"
                kind = "response" if status.startswith("2") else "failure"
                yield from _content(f"{route} {kind}", response, document, is_input=False)


def _content(thing, message, document, *, is_input):
    for media_type, content in message.get("content", {}).items():
        form = thing if media_type == "application/json" else f"{thing}({media_type})"
        yield from json_schema(form, content["schema"], document, is_input=is_input)


def _undescribed_requests(server):
    for path in UNDESCRIBED_ROUTES:
        if server.http.get(path).status_code == 200:
            yield f"route GET {path}: exists"
    for path, keys in IGNORED_KEYS.items():
        for key in keys.split():
            # A body that passes gets as far as looking for the model.
            reply = server.http.post(path, json=BODIES[path] | {"model": "absent", key: None})
            if reply.status_code == 404:
                yield f"route POST {path} request.{key}: exists"


def _undescribed_answers(server):
    for path in ("/v1/completions", "/v1/chat/completions"):
        yield from json_value(f"route POST {path} response", server.http.post(path, json=BODIES[path]).json())
        streamed = BODIES[path] | {"stream": True, "stream_options": {"include_usage": True}}
        for event in re.findall(r"(?m)^data: (\{.*)", server.http.post(path, json=streamed).text):
            yield from json_value(f"route POST {path} response(text/event-stream)", json.loads(event))
    backend = server.http.get("/api/v1/backends/b")
    for key in ("settings", "inputs", "outputs"):
        yield from json_value(f"route GET /api/v1/backends/{{}} response.{key}", backend.json()[key])
    for name in server.http.get("/v1/models").headers:
        if name.startswith("x-"):
            yield f"header {name}: exists"


def _model_yaml(server):
    for thing, text in {
        "model.yaml ": f"{NONSENSE}: 1",
        "model.yaml examples[].": f"examples: [{NONSENSE}: 1]",
    }.items():
        reply = server.http.post("/api/v1/models?name=m", content=bundles.tar({"model.yaml": text, "a": ""}))
        yield from (f"{thing}{key}: exists" for key in names_offered(reply.json()["error"]["message"]))


def _plugins(server):
    for kind, providers in server.client.plugins().items():
        for provider in providers:
            if provider["name"] not in HOOKS:
                yield f"{kind.removesuffix('s')} {provider['name']}: exists"
            elif provider["available"]:
                yield f"hook {HOOKS[provider['name']]}: called in the entry-point group modelbay"


def _metrics(server):
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        yield f"metric {family.name}: {family.type}"
        for sample in family.samples:
            yield from (f"metric {family.name}: label {label}" for label in sample.labels)
