"""The Hugging Face tasks in real workers, under 32 clients. Other files check them against transformers."""

import base64
import importlib.util
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from backends.errors import BundleError
from backends.execution.comparing import difference
from backends.plugins.catalog import Catalog
from modelbay import Client
from serving.evaluation.sets import unknown_labels
from tests import bundles
from tests.backends import task_models
from tests.backends.conftest import Loaded
from tests.backends.task_models import letters, noise, png
from tests.fakes import gpu
from tests.packages import python, with_torchvision
from tests.servers import Server, environment

pytestmark = pytest.mark.slow

BY_TIMM = """
import gc
gc.disable()  # It would take a quarter of the imports' time.
import json, sys, PIL.Image, timm, torch
from pathlib import Path
torch.manual_seed(0)
torch.set_num_threads(1)
model = timm.create_model("test_resnet", num_classes=1000).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
pixels = torch.stack([transform(PIL.Image.open(file)) for file in sys.argv[1:]])
model.fc.weight.data *= 100  # Or all scores would be alike.
timm.models._hub.save_for_hf(model, "classifier", safe_serialization=True)
name = timm.data.ImageNetInfo().index_to_description
best = [row.topk(5) for row in model(pixels).softmax(1)]
ranked = [[{"label": name(int(n)), "score": p.item()} for p, n in zip(*row)] for row in best]
model.reset_classifier(0)
timm.models._hub.save_for_hf(model, "embedder", safe_serialization=True)
from tests.backends.conftest import Loaded  # A worker of its own would import all this again.
embedder = Loaded(Path("embedder").absolute(), Path.cwd(), None, (), {}, {})
served = embedder.batch([Path(file).read_bytes() for file in sys.argv[1:]])
print(json.dumps([ranked, model(pixels).tolist(), served]))
"""
TIMM_FILES = {
    "config.json": json.dumps({"architecture": "x", "label_names": ["cat", "dog"], "pretrained_cfg": {}}),
    "model.safetensors": "",
}


def encoded(content):
    return {"b64": base64.b64encode(content).decode()}


