"""`options.image`, on a model that gives its input back."""

import base64
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from backends.errors import BundleError
from backends.execution.examples import run_examples
from backends.plugins.options import checked_options
from backends.runtimes.onnx.plugin import Onnx
from tests import bundles

NCHW = ["batch", 3, 4, 6]
COLOUR = (255, 102, 0)


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


ORANGE = png(Image.new("RGB", (50, 70), COLOUR))
ORANGE_TEXT = base64.b64encode(ORANGE).decode()


@pytest.fixture
def echo(load, folder):
    def load_echo(shape=NCHW, kind="FLOAT", files=None, **options):
        model = bundles.onnx_model([("Identity", ["x"], ["y"])], {"x": (kind, shape)})
        return load(folder({"model.onnx": model.SerializeToString(), **(files or {})}), **options)

    return load_echo


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ({"scale": 255}, 'unknown key "scale" in options.image; choose from: input, size, resize'),
        ({"size": 0}, "options.image.size"),
        ({"size": [3, 224, 224]}, "options.image.size"),
        ({"resize": 100_000}, "options.image.resize"),
        ({"divide_by": 1 / 255}, "options.image.divide_by"),
        ({"mean": [0.5, 0.5]}, "mean has 2 numbers"),
        ({"std": []}, "std has 0 numbers"),
        ({"std": [1, 0, 1]}, "std must be above 0"),
        ({"divide_by": 255, "mean": [104, 117, 123]}, "set `divide_by: 1`"),
        ({"layout": "first"}, 'unknown layout "first"; choose from: nchw'),
        ({"interpolation": "cubic"}, "bicubic"),
        ({"keep_ratio": True}, "keep_ratio needs `resize`"),
        ({"antialias": False, "interpolation": "bicubic"}, "is for bilinear"),
    ],
)
def test_an_option_that_suits_no_model_is_refused_at_import(image, words):
    with pytest.raises(BundleError, match=words):
        checked_options(Onnx(), {"image": image})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kind", "image", "words"),
    [
        (NCHW, "FLOAT", {}, "set options.image.divide_by"),
        (NCHW, "FLOAT", {"size": [6, 4]}, r"size is 6 high and 4 wide, .* \[batch, 3, 4, 6\]"),
        (NCHW, "FLOAT", {"resize": 5}, "resize is smaller"),
        (NCHW, "FLOAT", {"layout": "nhwc"}, "layout is nhwc"),
        (NCHW, "FLOAT", {"layout": "chw"}, "layout is chw"),
        (NCHW, "FLOAT", {"channels": "grey"}, "channels is grey"),
        (NCHW, "FLOAT", {"input": "z"}, "unknown options.image.input"),
        (NCHW, "UINT8", {"divide_by": 255}, "gets pixels as they are"),
        (NCHW, "INT8", {}, "takes int8"),
        ([1, 1, 4, 6], "FLOAT", {"divide_by": 1, "mean": [1, 2, 3]}, "mean has 3 numbers"),
        (["batch", 3, "h", "w"], "FLOAT", {}, "set options.image.size"),
        (["batch", 3, 8, 3], "FLOAT", {}, "set options.image.layout"),
        ([1, 4, 6], "FLOAT", {"layout": "nhwc"}, "layout is nhwc"),
        ([2, 3, 4, 6], "FLOAT", {}, "one picture at a time"),
        (["batch", 784], "FLOAT", {}, "3 or 4 axes"),
    ],
)
def test_an_option_that_the_model_contradicts_is_refused_at_load(echo, shape, kind, image, words):
    with pytest.raises(BundleError, match=words):
        echo(shape, kind, image=image)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kind", "image", "expected"),
    [
        (NCHW, "FLOAT", {"divide_by": 255}, np.reshape([1, 0.4, 0], (1, 3, 1, 1))),
        ([1, 4, 6, 3], "UINT8", {}, COLOUR),
        ([1, 4, 6, 3], "INT32", {"channels": "BGR"}, COLOUR[::-1]),
        ([1, 4, 6, 3], "FLOAT16", {"divide_by": 1, "mean": 2, "std": 0.5}, [506, 200, -4]),
        ([1, 4, 6, 3], "FLOAT", {"divide_by": 1, "channels": "bgr", "mean": [1, 2, 3]}, [-1, 100, 252]),
        ([1, 1, 4, 6], "FLOAT", {"divide_by": 1}, 136),
        ([1, 4, 6], "UINT8", {"layout": "nhw"}, 136),
        ([4, 6, 3], "UINT8", {"layout": "hwc"}, COLOUR),
        ([3, 4, 6], "UINT8", {"layout": "CHW"}, np.reshape(COLOUR, (3, 1, 1))),
    ],
)
def test_size_layout_and_type_come_from_the_input(echo, shape, kind, image, expected):
    sizes = [1 if size == "batch" else size for size in shape]
    assert np.array(echo(shape, kind, image=image)(ORANGE)["y"]) == pytest.approx(
        np.broadcast_to(expected, sizes)
    )


@pytest.mark.slow
def test_every_form_of_a_picture_shares_a_batch_with_tensors(echo):
    model = echo(image={"divide_by": 255})
    tensor = model(ORANGE)["y"]
    url = f"data:image/png;base64,{ORANGE_TEXT}"
    forms = [ORANGE_TEXT, url, {"b64": ORANGE_TEXT}, {"x": url}, {"x": {"b64": ORANGE_TEXT}}, {"x": tensor}]
    assert model.batch([*forms, tensor]) == [{"y": tensor}] * 7
    assert model.pipeline.runner.batchable


