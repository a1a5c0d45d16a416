"""HEIC, large pictures, and the limit on their size."""

import io
import struct
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from backends.errors import InputError
from backends.execution import aiserving
from backends.media.decoding import decode_image
from backends.messages import MediaLimits
from backends.plugins.context import Context
from tests.backends.media.test_media import STORED, saved
from tests.backends.sounds import written


def heic(pixels, mode="RGB", **options):
    buffer = io.BytesIO()
    pillow_heif.encode(mode, pixels.shape[1::-1], pixels.tobytes(), buffer, **{"quality": 95} | options)
    return buffer.getvalue()


def scene():
    pixels = np.zeros((96, 160, 3), np.uint8)
    pixels[:32, :32] = 255
    return pixels


def profile_with_red_and_green_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    renamed = profile.replace("sRGB".encode("utf-16-be"), "xRGB".encode("utf-16-be"))
    return renamed.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")


@pytest.mark.parametrize("orientation", STORED)
def test_a_heic_comes_out_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = io.BytesIO()
    stored = Image.fromarray(STORED[orientation](scene()))
    pillow_heif.from_bytes("RGB", stored.size, stored.tobytes()).save(content, exif=exif.tobytes())
    assert np.array_equal(np.asarray(decode_image(content.getvalue())) > 127, scene() > 127)


def test_a_heic_made_of_tiles_is_whole():
    content = heic(scene(), tile_size=64)
    assert b"grid" in content
    assert np.array_equal(np.asarray(decode_image(content)) > 127, scene() > 127)


def codes(primaries, transfer):
    return {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}


@pytest.mark.parametrize(
    ("mode", "stored", "options", "seen"),
    [
        ("RGB;16", [200 * 257, 100 * 257, 0], {}, (200, 100, 0)),
        ("I;16", [100 * 257], {}, (100, 100, 100)),
        ("L", [100], {}, (100, 100, 100)),
        ("RGBA", [255, 0, 0, 128], {}, (255, 127, 127)),
        ("RGBA;16", [0, 0, 0, 0], {}, (255, 255, 255)),
        ("RGB", [200, 50, 50], {"icc_profile": profile_with_red_and_green_swapped()}, (50, 200, 50)),
        ("RGB", [188, 106, 62], codes(12, 13), (200, 100, 50)),  # Display P3
        ("RGB;16", [round(0.58 * 65535)] * 3, codes(9, 16), (255, 255, 255)),  # ITU-R BT.2408's white in PQ,
        ("RGB;16", [round(0.38 * 65535)] * 3, codes(9, 18), (118, 118, 118)),  # and its 18% grey in HLG.
    ],
)
def test_a_heic_comes_out_in_eight_bit_srgb(mode, stored, options, seen):
    pixels = np.full((64, 64, len(stored)), stored, np.uint16 if "16" in mode else np.uint8)
    picture = decode_image(heic(pixels, mode, **options))
    assert (picture.mode, picture.getpixel((32, 32))) == ("RGB", pytest.approx(seen, abs=3))


def test_a_heic_that_was_cut_off_is_refused():
    with pytest.raises(InputError, match="damaged"):
        decode_image(heic(scene())[:-60])


@pytest.mark.parametrize("size", [(601, 700), (300_000, 2)])
def test_a_large_picture_has_the_pixels_that_pillow_gives_for_it_whole(size):
    picture = Image.frombytes("RGBA", size, np.random.default_rng(0).bytes(4 * size[0] * size[1]))
    profile = profile_with_red_and_green_swapped()
    on_white = Image.alpha_composite(Image.new("RGBA", size, "white"), picture).convert("RGB")
    expected = ImageCms.profileToProfile(on_white, io.BytesIO(profile), ImageCms.createProfile("sRGB"))
    assert decode_image(saved(picture, "TIFF", icc_profile=profile)).tobytes() == expected.tobytes()


