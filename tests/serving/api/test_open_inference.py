"""The Open Inference Protocol, through the real tritonclient at its default settings."""

import json

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests import bundles
from tests.servers import Server, refused

MIRROR = """
    import numpy as np

    class Model:
        def predict(self, items, contexts):
            return [self.answer(item, context.parameters) for item, context in zip(items, contexts)]

        def answer(self, item, parameters):
            match parameters.get("do"):
                case "describe":
                    return {"type": type(item).__name__, "parameters": parameters}
                case "count":
                    return {"each": np.array([*map(len, item.split())]), "words": item.split()}
                case "write":
                    item["x"] += 1
                case "complex":
                    return np.array([1j])
            return item
"""
WHOLE_TYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
ARRAYS = {
    "bool": np.array([[True, False, True]]),
    **{each: np.array([[np.iinfo(each).min, 1], [2, np.iinfo(each).max]], each) for each in WHOLE_TYPES},
    **{
        each: np.array([[0.1, -2], [np.finfo(each).max, 0]], each)
        for each in ("float16", "float32", "float64")
    },
    "text": np.array([[b"", "héllo".encode()], [b"a\0b", b'"']], object),
    "empty": np.zeros((0, 3), np.float32),
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("inference"))
    mirror = bundles.write(tmp_path_factory.mktemp("mirror"), {"handler.py": MIRROR})
    server.client.start("mirror", server.add(mirror, "mirror"), aliases=["glass"])
    yield server
    server.kill()
    assert "unexpected error" not in server.log


@pytest.fixture
def client(own):
    with triton.InferenceServerClient(own.url.removeprefix("http://"), network_timeout=120) as client:
        yield client


def tensors(binary=True, **arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in arrays.items()
    ]


def texts(*elements):
    return tensors(input=np.array(elements, object))


def same(got, expected):
    return (got.dtype, got.shape, got.tolist()) == (expected.dtype, expected.shape, expected.tolist())


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_every_datatype_comes_back_as_it_was_sent(client, binary_in, binary_out):
    outputs = None if binary_out else [triton.InferRequestedOutput(name, False) for name in ARRAYS]
    result = client.infer(
        "mirror", tensors(binary_in, **ARRAYS), outputs=outputs, request_id="seven", timeout=10**6
    )
    expected = ARRAYS if binary_out else ARRAYS | {"text": np.vectorize(bytes.decode, "O")(ARRAYS["text"])}
    assert [name for name in ARRAYS if not same(result.as_numpy(name), expected[name])] == []
    assert {
        "id": "seven",
        "model_name": "mirror",
        "model_version": "1",
    }.items() <= result.get_response().items()


def test_binary_and_json_tensors_mix_and_only_the_wanted_come_back(client):
    a, b, c = (np.arange(size, dtype=np.int32) for size in (2, 3, 4))
    wanted = [triton.InferRequestedOutput("c"), triton.InferRequestedOutput("b", binary_data=False)]
    result = client.infer("glass", [*tensors(a=a), *tensors(False, b=b), *tensors(c=c)], outputs=wanted)
    assert [each["name"] for each in result.get_response()["outputs"]] == ["c", "b"]
    assert same(result.as_numpy("c"), c)
    assert result.get_output("b")["data"] == [0, 1, 2]


def test_binary_tensors_keep_what_json_cannot_hold(client):
    arrays = {"x": np.array([np.nan, -np.inf, -0.0], np.float32), "raw": np.array([b"\xff\0"], object)}
    result = client.infer("mirror", tensors(**arrays))
    assert result.as_numpy("x").tobytes() == arrays["x"].tobytes()
    assert result.as_numpy("raw").tolist() == [b"\xff\0"]
    with pytest.raises(InferenceServerException, match="ask for it with binary_data"):
        client.infer("mirror", tensors(**arrays), outputs=[triton.InferRequestedOutput("raw", False)])


