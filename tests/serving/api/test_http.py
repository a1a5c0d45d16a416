"""The forms that a request may take, and who may send one."""

import base64
import json

import pytest
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from serving.api.app import ROUTES
from tests import bundles
from tests.servers import Server

PREDICT = "/api/v1/backends/mirror/predict"
MIRROR = """
    import numpy as np

    def preprocess(item, context):
        context.passby["kind"] = type(item).__name__
        if item == "bad":
            raise ValueError("a bad item")
        return item

    class Model:
        def predict(self, items, contexts):
            return items

    def postprocess(item, context):
        if item == "numbers":
            return [np.float32(0.1), 0.1 + 0.2, float("nan"), np.array([[np.inf, 1]]), 2**63 - 1]
        if item == "object":
            return object()
        return [context.passby["kind"], list(item) if isinstance(item, bytes) else item, context.parameters]
"""
FORM = "application/x-www-form-urlencoded"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    running = Server(folder, bundles.write(folder / "mirror", {"handler.py": MIRROR}))
    yield running.http
    running.kill()
    assert "unexpected error" not in running.log


def send(http, content, media_type="application/json", **more):
    return http.post(
        PREDICT, content=content, headers={"Content-Type": media_type} if media_type else {}, **more
    )


@pytest.mark.parametrize(
    "media_type", ["application/json", "Application/JSON; charset=UTF-8", FORM, None, "text/plain"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_tools_send_it(http, media_type, encoding):
    reply = send(http, '{\r\n\t"input": "a+b=c&d %20 é😀"}\r\n'.encode(encoding), media_type)
    assert reply.json()["output"] == ["str", "a+b=c&d %20 é😀", {}]


def test_an_answer_names_its_model_and_its_timing(http):
    answer = send(http, '{"inputs": [1, null], "parameters": {"a": [1]}}').json()
    assert answer["outputs"] == [["int", 1, {"a": [1]}], ["NoneType", None, {"a": [1]}]]
    assert [*answer["model"]] == ["name", "version", "implhash", "digest", "disthash"]
    stages = ["queue", "preprocess", "inference", "postprocess", "server"]
    assert [*answer["timing"]] == [*(f"{stage}_ms" for stage in stages), "batch_size"]


def test_bytes_arrive_raw_or_as_multipart(http):
    expected = ["bytes", [0, 255], {"top_k": 2, "word": "no"}]
    query = {"top_k": "2", "word": "no"}
    for media_type in ("image/png", FORM, None):
        assert send(http, b"\0\xff", media_type, params=query).json()["output"] == expected
    assert http.post(PREDICT, files={"file": b"\0\xff"}, data=query).json()["output"] == expected
    several = http.post(PREDICT, files=[("file", b"a"), ("file", b"b")], data={"parameters": '{"k": 1}'})
    assert several.json()["outputs"] == [["bytes", [97], {"k": 1}], ["bytes", [98], {"k": 1}]]


CONTENT = bytes(range(255, 150, -1)) + b"x"


@pytest.mark.parametrize(
    "text",
    [
        base64.b64encode(CONTENT).decode(),
        base64.urlsafe_b64encode(CONTENT).decode().rstrip("="),
        base64.encodebytes(CONTENT).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.b64encode(CONTENT).decode(),
    ],
    ids=["standard", "url-safe", "mime", "data-url"],
)
def test_base64_as_different_tools_write_it(http, text):
    assert send(http, json.dumps({"input": {"b64": text}})).json()["output"][:2] == ["bytes", list(CONTENT)]


def test_output_is_strict_json_and_floats_round_trip(http):
    output = json.loads(send(http, '{"input": "numbers"}').text, parse_constant=pytest.fail)["output"]
    assert output == [0.1, 0.1 + 0.2, None, [[None, 1.0]], 2**63 - 1]
    assert "cannot be written as JSON" in send(http, '{"input": "object"}').json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ('{"input": 1', "not valid UTF-8 JSON"),
        ("{'input': 1}", "not valid UTF-8 JSON"),
        (b'{"input": "caf\xe9"}', "not valid UTF-8 JSON"),
        ('{"input": "\\ud800"}', "not valid UTF-8 JSON"),
        ('{"input": NaN}', "no NaN"),
        ("[1]", 'send {"input": X}'),
        ("{}", 'either "input" or "inputs"'),
        ('{"input": 1, "inputs": [1]}', 'either "input" or "inputs"'),
        ('{"inpt": 1}', 'did you mean "input"'),
        ('{"inputs": []}', "at least one"),
        ('{"inputs": "text"}', "must be a list"),
        ('{"input": 1, "parameters": 2}', '"parameters"'),
        ('{"input": {"b64": "!"}}', "base64"),
        ('{"inputs": ["good", "bad"]}', "inputs[1]: a bad item"),
        pytest.param('{"input": ' + "[" * 100 + "]" * 100 + "}", "max_json_depth", id="deep"),
        pytest.param('{"input": ' + "[" * 10**6, "max_json_depth", id="endless"),
    ],
)
def test_a_bad_body_gets_400_with_its_cause(http, content, cause):
    reply = send(http, content)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_input")
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("GET", "/nothing", 404, "not_found"),
        ("GET", PREDICT, 405, "method_not_allowed"),
        ("POST", "/api/v1/backends/%0A%ff/predict", 404, "backend_not_found"),
        ("GET", "/api/v1/models/..%5C..%5Cx/1/export", 404, "model_not_found"),
        ("GET", "/api/v1/models/mirror/1/export?format=rar", 400, "invalid_input"),
        ("DELETE", "/api/v1/models/mirror", 400, "invalid_input"),
    ],
)
def test_every_error_has_one_shape_and_a_request_id(http, method, path, status, code):
    reply = http.request(method, path)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert [*reply.json()["error"]] == ["message", "type", "param", "code"]
    assert len(reply.headers["X-Request-Id"]) == 32


