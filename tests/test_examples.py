"""The bundles under examples/. The ports' expected outputs are their originals' on TorchServe and Triton."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image, ImageDraw
from tritonclient.utils import InferenceServerException

from tests.packages import python, with_torchvision
from tests.servers import environment, refused

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


BY_TIMM = """
import json, runpy, sys, PIL.Image, timm
runpy.run_path("fetch.py", run_name="__main__")
model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
scores, places = model(transform(PIL.Image.open("../a.jpg"))[None])[0].softmax(0).topk(5)
names = map(timm.data.ImageNetInfo().index_to_description, places.tolist())
print(json.dumps([*zip(names, scores.tolist())]))
"""


def test_every_example_is_run_by_a_test():
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py"))
    assert [each.name for each in EXAMPLES.iterdir() if f'{each.name}"' not in tests] == []


def test_the_timm_classifier_answers_as_timm_does(launch, tmp_path):
    packages = with_torchvision(tmp_path / "packages", "timm")
    bundle = shutil.copytree(EXAMPLES / "timm-classifier", tmp_path / "bundle")
    fractal = Image.effect_mandelbrot((400, 300), (-2, -1.2, 1, 1.2), 40)
    Image.merge("RGB", [fractal, fractal.rotate(90), fractal]).save(tmp_path / "a.jpg")
    expected = json.loads(python("-c", BY_TIMM, cwd=bundle, env=environment(PYTHONPATH=str(packages))))
    assert launch(bundle, PYTHONPATH=str(packages)).output("pictures", tmp_path / "a.jpg") == [
        {"label": label, "score": pytest.approx(score, abs=1e-4)} for label, score in expected
    ]


def test_the_detector_gives_one_box_for_each_thing(server, tmp_path):
    bundle = shutil.copytree(EXAMPLES / "detector", tmp_path / "bundle")
    python(bundle / "build.py")
    server.client.start("b", server.add(bundle))
    things = [("blue", 500, 400, 700, 600), ("red", 100, 80, 340, 260), ("red", 900, 300, 1100, 560)]
    picture = Image.new("RGB", (1280, 720), "white")
    for colour, *corners in things:
        ImageDraw.Draw(picture).rectangle(corners, colour)
    picture.save(file := tmp_path / "a.png")

    def found(**parameters):
        return sorted(
            (each["label"], *each["box"].values()) for each in server.output("b", file, **parameters)
        )

    assert found() == [pytest.approx(thing, abs=12) for thing in things]
    assert len(found(overlap=1)) == 100  # Without the suppression.
    server.client.set_distro("detector", threshold={"red": 1.5}, mapping={"blue": "sky"})
    assert [label for label, *_ in found()] == ["sky"]
    with refused("invalid_input", '"overlap" must be'):
        found(overlap="much")


def test_the_torchserve_port(server):
    server.client.start("tickets", server.add(EXAMPLES / "from-torchserve"), max_batch_size=8)

    answers = server.client.predict_many("tickets", ["Refund this INVOICE, refund!", "login password"])
    refund, login = answers["outputs"]
    assert refund == pytest.approx({"billing": 0.993477, "shipping": 0.004060}, abs=1e-6)
    assert login == pytest.approx({"account": 0.991893, "billing": 0.004054}, abs=1e-6)
    assert list(login) == ["account", "billing"]

    uploaded = server.http.post(
        "/api/v1/backends/tickets/predict", content="späte parcel", headers={"Content-Type": "text/plain"}
    )
    assert uploaded.json()["output"] == pytest.approx({"shipping": 0.883492, "billing": 0.072521}, abs=1e-6)

    for bad in (" ", 7):
        with refused("invalid_input", "send some text"):
            server.output("tickets", bad)


def test_the_triton_port(server):
    server.client.start("sensors", server.add(EXAMPLES / "from-triton"), max_batch_size=16)

    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:

        def infer(rows, name="READINGS", **more):
            array = np.array(rows, np.float32)
            tensor = triton.InferInput(name, list(array.shape), "FP32").set_data_from_numpy(array)
            return client.infer("sensors", [tensor], **more)

        answer = infer([[21, 45, 1000], [30, 50, 990]], model_version="1")
        scores = np.array([[0.5, -0.5, 0], [5, 0, -0.5]], np.float32)
        np.testing.assert_array_equal(answer.as_numpy("SCORES"), scores, strict=True)
        np.testing.assert_array_equal(answer.as_numpy("ALARM"), np.array([[False], [True]]), strict=True)

        alarm = infer([[20, 50, 900]], outputs=[triton.InferRequestedOutput("ALARM")])
        assert (alarm.as_numpy("ALARM").tolist(), alarm.as_numpy("SCORES")) == ([[True]], None)

        for rows, name, words in [
            ([[20, np.nan, 1000]], "READINGS", "READINGS must be finite"),
            ([[20, 50]], "READINGS", r"not \[1, 2\]"),
            ([[20, 50, 1000]], "VALUES", "called READINGS"),
        ]:
            with pytest.raises(InferenceServerException, match=words) as raised:
                infer(rows, name)
            assert raised.value.status() == "400"
