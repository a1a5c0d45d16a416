"""The `modelbay` command, and the client behind it."""

import json
import os
import pty
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

from serving.client.hub import _wanted_files
from tests import bundles
from tests.servers import COMMAND, environment, refused, run

MODEL = bundles.onnx_model().SerializeToString()
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
def test_a_days_work(server, puppet, name, tmp_path):
    def out(*arguments, stderr="", **more):
        result = server.cli(*arguments, **more)
        assert (result.returncode, result.stderr) == (0, stderr)
        return result.stdout

    assert out("import", puppet(mark=1)).startswith(f"Imported {name}:1 (python, ")
    assert "already there" in out("import", puppet(mark=1))
    assert out("start", "b", name, "--max-queue", 9) == f"b is running {name}:1\n"
    skipped = "WARNING: replay skipped: there are no recent requests\n"
    assert (
        out("switch", "b", puppet(mark=2), "--strategy", "replace", stderr=skipped)
        == f"b is running {name}:2\n"
    )
    assert json.loads(out("predict", "b", "some [bold]text")) == {"echo": "some [bold]text", "mark": 2}
    assert json.loads(out("predict", "b", "-", "--json", input='{"input": [1]}'))["output"]["echo"] == [1]
    assert out("status").splitlines()[1].split() == ["b", "Running", f"{name}:2", "1", "cpu", "0"]
    assert out("rollback", "b") == out("restart", "b") == f"b is running {name}:1\n"
    settings = json.loads(out("set", "b", "--option", "mark=x", "--max-queue", "default", "--json"))[
        "settings"
    ]
    assert (settings["options"], settings["max_queue"]) == ({"mark": "x"}, 8192)
    assert "Cleaned" in out("status", "b")
    assert [line.split()[1] for line in out("models", name).splitlines()] == ["VERSION", "1", "2"]
    assert out("verify", name).split()[2:] == [f"{name}:2", "ok"]
    out("export", name, "-o", tmp_path / "two.zip")
    assert out("stop", "b") == "Stopped b\n"
    assert out("prune", name, "--keep", 1) == "Deleted: 1. Kept: 2.\n"
    assert out("rm", f"{name}:2") == f"Deleted {name}:2\n"
    assert json.loads(out("import", tmp_path / "two.zip", "--json"))["version"] == "2"
    assert ["runtime", "onnx", "yes"] in [line.split() for line in out("plugins").splitlines()]


@pytest.mark.parametrize(
    ("flags", "threshold", "mapping"),
    [
        (["--threshold", "0.5"], [0.5, 0.5], None),
        (["--threshold", ".5"], [0.5, 0.5], None),
        (["--threshold", "0.1, 0.2", "--mapping", "no,1"], [0.1, 0.2], ["no", "1"]),
        (["--threshold", "cat, tabby=0.3", "--mapping", "dog=[red]x"], [0.3, 0], ["cat, tabby", "[red]x"]),
    ],
)
def test_distro(server, folder, name, flags, threshold, mapping):
    server.add(folder({"model.onnx": MODEL, "model.yaml": 'labels: ["cat, tabby", dog]'}), name)
    shown = server.cli("distro", name, *flags).stdout
    version = server.client.model(name)
    assert (version["threshold"], version["mapping"]) == (threshold, mapping)
    assert shown.splitlines()[2].split() == ["dog", str(float(threshold[1])), (mapping or ["dog"])[-1]]


@pytest.mark.slow
def test_a_tensor_model_shows_its_signature_and_that_it_ignores_a_distro(server, folder, name):
    server.client.start("b", server.add(folder({"model.onnx": MODEL}), name))
    rows = [line.split(maxsplit=1) for line in server.cli("status", "b").stdout.splitlines()]
    assert ["inputs", "x (float32 [batch, 2])"] in rows
    assert ["outputs", "y (float32 [batch, 2])"] in rows
    assert 'changes no answer of "b"' in server.cli("distro", name, "--threshold", "0.5").stderr
    server.client.switch("b", server.add(folder({"model.onnx": MODEL, "model.yaml": "labels: [a, b]"}), name))
    assert server.cli("distro", name, "--threshold", "0.5").stderr == ""


