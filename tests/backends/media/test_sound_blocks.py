"""A sound that is decoded as it is read."""

import numpy as np
import pytest

from backends.errors import InputError
from backends.media import sound
from backends.media.decoding import decode_audio
from backends.runtimes.transformers.recording import Recording
from tests.backends.sounds import encoded, sweep, written


def test_the_start_of_a_sound_is_the_start_of_the_whole():
    tone = sweep(1, 44100)
    for content in (encoded(tone, 44100, "ipod", "aac"), written(tone, 44100) + written(tone, 8000)):
        start = decode_audio(content, 16000, max_samples=5000)
        np.testing.assert_array_equal(start, decode_audio(content, 16000)[:5000])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"not a sound", "not a sound"),
        (written(sweep(0, 8000), 8000), "no samples"),
        (written(sweep(2.5, 8000), 8000), "max_audio_seconds"),
    ],
    ids=["text", "empty", "long"],
)
def test_a_bad_sound_is_refused_as_its_blocks_are_read(content, words):
    with pytest.raises(InputError, match=words):
        list(sound.decode_blocks(content, 16000, 2))


def test_a_recording_holds_little_more_than_the_window_that_is_read():
    content = written(sweep(60, 8000), 8000)
    recording, passed = Recording(content, 8000, 60), []
    while len(window := recording.peek(40_000)):
        assert recording.nbytes < 2 * 4 * 40_000
        passed.append(window[:33_000])
        recording.advance(len(passed[-1]))
    np.testing.assert_array_equal(np.concatenate(passed), decode_audio(content, 8000))
    assert recording.seconds == 60


def test_a_file_of_many_packets_is_checked_in_parts_before_it_is_read(monkeypatch):
    monkeypatch.setattr(sound, "_PACKETS_A_TURN", 10)
    content = encoded(sweep(3, 16000), 16000, "ipod", "aac")
    recording = Recording(content, 16000, 60)
    checks = [recording.check() for _ in range(20)]
    assert checks == sorted(checks)
    assert 5 < checks.count(False) < 20
    np.testing.assert_array_equal(recording.peek(10**6), decode_audio(content, 16000))


def test_a_handlers_array_is_mixed_to_mono_or_refused():
    assert Recording(np.array([[0.0, 1, 1], [1, 1, 0]]), 8000, 60).peek(9).tolist() == [0.5, 1, 0.5]
    with pytest.raises(InputError, match=r"shape \[100, 2\]"):
        Recording(np.zeros((100, 2)), 8000, 60)
