"""Traces, sent by OpenTelemetry's real exporter to a receiver on loopback."""

import secrets
import time

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from settings.checking import SettingsError
from settings.server import ServerSettings
from tests import bundles
from tests.fakes import talker
from tests.fakes.collector import Collector
from tests.servers import Server, run, wait_until
from tests.serving.api.test_grpc import tensors

PARENT = "b7ad6b7169203331"
PREDICT = "/api/v1/backends/echo/predict"
STAGES = ["queue", "preprocess", "inference", "postprocess"]
ECHO = """
    import pathlib, time
    from modelbay import InputError

    class Model:
        def __init__(self, context):
            pass

        def predict(self, items, contexts):
            if gate := contexts[0].parameters.get("gate"):
                pathlib.Path(f"{gate}.reached").touch()
                while not pathlib.Path(gate).exists():
                    time.sleep(0.01)
            if "fail" in str(items):
                raise RuntimeError(f"failed on {items}")
            if "refuse" in str(items):
                raise InputError(f"refused {items}")
            return [item if isinstance(item, dict) else str(item) for item in items]
"""
V2_BODY = {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "data": [1]}]}


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def own(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("tracing")
    server = Server(
        folder,
        *("--grpc-port", "0", bundles.write(folder / "echo", {"handler.py": ECHO})),
        bundles.write(folder / "talker", talker.bundle()),
        PYTHONPATH=talker.install(folder / "plugins"),
        MODELBAY_TOKEN="admin-secret",
        MODELBAY_TRACES_ENDPOINT=collector.url,
        OTEL_BSP_SCHEDULE_DELAY="10",
        OTEL_EXPORTER_OTLP_HEADERS="x-tenant=blue",
        no_proxy="*",
    )
    server.http.headers["authorization"] = f"Bearer {server.client.add_key('app', 'read')['token']}"
    yield server
    server.kill()
    assert "unexpected error" not in server.log
    assert "tracing:" not in server.log


class Trace:
    """A caller's trace, and the spans that the server has added to it."""

    def __init__(self, collector, flags="01"):
        self.id = secrets.token_hex(16)
        self.headers = {"traceparent": f"00-{self.id}-{PARENT}-{flags}"}
        self._collector = collector

    def spans(self):
        return [span for span in self._collector.spans if span.trace == self.id]

    def requests(self, count):
        """Each server span with its children, once so many have come. The children are sent first."""
        wait_until(lambda: sum(span.is_server for span in self.spans()) >= count)
        spans = self.spans()
        return [(top, [span for span in spans if span.parent == top.id]) for top in spans if top.is_server]

    def request(self):
        [only] = self.requests(1)
        return only


@pytest.fixture
def trace(collector):
    return Trace(collector)


def names(spans):
    return [span.name for span in spans]


@pytest.mark.slow
def test_a_prediction_joins_its_callers_trace_with_a_span_for_each_stage(own, collector, trace):
    headers = trace.headers | {"tracestate": "vendor=7", "user-agent": "test"}
    sent = time.time_ns()
    reply = own.http.post(PREDICT, json={"input": "hello"}, headers=headers)
    span, stages = trace.request()

    assert (span.name, span.parent, span.state) == ("POST /api/v1/backends/{id}/predict", PARENT, "vendor=7")
    assert span.attributes == {
        "http.request.method": "POST",
        "http.route": "/api/v1/backends/{id}/predict",
        "http.response.status_code": 200,
        "url.path": PREDICT,
        "url.scheme": "http",
        "user_agent.original": "test",
        "modelbay.request_id": reply.headers["x-request-id"],
        "modelbay.key": "app",
        "modelbay.backend": "echo",
        "modelbay.model": "echo",
        "modelbay.version": "1",
        "modelbay.items": 1,
        "modelbay.batch_size": 1,
    }
    assert names(stages) == STAGES
    moments = [span.start, *(moment for stage in stages for moment in (stage.start, stage.end)), span.end]
    assert [sent, *moments] == sorted([sent, *moments])
    for stage in stages:
        reported = reply.json()["timing"][f"{stage.name}_ms"]
        assert (stage.end - stage.start) / 1e6 == pytest.approx(reported, abs=0.002)
    assert not any(each.has_failed for each in (span, *stages))
    assert span.resource["service.name"] == "modelbay"
    assert {(post.path, post.headers["x-tenant"]) for post in collector.posts} == {("/v1/traces", "blue")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("POST /api/v1/backends/{id}/predict", {"inputs": ["x" * 200_000, "y"]}),
        ("POST /api/v1/backends/{id}/batch", {"rows": [{"input": 1}]}),
        ("POST /v2/models/{name}/infer", V2_BODY),
        ("PUT /predictions/{id}", {"a": 1}),
    ],
)
def test_every_protocol_is_traced_by_its_route(own, trace, route, body):
    method, path = route.format(id="echo", name="echo").split()
    own.http.request(method, path, json=body, headers=trace.headers).raise_for_status()
    span, stages = trace.request()
    assert (span.name, span.attributes["modelbay.backend"], names(stages)) == (route, "echo", STAGES)
    assert stages[-1].end <= span.end


