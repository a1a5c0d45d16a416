"""Choosing and setting up a GPU, against a fake driver and a fake of torch's device API."""

import importlib.util
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from backends.devices.cuda import Cuda
from backends.devices.drivers import Card
from backends.devices.rocm import Rocm
from backends.errors import BundleError
from backends.execution.examples import run_examples
from tests import bundles
from tests.backends.runtimes.test_onnx_embeddings import graph as embedding_graph
from tests.backends.tiny_models import word_tokenizer
from tests.fakes import gpu

GIB = 1 << 30
HANDLER = """
    import torch

    class Model:
        def __init__(self, context):
            self.device = context.device

        def predict(self, items, contexts):
            return [self.device for item in items]
"""


@pytest.fixture(scope="module")
def fakes(tmp_path_factory):
    gpu.install(folder := tmp_path_factory.mktemp("gpu"))
    return folder


@pytest.fixture
def torch(fakes, monkeypatch):
    """A machine with NVIDIA cards, and a torch built for them."""
    spec = importlib.util.spec_from_file_location("torch", fakes / "torch.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "torch", module)
    for kind, nodes in ((Cuda, ["/"]), (Rocm, [])):
        monkeypatch.setattr(kind, "nodes", nodes)
        monkeypatch.setattr(kind, "driver_libraries", [str(fakes / "libcuda.so.1")])
    for name in Rocm.variables:
        monkeypatch.setenv(name, "")  # So that what a worker sets is undone.
        monkeypatch.delenv(name)
    return module


@pytest.fixture
def amd(torch, monkeypatch):
    monkeypatch.setattr(Cuda, "nodes", [])
    monkeypatch.setattr(Rocm, "nodes", ["/"])
    torch.version.cuda, torch.version.hip = None, "7.0"
    return torch


@pytest.fixture
def place(load, folder):
    def place(device="auto", files=None, options=None, **more):
        return load(
            folder(files or {"handler.py": HANDLER}), worker={"device": device, **more}, **options or {}
        )

    return place


@pytest.mark.parametrize(
    ("visible", "device", "worker", "sees", "label", "card"),
    [
        (None, "auto", 0, "0", "cuda:0", 0),
        (None, "cuda", 5, "1", "cuda:1", 1),
        (None, "cuda:2", 1, "2", "cuda:2", 2),
        ("3,1", "auto", 2, "3", "cuda:0", 3),
        ("3, 1", "cuda:1", 0, "1", "cuda:1", 1),
        ("GPU-2,GPU-0", "cuda", 1, "GPU-0", "cuda:1", 0),
        ("2,-1,0", "cuda", 1, "2", "cuda:0", 2),
    ],
)
def test_a_worker_sees_one_of_the_visible_cards(torch, place, visible, device, worker, sees, label, card):
    os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    model = place(device, worker=worker)
    assert (torch.state.visible, model(0), model.placed.device) == ([sees], "cuda:0", label)
    assert model.placed.reason.startswith(f"Card {card} (16 GiB), ")


def test_amd_cards_are_counted_within_what_the_operator_leaves(amd, place, monkeypatch):
    os.environ["HIP_VISIBLE_DEVICES"] = "1,0"
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5")
    model = place(worker=1)
    assert (model(0), model.placed.device) == ("cuda:0", "rocm:1")
    assert [os.environ[f"{kind}_VISIBLE_DEVICES"] for kind in ("HIP", "CUDA", "ROCR")] == ["0", "0", "4,5"]


def test_device_map_leaves_every_card_visible_and_caps_each(torch, place):
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
    model = place(options={"device_map": "auto"}, memory_limit=4 * GIB)
    assert (torch.state.visible, model.placed.device) == (["3", "1"], "cuda:0,1")
    assert torch.state.fractions == {0: 0.25, 1: 0.25}


OBSTACLES = {
    "no driver": (lambda torch: setattr(Cuda, "nodes", []), "no NVIDIA GPU was found", "modelbay[cuda]"),
    "all hidden": (
        lambda torch: os.environ.update(CUDA_VISIBLE_DEVICES=""),
        "CUDA_VISIBLE_DEVICES=''",
        "no device",
    ),
    "no library": (lambda torch: setattr(Cuda, "driver_libraries", ["absent.so"]), "absent.so", "be loaded"),
    "cpu build": (lambda torch: setattr(torch.version, "cuda", None), "not built for NVIDIA", "CUDA build"),
    "architecture": (
        lambda torch: setattr(torch.state, "fault", "CUDA error: no kernel image is available\nmore"),
        "built for sm_80 gfx90a, cannot use this GPU (CUDA error: no kernel image is available)",
        "install a CUDA build",
    ),
}


@pytest.mark.parametrize(("obstruct", "cause", "advice"), OBSTACLES.values(), ids=OBSTACLES)
def test_auto_says_why_it_took_the_cpu_and_a_name_never_falls_back(torch, place, obstruct, cause, advice):
    obstruct(torch)
    model = place()
    assert (model(0), model.placed.device) == ("cpu", "cpu")
    assert cause in model.placed.reason
    with pytest.raises(BundleError) as refusal:
        place("cuda")
    assert cause in str(refusal.value)
    assert advice in str(refusal.value)


def test_rocm_refuses_a_cuda_build_and_an_architecture_that_the_build_lacks(amd, place):
    amd.cuda.get_arch_list = lambda: ["gfx942", "gfx1100"]
    with pytest.raises(BundleError, match=r"gfx942 gfx1100.*no code for gfx90a.*install a ROCm build"):
        place("rocm")
    assert amd.state.visible is None  # No kernel was tried.
    amd.version.cuda, amd.version.hip = "13.0", None
    with pytest.raises(BundleError, match="not built for AMD GPUs; install a ROCm build"):
        place("rocm")


def test_an_index_past_the_last_card_is_refused(torch, place):
    with pytest.raises(BundleError, match="there is no GPU 4; the driver shows 4"):
        place("cuda:4")


def test_neither_a_limit_above_the_card_nor_a_full_card_sends_auto_to_the_cpu(torch, place):
    with pytest.raises(BundleError, match=r"memory_limit is 17 GiB, but the Card 0 \(16 GiB\) has less"):
        place(memory_limit=17 * GIB)
    torch.state.allocated = torch.TOTAL
    with pytest.raises(torch.OutOfMemoryError):
        place()


def test_a_model_without_torch_gets_a_gpu_only_by_name(torch, place):
    files = {"handler.py": HANDLER.replace("import torch", "import json  # not torch")}
    model = place(files=files, memory_limit=GIB)
    assert (model(0), model.placed.resident_limit) == ("cpu", GIB)
    assert "neither torch nor onnxruntime" in model.placed.reason
    assert place("cuda", files)(0) == "cuda:0"
    assert torch.state.visible is None
    with pytest.raises(BundleError, match="memory_limit works only"):
        place("cuda", files, memory_limit=GIB)


@pytest.mark.parametrize("line", ["import os, torch.nn as nn", "from timm import layers", "\timport torch"])
def test_only_what_the_handler_imports_counts(torch, place, line):
    files = {"net/layers.py": f"#\r\n{line}\r\n".encode(), "tools/export.py": "import onnxruntime"}
    handler = HANDLER.replace("import torch", "import net")
    assert place(files=files | {"handler.py": handler}).placed.device == "cuda:0"


def test_a_card_that_was_passed_over_does_not_hide_the_others(amd, place, monkeypatch):
    monkeypatch.setattr(Cuda, "nodes", ["/"])
    monkeypatch.setattr(Cuda, "cards", lambda self: [Card("Old", GIB)])
    assert place(worker=2).placed.device == "rocm:2"


@pytest.mark.parametrize(("strict", "passes"), [(False, True), (True, False)])
def test_examples_allow_for_tf32(torch, place, strict, passes):
    pipeline = place(
        files={"handler.py": HANDLER.replace("[self.device for", "[item for")}, strict_math=strict
    ).pipeline
    with nullcontext() if passes else pytest.raises(BundleError):
        run_examples(pipeline, [{"input": 1.002, "output": 1.0}], None)


@pytest.mark.parametrize(
    ("machine", "asked", "strict"),
    [("torch", None, False), ("torch", True, True), ("amd", None, True), ("amd", False, False)],
)
def test_strict_math_is_the_default_on_rocm(request, place, machine, asked, strict):
    backends = request.getfixturevalue(machine).backends
    backends.cuda.matmul.allow_tf32 = True
    place(strict_math=asked)
    fast = [backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.mha.get_fastpath_enabled()]
    assert fast == [not strict] * 3


def test_the_inference_time_includes_work_that_was_only_queued(torch, place):
    model = place()
    torch.cuda.synchronize = lambda index: time.sleep(0.05)
    assert model.outcomes([0])[0].inference >= 0.05


@pytest.fixture
def onnx():
    return {"model.onnx": bundles.onnx_model().SerializeToString()}


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    ("listed", "cause"),
    [([], "has no CUDAExecutionProvider"), (["CUDAExecutionProvider"], "CUDAExecutionProvider did not load")],
)
def test_an_onnx_provider_that_is_absent_or_does_not_load_is_noticed(
    torch, place, onnx, monkeypatch, listed, cause
):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this build of ONNX Runtime may well load it")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [*listed, "CPUExecutionProvider"])
    model = place(files=onnx)
    assert (model([[1, 2]]), model.placed.device) == ({"y": [[2, 4]]}, "cpu")
    assert cause in model.placed.reason
    with pytest.raises(BundleError, match=f"{cause}.*onnxruntime-gpu") as refusal:
        place("cuda", onnx)
    assert "--force-reinstall" not in str(refusal.value)  # It would replace the libraries that torch pins.


