"""What a backend's workers may take: memory, a device, an interpreter."""

import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from backends.devices.cuda import Cuda
from tests import bundles
from tests.servers import refused, run

# Holds the GIL while it holds the memory.
HUNGRY = """
    import ctypes

    class Model:
        def __init__(self, context):
            self.weights = b"x" * (context.options.get("weights", 0) << 20)

        def predict(self, items, contexts):
            blocks = [b"x" * (size << 20) for size in items]
            ctypes.PyDLL(None).usleep(300_000)
            return items
"""
WHERE = """
    import sys

    class Model:
        def predict(self, items, contexts):
            import only_there
            return [sys.prefix for item in items]
"""


@pytest.fixture
def hungry(server, folder, name):
    return server.add(folder({"handler.py": HUNGRY}), name)


def test_a_model_over_the_limit_does_not_load_and_the_old_settings_stay(server, hungry):
    with refused("load_failed", "outgrew memory_limit (200 MiB)"):
        server.client.start("b", hungry, memory_limit="200MiB", options={"weights": 300})
    server.client.start("b", hungry, device="cpu")
    with refused("load_failed", "outgrew memory_limit"):
        server.client.set("b", memory_limit="10MiB")
    assert (server.output("b", 1), server.client.backend("b")["settings"]["memory_limit"]) == (1, None)


@pytest.mark.slow
def test_only_a_request_that_is_over_the_limit_alone_is_refused(server, hungry):
    server.client.start("b", hungry, memory_limit="300MiB")
    assert server.client.predict_many("b", [150, 151, 152])["outputs"] == [150, 151, 152]
    pids = server.pids("b")
    assert server.client.predict_many("b", [150, 151, 152])["outputs"] == [150, 151, 152]
    assert server.pids("b") == pids  # The batches have become smaller.
    with ThreadPoolExecutor() as pool:
        large, small = (pool.submit(server.output, "b", size) for size in (400, 1))
        with refused("out_of_memory", "send a smaller one"):
            large.result()
        assert small.result() == 1


@pytest.mark.skipif(not Cuda().unavailable(), reason="there is a GPU")
def test_without_a_gpu_auto_says_so_and_cuda_is_refused(server, puppet):
    model = server.add(puppet())
    with refused("load_failed", "no NVIDIA GPU", "pip install 'modelbay[cuda]'"):
        server.client.start("b", model, device="cuda")
    status = server.client.start("b", model)
    assert status["device"] == status["workers"][0]["device"] == "cpu"
    assert "not cuda (no NVIDIA GPU was found)" in status["device_reason"]
    assert "no NVIDIA GPU" in " ".join(server.cli("status", "b").stdout.split())


def environment(folder, *search_path):
    """A virtual environment that borrows its packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    lines = [f"import site; site.addsitedir({str(each)!r})" for each in search_path]
    return bundles.write(packages, {"borrowed.pth": "\n".join(lines), "only_there.py": ""})


@pytest.mark.slow
def test_workers_run_in_the_environment_that_the_server_names(launch, folder, tmp_path):
    ours = sysconfig.get_path("purelib")
    environment(tmp_path / "other", ours)
    environment(tmp_path / "bare")
    older = environment(tmp_path / "older", ours)
    (older / "z.pth").write_text("import serving.worker.protocol as wire; wire.HELLO.fields.pop()")
    config = tmp_path / "settings.yaml"
    config.write_text(
        "environments: {3.10: other, direct: other/bin/python, bare: bare, older: older, gone: gone}"
    )
    server, source = (
        launch("--config", config),
        folder({"handler.py": WHERE, "model.yaml": "examples: [input: 1]"}),
    )
    model = server.add(source)
    assert server.cli("start", "b", model, "--environment", "3.10").returncode == 0
    assert server.output("b", 1) == str(tmp_path / "other")
    assert run("check", source, "--environment", "direct", "--config", config).returncode == 0
    for wanted, code, words in [
        (None, "load_failed", ['"only_there" is not installed']),
        ("bare", "load_failed", ['"bare" needs the same release of modelbay', "No module named"]),
        ("older", "load_failed", ['"older" needs the same release of modelbay']),
        ("gone", "load_failed", ["has no interpreter"]),
        ("dirct", "invalid_input", ['did you mean "direct"']),
        (sys.executable, "invalid_input", ["environment"]),
    ]:
        with refused(code, *words):
            server.client.set("b", environment=wanted)
    with refused("invalid_input", "unknown environment"):
        server.client.start("c", model, environment="absent", lazy=True)
    assert [(each["id"], server.output("b", 1)) for each in server.client.backends()] == [
        ("b", str(tmp_path / "other"))
    ]
