"""`modelbay init`, and completion in the shell."""

import io
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests import bundles
from tests.backends.triton_folders.folders import DOUBLE, graph
from tests.servers import COMMAND, environment, refused, run

pytestmark = pytest.mark.slow


def uncomment(file, pattern):
    file.write_text(re.sub(pattern, lambda found: re.sub(r"(?m)^# ?", "", found[0]), file.read_text()))


def test_a_model_gets_an_example_and_comments_that_work_when_used(server, folder):
    source = folder({"net.onnx": bundles.onnx_model().SerializeToString(), "classes.txt": "no\r\nyes\r\n"})
    assert run("init", cwd=source).stdout.startswith("Wrote model.yaml and handler.py (onnx)")
    assert 'Input "x": float32, shape ["batch", 2].' in (source / "handler.py").read_text()
    server.client.start("b", server.add(source))
    assert server.client.examples("b")["examples"][0]["input"] == {"x": [[1, 1]]}
    assert (server.client.examples("b")["made_up"], server.output("b", [[1, 2]])) == (False, {"y": [[2, 4]]})

    uncomment(source / "model.yaml", r"(?m)^# (version|labels|threshold|mapping|requires|options):.*")
    (source / "model.yaml").write_text((source / "model.yaml").read_text().replace("{cat:", "{yes:"))
    server.client.switch("b", server.add(source, "other"), force=True)
    assert [each["label"] for each in server.output("b", [[1, 2]])] == ["another name"]
    uncomment(source / "handler.py", r"(?m)^# def .*(\n#.*)*")
    server.client.switch("b", server.add(source, "third"), force=True)
    assert server.output("b", [[1, 2]]) == {"result": {"y": [[2, 4]]}}


@pytest.mark.parametrize(
    ("kind", "shape", "pixel"),
    [("FLOAT", ["n", 3, 4, 6], 1.0), ("UINT8", [1, 4, 6, 3], 255), ("FLOAT", [1, 1, 40, 60], 1.0)],
)
def test_a_model_that_takes_pictures_gets_an_option_for_their_layout(server, folder, kind, shape, pixel):
    model = bundles.onnx_model([("Identity", ["x"], ["y"])], {"x": (kind, shape)})
    source = folder({"model.onnx": model.SerializeToString()})
    assert "check `options.image`" in run("init", source).stderr
    uncomment(source / "model.yaml", r"(?m)^# options:(\n#(?! +(mean|std): \[).*)*")
    server.client.start("b", server.add(source))
    Image.new("RGB", (50, 70), "white").save(picture := io.BytesIO(), "PNG")
    assert server.output("b", picture.getvalue())["y"] == [[[[pixel] * shape[3]] * shape[2]] * shape[1]]


@pytest.mark.parametrize("channels", [3, "num_channels"])
def test_a_picture_classifier_gets_no_handler_and_no_guess_is_applied(server, folder, channels):
    nodes = [("GlobalAveragePool", ["x"], ["pooled"]), ("Flatten", ["pooled"], ["y"])]
    model = bundles.onnx_model(nodes, {"x": ("FLOAT", ["n", channels, "h", "w"])}, {"y": ("FLOAT", ["n", 3])})
    source = folder({"model.onnx": model.SerializeToString()})
    assert run("init", source).stdout.startswith("Wrote model.yaml (onnx)")
    Image.new("RGB", (50, 70), "black").save(picture := io.BytesIO(), "PNG")
    server.client.start("b", server.add(source))
    with refused("invalid_input", "options: {image:"):
        server.output("b", picture.getvalue())
    uncomment(source / "model.yaml", r"(?m)^# options:(\n#.*)*")
    server.client.start("c", server.add(source, "other"))
    normalised = [-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225]
    assert server.output("c", picture.getvalue())["y"] == [pytest.approx(normalised, abs=1e-3)]


def test_a_new_folder_gets_a_model_to_fill_in(server, tmp_path):
    source = tmp_path / "my 'first' model"
    assert run("init", source).stdout.endswith(f"""check '{tmp_path}/my '"'"'first'"'"' model'\n""")
    server.client.start("b", server.add(source))
    assert server.output("b", [1]) == {"echo": [1]}