@pytest.mark.parametrize(
    ("machine", "provider", "options"),
    [
        ("torch", "CUDAExecutionProvider", {"use_tf32": "0", "gpu_mem_limit": str(GIB)}),
        ("amd", "MIGraphXExecutionProvider", {"migraphx_mem_limit": str(GIB)}),
        ("amd", "ROCMExecutionProvider", {"gpu_mem_limit": str(GIB)}),
    ],
)
def test_an_onnx_session_gets_the_provider_and_the_limit(
    request, place, onnx, monkeypatch, machine, provider, options
):
    request.getfixturevalue(machine)
    asked = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, settings, providers, **more):
            super().__init__(model, settings, ["CPUExecutionProvider"], **more)
            asked.append(providers[0])

        def get_providers(self):
            return [asked[-1][0]]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [provider])
    model = place(files=onnx, memory_limit=GIB, strict_math=True)
    assert (model([[1, 2]]), model.placed.resident_limit) == ({"y": [[2, 4]]}, None)
    assert asked[-1][0] == provider
    assert options.items() <= asked[-1][1].items()


@pytest.fixture
def migraphx(amd, monkeypatch):
    """A session that claims that provider. Gives each run's shape, and each session's cache."""
    shapes, caches = [], []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, settings, providers, **more):
            super().__init__(model, settings, ["CPUExecutionProvider"], **more)
            caches.append(os.environ["ORT_MIGRAPHX_MODEL_CACHE_PATH"])

        def get_providers(self):
            return ["MIGraphXExecutionProvider"]

        def run(self, names, feed, *more):
            shapes.append(np.shape(next(iter(feed.values()))))
            return super().run(names, feed, *more)

    monkeypatch.setenv("ORT_MIGRAPHX_MODEL_CACHE_PATH", "/shared/by/all/versions")
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["MIGraphXExecutionProvider"])
    return shapes, caches