def test_a_large_tensor_arrives_whole_and_can_be_written_to(client):
    x = np.random.default_rng(0).random((4, 3, 512, 512), np.float32)
    assert np.array_equal(
        client.infer("mirror", tensors(x=x), parameters={"do": "write"}).as_numpy("x"), x + 1
    )


def test_a_long_output_is_whole_as_json_too(client):
    x = np.arange(40_001, dtype=np.int32)
    assert same(
        client.infer("mirror", tensors(x=x), outputs=[triton.InferRequestedOutput("x", False)]).as_numpy("x"),
        x,
    )


def test_the_tensor_called_input_is_the_item_and_each_of_its_texts_is_one(client):
    def described(inputs):
        answers = client.infer("mirror", inputs, parameters={"do": "describe"}, priority=1).as_numpy("output")
        return [json.loads(each) for each in answers]

    assert described(tensors(input=np.ones(2))) == [{"type": "ndarray", "parameters": {"do": "describe"}}]
    assert [each["type"] for each in described(tensors(x=np.ones(2)))] == ["dict"]
    assert [each["type"] for each in described(texts("é".encode(), b"\xff"))] == ["str", "bytes"]
    grid = np.array([[b"a", b"b"], [b"c", "é".encode()]], object)
    assert same(client.infer("mirror", tensors(input=grid)).as_numpy("output"), grid)
    counted = client.infer("mirror", texts(b"a bb", b"ccc d"), parameters={"do": "count"})
    assert counted.as_numpy("each").tolist() == [[1, 2], [3, 1]]
    assert counted.as_numpy("words").tolist() == [b'["a","bb"]', b'["ccc","d"]']
    with pytest.raises(InferenceServerException, match="differ in shape"):
        client.infer("mirror", texts(b"a bb", b"c"), parameters={"do": "count"})


def test_text_and_bytes_stack_into_one_tensor(client):
    assert client.infer("mirror", texts(b"a", b"\xff")).as_numpy("output").tolist() == [b"a", b"\xff"]


def test_an_onnx_model_shows_and_checks_its_own_tensors(own, client, folder):
    kinds = {"x": ("FLOAT", ["batch", 2]), "half": ("BFLOAT16", ["batch", 1])}
    model = bundles.onnx_model(
        [("Add", ["x", "x"], ["y"]), ("Identity", ["half"], ["same"])],
        kinds,
        {"y": kinds["x"], "same": kinds["half"]},
    )
    files = {"model.onnx": model.SerializeToString(), "model.yaml": "labels: [cat, dog]"}
    own.client.start("double", own.add(folder(files), "double"), lazy=True)
    assert client.get_model_metadata("double") == {
        "name": "double",
        "versions": ["1"],
        "platform": "onnx",
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": [-1, 2]},
            {"name": "half", "datatype": "BF16", "shape": [-1, 1]},
        ],
        "outputs": [
            {"name": "y", "datatype": "FP32", "shape": [-1, 2]},
            {"name": "same", "datatype": "BF16", "shape": [-1, 1]},
        ],
    }
    assert client.get_model_config("double", "1")["input"][0] == {
        "name": "x",
        "data_type": "TYPE_FP32",
        "dims": [-1, 2],
    }
    x, half = np.array([[1, 2]], np.float32), np.array([[-1.5]], ml_dtypes.bfloat16)
    result = client.infer("double", tensors(x=x, half=half), "1")
    assert same(result.as_numpy("y"), 2 * x)  # Not the labels that predict gives.
    assert same(result.as_numpy("same"), half)
    as_json = client.infer(
        "double", tensors(x=x, half=half), outputs=[triton.InferRequestedOutput("same", False)]
    )
    assert as_json.get_output("same")["data"] == [-1.5]
    with pytest.raises(InferenceServerException, match=r"has shape \[2\]; this model takes \[batch, 2\]"):
        client.infer("double", tensors(x=x[0], half=half))
    with pytest.raises(InferenceServerException, match='unknown output "yy"; did you mean "y"'):
        client.infer("double", tensors(x=x, half=half), outputs=[triton.InferRequestedOutput("yy")])


