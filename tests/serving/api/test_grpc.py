"""gRPC, through the real tritonclient and the standard health client."""

import json
import queue
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc
from httpunk import _httpunk as h2
from httpunk.http import HeaderMap
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests import bundles
from tests.servers import Server, more, run, wait_until
from tests.serving.api.test_open_inference import ARRAYS, MIRROR
from tests.test_deploying import certify

ADMIN, PREDICT = ({"authorization": f"Bearer {token}"} for token in ("admin", "predict"))
SLEEPER = """
    import time

    class Model:
        def __init__(self, context):
            self.mark = context.options.get("mark", 0)

        def predict(self, items, contexts):
            time.sleep(max(context.parameters.get("sleep", 0) for context in contexts))
            return [{"y": item["x"], "mark": item["x"] * 0 + self.mark} for item in items]
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpc")
    mirror = bundles.write(folder / "mirror", {"handler.py": MIRROR, "model.yaml": "labels: [a, b, c]"})
    tokens = {"MODELBAY_TOKEN": "admin", "MODELBAY_PREDICT_TOKEN": "predict"}
    server = Server(folder, "--grpc-port", "0", mirror, MODELBAY_MAX_BODY_SIZE="8MiB", **tokens)
    yield server
    server.kill()
    assert "unexpected error" not in server.log


@pytest.fixture
def client(own):
    with triton.InferenceServerClient(own.grpc_address) as client:
        yield client


@pytest.fixture
def channel(own):
    with grpc.insecure_channel(own.grpc_address) as channel:
        yield channel


def tensors(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def failure(call, *arguments, **more):
    """The status's name and its details."""
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        call(*arguments, **more)
    if isinstance(caught.value, grpc.RpcError):
        return caught.value.code().name, caught.value.details()
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def infer(channel, **fields):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    return stub.ModelInfer(
        service_pb2.ModelInferRequest(model_name="mirror", **fields), metadata=PREDICT.items()
    )


def test_every_datatype_comes_back_as_it_was_sent(client):
    arrays = ARRAYS | {"bytes": np.array([b"\xff\0"], object), "large": np.arange(1 << 18, dtype=np.int64)}
    result = client.infer("mirror", tensors(**arrays), request_id="seven", headers=PREDICT)
    for name, array in arrays.items():
        got = result.as_numpy(name)
        assert (got.dtype, got.shape, got.tolist()) == (array.dtype, array.shape, array.tolist()), name
    response = result.get_response()
    assert (response.model_name, response.model_version, response.id) == ("mirror", "1", "seven")

    halves = np.array([1.5, -3], ml_dtypes.bfloat16)
    assert client.infer("mirror", tensors(x=halves), headers=PREDICT).as_numpy("x").tolist() == [1.5, -3]


def test_typed_contents_are_read_as_raw_ones_are(channel):
    sent = {
        "BOOL": ("bool", "?", [True, False]),
        **{f"INT{bits}": ("int", code, [-5, 7]) for bits, code in ((8, "b"), (16, "h"), (32, "i"))},
        **{f"UINT{bits}": ("uint", code, [0, 255]) for bits, code in ((8, "B"), (16, "H"), (32, "I"))},
        "INT64": ("int64", "q", [-(2**63), 1]),
        "UINT64": ("uint64", "Q", [2**64 - 1, 1]),
        "FP32": ("fp32", "f", [0.5, 1]),
        "FP64": ("fp64", "d", [0.1, 1]),
    }
    inputs = [
        {"name": datatype, "datatype": datatype, "shape": [2], "contents": {f"{field}_contents": values}}
        for datatype, (field, _, values) in sent.items()
    ]
    inputs.append(
        {"name": "text", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"ab"]}}
    )
    expected = [struct.pack(f"<2{code}", *values) for _, code, values in sent.values()]
    assert infer(channel, inputs=inputs).raw_output_contents == [*expected, b"\2\0\0\0ab"]


def test_parameters_reach_the_model_with_their_types(client):
    given = {"do": "describe", "count": 3, "share": 0.5, "on": False}
    result = client.infer("mirror", tensors(x=np.ones(1)), parameters=given, priority=1, headers=PREDICT)
    assert json.loads(result.as_numpy("output")[0])["parameters"] == given