def test_only_a_plain_request_id_is_taken_from_the_caller(http):
    def returned(offered):
        return http.get("/health", headers={"X-Request-Id": offered}).headers["X-Request-Id"]

    assert returned("trace-1") == "trace-1"
    assert returned("a] forged [line") != "a] forged [line"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
    ],
)
def test_without_a_token_foreign_hosts_and_origins_are_refused(http, headers, status):
    assert http.get("/api/v1/models", headers=headers).status_code == status


def test_workers_are_offline_and_get_no_token(launch, folder):
    handler = "import os\nclass Model:\n  def predict(self, items, _): return [dict(os.environ)]"
    server = launch(MODELBAY_TOKEN="admin-secret", MODELBAY_PREDICT_TOKEN="user-secret")
    server.client.start("b", server.add(folder({"handler.py": handler})))
    seen = server.output("b", 1)
    assert (seen["ORT_DISABLE_TELEMETRY"], seen["HF_HUB_OFFLINE"]) == ("1", "1")
    assert seen["USE_HUB_KERNELS"] == "0"
    assert "-secret" not in json.dumps(seen) + server.log


def test_metrics_count_by_backend_and_version(http):
    def sample(name, **labels):
        families = text_string_to_metric_families(http.get("/metrics").text)
        samples = [each for family in families for each in family.samples]
        assert all(each.name.startswith("modelbay_") for each in samples)
        labels |= {"backend": "mirror", "model": "mirror", "version": "1"}
        return sum(each.value for each in samples if (each.name, each.labels) == (f"modelbay_{name}", labels))

    def counts():
        codes = [sample("requests_total", code=code) for code in ("ok", "invalid_input")]
        return [*codes, sample("request_duration_seconds_count")]

    before = counts()
    for item in (1, 2, "bad"):
        send(http, json.dumps({"input": item}))
    assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == [2, 1, 2]
    assert sample("backend_ready") == sample("workers", state="Running") == 1


def test_the_openapi_description_is_valid_and_whole(http):
    description = http.get("/openapi.json").json()
    validate(description)
    assert sum(map(len, description["paths"].values())) == len(ROUTES)
    start = description["paths"]["/api/v1/backends"]["post"]["requestBody"]["content"]["application/json"]
    assert {"id", "model", "workers"} <= start["schema"]["properties"].keys()
    status = http.get("/api/v1/backends/mirror").json()
    assert [*status] == [*description["components"]["schemas"]["Backend"]["properties"]]