def test_a_model_whose_own_text_tensor_is_called_input_gets_it_whole(own, client, folder):
    kind = ("STRING", ["rows", 2])
    model = bundles.onnx_model([("Identity", ["input"], ["y"])], {"input": kind}, {"y": kind})
    own.client.start("strings", own.add(folder({"model.onnx": model.SerializeToString()}), "strings"))
    assert same(client.infer("strings", tensors(input=ARRAYS["text"])).as_numpy("y"), ARRAYS["text"])


def test_a_compressed_request_is_read(client):
    result = client.infer("mirror", tensors(x=np.arange(9)), request_compression_algorithm="gzip")
    assert result.as_numpy("x").tolist() == [*range(9)]


def one(**fields):
    return {"inputs": [{"name": "x", "shape": [2], "datatype": "INT8", **fields}]}


@pytest.mark.parametrize(
    ("header", "tail", "words"),
    [
        ({}, b"", "`inputs`"),
        (one(), b"", "needs either data or"),
        (one(data=[1]), b"", "2 elements, but its data has 1"),
        (one(data=[1, 300]), b"", "from -128 to 127, not 300"),
        (one(data=[1, "a"]), b"", "takes numbers"),
        (one(data=[[1], [2, 3]]), b"", "ragged"),
        (one(data=5), b"", "must be a JSON list"),
        (one(data=[1, 2], datatype="FLOAT32"), b"", "unknown datatype"),
        (one(data=[1, 2], datatype="BYTES"), b"", "must be strings"),
        (one(data=[1, 2], shape=[-1]), b"", "shape[0]"),
        (one(data=[], shape=[20_000_000, 0]), b"", "other axes are too long"),
        (one(data=[[]] * 99, name="input", datatype="BYTES"), b"", "more data than its shape"),
        (one(data=[], shape=[0], name="input", datatype="BYTES"), b"", "is empty"),
        ({"inputs": one(data=[1, 2])["inputs"] * 2}, b"", "two inputs have one name"),
        (one(parameters={"binary_data_size": 2}), b"1", "adds up to 2 bytes, and 1 follow"),
        (one(parameters={"binary_data_size": 3}), b"123", "2 bytes of INT8, but its data has 3"),
        (one(parameters={"binary_data_size": 5}, datatype="BYTES"), b"\7\0\0\0a", "cut short"),
        (one(parameters={"binary_data_size": 12}, datatype="BYTES"), bytes(12), "has more"),
        (one(parameters={"shared_memory_region": "a"}), b"", "shared_memory_region"),
        (
            one(data=["a", "b"], datatype="BYTES")
            | {"outputs": [{"name": "x", "parameters": {"classification": 1}}]},
            b"",
            "classification needs scores",
        ),
    ],
)
def test_a_bad_request_is_told_its_fault(own, header, tail, words):
    head = json.dumps(header).encode()
    length = {"Inference-Header-Content-Length": str(len(head))}
    reply = own.http.post("/v2/models/mirror/infer", content=head + tail, headers=length)
    assert (reply.status_code, words in reply.json()["error"]) == (400, True), reply.text


def test_errors_have_the_protocols_form(own, client):
    for length in ("-1", "x", "999"):
        headers = {"Inference-Header-Content-Length": length}
        reply = own.http.post("/v2/models/mirror/infer", json=one(data=[1, 2]), headers=headers)
        assert (reply.status_code, f"is '{length}'" in reply.json()["error"]) == (400, True)
    assert "there is no GET" in own.http.get("/v2/models/mirror/stats").json()["error"]
    for words, call in {
        r"\[404\] there is no backend 'mirrors'": lambda: client.infer("mirrors", texts(b"a")),
        r"\[404\].*the version 1, not '2'": lambda: client.infer("mirror", texts(b"a"), "2"),
        r"\[500\].*complex128": lambda: client.infer("mirror", texts(b"a"), parameters={"do": "complex"}),
    }.items():
        with pytest.raises(InferenceServerException, match=words):
            call()