def test_an_output_can_be_asked_for_as_its_top_classes(client):
    scores = np.array([[0.25, 2, -1], [3, 1, 2]], np.float32)
    wanted = [triton.InferRequestedOutput("x", class_count=2)]
    result = client.infer("mirror", tensors(x=scores, other=scores), outputs=wanted, headers=PREDICT)
    expected = [[b"2.000000:1:b", b"0.250000:0:a"], [b"3.000000:0:a", b"2.000000:2:c"]]
    assert result.as_numpy("x").tolist() == expected
    assert result.as_numpy("other") is None


def one(**changes):
    return [{"name": "x", "datatype": "INT8", "shape": [2]} | changes]


BAD_REQUESTS = {
    "2 bytes of INT8, but its data has 3": {"inputs": one(), "raw_input_contents": [b"123"]},
    "give one for each": {"inputs": one(), "raw_input_contents": [b"12", b""]},
    "its int_contents has 0": {"inputs": one(contents={"fp32_contents": [1, 2]})},
    "that INT8 cannot hold": {"inputs": one(contents={"int_contents": [1, 200]})},
    "use one": {"inputs": one(contents={"int_contents": [1, 2]}), "raw_input_contents": [b"12"]},
    "only in raw_input_contents": {"inputs": one(datatype="FP16")},
    'unknown datatype "FLOAT"': {"inputs": one(datatype="FLOAT")},
    "none below 0": {"inputs": one(shape=[-1])},
    "two inputs have one name": {"inputs": one() * 2, "raw_input_contents": [b"12"] * 2},
    "shared_memory_region": {"inputs": one(parameters={"shared_memory_region": {"string_param": "a"}})},
    'unknown output "y"': {"inputs": one(), "raw_input_contents": [b"12"], "outputs": [{"name": "y"}]},
    "is empty": {},
}


@pytest.mark.parametrize("words", BAD_REQUESTS)
def test_a_bad_request_is_told_its_fault(channel, words):
    code, details = failure(infer, channel, **BAD_REQUESTS[words])
    assert code == "INVALID_ARGUMENT"
    assert words in details


def test_each_failure_has_its_status(client, channel):
    x = tensors(x=np.ones(1))
    assert failure(client.infer, "nobody", x, headers=PREDICT)[0] == "NOT_FOUND"
    assert failure(client.infer, "é" * 5000, x, headers=PREDICT)[0] == "NOT_FOUND"
    assert failure(client.infer, "mirror", x, model_version="2", headers=PREDICT)[0] == "NOT_FOUND"
    assert failure(client.infer, "mirror", x, parameters={"do": "complex"}, headers=PREDICT)[0] == "INTERNAL"
    assert failure(client.get_inference_statistics, headers=PREDICT)[0] == "UNIMPLEMENTED"
    garbled = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    assert failure(garbled, b"\xff\xff", metadata=PREDICT.items())[0] == "INVALID_ARGUMENT"


def test_max_body_size_bounds_a_message_and_its_tensors(client, channel):
    large = tensors(x=np.zeros(9 << 20, np.int8))
    assert failure(client.infer, "mirror", large, headers=PREDICT)[0] == "RESOURCE_EXHAUSTED"
    count = (1 << 20) + 1  # One byte each in the message, and eight in the tensor.
    packed = one(datatype="INT64", shape=[count], contents={"int64_contents": [0] * count})
    code, details = failure(infer, channel, inputs=packed)
    assert code == "RESOURCE_EXHAUSTED"
    assert "max_body_size" in details


def test_each_method_needs_the_token_that_its_route_does(channel):
    def code(method, token):
        try:
            call = channel.stream_stream(f"/inference.GRPCInferenceService/{method}")
            list(call(iter([b""]), metadata=token.items()))
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    methods = {
        method.name for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
    }
    for token in ({}, {"authorization": "Bearer wrong"}):
        let_in = {method for method in methods if code(method, token) != "UNAUTHENTICATED"}
        assert let_in == {"ServerLive", "ServerReady"}
    forbidden = {method for method in methods if code(method, PREDICT) == "PERMISSION_DENIED"}
    assert forbidden == {"RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"}


