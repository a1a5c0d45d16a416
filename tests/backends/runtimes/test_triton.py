"""Triton's Python models, in process. tests/test_triton_models.py compares the answers with Triton's."""

import json
import sys
import threading

import numpy as np
import pytest

from backends.errors import BundleError
from backends.execution import factory
from backends.messages import Call, Item
from backends.plugins.base import Bundle
from backends.plugins.catalog import Catalog
from backends.runtimes.triton.importable import triton_python_backend_utils as pb
from tests import triton_models
from tests.servers import wait_until
from tests.triton_models import DECOUPLED, X_TO_Y, model, tensor

CATALOG = Catalog()
ONNX = b"\x08\x07\x3a\x00"  # A version, and an empty graph.
EMPTY = "class TritonPythonModel:\n    def execute(self, requests): pass"
BATCHED = "max_batch_size: 4 dynamic_batching {}\n"

# Answers with the number of its `execute` call, and fails on a negative input.
NUMBERED = """
class TritonPythonModel:
    calls = 0
    buffer = np.zeros((1, 1), np.int32)

    def execute(self, requests):
        self.calls += 1
        for request in requests:
            x = given(request, "x")
            assert x.min() > 0, "negative"
            x[...] = -1
        self.buffer[...] = self.calls
        return [answer(y=self.buffer) for _ in requests]
"""


@pytest.fixture
def start(load, folder, monkeypatch):
    monkeypatch.setenv("TRITON_MODEL_DIR", "")
    yield lambda files, **options: load(folder(files), **options)
    for name in [*sys.modules]:
        if name.startswith(("1.", "3.", "about_", "sibling")) or name in ("1", "3"):
            del sys.modules[name]


@pytest.fixture
def identify(folder):
    def identified(files, **options):
        path = folder(files)
        impl, _ = CATALOG.identify(path, [*files], options.pop("impl", ""), options)
        return impl, Bundle(path=path, files=sorted(files), options={})

    return identified


def warnings_of(loaded):
    return factory.describe(loaded.pipeline).facts.get("warnings", [])


@pytest.mark.parametrize(
    ("files", "impl"),
    [
        ({"model.py": EMPTY}, "triton"),
        ({"model.py": EMPTY.encode("utf-8-sig")}, "triton"),
        ({"model.py": EMPTY, "config.pbtxt": X_TO_Y}, "triton"),
        ({"1/model.py": EMPTY, "1/model.onnx": ONNX, "config.pbtxt": X_TO_Y}, "triton"),
        ({"1/model.py": "from base import *", "config.pbtxt": 'backend: "python"'}, "triton"),
        ({"2/own.py": EMPTY, "config.pbtxt": 'backend: "python" default_model_filename: "own.py"'}, "triton"),
        ({"model.py": EMPTY, "handler.py": "import os"}, "triton"),
        ({"model.py": EMPTY, "handler.py": "class Model: pass"}, "python"),
        ({"model.py": EMPTY, "model.onnx": ONNX, "handler.py": "def preprocess(a, b): pass"}, "onnx"),
        ({"model.py": "class Net: pass", "model.onnx": ONNX}, "onnx"),
    ],
)
def test_recognition(identify, files, impl):
    assert identify(files)[0] == impl


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1/other.py": EMPTY, "config.pbtxt": 'backend: "python"'}, 'there is no "1/model.py"'),
        ({"1/model.py": EMPTY, "config.pbtxt": "input {"}, "config.pbtxt, line 1"),
        ({"model.py": EMPTY.encode("utf-16")}, "save it as UTF-8"),
        (model("sequence_batching {}", EMPTY), "sequence_batching is not served"),
    ],
)
def test_what_could_never_load_is_refused_at_import(identify, files, message):
    with pytest.raises(BundleError, match=message):
        identify(files)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (BATCHED + "instance_group { count: 2 }", {"max_batch_size": 4, "workers": 2}),
        ("max_batch_size: 1", {}),
        (BATCHED + DECOUPLED, {}),
    ],
)
def test_the_config_gives_the_name_the_version_and_settings(identify, config, settings):
    _, bundle = identify(model(f'name: "adder" {config}', EMPTY, version=7))
    defaults = CATALOG.runtime("triton").import_defaults(bundle)
    assert (defaults.name, defaults.version, defaults.version_alias) == ("adder", "7", "7")
    assert defaults.settings == settings


