"""Sound, video and mixed inputs through a server, against `encode` on tiny random models."""

import base64
import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import Image

from tests.backends.media.test_media import saved
from tests.backends.sounds import written
from tests.backends.videos import frame_pixels, sound_only, video
from tests.packages import python, with_torchvision
from tests.servers import Server, environment, run

pytestmark = pytest.mark.slow

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 31 * 16_000)
KINDS = ("text", "image", "audio", "video")
CASES = {
    "text": {"text": "A heron by the river."},
    "image": {"image": "a.png"},
    "audio": {"audio": "short.wav"},
    "video": {"video": "short.mp4"},
    "mixed": {"text": "Listen: ", "audio": "short.wav", "image": "a.png", "video": "short.mp4"},
    "text last": {"image": "a.png", "text": "A flag."},
    "long video": {"video": "long.mp4"},
    "long audio": {"audio": "long.wav"},
    "long text": {"image": "a.png", "text": "word " * 300},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    contents = {
        "a.png": saved(Image.fromarray(frame_pixels(9, 90, 60))),
        "short.wav": written(NOISE[:20_000], 16_000),
        "long.wav": written(NOISE, 16_000),
        "short.mp4": video(100, "30000/1001", sound=NOISE[:50_000]),
        "long.mp4": video(700),
        "four.mp4": video(4),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    with_torchvision(folder / "packages")
    return folder


@pytest.fixture(scope="module")
def expected(files):
    cases = {name: ("gemma", parts, None) for name, parts in CASES.items()}
    cases |= {f"{name} query": ("gemma", CASES[name], "query") for name in (*KINDS, "mixed")}
    cases["mae"] = ("mae", {"video": "four.mp4"}, None)
    (files / "cases.json").write_text(json.dumps(cases))
    variables = environment(PYTHONPATH=str(files / "packages"))
    root = Path(__file__).parents[1]
    return json.loads(python("-m", "tests.backends.multimodal_models", files, cwd=root, env=variables))


@pytest.fixture(scope="module")
def served(files, expected):
    limits = {"MODELBAY_MAX_VIDEO_SECONDS": "100"}
    server = Server(files / "server", PYTHONPATH=str(files / "packages"), **limits)
    try:
        server.client.start("gemma", server.add(files / "gemma"), threads=1)
        yield server
    finally:
        server.kill()
    assert "unexpected error" not in server.log


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def url(content, media_type="application/octet-stream"):
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@pytest.fixture
def sent(files):
    """A case as a request's item: a string if it has one part, and else an object."""

    def item(name):
        parts = {
            kind: value if kind == "text" else url((files / value).read_bytes())
            for kind, value in CASES[name].items()
        }
        return parts if len(parts) > 1 else parts.popitem()[1]

    return item


def embed(client, items, model="gemma", **more):
    return client.embeddings.create(model=model, input=items, extra_body=more)


def vector(client, item, model="gemma"):
    return embed(client, item, model).data[0].embedding


def assert_matches(answer, cases):
    vectors = [each.embedding for each in answer.data]
    np.testing.assert_allclose(vectors, [case["vector"] for case in cases], atol=2e-5)
    assert answer.usage.prompt_tokens == sum(case["tokens"] for case in cases)


def test_each_kind_matches_encode_alone_and_among_other_requests(client, sent, expected):
    for name in CASES:
        answer = embed(client, sent(name))
        assert_matches(answer, [expected[name]])
        assert answer.usage.truncated_inputs == (name in ("long audio", "long text"))
    requests = [[*CASES], [*reversed(CASES)], *([name] for name in CASES)]
    with ThreadPoolExecutor(len(requests)) as threads:
        answers = threads.map(lambda names: embed(client, [*map(sent, names)]), requests)
        for names, answer in zip(requests, answers, strict=True):
            assert_matches(answer, [expected[name] for name in names])


def test_prompts_and_dimensions_hold_for_every_kind(client, sent, expected):
    names = [*KINDS, "mixed"]
    items = [*map(sent, names)]
    assert_matches(embed(client, items, input_type="query"), [expected[f"{name} query"] for name in names])
    heads = np.array([expected[name]["vector"][:5] for name in names])
    vectors = [each.embedding for each in embed(client, items, dimensions=5).data]
    np.testing.assert_allclose(vectors, heads / np.linalg.norm(heads, axis=1, keepdims=True), atol=1e-4)


def test_the_native_route_takes_bodies_files_and_objects(served, files, sent, expected):
    route = "/api/v1/backends/gemma/predict"
    contents = [
        CASES["text"]["text"].encode(),
        *((files / CASES[kind][kind]).read_bytes() for kind in KINDS[1:]),
    ]
    vectors = [expected[kind]["vector"] for kind in KINDS]
    raw = {"Content-Type": "application/octet-stream"}
    bodies = [served.http.post(route, content=content, headers=raw).json()["output"] for content in contents]
    np.testing.assert_allclose(bodies, vectors, atol=2e-5)
    form = served.http.post(route, files=[("file", content) for content in contents]).json()
    np.testing.assert_allclose(form["outputs"], vectors, atol=2e-5)
    mixed = sent("mixed") | {"image": {"b64": base64.b64encode(contents[1]).decode()}}
    np.testing.assert_allclose(served.output("gemma", mixed), expected["mixed"]["vector"], atol=2e-5)


def test_content_decides_the_kind_and_a_key_overrules_it(client, files, expected):
    clip = (files / "short.mp4").read_bytes()
    assert_matches(embed(client, url(clip, "image/png")), [expected["video"]])
    for content in (
        sound_only(NOISE[:9000], "mp4", "aac", cover=True),
        sound_only(NOISE[:9000], "webm", "libopus"),
    ):
        assert vector(client, url(content, "video/mp4")) == vector(client, {"audio": url(content)})
    assert vector(client, {"audio": url(clip)}) != vector(client, url(clip))


def test_a_string_that_names_a_file_is_a_text(client, files):
    texts = [str(files / name) for name in ("a.png", "short.wav", "short.mp4")]
    texts += ["data:text/plain;base64,SGk=", "data: none"]
    assert embed(client, texts).usage.prompt_tokens == len("".join(texts))
    picture = url((files / "a.png").read_bytes(), "image/png")
    assert embed(client, {"text": picture}).usage.prompt_tokens == len(picture)


def test_an_input_of_too_many_tokens_loses_text_and_then_frames(client, sent):
    item = {"text": "é" * 1000, "video": sent("long video")}
    usage = embed(client, item).usage
    assert usage.truncated_inputs == 1
    assert 900 < usage.prompt_tokens <= 1024


def test_what_cannot_be_embedded_is_refused(client, files, sent):
    cases = [
        ("longer than the 30 s that this model takes", sent("long audio"), {"truncate": False}),
        ("this model takes 1024; shorten it", sent("long text"), {"truncate": False}),
        (r"max_video_seconds \(100\)", url(video(101, 1)), {}),
        ("too short", url(written(NOISE[:100], 16_000)), {}),
        ("never opens a URL or a path", {"video": str(files / "short.mp4")}, {}),
        ("no video track", {"video": url(sound_only(NOISE[:9000], "mp4", "aac"))}, {}),
        ("not a video", url(b"nothing", "video/mp4"), {}),
        ("takes a picture", {"image": [sent("image")]}, {}),
        ("some of the keys text, image, audio, video", {"picture": sent("image")}, {}),
        ("processor refuses", ["fine", "an <|image|> token"], {}),
    ]
    for cause, item, more in cases:
        with pytest.raises(openai.BadRequestError, match=cause):
            embed(client, item, **more)


def test_models_list_the_modalities_that_work(served, client, files, sent, expected):
    for name in ("deaf", "mae"):
        served.client.start(name, served.add(files / name), threads=1)
    assert {model.id: model.modalities for model in client.models.list()} == {
        "gemma": ["text", "image", "audio", "video"],
        "deaf": ["text", "image", "video"],
        "mae": ["video"],
    }
    assert "audio cannot be embedded" in served.client.backend("deaf")["facts"]["warnings"][0]
    with pytest.raises(openai.BadRequestError, match="takes text, pictures or video, not audio"):
        embed(client, sent("mixed"), "deaf")
    assert_matches(embed(client, url((files / "four.mp4").read_bytes()), "mae"), [expected["mae"]])
    assert len(vector(client, sent("long video"), "mae")) == 32


def test_frames_past_the_servers_limit_are_thinned_out(launch, files, sent, expected):
    server = launch(PYTHONPATH=str(files / "packages"), MODELBAY_MAX_VIDEO_FRAMES="3")
    server.client.start("gemma", server.add(files / "gemma"), threads=1)
    usage = server.client.predict("gemma", sent("long video"))["usage"]
    assert usage == {"input_tokens": expected["video"]["tokens"], "truncated_inputs": 1}
    reply = server.http.post("/v1/embeddings", json={"input": sent("long video"), "truncate": False})
    assert "8 frames of this video, more than the server's max_video_frames (3)" in reply.text


@pytest.mark.skipif(bool(importlib.util.find_spec("torchvision")), reason="torchvision is installed")
@pytest.mark.usefixtures("expected")
def test_a_model_that_needs_torchvision_says_so(files):
    checked = run("check", files / "gemma")
    assert checked.returncode == 1
    assert "run `pip install torchvision`" in " ".join(checked.stderr.split())
