"""The server's limits on pictures and sounds reach its workers."""

import io

import pytest
from PIL import Image

from tests.servers import refused, run

HANDLER = """
class Model:
    def predict(self, items, contexts):
        return [[*each.image(item).size, each.max_audio_seconds] for item, each in zip(items, contexts)]
"""


def png(width, height):
    buffer = io.BytesIO()
    Image.new("RGB", (width, height)).save(buffer, "PNG")
    return buffer.getvalue()


def test_an_operator_sets_the_limits(launch, folder):
    server = launch(MODELBAY_MAX_IMAGE_PIXELS="99", MODELBAY_MAX_AUDIO_SECONDS="1.5")
    server.client.start("sizes", server.add(folder({"handler.py": HANDLER})))
    assert server.output("sizes", png(9, 11)) == [9, 11, 1.5]
    with refused("invalid_input", "max_image_pixels (99)"):
        server.output("sizes", png(10, 10))


@pytest.mark.slow
def test_check_applies_the_limits_of_the_settings_file_and_the_environment(folder, tmp_path):
    bundle = folder({"handler.py": HANDLER, "a.png": png(10, 10), "model.yaml": "examples: [{file: a.png}]"})
    (tmp_path / "settings.yaml").write_text("max_image_pixels: 99")
    for checked in (
        run("check", bundle, "--config", tmp_path / "settings.yaml"),
        run("check", bundle, MODELBAY_MAX_IMAGE_PIXELS="99"),
    ):
        assert checked.returncode == 1
        assert "max_image_pixels (99)" in " ".join(checked.stderr.split())