@pytest.mark.slow
def test_mlflows_route_is_traced(own, trace, tmp_path):
    import xgboost

    rows = xgboost.DMatrix(np.eye(2), label=[0, 1])
    xgboost.train({}, rows, num_boost_round=1).save_model(tmp_path / "trees.json")
    own.client.start("trees", own.add(tmp_path / "trees.json"))
    own.http.post("/invocations", json={"inputs": [[0, 1]]}, headers=trace.headers).raise_for_status()
    span, stages = trace.request()
    assert (span.name, span.attributes["modelbay.backend"], names(stages)) == (
        "POST /invocations",
        "trees",
        STAGES,
    )
    own.client.stop("trees")


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_generation_has_its_token_counts(own, trace, stream):
    body = {"model": "talker", "prompt": "one two three", "stream": stream}
    own.http.post("/v1/completions", json=body, headers=trace.headers).raise_for_status()
    span, stages = trace.request()
    assert (span.name, names(stages)) == ("POST /v1/completions", STAGES)
    kinds = ("input_tokens", "output_tokens", "cache_read.input_tokens")
    assert [span.attributes[f"gen_ai.usage.{kind}"] for kind in kinds] == [3, 6, 1]
    assert 0 < span.attributes["modelbay.time_to_first_token"] < (span.end - span.start) / 1e9


@pytest.mark.slow
def test_a_stream_that_breaks_off_has_failed_and_one_that_is_left_has_not(own, collector, tmp_path):
    broken, left = Trace(collector), Trace(collector)
    body = {"model": "talker", "stream": True}
    own.http.post("/v1/completions", json=body | {"prompt": "one break"}, headers=broken.headers)
    waits = body | {"prompt": f"one {tmp_path}/never"}
    with own.http.stream("POST", "/v1/completions", json=waits, headers=left.headers):
        pass
    for trace, code, has_failed in ((broken, "model_error", True), (left, "cancelled", False)):
        span, stages = trace.request()
        assert (span.attributes["http.response.status_code"], span.attributes["modelbay.error_code"]) == (
            200,
            code,
        )
        assert (span.has_failed, names(stages), stages[-1].has_failed) == (
            has_failed,
            STAGES[::2],
            has_failed,
        )


@pytest.mark.slow
def test_errors_are_marked_and_no_input_output_or_token_is_sent(own, collector):
    for item, token, status, code in (
        ("private", "admin-secret", 200, None),
        ("private fail", "admin-secret", 500, "model_error"),
        ("private refuse", "admin-secret", 400, "invalid_input"),
        ("private", "wrong-secret", 401, "unauthorized"),
    ):
        trace = Trace(collector)
        headers = trace.headers | {"authorization": f"Bearer {token}", "x-routing-key": "private"}
        own.http.post(f"{PREDICT}?note=private", json={"input": item}, headers=headers)
        span, _ = trace.request()
        assert span.attributes["http.response.status_code"] == status
        assert span.attributes.get("modelbay.error_code") == code
        assert (span.has_failed, span.attributes.get("error.type")) == (
            (True, code) if status == 500 else (False, None)
        )
    sent = b"".join(post.body for post in collector.posts)
    assert [word for word in (b"private", b"secret", b"mbk_") if word in sent] == []


