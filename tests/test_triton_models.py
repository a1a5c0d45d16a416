"""Triton's Python models on a real server. The real Triton, if installed, must pass the same tests."""

import json
import os
import queue
import shutil
import sysconfig
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.peers.stage import HOST, Stage
from tests import bundles, triton_models
from tests.servers import Server, free_port, refused, wait_until
from tests.triton_models import DECOUPLED, X_TO_Y, model

pytestmark = pytest.mark.slow

REAL_TRITON = Path(__file__).parents[1] / ".peers/triton"


class Peer(NamedTuple):
    http: httpx.Client
    grpc: tritonclient.grpc.InferenceServerClient
    address: str


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name, files in triton_models.REPOSITORY.items():
        bundles.write(folder / name, files)
    return folder


@pytest.fixture(scope="module")
def ours(tmp_path_factory, repository):
    grpc_port = free_port()
    folder = tmp_path_factory.mktemp("server")
    server = Server(folder, repository, "--grpc-port", str(grpc_port), HF_HUB_CACHE=str(folder / "hub"))
    server.grpc_port = grpc_port
    yield server
    server.kill()
    assert "unexpected error" not in server.log


@pytest.fixture(scope="module")
def real_triton(tmp_path_factory, repository):
    version = sysconfig.get_python_version()
    packages = REAL_TRITON / f"lib/python{version}/site-packages"
    home = packages / "pytriton/tritonserver"
    if not (home / "backends/python/triton_python_backend_stub").exists():
        pytest.skip("Triton is not installed; `make bench` does that")
    folder = tmp_path_factory.mktemp("triton")
    shutil.copytree(repository, folder / "models")  # It writes bytecode there.
    with closing(Stage(folder, folder / "log")) as stage:
        stage.launch(
            *(home / "bin/tritonserver", "--model-repository=models", f"--backend-directory={home}/backends"),
            *(f"--http-address={HOST}", f"--http-port={stage.port}", "--allow-metrics=false"),
            *(f"--grpc-address={HOST}", f"--grpc-port={stage.grpc_port}", "--exit-timeout-secs=1"),
            ready="/v2/health/ready",
            LD_LIBRARY_PATH=f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}",
            PATH=f"{REAL_TRITON / 'bin'}:{os.environ['PATH']}",
        )
        yield stage


@pytest.fixture(scope="module", params=["ours", "real_triton"])
def peer(request):
    server = request.getfixturevalue(request.param)
    with (
        httpx.Client(base_url=server.url, trust_env=False, timeout=120) as http,
        tritonclient.grpc.InferenceServerClient(f"{HOST}:{server.grpc_port}") as grpc,
    ):
        yield Peer(http, grpc, server.url.removeprefix("http://"))