def test_metadata_and_config_are_those_of_the_routes(own, client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("mirror", "1", PREDICT)
    assert not client.is_model_ready("nobody", headers=PREDICT)
    assert client.get_server_metadata(PREDICT, as_json=True) == own.http.get("/v2", headers=PREDICT).json()
    metadata = client.get_model_metadata("mirror", headers=PREDICT)
    assert (metadata.name, metadata.versions, metadata.platform) == ("mirror", ["1"], "python")
    [given] = client.get_model_config("mirror", headers=PREDICT).config.input
    assert (given.name, given.data_type, given.dims) == ("input", triton.model_config_pb2.TYPE_STRING, [-1])


def test_the_repository_loads_lists_and_unloads(own, client, folder, name):
    def state():
        return {model.name: model.state for model in client.get_model_repository_index(ADMIN).models}[name]

    own.add(folder({"handler.py": MIRROR}), name)
    assert state() == "UNAVAILABLE"
    client.load_model(name, ADMIN)
    assert state() == "READY"
    assert failure(client.load_model, name, ADMIN, config="{}")[0] == "INVALID_ARGUMENT"
    client.unload_model(name, ADMIN)
    assert state() == "UNAVAILABLE"


def test_a_stream_keeps_its_order_and_outlives_a_bad_request(own, client, folder, name):
    own.client.start(name, own.add(folder({"handler.py": SLEEPER}), name), workers=2, max_batch_size=1)
    replies = queue.SimpleQueue()
    client.start_stream(lambda result, error: replies.put(error or result), headers=PREDICT)
    client.async_stream_infer(name, tensors(x=np.array([0])), request_id="0", parameters={"sleep": 0.2})
    client.async_stream_infer(name, tensors(wrong=np.array([1])), request_id="1")
    client.async_stream_infer(name, tensors(x=np.array([2])), request_id="2")
    client.stop_stream()

    first, second, third = (replies.get_nowait() for _ in range(3))
    assert (first.get_response().id, first.as_numpy("y").tolist()) == ("0", [0])
    assert first.get_response().parameters["triton_final_response"].bool_param
    assert "KeyError" in second.message()
    assert third.as_numpy("y").tolist() == [2]
    own.client.stop(name)


def test_a_switch_under_load_loses_nothing(own, folder, name):
    def version(mark):
        return own.add(folder({"handler.py": SLEEPER, "model.yaml": f"options: {{mark: {mark}}}"}), name)

    results, finished = [], threading.Event()

    def send(streams):
        replies = queue.SimpleQueue()
        with triton.InferenceServerClient(own.grpc_address) as client:
            client.start_stream(lambda result, error: replies.put(error or result), headers=PREDICT)
            while not finished.wait(0.005):
                x = np.array([len(results)])
                if streams:
                    client.async_stream_infer(name, tensors(x=x))
                result = (
                    replies.get(timeout=60) if streams else client.infer(name, tensors(x=x), headers=PREDICT)
                )
                results.append((result.as_numpy("y") == x, result.as_numpy("mark").item()))

    own.client.start(name, version(1))
    with ThreadPoolExecutor(8) as clients:
        sending = [clients.submit(send, streams) for streams in (False, True) * 4]
        try:
            more(results, 40)
            status = own.client.switch(name, version(2))
            more(results, 40)
        finally:
            finished.set()
    assert [each.exception() for each in sending] == [None] * 8
    assert all(is_own_answer for is_own_answer, _ in results)
    assert (results[0][1], results[-1][1]) == (1, 2)
    assert status["rollout"]["replay"]["requests"] > 0
    own.client.stop(name)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_a_compressed_message_is_read_within_the_limit(client, algorithm):
    x = np.arange(50_000)
    result = client.infer("mirror", tensors(x=x), headers=PREDICT, compression_algorithm=algorithm)
    assert result.as_numpy("x").tolist() == x.tolist()
    bomb = tensors(x=np.zeros(9 << 20, np.int8))
    code, details = failure(client.infer, "mirror", bomb, headers=PREDICT, compression_algorithm=algorithm)
    assert code == "RESOURCE_EXHAUSTED"
    assert "max_body_size" in details


SMALL = service_pb2.ModelInferRequest(model_name="mirror", inputs=one(), raw_input_contents=[b"12"])


@pytest.mark.slow
def test_a_busy_channel_is_not_taken_for_a_flood(channel):
    """A stream sends far ahead of its answers, while thousands of other calls are cancelled or refused."""
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    replies = stub.ModelStreamInfer(iter([SMALL] * 30_000), metadata=PREDICT.items())
    for _ in range(3000):
        stub.ModelInfer.future(SMALL, metadata=PREDICT.items()).cancel()
    refused = [stub.ModelInfer.future(SMALL) for _ in range(2000)]
    assert {call.code().name for call in refused} == {"UNAUTHENTICATED"}
    assert [reply.error_message for reply in replies] == [""] * 30_000


def zeros(size, **fields):
    inputs = one(shape=[size])
    return service_pb2.ModelInferRequest(inputs=inputs, raw_input_contents=[bytes(size)], **fields)


def test_a_new_channel_may_begin_with_a_large_message(own):
    """Its first frames then come in one read with its acknowledgement of the server's settings."""
    asked = zeros(2 << 20, model_name="mirror")
    for _ in range(20):
        with grpc.insecure_channel(own.grpc_address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            answer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
                asked, metadata=PREDICT.items()
            )
        assert answer.raw_output_contents == asked.raw_input_contents


@pytest.mark.slow
def test_a_stream_that_sends_far_ahead_is_held_back_and_not_refused(launch, folder):
    bundle = folder({"handler.py": SLEEPER, "model.yaml": "name: sleeper"})
    server = launch("--grpc-port", "0", bundle, MODELBAY_MAX_QUEUE_SIZE="4MiB")
    asked = zeros(100_000, model_name="sleeper", parameters={"sleep": {"double_param": 0.02}})
    with grpc.insecure_channel(server.grpc_address) as channel:
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([asked] * 80))
        assert [reply.error_message for reply in replies] == [""] * 80


