"""Install into clean environments outside the checkout, as users do."""

import configparser
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests import bundles
from tests.servers import refused

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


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


def declared(extra=None):
    """The requirements in setup.cfg: the package's own, or an extra's."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = setup["options.extras_require"][extra] if extra else setup["options"]["install_requires"]
    return [Requirement(line) for line in lines.splitlines() if line]


def install(environment, *requirements, constraints=ROOT / "constraints.txt"):
    if not environment.exists():
        call(sys.executable, "-m", "venv", "--without-pip", environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    call(*pip, "install", "--no-compile", "--constraint", constraints, *requirements)
    return environment / "bin/modelbay"


def test_a_wheel_serves_a_model_without_torch(wheel, launch, folder, tmp_path):
    command = install(tmp_path / "environment", f"{wheel}[onnx]")
    (tmp_path / "double.onnx").write_bytes(bundles.onnx_model().SerializeToString())
    server = launch(tmp_path / "double.onnx", command=command)
    assert server.output("double", [[1, 2]]) == {"y": [[2, 4]]}
    assert all(server.http.get(path).is_success for path in ("/", "/console/main.js", "/console/icon.svg"))
    server.client.start("embed", server.add("hf:Xenova/all-MiniLM-L6-v2"))
    reply = server.http.post("/v1/embeddings", json={"input": ["a cat", "a kitten", "tax law"]}).json()
    cat, kitten, law = (np.array(each["embedding"]) for each in reply["data"])
    assert np.linalg.norm(cat - kitten) < np.linalg.norm(cat - law)
    with refused("load_failed", "pip install 'modelbay[cpu]'"):
        server.client.start("b", server.add(folder({"model.pt2": b"0"})))


def test_a_git_url_serves_a_model_and_takes_a_plugin(repository, launch, folder, tmp_path):
    command = install(tmp_path / "environment", f"git+{repository.as_uri()}")
    install(tmp_path / "environment", repository / "examples/modelbay-lookup")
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
