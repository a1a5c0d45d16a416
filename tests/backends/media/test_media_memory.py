"""Small files that decode to a lot. Each is decoded in a process of its own, whose peak is then known."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.backends.media.test_media import saved
from tests.backends.sounds import written

pytestmark = pytest.mark.slow

DECODE = """
import json, re, sys
from pathlib import Path
import av, PIL.Image, soxr
from backends.media import sound
from backends.media.decoding import decode_audio, decode_image
from backends.errors import InputError

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

def read_sound(*arguments):
    for _ in sound.decode_blocks(*arguments):
        pass

content, before, error = sys.stdin.buffer.read(), peak(), None
try:
    globals()[sys.argv[1]](content, *map(int, sys.argv[2:]))
except InputError as refusal:
    error = str(refusal)
print(json.dumps([peak() - before, error]))
"""


def growth(content, function, *arguments):
    """The bytes by which decoding raised the process's peak, and the refusal if there was one."""
    command = [sys.executable, "-c", DECODE, function, *map(str, arguments)]
    return json.loads(subprocess.run(command, input=content, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("1", {"transparency": 0}), ("I;16", {})])
def test_a_picture_takes_its_decoded_size_and_one_result(mode, options):
    grown, error = growth(saved(Image.new(mode, (5000, 4000)), compress_level=1, **options), "decode_image")
    decoded = {"RGBA": 4, "1": 1, "I;16": 2}[mode]
    assert error is None
    assert grown < 1.5 * (decoded + 4) * 5000 * 4000


@pytest.mark.parametrize("rate", [48_000, 50])
def test_a_sound_takes_one_array_at_the_models_rate(rate):
    grown, error = growth(written(np.zeros(900 * rate, np.int16), rate, "FLAC"), "decode_audio", 16_000)
    assert error is None
    assert grown < 1.7 * 4 * 900 * 16_000


@pytest.mark.parametrize("rate", [48_000, 50])
def test_a_sound_is_read_in_far_less_memory_than_its_samples_take(rate):
    grown, error = growth(written(np.zeros(900 * rate, np.int16), rate, "FLAC"), "read_sound", 16_000, 1800)
    assert error is None
    assert grown < 0.6 * 4 * 900 * 16_000


def test_a_sound_past_the_limit_is_refused_before_memory_is_spent():
    content = written(np.zeros(1801 * 16_000, np.int16), 16_000, "FLAC")
    grown, error = growth(content, "read_sound", 16_000, 1800)
    assert "max_audio_seconds" in error
    assert grown < 0.3 * 4 * 1800 * 16_000