@pytest.mark.slow
def test_what_is_no_picture_is_the_callers_fault(echo):
    model = echo(image={"divide_by": 255})
    assert "is not a JPEG" in model.refusal(b"words")
    assert "damaged" in model.refusal(ORANGE[:80])
    assert "never opens a URL or a path" in model.refusal("cat.jpg")
    assert "has shape [1, 2]" in model.refusal([[1, 2]])
    model.pipeline.context.max_image_pixels = 100
    assert "max_image_pixels (100)" in model.refusal(ORANGE)


@pytest.mark.slow
def test_without_the_option_a_picture_is_told_what_to_add(echo):
    advice = "add `options: {image: {divide_by: 255, mean: [...], std: [...]}}`"
    model = echo()
    for item in (ORANGE, ORANGE_TEXT, {"x": {"b64": ORANGE_TEXT}}):
        assert advice in model.refusal(item)
    assert "`options: {image: {size: 224}}`" in echo([1, "h", "w", 3], "UINT8").refusal(ORANGE)
    assert "takes tensors as JSON" in model.refusal(b"words")
    assert "takes tensors as JSON" in echo(["batch", 2]).refusal(ORANGE)
    assert model.pipeline.runner.facts == {}


@pytest.mark.slow
def test_one_of_several_inputs_takes_the_picture(load, folder):
    inputs = dict.fromkeys("xz", ("FLOAT", [1, 1, 1, 2]))
    model = bundles.onnx_model([("Add", ["x", "z"], ["y"])], inputs)
    source = folder({"model.onnx": model.SerializeToString()})
    with pytest.raises(BundleError, match="the input that takes the picture: x, z"):
        load(source, image={"divide_by": 1})
    model = load(source, image={"divide_by": 1, "input": "z"})
    assert model({"z": ORANGE_TEXT, "x": [[[[1, 2]]]]}) == {"y": [[[[137, 138]]]]}
    assert 'input "x" is missing' in model.refusal(ORANGE)
    assert "modalities" not in model.pipeline.runner.facts


@pytest.mark.slow
def test_preprocess_may_give_a_picture_or_a_tensor(echo):
    handler = """
        def preprocess(item, context):
            if item == "tensor":
                return [[[[7, 7]]]]
            return context.image(item["photo"]).point(lambda value: 9)
    """
    model = echo([1, 1, 1, 2], "UINT8", {"handler.py": handler}, image={})
    assert model.batch(["tensor", {"photo": ORANGE_TEXT}]) == [{"y": [[[[7, 7]]]]}, {"y": [[[[9, 9]]]]}]


@pytest.mark.slow
@pytest.mark.parametrize("size", [(301, 203), (5, 7)])
def test_without_antialiasing_pixels_are_torchs_to_one_level(echo, size):
    import torch

    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    pixels = torch.from_numpy(noise).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(pixels, (16, 24), mode="bilinear")[:, :, 2:14, 2:22]
    model = echo([1, 3, 12, 20], image={"divide_by": 1, "resize": [16, 24], "antialias": False})
    assert np.array(model(png(Image.fromarray(noise)))["y"]) == pytest.approx(expected.numpy(), abs=1.01)


@pytest.mark.slow
def test_a_long_strip_is_cropped_where_a_whole_resize_would_be(echo):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 40_000, 3), np.uint8))
    expected = noise.resize((80_000, 10), Image.Resampling.BILINEAR).crop((39_996, 1, 40_004, 9))
    model = echo([1, 8, 8, 3], "UINT8", image={"resize": 10})
    assert np.array(model(png(noise))["y"][0]) == pytest.approx(np.asarray(expected, int), abs=1)


STRIPS = """
import json, re, PIL.Image
from backends.plugins.image_option import ImageOption
from backends.tensors.resizing import resize_and_crop

colours = set()
for size in [(1, 2_000_000), (2_000_000, 1), (1, 30_000), (30_000, 1)]:
    strip = PIL.Image.new("RGB", size, "red")
    for keys in [{}, {"resize": 256}, {"resize": [256, 240], "keep_ratio": True}, {"antialias": False}]:
        colours.update(resize_and_crop(strip, ImageOption(**keys), 224, 224).getcolors())
print(json.dumps([[*colours], int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])]))
"""


@pytest.mark.slow
def test_an_extreme_aspect_ratio_takes_little_memory():
    """Resized whole, the first of these strips would take 500 GB."""
    result = subprocess.run([sys.executable, "-c", STRIPS], capture_output=True, check=True)
    colours, peak_kilobytes = json.loads(result.stdout)
    assert colours == [[224 * 224, [255, 0, 0]]]
    assert peak_kilobytes < 250_000


@pytest.mark.slow
def test_a_model_that_declares_no_shapes_is_tried_at_load(load, folder):
    import torch

    source = folder({"model.py": "from torch import nn\ndef build_structure(): return nn.Linear(6, 3)"})
    torch.save(torch.nn.Linear(6, 3).state_dict(), source / "model.pth")
    image = {"divide_by": 255, "layout": "nhw", "size": [1, 6]}
    run_examples(load(source, labels=("a", "b", "c"), image=image).pipeline, [], None)
    with pytest.raises(BundleError, match=r"fails on a picture .* shapes cannot be multiplied"):
        run_examples(load(source, image=image | {"size": 5}).pipeline, [], None)
    with pytest.raises(BundleError, match="3 scores but has 2 labels"):
        run_examples(load(source, labels=("a", "b"), image=image).pipeline, [], None)
    assert "size: 224, layout: nchw, divide_by" in load(source).refusal(ORANGE)
