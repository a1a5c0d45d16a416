"""The Dockerfile's steps, run in a clean folder. `tests/dockerfiles.py` says what stands in for what."""

import configparser
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from settings.loading import load_settings
from tests import bundles, dockerfiles
from tests.dockerfiles import Image, NotUnderstood

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
PACKAGES = ("modelbay", "serving", "backends", "storage", "settings")


def files_in(folder, *tops):
    found = (path for top in tops or ["."] for path in (folder / top).rglob("*"))
    return {str(path.relative_to(folder)) for path in found if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return dockerfiles.copy_context(ROOT, tmp_path_factory.mktemp("docker") / "context")


@pytest.fixture(scope="module")
def image(context):
    return Image(DOCKERFILE, context, context.parent, EXTRAS="onnx")


@pytest.mark.slow
def test_the_image_serves_a_model_and_keeps_it_in_its_volume(image, launch, folder):
    token = {"MODELBAY_TOKEN": "secret"}
    command = image.launcher(MODELBAY_HOST="127.0.0.1", MODELBAY_PORT="0", **token)
    before = files_in(image.root)
    server = launch(command=command, **token)
    server.client.start("b", server.add(folder({"model.onnx": bundles.onnx_model().SerializeToString()})))
    assert server.output("b", [[1, 2]]) == {"y": [[2, 4]]}
    assert server.http.get("/openapi.json").is_success
    assert server.stop() == 0

    # The image's user can write nowhere else.
    [volume] = image.volumes
    assert {f"/{Path(file).parts[0]}" for file in files_in(image.root) - before} == {volume}
    assert launch(command=command, **token).output("b", [[3, 4]]) == {"y": [[6, 8]]}


@pytest.mark.slow
def test_the_image_has_every_file_of_the_packages_but_no_sources(image, context):
    [installed] = image.root.glob("opt/modelbay/lib/*/site-packages")
    assert files_in(installed, *PACKAGES) == files_in(context, *PACKAGES)
    assert not image.path("/source").exists()
    assert not [*installed.glob("torch*")]


@pytest.mark.slow
def test_the_images_user_port_and_python_fit_the_server(image):
    [added] = image.calls("useradd")
    assert added[added.index("--uid") + 1] == image.user != "0"
    assert [added[added.index("--home-dir") + 1]] == [image.variables["HOME"]] == image.volumes
    [(mode, program)] = image.calls("chmod")
    assert (mode, image.path(program).name, image.path(program).exists()) == (
        "711",
        image.entrypoint[0],
        True,
    )

    settings = load_settings(None, image.variables | {"MODELBAY_TOKEN": "secret"}, {})
    assert (settings.host, [settings.port]) == ("0.0.0.0", image.ports)
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert image.python in SpecifierSet(setup["options"]["python_requires"])


def test_the_context_leaves_out_whatever_else_lies_in_a_checkout(folder, tmp_path):
    kept = {"setup.cfg", "serving/console/main.js"}
    others = (".env", ".git/config", ".venv/bin/python", "weights.onnx", "serving/api/__pycache__/app.py")
    files = dict.fromkeys([*kept, *others], "") | {".dockerignore": (ROOT / ".dockerignore").read_text()}
    assert files_in(dockerfiles.copy_context(folder(files), tmp_path / "context")) == kept


@pytest.mark.parametrize(
    "line",
    [
        "HEALTHCHECK CMD true",
        "FROM debian",
        "COPY --chown=1 . /source",
        "RUN --mount=type=cache,target=/cache true",
        "ENV A=${B:-c}",
        "CMD modelbay serve",
    ],
)
def test_an_instruction_that_is_not_understood_fails_the_build(tmp_path, line):
    with pytest.raises(NotUnderstood):
        Image(f"FROM python:3.11-slim\n{line}", tmp_path, tmp_path)


def test_a_program_that_has_no_stand_in_does_not_run(tmp_path):
    with pytest.raises(AssertionError, match=r"touch: (command )?not found"):
        Image("FROM python:3.11-slim\nRUN touch made", tmp_path, tmp_path)