def test_health_and_the_repository(own, client, folder):
    def index():
        return [each for each in client.get_model_repository_index() if each["name"] == "stored"]

    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    own.add(folder({"handler.py": MIRROR}), "stored")
    assert index() == [{"name": "stored", "version": "1", "state": "UNAVAILABLE", "reason": "not loaded"}]
    assert not client.is_model_ready("stored")
    client.load_model("stored")
    assert [client.is_model_ready("stored", each) for each in ("", "1", "2")] == [True, True, False]
    own.add(folder({"handler.py": MIRROR, "more": ""}), "stored")
    client.load_model("stored")
    assert index() == [{"name": "stored", "version": "2", "state": "READY"}]
    with pytest.raises(InferenceServerException, match="config or files"):
        client.load_model("stored", config="{}")
    client.unload_model("stored")
    client.unload_model("stored")
    assert not client.is_model_ready("stored")
    with pytest.raises(InferenceServerException, match="404"):
        client.load_model("missing")


@pytest.mark.slow
def test_a_switch_is_guarded_by_tensor_requests_too(own, client, folder):
    def version(expression):
        handler = (
            f"class Model:\n  def predict(self, items, _): return [{{'y': {expression}}} for x in items]"
        )
        return own.add(folder({"handler.py": handler}), "guarded")

    own.client.start("guarded", version("x"))
    client.infer("guarded", tensors(input=np.ones((2, 2), np.float32)))
    for expression, words in (
        ("x.astype('float64')", "agreement"),
        ("x * 2", "agreement"),
        ("x.ravel()", "agreement"),
        ("x * float('nan')", "NaN"),
    ):
        with refused("replay_refused", words):
            own.client.switch("guarded", version(expression), min_agreement=1)
    assert (
        own.client.switch("guarded", version("x * 1.001"), min_agreement=1)["rollout"]["replay"]["agreement"]
        == 1
    )


def test_a_classifiers_tensors_agree_by_their_top_class(own, client, folder):
    def version(*node):
        model = bundles.onnx_model([node]).SerializeToString()
        return own.add(folder({"model.onnx": model, "model.yaml": "labels: [cat, dog]"}), "pets")

    own.client.start("pets", version("Identity", ["x"], ["y"]))
    client.infer("pets", tensors(x=np.array([[1, 2], [4, 3]], np.float32)))
    with refused("replay_refused", "agreement"):
        own.client.switch("pets", version("Neg", ["x"], ["y"]), min_agreement=1)
    assert (
        own.client.switch("pets", version("Exp", ["x"], ["y"]), min_agreement=1)["rollout"]["status"]
        == "succeeded"
    )


def test_a_request_that_names_a_version_never_meets_a_canary(own, client, folder):
    first, second = (own.add(folder({"handler.py": MIRROR, each: ""}), "pinned") for each in "ab")
    own.client.start("pinned", first)
    own.client.switch("pinned", second, canary=99)
    assert {client.infer("pinned", texts(b"a"), "1").get_response()["model_version"] for _ in range(9)} == {
        "1"
    }
    assert "2" in {client.infer("pinned", texts(b"a")).get_response()["model_version"] for _ in range(9)}


def test_requests_that_differ_only_at_their_start_or_in_shape_each_keep_a_place_in_the_sample(
    own, client, folder
):
    own.client.start("sampled", own.add(folder({"handler.py": MIRROR}), "sampled"))
    for number in range(3):
        client.infer("sampled", texts(b"u%d" % number + 20_000 * b"x"))
        client.infer("sampled", tensors(x=np.ones((2**number, 2 ** (2 - number)))))
    switched = own.client.switch("sampled", own.add(folder({"handler.py": MIRROR, "new": ""}), "sampled"))
    assert switched["rollout"]["replay"]["requests"] == 6