def test_libraries_are_those_that_the_served_model_imports(identify):
    def libraries(source):
        files = model("", f"{source}\n{EMPTY}", 2, network="import transformers")
        _, bundle = identify(files | {"1/model.py": "import onnxruntime", "client.py": "import onnxruntime"})
        return CATALOG.runtime("triton").libraries(bundle)

    assert libraries("") == set()
    assert libraries("import network") == libraries("from .network import Net") == {"torch"}
    assert libraries("from . import network") == {"torch"}


def test_a_lone_file_gets_tritons_folders_and_imports(start):
    source = """
    from .sibling import PLACE

    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_output({"name": "y", "data_type": "TYPE_STRING", "dims": [1]})
            return config

        def initialize(self, args):
            self.files = sorted(os.listdir(os.path.join(args["model_repository"], args["model_version"])))

        def execute(self, requests):
            return [answer(y=np.array([PLACE, *self.files], dtype=object))]
    """
    loaded = start({"model.py": model(None, source)["1/model.py"], "sibling.py": "PLACE = 'here'"})
    assert loaded({}) == {"y": ["here", "model.py", "sibling.py"]}


def test_files_may_be_saved_on_windows(start):
    files = {
        name: text.replace("\n", "\r\n").encode("utf-8-sig") for name, text in triton_models.SUMS.items()
    }
    assert start(files)([[1, 2]])["sum"] == [[3]]


@pytest.mark.slow
def test_a_spawned_process_can_import_the_model_and_the_utilities(start):
    source = """
    import concurrent.futures, multiprocessing

    def version():
        return int(os.path.basename(pb.get_model_dir()))

    class TritonPythonModel:
        def execute(self, requests):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return [answer(y=np.array([pool.submit(version).result()]))]
    """
    assert start(model(X_TO_Y, source, version=3))([1]) == {"y": [3]}


@pytest.mark.parametrize(
    ("config", "body", "message"),
    [
        (None, "pass", "declares no inputs or outputs"),
        (X_TO_Y, "def auto_complete_config(config): pass", "must return the config"),
        (X_TO_Y, "execute = None", "needs a method `execute"),
        (BATCHED, "def auto_complete_config(config): config.set_max_batch_size(2)", "is 4 in config.pbtxt"),
        (
            X_TO_Y,
            "def auto_complete_config(c): c.add_input(dict(name='x', data_type='TYPE_FP32', dims=[-1]))",
            'the data_type of the input "x" is TYPE_INT32',
        ),
        (X_TO_Y, "def auto_complete_config(c): c.add_output(dict(name='z'))", "name, data_type, dims"),
    ],
)
def test_a_load_names_the_models_mistake(start, config, body, message):
    with pytest.raises((BundleError, ValueError), match=message):
        start(model(config, f"{EMPTY}\n    {body}"))


def test_a_load_waits_until_the_model_is_ready(start):
    source = """
    class TritonPythonModel:
        asked = 0

        def is_ready(self):
            self.asked += 1
            return self.asked > 2

        def execute(self, requests):
            return [answer(y=np.array([self.asked]))]
    """
    assert start(model(X_TO_Y, source))([1]) == {"y": [3]}


def test_json_is_cast_to_the_configs_types_and_back(start):
    loaded = start(triton_models.ECHO)
    given = {"BYTES": [["é", {"b64": "/wA="}]], "UINT64": [[2**64 - 1]], "BOOL": [[True]], "FP16": [[0.5]]}
    assert loaded(given) == {f"{name}_out": value for name, value in given.items()}
    assert "takes int8, from -128 to 127" in loaded.refusal({"INT8": [[200]]})


@pytest.mark.parametrize(
    ("config", "calls"),
    [
        (BATCHED + X_TO_Y, [1, 3, 1, 2, 2]),
        (BATCHED + tensor("input", "x", "INT32", more="allow_ragged_batch: true"), [1, 1, 2, 2, 3]),
        ("max_batch_size: 4\n" + X_TO_Y, [1, 2, 3, 4, 5]),
    ],
)
def test_requests_share_an_execute_only_as_the_config_allows(start, config, calls):
    outputs = "" if '"y"' in config else tensor("output", "y", "INT32")
    items = [[[1], [1]], [[1, 1]], [[1], [1]], [[1], [1]], [[1]]]
    answers = start(model(config + outputs, NUMBERED)).batch(items)
    assert [answer["y"][0][0] for answer in answers] == calls