@pytest.mark.slow
def test_grpc_has_a_span_for_each_call_and_each_message_of_a_stream(own, collector):
    unary, streamed = Trace(collector), Trace(collector)
    key = {"authorization": own.http.headers["authorization"]}
    good, bad = tensors(x=np.ones(1)), tensors(fail=np.ones(1))
    with triton.InferenceServerClient(own.grpc_address) as client:
        assert client.is_model_ready("echo", headers=key | unary.headers)
        client.infer("echo", good, headers=key | unary.headers)
        with pytest.raises(InferenceServerException):
            client.infer("missing", good, headers=key | unary.headers)
        client.start_stream(lambda result, error: None, headers=key | streamed.headers)
        for inputs in (good, bad):
            client.async_stream_infer("echo", inputs)
        client.stop_stream()

    def seen(trace):
        return [
            (span.name.split("/")[1], span.attributes["rpc.status_code"], span.has_failed, names(stages))
            for span, stages in trace.requests(2)
        ]

    assert seen(unary) == [("ModelInfer", "OK", False, STAGES), ("ModelInfer", "NOT_FOUND", False, [])]
    assert seen(streamed) == [
        ("ModelStreamInfer", "OK", False, STAGES),
        ("ModelStreamInfer", "INTERNAL", True, STAGES[::2]),
    ]


@pytest.mark.slow
def test_a_grpc_call_that_is_cancelled_has_its_span(own, trace, tmp_path):
    headers = trace.headers | {"authorization": own.http.headers["authorization"]}
    with triton.InferenceServerClient(own.grpc_address) as client:
        gate = {"gate": str(tmp_path / "gate")}
        call = client.async_infer(
            "echo", tensors(x=np.ones(1)), lambda result, error: None, headers=headers, parameters=gate
        )
        wait_until((tmp_path / "gate.reached").exists)
        call.cancel()
        span, stages = trace.request()
    (tmp_path / "gate").touch()
    assert (span.attributes["rpc.status_code"], span.has_failed, names(stages)) == (
        "CANCELLED",
        False,
        STAGES[::2],
    )


@pytest.mark.slow
def test_a_wake_has_a_span_and_a_fallback_shows_both_versions(own, collector, puppet, tmp_path):
    woken, made_up_for = Trace(collector), Trace(collector)
    own.client.start("b", own.add(puppet()), lazy=True)
    own.http.post("/api/v1/backends/b/predict", json={"input": 1}, headers=woken.headers)
    assert names(woken.request()[1]) == ["load", *STAGES]

    own.client.switch("b", own.add(puppet(turns=str(tmp_path / "turns"))), canary=100)
    (tmp_path / "turns").touch()
    own.http.post("/api/v1/backends/b/predict", json={"input": 1}, headers=made_up_for.headers)
    span, stages = made_up_for.request()
    assert (span.has_failed, span.attributes["modelbay.version"]) == (False, "1")
    assert [(stage.name, stage.attributes["modelbay.version"], stage.has_failed) for stage in stages] == [
        ("queue", "2", False),
        ("inference", "2", True),
        *((name, "1", False) for name in STAGES),
    ]
    assert len(woken.spans()) == 6  # The replay of that request has added none.

    both_fail = Trace(collector)
    own.http.post("/api/v1/backends/b/predict", json={"input": "poison"}, headers=both_fail.headers)
    span, _ = both_fail.request()
    assert (span.has_failed, span.attributes["modelbay.version"]) == (True, "2")
    own.client.stop("b")


@pytest.mark.slow
def test_only_the_request_that_waited_for_a_failed_load_has_its_span(own, collector, puppet):
    own.client.start("b", own.add(puppet(fail="no")), lazy=True)
    for stage in ("load", "queue"):
        trace = Trace(collector)
        own.http.post("/api/v1/backends/b/predict", json={"input": 1}, headers=trace.headers)
        span, stages = trace.request()
        assert (span.attributes["modelbay.error_code"], names(stages)) == ("not_ready", [stage])
        wait_until(lambda: own.client.backend("b")["state"] == "Error")
    own.client.stop("b")