@contextmanager
def slow_link(address, bytes_per_second):
    """A proxy for one connection, which passes answers on slowly. Gives its address."""

    def forward(source, target, rate):
        with suppress(OSError):
            while chunk := source.recv(1 << 14):
                target.sendall(chunk)
                time.sleep(len(chunk) / rate)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def serve():
        host, port = address.split(":")
        with listener.accept()[0] as near, socket.socket() as far:
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
            far.connect((host, int(port)))
            threading.Thread(target=forward, args=(near, far, float("inf")), daemon=True).start()
            forward(far, near, bytes_per_second)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.slow
def test_a_slow_reader_gets_every_answer_even_at_shutdown(launch, folder):
    bundle = folder({"handler.py": MIRROR, "model.yaml": "name: mirror"})
    server = launch("--grpc-port", "0", bundle, MODELBAY_CLIENT_TIMEOUT="3")
    with slow_link(server.grpc_address, 2e6) as address, grpc.insecure_channel(address) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        calls = [infer.future(zeros(400_000, model_name="mirror")) for _ in range(30)]  # Two timeouts' worth.
        assert [call.code().name for call in calls] == ["OK"] * 30

        last = infer.future(zeros(1_500_000, model_name="mirror"))
        last.initial_metadata()
        assert server.stop() == 0
        assert last.code().name == "OK"