@pytest.mark.slow
def test_a_scripted_classifier_gives_tensors_and_an_embedder_vectors(own, client, folder, tmp_path):
    import torch

    from tests.backends.runtimes.test_engines import encoder

    layer, bundle = torch.nn.Linear(3, 2), folder({"model.yaml": "labels: [cat, dog]"})
    torch.jit.script(layer).save(bundle / "model.pt")
    own.client.start("scripted", own.add(bundle, "scripted"))
    result = client.infer("scripted", tensors(input=np.ones((1, 3), np.float32)))
    np.testing.assert_allclose(result.as_numpy("output"), layer(torch.ones(1, 3)).detach(), atol=1e-6)
    hidden = encoder(tmp_path / "embed")
    own.client.start("embed", own.add(tmp_path / "embed", "embed"))
    assert client.get_model_metadata("embed")["outputs"] == [
        {"name": "output", "datatype": "FP32", "shape": [-1, 32]}
    ]
    for wrong in (tensors(input=np.ones(2)), tensors(TEXT=np.array([b"a"], object))):
        with pytest.raises(InferenceServerException, match=r'400.*one BYTES tensor, called "input"'):
            client.infer("embed", wrong)
    vectors = client.infer("embed", texts(b"Hello", b"Bye")).as_numpy("output")
    np.testing.assert_allclose(vectors, [hidden(each).mean(0) for each in ("Hello", "Bye")], atol=1e-5)


@pytest.mark.slow
def test_each_row_of_a_causal_models_tensors_has_its_own_settings(own, client, tmp_path):
    import torch

    from tests.backends import language_models

    model, _ = language_models.causal(tmp_path)
    own.client.start("writer", own.add(tmp_path, "writer"))
    prompts, counts = [[50, 60, 70, 80], [90, 100], [90, 100]], [3, 6, 20]

    def column(values, kind):
        return np.array(values, kind)[:, None]

    inputs = {
        "input_ids": np.array([each + [0] * (4 - len(each)) for each in prompts], np.int32),
        "input_lengths": column([*map(len, prompts)], np.int32),
        "request_output_len": column(counts, np.int32),
        "runtime_top_k": column([1, 0, 0], np.uint32),
        "runtime_top_p": column([1, 1, 1], np.float32),
        "temperature": column([1, 0, 50], np.float32),
    }
    result = client.infer("writer", tensors(**inputs))
    greedy = [
        model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0].tolist()
        for ids, count in zip(prompts, counts, strict=True)
    ]
    ids, lengths = result.as_numpy("output_ids"), result.as_numpy("sequence_length")
    assert (ids.dtype, ids.shape, lengths[:2].tolist()) == (np.int32, (3, 1, lengths.max()), [[7], [8]])
    rows = [row[0, :length].tolist() for row, [length] in zip(ids, lengths, strict=True)]
    assert (rows[:2], rows[2][:2]) == (greedy[:2], prompts[2])
    assert rows[2] != greedy[2]
    assert [each["name"] for each in client.get_model_metadata("writer")["outputs"]] == [
        "output_ids",
        "sequence_length",
    ]
    for words, change in {
        "from 1 to 4": {"input_lengths": column([5, 1, 1], np.int32)},
        "finite numbers": {"temperature": column([1, np.nan, 1], np.float32)},
        r"shape \[3, 1\]": {"temperature": column([1], np.float32)},
        'unknown input "beam_width"': {"beam_width": column([1, 1, 1], np.int32)},
        r"input_ids\[0\].*vocabulary": {"input_ids": inputs["input_ids"] + 1000},
    }.items():
        with pytest.raises(InferenceServerException, match=words):
            client.infer("writer", tensors(**inputs | change))
