"""Files that look meant for modelbay but are not read, and what a model warns of when it loads."""

import pytest

from serving.misnamed import warnings_about
from storage.records import Declared
from tests import bundles
from tests.servers import refused, run

MODEL = bundles.onnx_model().SerializeToString()
UNREAD = '"Model.yaml" is not read, because the name must be exactly model.yaml; rename it, and import again'
CAUTION = "[bold]beams are \\x1b[31mignored"
WARNS_AT_LOAD = {
    "wary-1.dist-info/METADATA": "Name: wary\nVersion: 1\n",
    "wary-1.dist-info/entry_points.txt": "[modelbay]\nwary = wary\n",
    "wary.py": """
        from modelbay import Runner, Runtime, hookimpl

        class Echo(Runner):
            def predict(self, items, contexts):
                return items

        class Wary(Runtime):
            name = "wary"

            def load(self, bundle, context):
                runner = Echo()
                runner.facts = {"warnings": 2 * ["[bold]beams are \\x1b[31mignored"]}
                return runner

        @hookimpl
        def modelbay_runtimes():
            return [Wary()]
    """,
}


def warned(result):
    assert result.returncode == 0, result.stderr
    assert "WARNING" not in result.stdout
    return [line.removeprefix("WARNING: ") for line in result.stderr.splitlines() if "WARNING" in line]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        *(
            (file, "must be exactly model.yaml")
            for file in (
                *("Model.yaml", "MODEL.YML", "model.Yaml", "model_yaml", "model-yml", "modelyaml"),
                *("model.yaml.", "model..yaml", "model,yaml", "model (1).yaml", "model.ymal", "model.yam"),
            )
        ),
        *((file, "a space") for file in ("model.yaml ", " model.yaml", "model .yaml", "model.yaml\xa0")),
        *((file, "second extension") for file in ("model.yaml.txt", "model.yml.txt", "model.yaml.yaml")),
        ("Model.YAML.TXT", "second extension"),
        ("Handler.py", "must be exactly handler.py"),
        ("handler.py.txt", "second extension"),
        ("handler.py.py", "second extension"),
        ("config/model.yaml", "move it"),
        ("a/b/Model.yml.txt", "move it"),
        ("src/handler.py", "move it"),
    ],
)
def test_a_near_miss_is_named_with_its_cause(file, words):
    [warning] = warnings_about(["model.onnx", file], Declared("onnx"))
    assert warning.startswith(f'"{file}" is not read, because')
    assert words in warning


def test_files_with_a_purpose_of_their_own_get_no_warning():
    others = ["model.py", "model.json", "model.txt", "model_config.yaml", "my_model.yaml", "data_handler.py"]
    backups = ["model.yaml.bak", "model.yaml~", "handler.pyc", "handler.pyi"]
    assert warnings_about([*others, *backups, "model.yaml/weights"], Declared("onnx")) == []
    assert warnings_about(["handler.py", "library/handler.py"], Declared("python")) == []
    assert warnings_about(["model.onnx", "hydra/model.yaml"], Declared("onnx", task="tensors")) == []


def test_the_api_shows_the_warning_and_the_file_stays_a_plain_file(server, name):
    version = server.upload(bundles.tar({"model.onnx": MODEL, "Model.yaml": "impl: torch"}), name=name)
    assert (version["warnings"], version["impl"]) == ([UNREAD], "onnx")
    assert version["size"] == len(MODEL) + len("impl: torch")
    assert server.client.models(name) == [version]
    assert server.upload(bundles.tar({"model.onnx": MODEL, "model.yaml": ""}), name=name)["warnings"] == []


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"Handler.py": bundles.PUPPET, "a": ""}, "no runtime recognises"),
        ({"handler.py.txt": bundles.PUPPET, "model.yaml": "impl: python"}, "needs a handler.py"),
        ({"model.yaml.txt": "options: {file: a.onnx}", "a.onnx": MODEL, "b.onnx": MODEL}, "options.file"),
    ],
)
def test_a_refusal_names_the_file_that_was_not_read(server, name, files, words):
    with refused("invalid_bundle", words, f'"{next(iter(files))}" is not read'):
        server.upload(bundles.tar(files), name=name)


@pytest.mark.slow
def test_the_commands_warn_of_an_unread_file_once(launch, folder):
    source = folder({"model.onnx": MODEL, "Model.yaml": "labels: [a, b]"})
    server = launch(source)
    assert server.log.count(UNREAD) == 1
    assert warned(run("check", source, "--json")) == [UNREAD]
    assert warned(server.cli("import", source, "--json")) == [UNREAD]
    assert warned(server.cli("start", "b", source)) == [UNREAD]
    assert warned(server.cli("switch", "b", source.name)) == [UNREAD]
    failed = server.cli("start", "c", source.name, "--option", "unknown=1")
    assert (failed.returncode, failed.stderr.count(UNREAD)) == (1, 1)


@pytest.mark.slow
def test_the_commands_pass_on_a_loads_warnings_once_as_text(launch, folder, puppet):
    plugin, source = str(folder(WARNS_AT_LOAD)), folder({"model.yaml": "impl: wary", "a": ""})
    server = launch(source, PYTHONPATH=plugin)
    assert warned(run("check", source, PYTHONPATH=plugin)) == [CAUTION]
    assert server.log.count(CAUTION) == 1
    assert warned(server.cli("status")) == [f"{source.name}: {CAUTION}"]
    assert warned(server.cli("start", "b", source)) == [CAUTION]
    assert warned(server.cli("status", "b", "--json")) == [CAUTION]
    skipped = "replay skipped: there are no recent requests"
    assert warned(server.cli("switch", "b", puppet(), "--canary", 50)) == [skipped]  # Not the old version's.
    assert warned(server.cli("promote", "b")) == [skipped]
    assert warned(server.cli("switch", "b", source)) == [skipped, CAUTION]