def test_deep_greys_are_scaled_by_the_brightest_in_the_whole_picture():
    values = np.full((1000, 1000), 0.5, np.float32)
    values[-1, -1] = 510 * 1000
    values[0, 0] = 200 * 1000
    assert decode_image(saved(Image.fromarray(values), "TIFF")).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP", "ICO", "HEIC"])
def test_the_limit_is_exact_in_every_format(kind):
    pixels = np.zeros((64, 64, 3), np.uint8)
    content = heic(pixels) if kind == "HEIC" else saved(Image.fromarray(pixels), kind)
    assert decode_image(content, 4096).size == (64, 64)
    with pytest.raises(InputError, match=r"max_image_pixels \(4,095\)"):
        decode_image(content, 4095)


def test_a_bundle_may_have_its_own_backends_module(folder):
    code = """
from pathlib import Path
from backends.media import decoding
from backends.plugins import bundle_code
bundle_code.import_from_bundle(Path.cwd(), "backends")
picture, sound = Path("a.png").read_bytes(), Path("a.wav").read_bytes()
print(decoding.decode_image(picture).size, len(decoding.decode_audio(sound, 8000)))
"""
    files = {
        "backends.py": "",
        "a.png": saved(Image.new("RGBA", (3, 2))),
        "a.wav": written(np.zeros(9), 8000),
    }
    assert subprocess.check_output([sys.executable, "-P", "-c", code], cwd=folder(files)) == b"(3, 2) 9\n"


def icon_around_a_huge_png():
    png = saved(Image.new("1", (15_000, 15_000)), compress_level=1)
    return struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(png), 22) + png


def gif_with_a_huge_frame():
    content = saved(Image.new("P", (16, 16)), "GIF")
    return content.replace(
        b"," + struct.pack("<4H", 0, 0, 16, 16), b"," + struct.pack("<4H", 0, 0, 60_000, 60_000)
    )


def tiff_with_a_huge_tile():
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: 32_000, 323: 32_000, 324: 8, 325: 1}
    entries = b"".join(struct.pack("<2H2I", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("make", [icon_around_a_huge_png, gif_with_a_huge_frame, tiff_with_a_huge_tile])
def test_a_small_header_does_not_hide_a_huge_picture(make):
    with pytest.raises(InputError, match="max_image_pixels"):
        decode_image(make())


OPENS_IT_ITSELF = """
import io
from PIL import Image

class Model:
    def predict(self, items, contexts):
        return [Image.open(io.BytesIO(item)).size for item in items]
"""


def test_a_handler_that_uses_pillow_itself_obeys_the_limit(load, folder, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    model = load(folder({"handler.py": OPENS_IT_ITSELF}), worker={"media_limits": MediaLimits(20_000_000)})
    assert model(saved(Image.new("1", (5000, 4000)))) == [5000, 4000]
    assert "max_image_pixels" in model.refusal(saved(Image.new("1", (5000, 4001))))


def test_an_ai_serving_bundle_is_not_given_a_picture_past_the_limit(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    names = ("pre_dataprocess", "post_dataprocess")
    bundle = folder({f"{name}.py": f"def {name}(data): return {{'passby': 'reached'}}" for name in names})
    limited = Context(path=bundle, scratch=tmp_path, impl="rknn", max_image_pixels=99)
    runner = aiserving.adapt(None, limited)
    for name in names:
        del sys.modules[name]
    for content in (saved(Image.new("RGB", (9, 11))), b"not a picture"):
        assert runner.prepare(content, limited) == {"passby": "reached"}
    with pytest.raises(InputError, match=r"max_image_pixels \(99\)"):
        runner.prepare(saved(Image.new("RGB", (10, 10))), limited)


def test_a_picture_of_too_many_rows_is_refused(monkeypatch):
    """Each row costs memory of its own, however narrow it is."""
    monkeypatch.setattr("backends.media.pictures._MAX_SIDE", 100)
    file = io.BytesIO()
    Image.new("L", (1, 101)).save(file, "PNG")
    with pytest.raises(InputError, match="side of more than 100 pixels"):
        decode_image(file.getvalue())