def inputs(library, **arrays):
    return [
        library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def infer(peer, name, tensors, **more):
    """Over HTTP, as JSON. Gives the status, and the outputs by name or the error."""
    given = [
        {
            "name": key,
            "datatype": np_to_triton_dtype(array.dtype),
            "shape": array.shape,
            "data": array.tolist(),
        }
        for key, array in tensors.items()
    ]
    reply = peer.http.post(f"/v2/models/{name}/infer", json={"inputs": given, **more})
    if reply.is_error:
        return reply.status_code, reply.json()["error"]
    outputs = reply.json()["outputs"]
    return 200, {output["name"]: (output["datatype"], output["shape"], output["data"]) for output in outputs}


def ints(*rows):
    return np.array(rows, np.int32)


def mood(name):
    return {"mood": np.array([name], object)}


def test_every_datatype_comes_back_as_it_went(peer):
    arrays = {"BOOL": np.array([[True, False]]), "BYTES": np.array([[b"", b"\xff\0"], [b"a", b"b"]], object)}
    for bits in (8, 16, 32, 64):
        for kind in ("int", "uint"):
            limits = np.iinfo(f"{kind}{bits}")
            arrays[f"{kind.upper()}{bits}"] = np.array([[limits.min], [limits.max]], limits.dtype)
        if bits > 8:
            arrays[f"FP{bits}"] = np.array([[0.1, -np.inf, np.nan]], f"float{bits}")
    with tritonclient.http.InferenceServerClient(peer.address) as http:
        for client, library in ((http, tritonclient.http), (peer.grpc, tritonclient.grpc)):
            result = client.infer("echo", inputs(library, **arrays))
            for name, array in arrays.items():
                np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


def test_bfloat16_passes_through_dlpack(peer):
    tensor = {"name": "BF16", "datatype": "BF16", "shape": [1, 2], "parameters": {"binary_data_size": 4}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    data = bytes.fromhex("803f49c0")
    reply = peer.http.post(
        "/v2/models/echo/infer",
        content=head + data,
        headers={"Inference-Header-Content-Length": str(len(head))},
    )
    assert json.loads(reply.content[:-4])["outputs"] == [tensor | {"name": "BF16_out"}]
    assert reply.content[-4:] == data


def test_reshape_applies_both_ways_and_outputs_keep_the_models_datatype(peer):
    x = ints([1, 2], [3, 4])
    assert infer(peer, "sums", {"x": x, "scale": ints([10], [100])}) == (
        200,
        {
            "sum": ("INT64", [2, 1], [30, 700]),
            "seen": ("BYTES", [2, 1], ['{"scale": [2], "x": [2, 2]}'] * 2),
        },
    )
    assert infer(peer, "sums", {"x": x}, outputs=[{"name": "sum"}]) == (
        200,
        {"sum": ("INT64", [2, 1], [3, 7])},
    )


@pytest.mark.parametrize(
    ("tensors", "more"),
    [
        ({}, {}),
        ({"x": ints([1]), "other": ints([1])}, {}),
        ({"x": np.ones((1, 1), np.int64)}, {}),
        ({"x": ints(1, 2)}, {}),
        ({"x": np.ones((5, 1), np.int32)}, {}),
        ({"x": ints([1]), "scale": ints([1], [2])}, {}),
        ({"x": ints([1])}, {"outputs": [{"name": "undeclared"}]}),
    ],
)
def test_a_request_that_does_not_fit_the_config_is_refused(peer, tensors, more):
    assert infer(peer, "sums", tensors, **more)[0] == 400


def test_an_async_model_completes_its_own_config(peer):
    for _ in range(2):
        assert infer(peer, "completed", {"x": ints([1, 2])}) == (200, {"y": ("INT32", [1, 2], [3, 4])})
    assert infer(peer, "completed", {"x": ints([1, 2], [1, 2], [1, 2])})[0] == 400
    config = peer.http.get("/v2/models/completed/config").json()
    assert (config["max_batch_size"], config["dynamic_batching"]["preferred_batch_size"]) == (2, [2])
    assert [(entry["name"], entry["optional"]) for entry in config["input"]] == [("x", False), ("z", True)]


@pytest.mark.parametrize(
    ("code", "status", "grpc_code"),
    [
        ("UNKNOWN", 400, "UNKNOWN"),
        ("INTERNAL", 500, "INTERNAL"),
        ("NOT_FOUND", 404, "NOT_FOUND"),
        ("INVALID_ARG", 400, "INVALID_ARGUMENT"),
        ("UNAVAILABLE", 503, "UNAVAILABLE"),
        ("UNSUPPORTED", 501, "UNIMPLEMENTED"),
        ("ALREADY_EXISTS", 400, "ALREADY_EXISTS"),
        ("CANCELLED", 400, "CANCELLED"),
    ],
)
def test_an_error_keeps_its_code_and_its_message(peer, code, status, grpc_code):
    assert infer(peer, "moods", mood(code)) == (status, f"the model says:  {code}")
    with pytest.raises(InferenceServerException) as caught:
        peer.grpc.infer("moods", inputs(tritonclient.grpc, **mood(code)))
    assert (caught.value.status(), caught.value.message()) == (
        f"StatusCode.{grpc_code}",
        f"the model says:  {code}",
    )


def test_a_models_mistakes_are_500(peer):
    for name in ("default_code", "raises", "raises_own"):
        status, message = infer(peer, "moods", mood(name))
        assert (status, "the model says no" in message) == (500, True)
    for name in ("too_few", "no_list", "no_response", "unicode_array"):
        assert infer(peer, "moods", mood(name))[0] == 500


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("nothing", {}),
        ("objects", {"y": ("BYTES", [4], ["1.5", "é", "b", "None"])}),
        ("fixed_width", {"y": ("BYTES", [2], ["a", "bcd"])}),
        ("later", {"y": ("BYTES", [1], ['"later"'])}),
    ],
)
def test_unusual_responses(peer, name, outputs):
    assert infer(peer, "moods", mood(name)) == (200, outputs)


def test_a_model_is_told_about_itself_and_its_request(peer):
    def told(output, **more):
        return json.loads(infer(peer, "about/versions/3", {"x": ints(1)}, **more)[1][output][2][0])

    assert told("args") == {
        "model_name": "about",
        "model_version": "3",
        "model_instance_kind": "CPU",
        "model_instance_name": "main_0",
        "model_instance_device_id": "0",
        "model_config": {"greeting": {"string_value": "hé"}},
        "weights": "three",
        "imports": ["version", "model"],
    }
    plain = {
        "id": "",
        "parameters": {},
        "wanted": ["args", "request"],
        "sequence": [0, 0],
        "is_cancelled": False,
    }
    assert told("request") == plain
    own = {"text": "é", "number": 7, "flag": True}
    parameters = own | {"priority": 0, "sequence_id": 5, "sequence_end": True}
    assert told("request", id="é1", parameters=parameters, outputs=[{"name": "request"}]) == plain | {
        "id": "é1",
        "parameters": own,
        "wanted": ["request"],
        "sequence": [5, 2],
    }