def test_only_the_request_at_fault_fails_and_other_batches_run_once(start):
    outcomes = start(model(BATCHED + X_TO_Y, NUMBERED)).outcomes([[[1, 1]], [[1]], [[-1]]])
    assert [outcome.output for outcome in outcomes] == [b'{"y":[[1]]}', b'{"y":[[3]]}', b""]
    assert outcomes[2].error == "AssertionError: negative"


def test_a_raised_exception_of_tritons_keeps_its_message(start):
    [outcome] = start(triton_models.MOODS).outcomes(["raises_own"])
    assert (outcome.error, outcome.head.status) == ("the model says no", 500)


def test_an_async_model_that_exits_fails_one_request(start):
    source = """
    class TritonPythonModel:
        async def execute(self, requests):
            if not given(requests[0], "x")[0]:
                raise SystemExit(3)
            return [answer(y=np.ones(1, int))]
    """
    failed, answered = start(model(X_TO_Y, source)).outcomes([[0], [1]])
    assert ("sys.exit(3)" in failed.error, answered.output) == (True, b'{"y":[1]}')


CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        {head}
            pb.InferenceRequest(model_name=b"other", inputs=[], requested_output_names=[]).exec()
        return [answer()]
"""


def test_a_certain_call_to_another_model_is_refused_at_import(identify):
    with pytest.raises(BundleError, match=r'"1/model.py", line \d+: InferenceRequest.exec: .*\(BLS\)'):
        identify(model(X_TO_Y, CALLER.format(head="for request in requests:")))


def test_a_possible_call_to_another_model_warns_and_fails_when_it_is_made(start):
    loaded = start(model(X_TO_Y, CALLER.format(head='if given(requests[0], "x")[0]:')))
    [warning] = warnings_of(loaded)
    assert "(BLS) are not served" in warning
    assert loaded([0]) == {}
    assert 'exec for "other": calls to other models' in loaded.outcomes([[1]])[0].error


def test_metrics_count_and_what_is_left_out_is_named(start):
    source = """
    class TritonPythonModel:
        def initialize(self, args):
            self.family = pb.MetricFamily(name="seen", description="", kind=pb.MetricFamily.COUNTER)

        def execute(self, requests):
            self.family.Metric(labels={"a": "b"}).increment(given(requests[0], "x")[0])
            return [answer(y=np.array([self.family.Metric(labels={"a": "b"}).value()]))]
    """
    loaded = start(model(X_TO_Y + 'parameters { key: "EXECUTION_ENV_PATH" value {} }', source))
    assert loaded.batch([[2], [3]]) == [{"y": [2]}, {"y": [5]}]
    assert "cannot go down" in loaded.outcomes([[-1]])[0].error
    ignored, metrics = warnings_of(loaded)
    assert ("EXECUTION_ENV_PATH" in ignored, "not exported" in metrics) == (True, True)


def test_dlpack_shares_memory_with_torch_in_both_directions():
    import torch

    array = np.arange(4, dtype=np.int32)
    torch.from_dlpack(pb.Tensor("x", array).to_dlpack())[0] = 7
    assert array[0] == 7
    assert torch.from_dlpack(pb.Tensor("x", array[::-1])).tolist() == [3, 2, 1, 7]
    for dtype in (torch.bool, torch.float16, torch.int64, torch.bfloat16):
        original = torch.tensor([[1, 0], [1, 1]], dtype=dtype).T
        for source in (original, torch.utils.dlpack.to_dlpack(original)):
            wrapped = pb.Tensor.from_dlpack("y", source)
            assert (wrapped.shape(), wrapped.is_cpu()) == ([2, 2], True)
            torch.testing.assert_close(torch.from_dlpack(wrapped.to_dlpack()), original)
    with pytest.raises(pb.TritonModelException, match="BF16"):
        wrapped.as_numpy()


def test_the_conversions_of_types_and_strings():
    assert pb.triton_string_to_numpy("TYPE_STRING") is np.object_
    assert [pb.numpy_to_triton_type(kind) for kind in (np.bool_, np.float32, np.bytes_)] == [1, 11, 13]
    assert pb.triton_to_numpy_type(pb.Tensor("x", np.zeros(1, np.int64)).triton_dtype()) is np.int64
    packed = pb.serialize_byte_tensor(np.array(["é", b"\0"], object))
    assert packed == b"\2\0\0\0\xc3\xa9\1\0\0\0\0"
    assert pb.deserialize_bytes_tensor(packed).tolist() == ["é".encode(), b"\0"]


class Streams:
    """Steps a decoupled model as a worker does, and keeps what it sends."""

    def __init__(self, loaded):
        self.pieces, self.ends = [], {}
        self._stepper = loaded.stepper
        loaded.pipeline.send_pieces_to(self.pieces.append)

    def step(self, *inputs, cancelled=(), streamed=True):
        items = {id: Item(json.dumps(x).encode(), True) for id, x in inputs}
        calls = [Call(id, "test", item, b"{}", streamed) for id, item in items.items()]
        self.ends |= {outcome.id: outcome for outcome in self._stepper.step(calls, cancelled)}

    def until(self, condition):
        wait_until(lambda: self.step() or condition())


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_decoupled_requests_overlap_and_hear_of_a_cancellation(start, keyword):
    source = f"""
    class TritonPythonModel:
        first = None

        {keyword} execute(self, requests):
            [request] = requests
            self.first = self.first or request
            sender = request.get_response_sender()
            sender.send(answer(y=np.array([self.first.is_cancelled()])))
            if request is not self.first:
                sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    streams = Streams(start(model(X_TO_Y + DECOUPLED, source)))
    streams.step((1, [1]), (2, [1]))
    streams.until(lambda: 2 in streams.ends)
    assert [(piece.id, piece.output) for piece in streams.pieces] == [
        (1, b'{"y":[false]}'),
        (2, b'{"y":[false]}'),
    ]
    streams.step(cancelled=[1])
    streams.step((3, [1]), streamed=False)
    streams.until(lambda: 3 in streams.ends)
    assert {id: end.output for id, end in streams.ends.items()} == {
        2: b'[{"y":[false]}]',
        3: b'[{"y":[true]}]',
    }
    assert len(streams.pieces) == 2


