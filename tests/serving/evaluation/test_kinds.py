"""Sets for other kinds of model than a handler's classifier, and a plugin's metric."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

from tests import bundles
from tests.servers import refused

pytestmark = pytest.mark.slow

BRIGHTNESS = """
import io
from PIL import Image

class Model:
    def predict(self, items, contexts):
        limit = contexts[0].options["limit"]
        shades = [Image.open(io.BytesIO(item)).getpixel((0, 0)) for item in items]
        return ["light" if shade > limit else "dark" for shade in shades]
"""


def write_set(path, rows):
    path.write_text(
        "".join(json.dumps({"input": input, "expected": expected}) + "\n" for input, expected in rows)
    )
    return path


def test_a_folder_of_pictures(server, folder, name, tmp_path):
    for label, shade in [("dark", 10), ("dark", 90), ("light", 160), ("light", 250)]:
        (tmp_path / "set" / label).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(tmp_path / "set" / label / f"{shade}.png")
    old, new = (
        server.add(folder({"handler.py": BRIGHTNESS, "model.yaml": f"options: {{limit: {limit}}}"}), name)
        for limit in (128, 200)
    )
    server.client.start("b", old)
    server.client.set_evaluation("b", tmp_path / "set")
    report = server.client.compare("b", new)["evaluation"]
    [row] = report["regressions"]
    assert (report["active"], report["candidate"], row["row"], row["candidate"]) == (
        1,
        0.75,
        "light/160.png",
        "dark",
    )


def test_a_tensor_model_as_a_classifier_and_as_a_regressor(server, folder, name, tmp_path):
    doubles = bundles.onnx_model()
    negates = bundles.onnx_model([("Neg", ["x"], ["y"])])
    old, new = (
        server.add(folder({"model.onnx": model.SerializeToString()}), name) for model in (doubles, negates)
    )
    server.client.start("b", old)
    server.client.set_evaluation("b", write_set(tmp_path / "classes", [([[1, 2]], 1), ([[4, 3]], 0)]))
    with refused("evaluation_refused", "accuracy on 2 rows is 0, against the active version's 1"):
        server.client.switch("b", new)
    server.client.set_evaluation("b", write_set(tmp_path / "numbers", [([[1, 2]], [2, 5])]), metric="mae")
    with refused("evaluation_refused", "mae on 1 rows is 5, against the active version's 0.5"):
        server.client.switch("b", new)


def test_the_manuals_metric_works_as_a_plugin(launch, folder, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/plugins.md").read_text()
    plugin = folder(
        {
            "rmse.py": re.search(r"(?s)## Metric.*?```python\n(.*?)```", manual)[1],
            "rmse-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: rmse\nVersion: 1\n",
            "rmse-1.dist-info/entry_points.txt": "[modelbay]\nrmse = rmse\n",
        }
    )
    server = launch(PYTHONPATH=str(plugin))
    handler = (
        "class Model:\n    def predict(self, items, contexts):\n        return [{} * x for x in items]\n"
    )
    old, new = (server.add(folder({"handler.py": handler.format(factor)}), "m") for factor in (3, 2))
    server.client.start("b", old)
    server.client.set_evaluation("b", write_set(tmp_path / "set", [(1, 1), (7, 7)]), metric="rmse")
    report = server.client.switch("b", new)["rollout"]["evaluation"]
    assert (report["status"], report["active"], report["candidate"]) == ("passed", 10, 5)