CASES = {
    "question-answering": (
        lambda path: task_models.bert(path, "BertForQuestionAnswering"),
        lambda n: ({"question": "a", "context": letters(1 + n * n, n)}, {"top_k": 1 + n % 2}),
    ),
    "fill-mask": (
        lambda path: task_models.bert(path, "BertForMaskedLM"),
        lambda n: (f"[MASK] {letters(n, n)}", {"top_k": 1 + n % 2}),
    ),
    "text-classification": (
        task_models.nli,
        lambda n: (letters(1 + n, n), {"candidate_labels": ["a", "b c", "d"][: n % 4]} if n % 4 else {}),
    ),
    "text2text-generation": (
        lambda path: task_models.text_to_text(path, generation={"max_new_tokens": 4}),
        lambda n: (letters(1 + n, n), {"num_beams": 1 + n % 2}),
    ),
    "image-to-text": (task_models.captioner, lambda n: (encoded(png(n)), {"max_tokens": 3 + n % 2})),
    "audio-classification": (task_models.sound_classifier, lambda n: (encoded(noise(0.1 + n / 99)[0]), {})),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its GPU is a pretend one, which fails on a tensor that was left on the CPU."""
    variables = gpu.install(tmp_path_factory.mktemp("gpu"), real_torch=True)
    running = Server(tmp_path_factory.mktemp("server"), **variables)
    yield running
    running.kill()


def at_once(server, name, requests):
    def ask(request):
        with Client(server.url) as client:
            return client.predict(name, request[0], parameters=request[1])["output"]

    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(ask, requests))


@pytest.mark.parametrize("task", CASES)
def test_32_clients_on_a_gpu_get_what_each_gets_alone_on_the_cpu(server, tmp_path, name, task):
    make, request = CASES[task]
    path, requests = make(tmp_path / name), [*map(request, range(32))]
    backend = server.client.start(name, server.add(path), device="cuda", threads=1)
    assert (backend["task"], backend["device"]) == (task, "cuda:0")
    alone = Loaded(path, tmp_path, None, (), {}, {})
    expected = [alone(item, **parameters) for item, parameters in requests]
    assert len({*map(json.dumps, expected)}) > 2
    assert difference(at_once(server, name, requests), expected, 1e-3) is None
    for example in server.http.get(f"/api/v1/backends/{name}/examples").json()["examples"]:
        assert server.output(name, example["input"], **example["parameters"])


def test_timm_folders_answer_as_timm_does(launch, tmp_path):
    packages = with_torchvision(tmp_path / "packages", "timm")
    files = [tmp_path / f"{seed}.png" for seed in range(32)]
    for seed, file in enumerate(files):
        file.write_bytes(png(seed))
    # The script leaves timm's bytecode for the worker.
    own = environment(
        PYTHONPATH=f"{packages}{os.pathsep}{Path(__file__).parents[1]}", PYTHONDONTWRITEBYTECODE=""
    )
    ranked, vectors, served = json.loads(
        python("-c", BY_TIMM, *files, cwd=tmp_path, env=own).splitlines()[-1]
    )
    assert difference(served, vectors, 1e-4) is None
    server, requests = launch(PYTHONPATH=str(packages)), [(encoded(file.read_bytes()), {}) for file in files]
    server.client.start("timm", server.add(tmp_path / "classifier"), threads=1)
    assert difference(at_once(server, "timm", requests), ranked, 1e-4) is None


@pytest.mark.parametrize(
    ("others", "impl"),
    [
        ({}, "transformers"),
        ({"model.py": "def build_structure(): ..."}, "torch"),
        ({"handler.py": "class Model: ..."}, "python"),
    ],
)
def test_a_timm_folder_with_code_of_its_own_keeps_its_runtime(tmp_path, others, impl):
    files = TIMM_FILES | others
    labels = ("cat", "dog") if impl == "transformers" else ()
    assert Catalog().identify(bundles.write(tmp_path, files), files, "", {}) == (impl, labels)


def test_a_timm_folders_labels_may_have_gaps(tmp_path):
    config = {
        "architecture": "x",
        "num_classes": 3,
        "label_names": {0: "cat", 2: "dog"},
        "pretrained_cfg": {},
    }
    files = TIMM_FILES | {"config.json": json.dumps(config)}
    assert Catalog().identify(bundles.write(tmp_path, files), files, "", {})[1] == ("cat", "LABEL_1", "dog")


@pytest.mark.skipif(bool(importlib.util.find_spec("torchvision")), reason="torchvision is installed")
def test_a_missing_package_gets_one_sentence(tmp_path):
    with pytest.raises(BundleError, match=r"^this model needs timm; run `pip install 'modelbay\[timm\]'`"):
        Loaded(bundles.write(tmp_path / "timm", TIMM_FILES), tmp_path, None, (), {}, {})
    config = {"model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"]}
    files = {
        "config.json": json.dumps(config),
        "preprocessor_config.json": json.dumps({"image_processor_type": "Qwen2VLImageProcessor"}),
        "model.safetensors": "",
    }
    with pytest.raises(BundleError, match=r"^this model's processor needs torchvision; run `pip install"):
        Loaded(bundles.write(tmp_path / "qwen", files), tmp_path, None, (), {}, {})


@pytest.mark.parametrize(
    ("architecture", "more"),
    [
        ("SegformerForSemanticSegmentation", {}),
        ("OwlViTForObjectDetection", {}),
        ("SamModel", {}),
        ("VitsModel", {}),
        ("VisionEncoderDecoderModel", {"encoder": {"model_type": "donut-swin"}}),
    ],
)
def test_a_task_that_is_not_served_gets_one_sentence(tmp_path, architecture, more):
    config = {"model_type": "any", "architectures": [architecture], **more}
    files = {"config.json": json.dumps(config), "model.safetensors": ""}
    with pytest.raises(BundleError, match=r"(has no task|needs a prompt).*`impl: python`$") as refusal:
        Loaded(bundles.write(tmp_path / "model", files), tmp_path, None, (), {}, {})
    assert ". " not in str(refusal.value)


@pytest.mark.parametrize("task", ["text2text-generation", "question-answering", "text-classification"])
def test_leftover_labels_stay_in_the_digest_but_refuse_no_set_of_texts(tmp_path, task):
    config = {"model_type": "bert", "architectures": ["BertForMaskedLM"], "id2label": {0: "LABEL_0"}}
    files = {"config.json": json.dumps(config), "model.safetensors": ""}
    _, labels = Catalog().identify(bundles.write(tmp_path, files), files, "", {})
    assert labels == ("LABEL_0",)
    version = Mock(**{"manifest.declared.labels": labels, "distro.mapping": None})
    fault = unknown_labels(Mock(labels=("Oslo",)), version, task)
    assert bool(fault) == (task == "text-classification")