@pytest.mark.parametrize("file", ["checkpoint.pth", "model.safetensors"])
def test_bare_weights_get_a_structure_to_fill_in(tmp_path, file):
    import safetensors.torch
    import torch

    save = torch.save if file.endswith(".pth") else safetensors.torch.save_file
    save(torch.nn.Linear(2, 1).state_dict(), tmp_path / file)
    assert run("init", tmp_path).stdout.startswith("Wrote model.yaml, handler.py and model.py (torch)")
    draft = (tmp_path / "model.py").read_text()
    (tmp_path / "model.py").write_text(re.sub("raise .*", "return torch.nn.Linear(2, 1)", draft))
    assert "loads (torch" in run("check", tmp_path).stdout


def test_of_several_pickles_none_is_guessed_to_be_the_model(folder):
    source = folder({"label_encoder.pkl": "large" * 9, "Model's.pkl": "small"})
    assert "(Model's.pkl, label_encoder.pkl); set options.file" in run("init", source).stderr


def test_it_keeps_what_is_there_and_says_what_does_not_load(folder):
    source = folder({"handler.py": "class Model:\n    def __init__(self, c): 1 / 0\n    predict = None"})
    before = (source / "handler.py").read_text()
    result = json.loads(run("init", source, "--json").stdout)
    assert (result["written"], result["impl"]) == (["model.yaml"], "python")
    assert "ZeroDivisionError" in result["problem"]
    again = run("init", source)
    assert (again.returncode, "already has model.yaml and handler.py" in again.stderr) == (1, True)
    assert (source / "handler.py").read_text() == before


def test_a_triton_folder_gets_no_handler(folder):
    source = folder(
        {"config.pbtxt": 'name: "twice" ' + DOUBLE, "1/model.onnx": graph(), "2/model.onnx": graph()}
    )
    assert run("init", source).stdout.startswith("Wrote model.yaml (onnx)")
    assert 'name: "twice"' in (source / "model.yaml").read_text()


def test_a_triton_repository_is_left_alone(folder):
    refusal = run("init", folder({"a/1/model.onnx": "", "b/1/model.onnx": ""}))
    assert (refusal.returncode, "Triton model repository" in refusal.stderr) == (1, True)


def test_an_archives_own_model_yaml_is_kept_and_ours_takes_the_other_name(folder):
    manifest = {
        "runtime": "python",
        "model": {"modelName": "m", "handler": "handler.py", "configFile": "model.yaml"},
    }
    files = {"handler.py": "def handle(data, context): return data", "model.yaml": "batchSize: 2"}
    source = folder(files | {"MAR-INF/MANIFEST.json": json.dumps(manifest)})
    done = run("init", source)
    assert (done.stdout.splitlines()[0], "not load" in done.stderr) == ("Wrote model.yml (torchserve)", False)
    assert (source / "model.yaml").read_text() == "batchSize: 2"


def test_bash_completes_commands_flags_backends_and_versions(server, puppet, name):
    server.client.start("reviews", server.add(puppet(mark=1)))
    server.add(puppet(mark=2))
    path = f"{Path(COMMAND).parent}:{os.environ['PATH']}"
    variables = environment(PATH=path, MODELBAY_URL=server.url)

    def offered(*words):
        """The words are as bash splits them."""
        script = (
            'source <(modelbay --show-completion); COMP_WORDS=(modelbay "$@"); COMP_CWORD=$#;'
            '_modelbay_completion modelbay; echo "${COMPREPLY[@]}"'
        )
        result = subprocess.run(
            ["bash", "-c", script, "-", *words], env=variables, capture_output=True, text=True
        )
        assert result.stderr == ""
        return result.stdout.split()

    assert offered("rol") == ["rollback"]
    assert offered("switch", "--can") == ["--canary"]
    assert offered("logs", "") == ["reviews"]
    assert offered("switch", "reviews", name[:5]) == [f"{name}:1", f"{name}:2"]
    assert offered("rm", name, ":") == ["1", "2"]
    variables["MODELBAY_URL"] = "not a url"
    assert offered("logs", "") == []
    assert offered("logs", "--url", *re.split("(:)", server.url), "re") == ["reviews"]