@pytest.mark.slow
def test_only_sampled_predictions_are_traced_and_a_malformed_parent_is_ignored(own, collector, trace):
    unsampled, last = Trace(collector, flags="00"), Trace(collector)
    own.http.post(PREDICT, json={"input": 1}, headers=unsampled.headers).raise_for_status()
    for path in (
        "/health/live",
        "/health",
        "/metrics",
        "/ping",
        "/v1/models",
        "/v2/models/echo/ready",
        "/no",
    ):
        own.http.get(path, headers=trace.headers)
    for malformed in (b"junk \xff", f"00-{'0' * 32}-{PARENT}-01".encode(), b""):
        headers = {"traceparent": malformed, "x-request-id": trace.id}
        own.http.post(PREDICT, json={"input": 1}, headers=headers).raise_for_status()
    own.http.post(PREDICT, json={"input": 1}, headers=last.headers | {"tracestate": "no good"})

    assert last.request()[0].state == ""
    assert unsampled.spans() == trace.spans() == []
    roots = [span for span in collector.spans if span.attributes.get("modelbay.request_id") == trace.id]
    assert [span.parent for span in roots] == [""] * 3


@pytest.mark.slow
def test_the_standard_variables_hold_and_spans_are_sent_at_shutdown(launch):
    with Collector() as collector:
        server = launch(
            *("--path-prefix", "/models"),
            MODELBAY_TRACES_ENDPOINT=f"{collector.url}/v1/traces",
            OTEL_SERVICE_NAME="ranker",
            OTEL_EXPORTER_OTLP_HEADERS="Authorization: Bearer private",
            OTEL_TRACES_SAMPLER="parentbased_always_off",
            OTEL_BSP_SCHEDULE_DELAY="3600000",
            no_proxy="*",
        )
        trace = Trace(collector)
        for headers in ({}, trace.headers):
            server.http.post("/invocations", json={}, headers=headers)
        assert collector.spans == []
        assert server.stop() == 0
        [span] = collector.spans
    assert "OTEL_EXPORTER_OTLP_HEADERS is ignored" in server.log
    assert "private" not in server.log
    assert (span.name, span.trace, span.resource["service.name"]) == (
        "POST /models/invocations",
        trace.id,
        "ranker",
    )


@pytest.mark.slow
def test_a_collector_that_hangs_holds_up_neither_requests_nor_the_shutdown(launch, folder):
    with Collector() as collector:
        collector.answers.clear()
        server = launch(
            MODELBAY_TRACES_ENDPOINT=collector.url,
            OTEL_EXPORTER_OTLP_TIMEOUT="3600",
            OTEL_BSP_MAX_QUEUE_SIZE="8",
            OTEL_BSP_MAX_EXPORT_BATCH_SIZE="4",
            no_proxy="*",
        )
        server.client.start("echo", server.add(folder({"handler.py": ECHO})))
        assert [server.output("echo", number) for number in range(100)] == list(map(str, range(100)))
        assert server.stop() == 0
        assert (len(collector.posts), collector.spans) == (1, [])
    assert 1 <= server.log.count("tracing:") <= 2
    assert "the last spans are dropped" in server.log


@pytest.mark.slow
def test_opentelemetry_is_needed_only_with_the_setting(launch, folder, tmp_path):
    mark = tmp_path / "imported"
    source = f"open({str(mark)!r}, 'w').close(); raise ModuleNotFoundError(name='opentelemetry')"
    missing = str(folder({"opentelemetry.py": source}))
    with Collector() as collector:
        server = launch("--grpc-port", "0", PYTHONPATH=missing, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
        server.http.post(PREDICT, json={"input": 1}, headers=Trace(collector).headers)
        assert (server.stop(), collector.posts, mark.exists()) == (0, [], False)

        serve = ("serve", "--port", 0, "--storage", tmp_path / "storage")
        ended = run(*serve, PYTHONPATH=missing, MODELBAY_TRACES_ENDPOINT=collector.url)
    assert ended.returncode == 1
    assert "traces_endpoint needs the package opentelemetry: pip install 'modelbay[tracing]'" in ended.stderr


def test_the_endpoint_is_a_collectors_url():
    for given in ("http://host:4318/otlp", "http://host:4318/otlp/", "http://host:4318/otlp/v1/traces/"):
        parsed = ServerSettings.parse({"traces_endpoint": given})
        assert parsed.traces_endpoint == "http://host:4318/otlp/v1/traces"
    for given in (
        "host:4318",
        "grpc://host",
        "http://",
        "http://me:word@host",
        "http://host:99999",
        "http://host?a",
    ):
        with pytest.raises(SettingsError, match="traces_endpoint"):
            ServerSettings.parse({"traces_endpoint": given})
