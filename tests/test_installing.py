"""Install into clean environments outside the checkout, as users do."""

import configparser
import importlib.metadata
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pillow_heif
import pytest
import soundfile
import zstandard
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import bundles
from tests.scraping import scraped
from tests.servers import environment as clean_variables
from tests.servers import refused

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
MEASURES_MEDIA = """
    import numpy as np
    from backends.media.decoding import decode_audio

    class Model:
        def __init__(self, context):
            pass

        def predict(self, items, contexts):
            return [*map(self.measure, items, contexts)]

        def measure(self, item, context):
            if rate := context.parameters.get("rate"):
                samples = decode_audio(item, rate)
                return np.array([len(samples) / rate, samples.std()])
            picture = context.image(item)
            return [*picture.size, *picture.getpixel((8, 8))]
"""


def call(*command, **more):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **more)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build")
    )
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Copy"]):
        call("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    built = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", built, repository)
    [found] = built.glob("modelbay-*.whl")
    return found


@pytest.fixture(scope="module")
def base(repository, tmp_path_factory):
    """An environment without extras, installed from a git URL."""
    environment = tmp_path_factory.mktemp("base") / "environment"
    install(environment, f"git+{repository.as_uri()}")
    return environment


def declared(extra=None):
    """The requirements in setup.cfg: the package's own, or an extra's."""
    lines = SETUP["options.extras_require"][extra] if extra else SETUP["options"]["install_requires"]
    return [Requirement(line) for line in lines.splitlines() if line]


def packages_of_extras():
    """Those that only an extra names, and the large ones that come with them."""
    extras = SETUP["options.extras_require"].keys() - {"dev"}
    named = {canonicalize_name(each.name) for extra in extras for each in declared(extra)}
    brought = {"boto3", "botocore", "opentelemetry-api", "opentelemetry-proto", "pyarrow"}
    return (named | brought) - {canonicalize_name(each.name) for each in declared()}


def lowest(requirement):
    [floor] = [each.version for each in requirement.specifier if each.operator == ">="]
    return f"{requirement.name}=={floor}"