@pytest.mark.slow
def test_errors_are_one_line_with_a_failing_status(server, folder, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cases = {
            "is `modelbay serve` running": ["models", "--url", f"127.0.0.1:{unused.getsockname()[1]}"],
            "there is no backend": ["stop", "no\nsuch"],
            "is not a name": ["stop", ".."],
            "No such file": ["import", tmp_path / "absent"],
            "no runtime recognises": ["import", folder({"notes.txt": "a"})],
            "workers: Input should be": ["start", "b", "m", "--workers", "many"],
            "no readable file": ["predict", "b", "cat.jpg"],
            "Missing option": ["export", "m"],
            "No such command": ["sevre"],
        }
        for cause, arguments in cases.items():
            result = server.cli(*arguments)
            assert result.returncode in (1, 2)
            assert (result.stdout, len(result.stderr.splitlines())) == ("", 1), result.stderr
            assert cause in result.stderr


@pytest.mark.slow
def test_check_needs_no_server(puppet):
    good = run("check", EXAMPLES / "word-count")
    assert (good.returncode, good.stdout) == (0, "word-count loads (python, custom, cpu); 1 example passed\n")
    bad = run("check", puppet({"examples": [{"input": 1, "output": 2}]}))
    assert bad.returncode == 1
    assert "example 1 gave the wrong output" in bad.stderr


@pytest.mark.slow
def test_a_terminal_shows_progress(server, puppet):
    watching, terminal = pty.openpty()
    command = [COMMAND, "start", "b", puppet({"examples": [{"input": 1}]}, delay=1), "--url", server.url]
    process = subprocess.Popen(
        command, stdout=terminal, stderr=terminal, env=environment(TERM="xterm", COLUMNS="200")
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(watching, 4096):
            shown += chunk
    os.close(watching)
    assert process.wait() == 0
    assert b"Importing" in shown
    assert b"preheating" in shown


def test_a_hugging_face_cache_folder_is_packed_as_real_bytes(server, folder, name, tmp_path):
    cache = bundles.write(tmp_path / f"models--org--{name}", {"blobs/abc": MODEL, "refs/main": "123"})
    (cache / "snapshots/123").mkdir(parents=True)
    (cache / "snapshots/123/model.onnx").symlink_to("../../blobs/abc")
    versions = [server.client.import_model(path) for path in (cache, cache / "snapshots/123")]
    assert versions[0] == versions[1]
    assert (versions[0]["name"], versions[0]["size"]) == (name, len(MODEL))
    (cache / "blobs/abc").unlink()
    with refused("invalid_input", "model.onnx", "broken link"):
        server.add(cache)


def test_an_onnx_file_brings_its_external_data_or_is_refused(server, name, tmp_path):
    weights = onnx.numpy_helper.from_array(np.float32([10, 20]), "w")
    model = bundles.onnx_model([("Add", ["x", "w"], ["y"])], weights=[weights])
    onnx.save(
        model, tmp_path / f"{name}.onnx", save_as_external_data=True, location="w.data", size_threshold=0
    )
    server.client.start("b", server.add(tmp_path / f"{name}.onnx"))
    assert server.output("b", np.ones((1, 2))) == {"y": [[11, 21]]}
    (tmp_path / "w.data").unlink()
    with refused("invalid_bundle", '"w.data", which is missing'):
        server.add(tmp_path / f"{name}.onnx")


@pytest.mark.parametrize(
    ("weights", "chosen"),
    [
        (
            "model.safetensors pytorch_model.bin tf_model.h5 rust_model.ot onnx/model.onnx",
            "model.safetensors",
        ),
        ("pytorch_model.bin flax_model.msgpack training_args.bin", "pytorch_model.bin"),
        ("onnx/model.onnx onnx/model_quantized.onnx", "onnx/model.onnx"),
        (
            "model-1-of-1.safetensors model.safetensors.index.json pytorch_model.bin.index.json",
            "model-1-of-1.safetensors model.safetensors.index.json",
        ),
    ],
)
def test_only_one_format_of_weights_is_downloaded(folder, weights, chosen):
    small = ["config.json", "vocab.txt", "1_Pooling/config.json"]
    index = json.dumps({"weight_map": {"weight": "model-1-of-1.safetensors"}})

    def fetch(names):
        return folder({name: index if name.endswith(".index.json") else "{}" for name in names})

    wanted = _wanted_files([*small, *weights.split(), "runs/events.log"], fetch)
    assert wanted == sorted([*small, *chosen.split()])


def test_the_client_imports_in_an_application_with_its_own_settings(server, folder):
    application = folder({"settings.py": "OWN = 1", "storage.py": "OWN = 2"})
    code = (
        "import sys, settings, storage; from modelbay import Client;"
        f"print(Client({server.url!r}).health()['status'], settings.OWN, storage.OWN, 'numpy' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=application, capture_output=True, text=True)
    assert result.stdout == "ok 1 2 False\n", result.stderr
