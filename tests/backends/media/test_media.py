import base64
import io

import numpy as np
import pytest
import soundfile
from PIL import Image

from backends.errors import InputError
from backends.media.decoding import decode_audio, decode_image


def saved(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


# How a camera stores an upright scene, for each value of the EXIF orientation tag.
STORED = {
    1: lambda scene: scene,
    2: np.fliplr,
    3: lambda scene: np.rot90(scene, 2),
    4: np.flipud,
    5: lambda scene: scene.swapaxes(0, 1),
    6: np.rot90,
    7: lambda scene: np.rot90(scene, 2).swapaxes(0, 1),
    8: lambda scene: np.rot90(scene, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_picture_comes_out_upright(kind, orientation):
    scene = np.zeros((32, 64, 3), np.uint8)
    scene[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    seen = decode_image(saved(Image.fromarray(STORED[orientation](scene)), kind, exif=exif))
    assert np.array_equal(np.asarray(seen) > 127, scene > 127)


def with_palette():
    picture = Image.new("P", (8, 8))
    picture.putpalette([10, 20, 30])
    return picture


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Image.new("LA", (8, 8), (0, 0))), (255, 255, 255)),
        (saved(with_palette(), "GIF"), (10, 20, 30)),
        (saved(with_palette(), transparency=0), (255, 255, 255)),
        (saved(Image.new("1", (8, 8), 1), "TIFF"), (255, 255, 255)),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("I;16", (8, 8), 100 * 257)), (100, 100, 100)),
        (saved(Image.new("I;16B", (8, 8), 100 * 257), "TIFF"), (100, 100, 100)),
        (saved(Image.new("F", (8, 8), 0.2), "TIFF"), (51, 51, 51)),
        (saved(Image.new("LAB", (8, 8), (255, 128, 128)), "TIFF"), (255, 255, 255)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_other_modes_and_depths_give_what_a_person_sees(content, colour):
    picture = decode_image(content)
    assert (picture.mode, picture.getpixel((4, 4))) == ("RGB", pytest.approx(colour, abs=1))


def test_a_picture_may_come_as_text():
    text = base64.b64encode(saved(Image.new("RGB", (3, 2)))).decode()
    forms = [text, {"b64": text}, f"data:image/png;base64,{text}"]
    assert [decode_image(form).size for form in forms] == [(3, 2)] * 3


def test_a_path_or_a_url_is_never_opened(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "cat.png")
    for text in (
        str(tmp_path / "cat.png"),
        (tmp_path / "cat.png").as_uri(),
        "http://host.invalid/cat.png",
        "",
    ):
        for decode in (decode_image, lambda item: decode_audio(item, 16000)):
            with pytest.raises(InputError, match="never opens"):
                decode(text)


@pytest.mark.parametrize(
    "content", [b"", b"%!PS-Adobe-3.0 EPSF-3.0", saved(Image.effect_noise((64, 64), 50))[:200]]
)
def test_other_bytes_are_refused(content):
    with pytest.raises(InputError, match="picture"):
        decode_image(content)
    with pytest.raises(InputError, match="sound"):
        decode_audio(content, 16000)


@pytest.mark.parametrize(("kind", "subtype"), [("WAV", "PCM_16"), ("WAV", "FLOAT"), ("FLAC", "PCM_24")])
def test_sound_becomes_mono_at_the_models_rate(kind, subtype):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    buffer = io.BytesIO()
    soundfile.write(buffer, np.stack([tone(44100), 0 * tone(44100)], axis=1), 44100, subtype, format=kind)
    np.testing.assert_allclose(
        decode_audio(buffer.getvalue(), 16000)[99:-99], tone(16000)[99:-99] / 2, atol=1e-3
    )