def install(environment, *requirements, constraints=ROOT / "constraints.txt"):
    if not environment.exists():
        call(sys.executable, "-m", "venv", "--without-pip", environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    call(*pip, "install", "--no-compile", "--constraint", constraints, *requirements)
    return environment / "bin/modelbay"


def assert_it_embeds(server):
    reply = server.http.post("/v1/embeddings", json={"input": ["a cat", "a kitten", "tax law"]}).json()
    cat, kitten, law = (np.array(each["embedding"]) for each in reply["data"])
    assert np.linalg.norm(cat - kitten) < np.linalg.norm(cat - law)


def test_a_wheel_serves_a_model_without_torch(wheel, launch, folder, tmp_path):
    command = install(tmp_path / "environment", f"{wheel}[onnx]")
    (tmp_path / "double.onnx").write_bytes(bundles.onnx_model().SerializeToString())
    server = launch(tmp_path / "double.onnx", command=command)
    assert server.output("double", [[1, 2]]) == {"y": [[2, 4]]}
    console = [path.relative_to(ROOT / "serving") for path in (ROOT / "serving/console").rglob("*.*")]
    assert all(server.http.get(f"/{path}").is_success for path in ["", *console])
    server.client.start("embed", server.add("hf:Xenova/all-MiniLM-L6-v2"))
    assert_it_embeds(server)
    with refused("load_failed", "pip install 'modelbay[cpu]'"):
        server.client.start("b", server.add(folder({"model.pt2": b"0"})))


def test_a_base_install_brings_no_package_of_an_extra(base):
    found = importlib.metadata.distributions(path=[*map(str, base.glob("lib/*/site-packages"))])
    installed = {canonicalize_name(package.name) for package in found}
    assert {"modelbay", "uvicorn"} <= installed
    assert {"torch", "grpcio", "protobuf", "pandas", "ray"} <= packages_of_extras()
    assert installed & packages_of_extras() == set()


def test_a_server_imports_no_package_of_an_extra_although_they_are_installed(launch):
    server = launch(ROOT / "examples/word-count", PYTHONPROFILEIMPORTTIME="1")

    def imported():
        return set(re.findall(r"(?m)^import time:.*\| +([\w.]+)$", server.log))

    assert server.output("word-count", "one two") == {"words": 2}
    assert {"numpy", "av", "PIL", "huggingface_hub", "serving.api.openapi"} & imported() == set()
    for path in ("/", "/health", "/metrics", "/api/v1/plugins", "/v1/models", "/openapi.json"):
        assert server.http.get(path).is_success

    owners = importlib.metadata.packages_distributions()
    packages = {canonicalize_name(name) for module in imported() for name in owners.get(module, ())}
    assert {"uvicorn", "flask"} <= packages
    assert packages & packages_of_extras() == set()


def test_a_git_url_serves_a_model_and_takes_a_plugin(base, repository, launch, folder):
    command = install(base, repository / "examples/modelbay-lookup")
    server = launch(repository / "examples/word-count", command=command)
    assert server.output("word-count", "one two") == {"words": 2}
    assert {"name": "lookup", "available": True, "reason": None} in server.client.plugins()["runtimes"]
    table = folder(
        {"capitals.lookup": "France,Paris\nPeru,Lima\n", "model.yaml": "options: {default: unknown}"}
    )
    assert server.client.start("b", server.add(table))["model"]["impl"] == "lookup"
    assert server.client.predict_many("b", ["Peru", "Mars"])["outputs"] == ["Lima", "unknown"]


def test_the_cuda_extra_asks_for_onnx_runtimes_own_cuda_libraries():
    [runtime] = [each for each in declared("cuda") if each.name.startswith("onnxruntime")]
    assert (runtime.name, runtime.extras) == ("onnxruntime-gpu", {"cuda", "cudnn"})


def test_the_lowest_declared_versions_serve_models(wheel, launch, folder, tmp_path):
    floors = tmp_path / "floors.txt"
    floors.write_text("\n".join(map(lowest, declared() + declared("onnx"))))
    command = install(
        tmp_path / "environment", "--only-binary", ":all:", f"{wheel}[onnx]", constraints=floors
    )
    identity = tmp_path / "identity.txt"
    key = call(command, "keygen", "--identity", identity, env=clean_variables()).strip()
    (tmp_path / "double.onnx").write_bytes(bundles.onnx_model().SerializeToString())
    server = launch(tmp_path / "double.onnx", "--identity", identity, command=command)
    variables = clean_variables(MODELBAY_URL=server.url)

    def modelbay(*arguments):
        return call(command, *arguments, env=variables)

    assert "--canary" in modelbay("switch", "--help")
    mistake = subprocess.run([command, "switch"], env=variables, capture_output=True, text=True)
    assert (mistake.returncode, mistake.stderr[:7]) == (2, "error: "), mistake.stderr
    assert json.loads(modelbay("predict", "double", "[[1, 2]]")) == {"y": [[2, 4]]}
    modelbay("set", "double", "--memory-limit", "8GiB", "--timeout", 60)
    assert "Running" in modelbay("status", "double")

    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    compressed = zstandard.compress(json.dumps({"inputs": [tensor]}).encode())
    reply = server.http.post(
        "/v2/models/double/infer", content=compressed, headers={"Content-Encoding": "zstd"}
    )
    assert reply.json()["outputs"][0]["data"] == [2, 4]
    assert scraped(server, "request_duration_seconds_count", backend="double")
    assert "/v1/embeddings" in server.http.get("/openapi.json").json()["paths"]
    job = server.client.submit("double", [[3, 4]])
    assert server.client.job(job["id"], wait=True)["status"] == "done"

    modelbay("import", folder({"handler.py": MEASURES_MEDIA, "model.yaml": "name: plain"}))
    modelbay("export", "plain", "--output", tmp_path / "sealed.age", "--encrypt-to", key)
    modelbay("start", "media", tmp_path / "sealed.age", "--name", "sealed")
    assert server.client.backend("media")["model"]["sealed"]
    pillow_heif.register_heif_opener()
    for kind in ("PNG", "JPEG", "HEIF"):
        PIL.Image.new("RGB", (64, 32), (200, 100, 50)).save(picture := io.BytesIO(), kind)
        reply = server.http.post("/api/v1/backends/media/predict", files={"file": picture.getvalue()})
        assert reply.json()["output"] == pytest.approx([64, 32, 200, 100, 50], abs=3), kind
    tone = 0.5 * np.sin(np.arange(44_100) / 10)
    for kind, channels in {"WAV": 1, "FLAC": 2, "MP3": 2, "OGG": 8}.items():
        soundfile.write(sound := io.BytesIO(), np.stack([tone] * channels, axis=1), 44_100, format=kind)
        seconds, loudness = server.output("media", sound.getvalue(), rate=16_000)
        assert (seconds, loudness) == pytest.approx((1, 0.5 / np.sqrt(2)), abs=0.02), kind

    modelbay("start", "embed", "hf:Xenova/all-MiniLM-L6-v2")
    assert_it_embeds(server)
    assert server.http.post("/v1/embeddings", json={"input": "a", "dimensions": 0}).status_code == 400
