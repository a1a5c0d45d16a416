"""Importing AI-Serving bundles, and running those for PyTorch."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import bundles
from tests.servers import refused

STRUCTURE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.decide = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(4, 2)
        self.drop = torch.nn.Dropout()

    def forward(self, pixels):
        return self.decide(self.drop(self.convolve(pixels).relu().mean((2, 3)))), {"rows": len(pixels)}

def build_structure():
    return Net()
"""
PRE = """
    import torch
    from PIL import Image
    picture = Image.open(data["path"]).convert("RGB")
    pixels = torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 255
    return {"feed_list": pixels, "passby": {"size": picture.size, "path": data["path"]}}
"""
POST = """
    import os
    logits, extra = data["infers"]
    scores = logits.mul_(1).softmax(1)[0].numpy()
    kept = [name for name, score, cut in zip(data["mapping"], scores, data["threshold"]) if score >= cut]
    assert os.path.exists(data["passby"]["path"])
    return {"scores": dict(zip(data["labels"], scores)), "kept": kept, **extra, **data["passby"]}
"""
DISTRO = {"threshold": ["0.0", "0.99"], "mapping": ["猫", "狗"], "disthash": "0" * 32}


def plain(impl="rknn", files=None, **more):
    return bundles.ai_serving(impl, {"model_dore": b"RKNN1"} | (files or {}), pre="pass", post="pass", **more)


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["pytorch.structureSplit", "pytorch.structureEmbed"])
def test_an_image_classifier_gives_torchs_answer(server, name, folder, monkeypatch, impl):
    import torch

    monkeypatch.syspath_prepend(folder({"model.py": STRUCTURE}))
    monkeypatch.delitem(sys.modules, "model", raising=False)
    from model import Net

    net, weights, picture = Net(), io.BytesIO(), io.BytesIO()
    is_split = impl.endswith("Split")
    torch.save(
        {"ema": Net().state_dict(), "state_dict": net.state_dict(), "epoch": 3} if is_split else net, weights
    )
    files = {"model.py": STRUCTURE, "param.pth" if is_split else "model_core": weights.getvalue()}
    server.upload(bundles.ai_serving(impl, files, pre=PRE, post=POST, name=name, **DISTRO))
    server.client.start("b", name)
    pixels = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    Image.fromarray(pixels).save(picture, "PNG")
    expected = net.eval()(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0].softmax(1)[0].tolist()

    output = server.output("b", picture.getvalue())
    assert output["scores"] == pytest.approx(dict(zip(["cat", "dog"], expected, strict=True)), abs=1e-6)
    assert (output["kept"], output["rows"], output["size"]) == (["猫"], 1, [12, 9])
    with refused("invalid_input", "cannot identify image file 'input'"):
        server.output("b", b"\0no picture")
    assert not Path(output["path"]).exists()
    server.http.patch(f"/api/v1/models/{name}/1", json={"threshold": 0}).raise_for_status()
    assert server.output("b", picture.getvalue())["kept"] == ["猫", "狗"]

    exported = server.http.get(f"/api/v1/models/{name}/1/export").content
    server.client.switch("b", server.upload(exported, name=f"{name}-copy")["name"])
    assert server.output("b", picture.getvalue())["scores"] == output["scores"]


def test_an_image_and_a_distro_are_the_same_content_and_an_export_keeps_it(server, name):
    distro = server.upload(plain(name=name, **DISTRO))
    assert (distro["impl"], distro["threshold"], distro["mapping"]) == ("rknn", [0, 0.99], ["猫", "狗"])
    assert distro["legacy_implhash"] == "9b0ddc5373edfb46b979a32125cbb087" != distro["implhash"]
    assert server.upload(plain(name=name)) == distro
    copy = server.upload(server.http.get(f"/api/v1/models/{name}/1/export").content, name=f"{name}-copy")
    assert [copy[key] for key in ("digest", "legacy_implhash", "mapping")] == [
        distro[key] for key in ("digest", "legacy_implhash", "mapping")
    ]


def test_the_legacy_hash_is_an_address_while_it_is_unambiguous(server, name):
    def found(version):
        return server.http.get(f"/api/v1/models/{legacy}/{version}").json()

    legacy = server.upload(plain(name=name, labels=[name]))["legacy_implhash"]
    assert found(1)["name"] == name
    server.upload(plain(name=f"{name}b", labels=[name], version=2))
    assert [found(1)["name"], found(2)["name"]] == [name, f"{name}b"]
    server.upload(plain(name=f"{name}b", labels=[name]))
    assert f"could be {name} or {name}b" in found(1)["error"]["message"]
    assert server.http.delete(f"/api/v1/models/{legacy}", params={"keep": 0}).status_code == 404


def test_a_name_or_version_that_is_no_label_becomes_one(server, name):
    version = server.upload(plain(name="../宠物", version="v 2", labels=[name]))
    assert (version["name"][:6], version["version"]) == ("model-", "v-2")
    assert len({server.upload(plain(name=each))["name"] for each in ("安全帽v2", "口罩v2", "v2")}) == 3


ENCRYPTED = b"0000000000000020" + bytes(range(200, 248))


@pytest.mark.parametrize(
    ("packed", "words"),
    [
        (plain(implhash="0" * 32), ["configs.json", "one of them was changed"]),
        (plain("mxnet"), ['unknown impl "mxnet"']),
        (plain(threshold=["0.5"]), ["distros.json", "1 entries"]),
        (plain(threshold=["high", "low"]), ["distros.json", "'high'"]),
        (plain(files={"model_dore": None}), ["no weights: model_dore or model_core"]),
        (plain(files={"post_dataprocess.py": None}), ["no post_dataprocess.py"]),
        (plain(files={"configs.json": '{"name": '}), ["configs.json", "not valid JSON"]),
        (plain(files={"model_dore": None, "model_core": ENCRYPTED}), ['"model_core" is encrypted']),
        (plain("tensorflow-lite", {"model_dore": ENCRYPTED}), ["encryption is not read"]),
        (plain("tensorflow.frozen", {"model_dore": b"\n"}), ["modelext needs tensors"]),
        (
            plain(
                "tensorflow.frozen",
                {"model_dore": b"\n"},
                modelext=json.dumps({"tensors": {"input": ["x:0"], "output": ["y:0"], "input_type": [1, 0]}}),
            ),
            ["input_type"],
        ),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_faulty_bundle_is_refused_with_the_cause(server, packed, words):
    with refused("invalid_bundle", *words):
        server.upload(packed)


@pytest.mark.parametrize("content", ['{"impl": "mine"}', "[1]", "not JSON"])
def test_another_bundles_configs_json_is_just_a_file(server, name, content):
    version = server.upload(bundles.tar({"handler.py": bundles.PUPPET, "configs.json": content}), name=name)
    assert (version["legacy_implhash"], version["size"]) == (None, len(bundles.PUPPET + content))
