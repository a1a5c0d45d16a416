"""ONNX and torch models with `options.image` and no handler, against torchvision's and timm's transforms."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image

from modelbay import Client
from tests import bundles
from tests.packages import python, with_torchvision
from tests.servers import environment, refused

pytestmark = pytest.mark.slow

SIZES = [(64, 48), (37, 91), (301, 200), (32, 32), (9, 14), (200, 303), (1000, 33), (45, 44)]
LABELS = ["a", "b", "c", "d"]
IMAGENET = {"divide_by": 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
TIMM = IMAGENET | {"interpolation": "bicubic"}
OPTIONS = {
    "torchvision": IMAGENET | {"size": 32, "resize": 37},
    "timm": TIMM | {"size": 32, "resize": 36},
    "timm-squash": TIMM | {"size": 32, "resize": [36, 36]},
    "timm-oblong": TIMM | {"size": [24, 40], "resize": [27, 45], "keep_ratio": True},
    "stretch": {"size": [24, 40], "divide_by": 255},
    "grey": {"size": 32, "resize": 32, "channels": "grey", "divide_by": 255, "mean": 0.13, "std": 0.31},
    "bgr": {"size": 32, "channels": "bgr", "divide_by": 1, "mean": [104, 117, 123]},
}
STRUCTURE = """
from torch import nn

def build_structure():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2 * 30 * 30, 4))
"""
BY_THE_LIBRARIES = """
import glob, numpy, PIL.Image, torch
from timm.data import create_transform
from torchvision import transforms as T
from torchvision.transforms._presets import ImageClassification
from model import build_structure