def test_a_failed_batch_runs_again_only_the_requests_that_have_had_no_response(start):
    source = """
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                [[x]] = given(request, "x")
                if x < 0:
                    raise MemoryError
                request.get_response_sender().send(answer(y=np.array([[x]])), flags=int(x > 1))
    """
    streams = Streams(start(model(BATCHED + X_TO_Y + DECOUPLED, source)))
    streams.step((1, [[1]]), (2, [[-1]]), (3, [[3]]))
    streams.until(lambda: len(streams.ends) == 3)
    assert [piece.id for piece in streams.pieces] == [1, 3]
    assert [streams.ends[id].error for id in (1, 2, 3)] == ["MemoryError", "MemoryError", None]


def test_a_long_stream_is_not_kept_but_a_whole_answer_is(start):
    source = """
    class TritonPythonModel:
        def execute(self, requests):
            for flags in (0, 0, 1):
                requests[0].get_response_sender().send(answer(y=np.zeros(200_000, np.int32)), flags)
    """
    streams = Streams(start(model(X_TO_Y + DECOUPLED, source)))
    streams.step((1, [1]))
    streams.step((2, [1]), streamed=False)
    streams.until(lambda: len(streams.ends) == 2)
    assert (len(streams.pieces), streams.ends[1].output) == (3, b"null")
    assert json.loads(streams.ends[2].output) == [{"y": [0] * 200_000}] * 3


def test_a_model_may_declare_itself_decoupled_and_keeps_one_thread(start):
    source = """
    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.set_model_transaction_policy({"decoupled": True})
            return config

        def initialize(self, args):
            self.thread = threading.get_ident()

        def execute(self, requests):
            if given(requests[0], "x")[0]:
                return [answer()]
            threads = np.array([self.thread, threading.get_ident()])
            requests[0].get_response_sender().send(answer(y=threads), 1)
    """
    loaded = start(model(X_TO_Y, source))
    [response] = loaded([0])
    assert response["y"][0] == response["y"][1] != threading.get_ident()
    assert "must return None" in loaded.outcomes([[1]])[0].error


@pytest.mark.parametrize("code", ["np.float_", "from numpy import asscalar"])
def test_a_model_for_an_older_library_is_told_to_bring_its_own(start, code):
    bound = f"numpy<{np.__version__.partition('.')[0]}"
    with pytest.raises(BundleError, match=f"requirements.txt.*`{bound}`.*--environment bundle"):
        start({"config.pbtxt": X_TO_Y, "1/model.py": f"import numpy as np\n{code}\n{EMPTY}"})


def test_a_models_own_mistake_is_not_blamed_on_a_library(start):
    with pytest.raises(TypeError):
        start({"config.pbtxt": X_TO_Y, "1/model.py": f"len(1)\n{EMPTY}"})