def streamed(client, name, x, **parameters):
    """Each reply's y and whether it is final, or else its error, up to the request's end."""
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put((result, error)))
    try:
        tensors = inputs(tritonclient.grpc, x=x)
        client.async_stream_infer(name, tensors, parameters=parameters, enable_empty_final_response=True)
        while True:
            result, error = replies.get(timeout=60)
            if error:
                yield error.message()
                return
            y, is_final = (
                result.as_numpy("y"),
                result.get_response().parameters["triton_final_response"].bool_param,
            )
            yield None if y is None else y.tolist(), is_final
            if is_final:
                return
    finally:
        client.stop_stream(cancel_requests=True)


@pytest.mark.parametrize("by", ["execute", "thread"])
def test_a_decoupled_model_streams_any_number_of_responses(peer, by):
    def replies(*values, **parameters):
        return [*streamed(peer.grpc, "counter", ints(*values), by=by, **parameters)]

    assert replies(4, 5) == [([4], False), ([5], False), (None, True)]
    assert replies() == [(None, True)]
    assert replies(4, end="response") == [([4], False), (None, False), ([0], True)]
    assert replies(4, end="error") == [([4], False), "the model says no"]


def test_an_exception_ends_a_stream_after_its_responses(peer):
    first, error = streamed(peer.grpc, "counter", ints(4), end="raise")
    assert (first, "ValueError: the model says no" in error) == (([4], False), True)


def test_a_decoupled_model_refuses_a_single_reply(peer):
    status, message = infer(peer, "counter", {"x": ints(1)})
    assert (status >= 400, "decoupled" in message) == (True, True)
    with pytest.raises(InferenceServerException, match="decoupled"):
        peer.grpc.infer("counter", inputs(tritonclient.grpc, x=ints(1)))


def test_the_native_route_takes_and_gives_json(ours):
    assert ours.output("sums", {"x": [[1, 2]], "scale": [[3]]})["sum"] == [[9]]
    assert ours.output("counter", [4, 5]) == [{"y": [4]}, {"y": [5]}]


def test_the_log_has_the_models_messages_up_to_finalize(ours, folder):
    ours.client.start("ending", ours.add(folder(triton_models.ABOUT)))
    ours.client.stop("ending")
    wait_until(lambda: "WARNING the model has ended" in ours.log)
    assert "INFO the model has started" in ours.log


STUBBORN = model(
    X_TO_Y + DECOUPLED,
    """
    class TritonPythonModel:
        def execute(self, requests):
            [request] = requests
            sender, [x] = request.get_response_sender(), given(request, "x")
            if x < 0:
                threading.Event().wait()
            sender.send(answer(y=np.array([os.getpid()], np.int32)))
            while x and not request.is_cancelled():
                time.sleep(0.01)
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
)


def test_a_blocking_execute_streams_at_once_hears_of_a_cancellation_and_is_replaced_if_it_hangs(ours, folder):
    ours.client.start("stubborn", ours.add(folder(STUBBORN), "stubborn"))
    [pid] = ours.pids("stubborn")
    with tritonclient.grpc.InferenceServerClient(f"{HOST}:{ours.grpc_port}") as client:
        with closing(streamed(client, "stubborn", ints(1))) as replies:
            assert next(replies) == ([pid], False)
        assert ours.output("stubborn", [0]) == [{"y": [pid]}]

    ours.client.start("hanging", "stubborn", timeout=2, worker_timeout=0.5)
    [pid] = ours.pids("hanging")
    with refused("deadline_exceeded"):
        ours.output("hanging", [-1])
    wait_until(lambda: ours.http.post("/api/v1/backends/hanging/predict", json={"input": [0]}).is_success)
    assert ours.pids("hanging") != [pid]


def test_a_model_that_fetches_its_weights_needs_hub_access(ours, folder):
    import torch
    from transformers import AutoModelForCausalLM

    version = ours.add(folder(triton_models.code_completer("distilbert", "distilgpt2")), "completer")
    with refused("load_failed", "hub_access"):
        ours.client.start("offline", version)
    ours.client.start("completer", version, hub_access=True)

    prompt = ints([4299, 1388, 33529])
    with tritonclient.http.InferenceServerClient(ours.url.removeprefix("http://")) as client:
        tensors = inputs(tritonclient.http, input_ids=prompt, request_output_len=ints([4]))
        tokens = client.infer("completer", tensors).as_numpy("output_ids")
    library = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    expected = library.generate(torch.from_numpy(prompt).long(), max_new_tokens=4, do_sample=False)
    np.testing.assert_array_equal(tokens, expected[:, None].numpy(), strict=True)