transforms = {
    "torchvision": ImageClassification(crop_size=32, resize_size=37),
    "timm": create_transform(32, interpolation="bicubic", crop_pct=0.875),
    "timm-squash": create_transform(32, interpolation="bicubic", crop_pct=0.875, crop_mode="squash"),
    "timm-oblong": create_transform((3, 24, 40), interpolation="bicubic", crop_pct=0.875),
    "stretch": T.Compose([T.Resize((24, 40)), T.ToTensor()]),
    "grey": T.Compose([T.Grayscale(), T.Resize(32), T.CenterCrop(32), T.ToTensor(), T.Normalize(0.13, 0.31)]),
    "bgr": T.Compose(
        [T.Resize((32, 32)), T.PILToTensor(), lambda x: x.flip(0).float(), T.Normalize([104, 117, 123], 1)]
    ),
}
photos = [PIL.Image.open(file) for file in sorted(glob.glob("*.jpg"))]
pixels = {name: torch.stack([*map(transform, photos)]) for name, transform in transforms.items()}
torch.manual_seed(0)
model, batch = build_structure().eval(), pixels["timm"]
numpy.savez("expected.npz", logits=model(batch).detach(), scores=model(batch).softmax(1).detach(), **pixels)
names = {"input_names": ["input"], "output_names": ["logits"]}
axes = {"input": {0: "batch"}, "logits": {0: "batch"}}
torch.onnx.export(model, (batch,), "model.onnx", dynamo=False, dynamic_axes=axes, **names)
program = torch.export.export(model, (batch,), dynamic_shapes=({0: torch.export.Dim("batch")},))
torch.export.save(program, "model.pt2")
torch.jit.save(torch.jit.script(model), "script.pt")
torch.save(model.state_dict(), "weights.pth")
torch.save(model, "pickled.pt")
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Photos, one classifier in every form, and what the libraries make of the photos."""
    path = tmp_path_factory.mktemp("pictures")
    random = np.random.default_rng(0)
    photos = [path / f"{number}.jpg" for number in range(len(SIZES))]
    for file, (width, height) in zip(photos, SIZES, strict=True):
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(file)
    (path / "model.py").write_text(STRUCTURE)
    packages = with_torchvision(path / "packages", "timm")
    python("-c", BY_THE_LIBRARIES, cwd=path, env=environment(PYTHONPATH=str(packages)))
    return SimpleNamespace(path=path, photos=photos, expected=dict(np.load(path / "expected.npz")))


@pytest.fixture
def start(server, made, folder):
    def start_classifier(file, examples=(), **options):
        image = OPTIONS["timm"] | {"layout": "nchw"}
        declared = {"labels": LABELS, "options": {"image": image, **options}, "examples": examples}
        source = folder({"model.yaml": json.dumps(declared), "model.py": STRUCTURE})
        for name in (file, "0.jpg"):
            shutil.copy(made.path / name, source)
        server.client.start("b", server.add(source), workers=1)

    return start_classifier


def labelled(scores):
    ranked = sorted(zip(scores.tolist(), LABELS, strict=True), reverse=True)
    return [{"label": label, "score": pytest.approx(score, abs=1e-5)} for score, label in ranked]


def test_pixels_are_those_of_the_libraries_transforms(server, made, folder):
    model = bundles.onnx_model([("Identity", ["x"], ["y"])], {"x": ("FLOAT", ["n", "c", "h", "w"])})
    version = server.add(folder({"model.onnx": model.SerializeToString()}))
    for name, image in OPTIONS.items():
        server.client.start(name, version, workers=1, options={"image": image | {"layout": "nchw"}})
        pixels = np.concatenate([server.output(name, photo)["y"] for photo in made.photos])
        np.testing.assert_allclose(pixels, made.expected[name], rtol=0, atol=1e-6, err_msg=name)

    files = np.array([photo.read_bytes() for photo in made.photos], object)
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        by_name, as_items = (
            client.infer("timm", [triton.InferInput(name, [8], "BYTES").set_data_from_numpy(files)])
            for name in ("x", "input")
        )
    np.testing.assert_allclose(by_name.as_numpy("y"), made.expected["timm"], rtol=0, atol=1e-6)
    np.testing.assert_allclose(as_items.as_numpy("y"), made.expected["timm"][:, None], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("model.onnx", {}),
        ("model.pt2", {}),
        ("script.pt", {}),
        ("weights.pth", {}),
        ("pickled.pt", {"allow_pickle": True}),
    ],
)
def test_scores_are_torchs_alone_and_under_32_clients(server, made, start, file, options):
    start(file, **options)
    expected = [*map(labelled, made.expected["scores"])]
    assert [server.output("b", photo) for photo in made.photos] == expected

    def send_four_times(photo):
        with Client(server.url) as client:
            return [client.predict("b", photo) for _ in range(4)]

    with ThreadPoolExecutor(32) as clients:
        answers = [answer for four in clients.map(send_four_times, made.photos * 4) for answer in four]
    assert [answer["output"] for answer in answers] == [one for one in expected * 4 for _ in range(4)]
    assert server.client.predict_many("b", made.photos)["outputs"] == expected
    assert max(answer["timing"]["batch_size"] for answer in answers) > 1
    assert server.output("b", made.expected["timm"][:1].tolist()) == expected[0]


def test_a_picture_arrives_by_every_route(server, made, start, tmp_path):
    scores = made.expected["scores"]
    best = {"label": LABELS[scores[0].argmax()], "score": float(scores[0].max())}
    start("model.onnx", [{"file": "0.jpg", "parameters": {"top_k": 1}, "output": [best]}])
    photo, route = made.photos[0], "/api/v1/backends/b/predict"
    text = base64.b64encode(photo.read_bytes()).decode()
    bodies = [
        {"content": photo.read_bytes(), "headers": {"Content-Type": "image/jpeg"}},
        {"files": {"file": photo.read_bytes()}},
        *({"json": {"input": form}} for form in (text, f"data:image/jpeg;base64,{text}", {"b64": text})),
    ]
    assert [server.http.post(route, **body).json()["output"] for body in bodies] == [labelled(scores[0])] * 5
    assert json.loads(server.cli("predict", "b", photo, "--json").stdout)["output"] == labelled(scores[0])

    files = np.array([each.read_bytes() for each in made.photos], object)
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        result = client.infer("b", [triton.InferInput("input", [8], "BYTES").set_data_from_numpy(files)])
    assert result.as_numpy("logits") == pytest.approx(made.expected["logits"], abs=1e-5)
    tensor = {"name": "input", "datatype": "BYTES", "shape": [1], "data": [text]}
    [output] = server.http.post("/v2/models/b/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert output["data"] == pytest.approx(made.expected["logits"][0], abs=1e-5)
    too_many = tensor | {"shape": [30_000], "data": [""] * 30_000}
    assert "has 30000 pictures" in server.http.post("/v2/models/b/infer", json={"inputs": [too_many]}).text

    for each, row in zip(made.photos, scores, strict=True):
        bundles.write(tmp_path / "set", {f"{LABELS[row.argmax()]}/{each.name}": each.read_bytes()})
    assert server.cli("evaluation", "b", tmp_path / "set").returncode == 0
    model = server.client.backend("b")["model"]
    compared = server.client.compare("b", f"{model['name']}:{model['version']}")
    assert (compared["evaluation"]["rows"], compared["evaluation"]["candidate"]) == (8, 1)


def test_the_status_shows_what_is_applied(server, start):
    start("model.onnx")
    facts = server.client.backend("b")["facts"]
    assert (facts["modalities"], facts["image"]["input"], facts["image"]["size"]) == (
        ["image"],
        "input",
        [32, 32],
    )
    assert "size=[32, 32] resize=36" in server.cli("status", "b").stdout
    with refused("invalid_bundle", "std must be above 0", "options.image"):
        start("model.onnx", image={"std": 0})
