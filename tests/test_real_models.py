"""Trained models from the Hugging Face Hub, through a real server, against their own libraries."""

import io
import socket

import numpy as np
import onnxruntime
import pytest
import soundfile
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

from tests.servers import refused

pytestmark = pytest.mark.slow

PREDICT = "/api/v1/backends/b/predict"


def serve(server, repository):
    version = server.client.import_model(f"hf:{repository}")
    assert version["name"] == repository.rpartition("/")[2]
    server.client.start("b", version["name"], threads=1)
    return version


def close(results):
    return [{**each, "score": pytest.approx(float(each["score"]), abs=1e-4)} for each in results]


def assert_opens_nothing(server, file):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for text in (f"http://127.0.0.1:{listener.getsockname()[1]}/{file.name}", str(file)):
            with refused("invalid_input", "never opens"):
                server.output("b", text)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_distilbert(server):
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    version = serve(server, repository)
    assert version["labels"] == ["NEGATIVE", "POSITIVE"]
    assert version["size"] < 300e6  # One copy of the weights.
    texts = [
        "I love this!",
        "Dull, slow and far too long; I left before the end.",
        "",
        "It is a film. Ça va 😀",
    ]
    own = transformers.pipeline("text-classification", repository)
    answer = server.client.predict_many("b", texts)
    assert answer["outputs"] == [close(own(text, top_k=None)) for text in texts]
    assert answer["timing"]["batch_size"] == len(texts)


def test_resnet(server, tmp_path):
    serve(server, "microsoft/resnet-50")
    fractal = Image.effect_mandelbrot((400, 300), (-2, -1.2, 1, 1.2), 40)
    Image.merge("RGB", [fractal, Image.linear_gradient("L").resize((400, 300)), fractal]).save(
        tmp_path / "a.jpg"
    )
    expected = close(
        transformers.pipeline("image-classification", "microsoft/resnet-50")(str(tmp_path / "a.jpg"))
    )
    content = (tmp_path / "a.jpg").read_bytes()
    assert server.http.post(PREDICT, files={"file": ("a.jpg", content)}).json()["output"] == expected
    raw = server.http.post(f"{PREDICT}?top_k=2", content=content, headers={"Content-Type": "image/jpeg"})
    assert raw.json()["output"] == expected[:2]
    assert_opens_nothing(server, tmp_path / "a.jpg")


def test_whisper(server, tmp_path):
    serve(server, "openai/whisper-tiny")
    own, texts = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny"), set()
    time = np.arange(32000) / 16000
    sounds = [0 * time, np.sin(2 * np.pi * 440 * 2 ** (np.floor(time * 4) / 6) * time) / 3]
    for sound in sounds:
        soundfile.write(tmp_path / "a.wav", sound, 16000)
        content = (tmp_path / "a.wav").read_bytes()
        expected = own(soundfile.read(io.BytesIO(content), dtype="float32")[0])
        assert server.http.post(PREDICT, files={"file": ("a.wav", content)}).json()["output"] == expected
        texts.add(expected["text"])
    assert len(texts) == len(sounds)  # So the answer does depend on the sound.
    with refused("invalid_input", "language"):
        server.output("b", content, language="klingon")
    assert_opens_nothing(server, tmp_path / "a.wav")


def test_minilm_on_onnx(server):
    repository = "Xenova/all-MiniLM-L6-v2"
    assert serve(server, repository)["impl"] == "onnx"
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    own = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model.onnx"))
    feeds = [
        dict(tokenizer([text], return_tensors="np")) for text in ("a cat", "a dog", "something much longer")
    ]
    for feed, output in zip(feeds, server.client.predict_many("b", feeds)["outputs"], strict=True):
        np.testing.assert_allclose(output["last_hidden_state"], own.run(None, feed)[0], atol=1e-4)