def test_a_cancelled_call_leaves_the_queue(own, channel, folder, name):
    def queued():
        return own.client.backend(name)["queue"]

    own.client.start(name, own.add(folder({"handler.py": SLEEPER}), name), drain_timeout=0)
    asked = service_pb2.ModelInferRequest(
        model_name=name, inputs=one(), raw_input_contents=[b"12"], parameters={"sleep": {"int64_param": 60}}
    )
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    running = stub.ModelInfer.future(asked, metadata=PREDICT.items())
    wait_until(lambda: own.client.backend(name)["batch_sizes"])
    waiting = [
        stub.ModelInfer.future(asked, metadata=PREDICT.items()),
        stub.ModelStreamInfer(iter([asked]), metadata=PREDICT.items()),
    ]
    wait_until(lambda: queued() == 2)
    for left, call in zip((1, 0), waiting, strict=True):
        call.cancel()
        wait_until(lambda left=left: queued() == left, 20)
    running.cancel()
    own.client.stop(name)


def test_a_call_is_reset_at_its_deadline_though_its_client_does_nothing(own):
    """grpcio would cancel the call itself, so this client is a bare HTTP/2 connection."""
    sizes = ("initial_window_size", "connection_window", "max_frame_size", "max_header_list_size")
    state = h2.H2Streams("client", max_send_buf_size=1 << 16, **dict.fromkeys(sizes, 1 << 16))
    state.begin()
    state.try_claim_slot()
    headers = HeaderMap([("content-type", "application/grpc"), ("grpc-timeout", "10m")])
    path, address = "/grpc.health.v1.Health/Watch", own.grpc_address
    id = state.open_stream("POST", path, headers, False, False, object(), scheme="http", authority=address)
    state.send_data(id, bytes(5), 0, True)  # An empty message. A watch never ends by itself.
    host, port = address.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(state.take_pending()[0])
        frames = (
            frame for data in iter(lambda: connection.recv(1 << 16), b"") for frame in state.receive(data)
        )
        reset = next(frame for frame in frames if isinstance(frame, h2.H2FrameRstStream))
    assert (reset.stream_id, reset.error_code) == (id, h2.H2Reason.CANCEL)


def test_health_needs_no_token(channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    for service in ("", "inference.GRPCInferenceService", "liveness"):
        assert (
            check(health_pb2.HealthCheckRequest(service=service)).status
            == health_pb2.HealthCheckResponse.SERVING
        )
    assert failure(check, health_pb2.HealthCheckRequest(service="mirror"))[0] == "NOT_FOUND"


@pytest.mark.slow
def test_over_tls_it_keeps_the_limits_and_drains(launch, folder, tmp_path):
    certificate, key = certify(tmp_path)
    gate = tmp_path / "gate"
    waiting = bundles.PUPPET.replace("self.obey(item) for", f"self.obey({{'wait': '{gate}'}}) for")
    server = launch(
        *("--grpc-port", "0", "--tls-certificate", certificate, "--tls-key", key),
        folder({"handler.py": waiting, "model.yaml": "name: mirror"}),
        MODELBAY_CA_FILE=str(certificate),
        MODELBAY_MAX_REQUESTS="2",
        MODELBAY_CLIENT_TIMEOUT="2",
    )
    with grpc.insecure_channel(server.grpc_address) as plain:
        assert failure(infer, plain)[0] == "UNAVAILABLE"

    credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
    with grpc.secure_channel(server.grpc_address, credentials) as channel, ThreadPoolExecutor() as clients:
        never = queue.SimpleQueue()
        stalled = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        assert "client_timeout" in failure(stalled, iter(never.get, None))[1]
        never.put(None)

        def held():
            return server.http.get("/health").json()["backends"][0]["queue"]

        x = {"inputs": one(), "raw_input_contents": [b"12"]}
        first = clients.submit(infer, channel, **x)
        wait_until(tmp_path.joinpath("gate.reached").exists)
        second = clients.submit(infer, channel, **x)
        wait_until(held)
        assert "max_requests" in failure(infer, channel, **x)[1]
        assert server.http.post("/api/v1/backends/mirror/predict", json={"input": 1}).status_code == 429

        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        gate.touch()
        assert [first.result().model_name, second.result().model_name] == ["mirror"] * 2
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_a_port_in_use_is_explained(own, tmp_path):
    port = own.grpc_address.rpartition(":")[2]
    done = run("serve", "--port", 0, "--grpc-port", port, "--storage", tmp_path)
    assert done.returncode == 1
    assert "give another --grpc-port" in done.stderr
