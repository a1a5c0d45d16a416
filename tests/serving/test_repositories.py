"""`modelbay serve` on a Triton repository, and the defaults that a bundle's own files bring."""

import pytest

from tests import bundles
from tests.servers import run

NAMED = """
    import numpy as np
    import triton_python_backend_utils as triton

    class TritonPythonModel:
        def initialize(self, args):
            self.name = np.array([args["model_name"]], object)

        def execute(self, requests):
            return [triton.InferenceResponse([triton.Tensor("y", self.name)]) for _ in requests]
"""
CONFIG = """
    backend: "python"
    input { name: "x" data_type: TYPE_FP32 dims: 1 }
    output { name: "y" data_type: TYPE_STRING dims: 1 }
"""
ENSEMBLE = 'platform: "ensemble" ensemble_scheduling { step { model_name: "first" } }'
X = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}


def test_each_model_of_a_repository_is_served_or_shows_why_not(launch, folder):
    repository = folder(
        {
            "README.md": "Our models.",
            **{"first/config.pbtxt": CONFIG, "first/3/model.py": NAMED},
            **{"second/config.pbtxt": CONFIG, "second/1/model.py": NAMED},
            "both/config.pbtxt": ENSEMBLE,
            **{"stateful/config.pbtxt": "sequence_batching {}", "stateful/1/model.pt": "weights"},
        }
    )
    server = launch(repository, "--max-queue", "7")
    for id, version in (("first", "3"), ("second", "1")):
        answer = server.http.post(f"/v2/models/{id}/versions/{version}/infer", json=X).json()
        assert (answer["model_version"], answer["outputs"][0]["data"]) == (version, [id])
        assert server.client.backend(id)["settings"]["max_queue"] == 7
    for id, cause in (("both", "ensemble"), ("stateful", "sequence_batching")):
        refusal = server.client.backend(id)
        assert refusal["state"] == "Error"
        assert cause in refusal["last_error"]


@pytest.mark.slow
def test_a_repository_around_one_model_file_keeps_its_id(launch, tmp_path):
    files = {
        "net/config.pbtxt": 'backend: "onnxruntime"',
        "net/2/model.onnx": bundles.onnx_model().SerializeToString(),
    }
    server = launch(bundles.write(tmp_path / "models", files))
    [backend] = server.client.backends()
    assert (backend["id"], backend["model"]["name"], backend["model"]["version"]) == ("models", "models", "1")
    assert server.http.get("/v2/models/net/versions/2/ready").status_code == 200

    server.stop()
    server = launch(bundles.write(tmp_path / "models", {"net/3/model.onnx": files["net/2/model.onnx"]}))
    [backend] = server.client.backends()
    assert (backend["id"], backend["model"]["version"]) == ("models", "3")
    assert server.http.get("/v2/models/net/versions/3/ready").status_code == 200


@pytest.mark.slow
def test_a_model_keeps_its_id_when_only_one_file_is_left_of_its_repository(launch, tmp_path):
    files = dict.fromkeys(["net/1/model.onnx", "net/2/model.onnx"], bundles.onnx_model().SerializeToString())
    repository = bundles.write(tmp_path / "models", files | {"net/config.pbtxt": 'backend: "onnxruntime"'})
    launch(repository).stop()
    (repository / "net/1/model.onnx").unlink()
    assert [backend["id"] for backend in launch(repository).client.backends()] == ["net"]


@pytest.mark.slow
def test_what_cannot_be_served_at_all_stops_the_command(folder, tmp_path):
    repository = folder({"a/config.pbtxt": ENSEMBLE, "b/config.pbtxt": ENSEMBLE})
    for arguments, words in (([repository], "b: "), (["--workers", 2], "none is given")):
        done = run("serve", "--port", 0, "--storage", tmp_path / "storage", *arguments)
        assert done.returncode == 1
        assert words in done.stderr


def test_a_versions_defaults_go_with_it_and_yield_to_the_backends_settings(server, folder, name):
    def version(number, config="", code=""):
        return server.add(folder({"config.pbtxt": CONFIG + config, f"{number}/model.py": NAMED + code}), name)

    def setting(key):
        return server.client.backend(name)["settings"][key]

    pair = version(5, "instance_group { count: 2 kind: KIND_CPU }")
    server.client.start(name, pair, lazy=True)
    assert (pair, setting("workers"), setting("device")) == (f"{name}:5", 2, "cpu")
    server.client.set(name, max_workers=1)  # It would clash with two workers.
    assert (setting("workers"), setting("device")) == (1, "cpu")
    server.client.set(name, max_workers=None)
    assert setting("workers") == 2

    edited = version(5, code="    # Edited.")
    server.client.switch(name, edited)
    assert (edited, setting("workers"), setting("device")) == (f"{name}:6", 1, "auto")
    ready = {
        label: server.http.get(f"/v2/models/{name}/versions/{label}/ready").status_code for label in "456"
    }
    assert ready == {"4": 404, "5": 200, "6": 200}
    server.client.rollback(name)
    assert setting("workers") == 2