def test_migraphx_gets_a_cache_of_the_workers_own_and_few_batch_sizes(migraphx, place, onnx):
    shapes, caches = migraphx
    model = place(files=onnx, options={"batchable": True})
    assert Path(caches[-1]) in model.pipeline.context.scratch.iterdir()
    shapes.clear()
    for count in range(1, 9):
        assert model.batch([[[n, 1]] for n in range(count)]) == [{"y": [[2 * n, 2]]} for n in range(count)]
    assert {rows for rows, _ in shapes} == {1, 2, 4, 8}


def test_migraphx_gets_an_embedders_texts_in_few_shapes(migraphx, place):
    shapes, _ = migraphx
    files = {
        "model.onnx": embedding_graph(),
        "tokenizer.json": word_tokenizer().backend_tokenizer.to_str(),
        "sentence_bert_config.json": '{"max_seq_length": 50}',
    }
    model, texts = place(files=files), ["b " + "a " * words for words in range(0, 60, 3)]
    expected = place("cpu", files).batch(texts)
    shapes.clear()
    for count in range(1, len(texts) + 1):
        np.testing.assert_allclose(model.batch(texts[:count]), expected[:count], atol=1e-5)
    assert {rows for rows, _ in shapes} <= {1, 2, 4, 8, 16, 32}
    assert {length for _, length in shapes} == {16, 32, 50}
