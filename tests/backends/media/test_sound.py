"""Sounds are decoded whole, from nothing but their own bytes."""

import io
import socket
import struct

import av
import numpy as np
import pytest
import soundfile
import soxr

from backends.errors import InputError
from backends.media.decoding import decode_audio
from tests.backends.sounds import Pipe, encoded, sweep, written

RATE = 16_000
SOUND = sweep(3, RATE)


def assert_ends_with(heard, expected, seconds, margin=0.25):
    """It is `seconds` long, give or take an encoder's padding, and has the last second of `expected`."""
    assert len(heard) / RATE == pytest.approx(seconds, abs=margin)
    last = expected[-RATE:]
    assert np.correlate(heard[-RATE * 5 // 4 :], last).max() > 0.9 * last @ last


def as_libsndfile_reads(content):
    with soundfile.SoundFile(io.BytesIO(content)) as file:
        samples = file.read(1 << 20, dtype="float32", always_2d=True).mean(axis=1)
        return samples if file.samplerate == RATE else soxr.resample(samples, file.samplerate, RATE)


def noise(size):
    return np.random.default_rng(0).bytes(size)


LOSSLESS = {
    "WAV": "PCM_U8 PCM_16 PCM_24 PCM_32 FLOAT DOUBLE ULAW ALAW IMA_ADPCM",
    "FLAC": "PCM_S8 PCM_16 PCM_24",
    "AIFF": "PCM_S8 PCM_16 PCM_24 FLOAT ULAW",
    "CAF": "PCM_16 FLOAT ALAC_16 ALAC_24",
    "AU": "PCM_16 FLOAT ULAW",
    **dict.fromkeys(("W64", "RF64", "WAVEX", "NIST", "IRCAM", "VOC", "AVR", "PAF", "PVF"), "PCM_16"),
}


@pytest.mark.parametrize(("kind", "subtype"), [(k, s) for k, each in LOSSLESS.items() for s in each.split()])
def test_the_samples_are_the_mean_of_the_channels_resampled_by_soxr(kind, subtype):
    left = sweep(0.5, 22_050)
    content = written(np.stack([left, left[::-1] / 3], axis=1), 22_050, kind, subtype)
    np.testing.assert_allclose(decode_audio(content, RATE), as_libsndfile_reads(content), atol=1e-6)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_a_wav_may_be_big_endian(subtype):
    content = written(np.stack([SOUND, SOUND / 3], axis=1), RATE, "WAV", subtype, endian="BIG")
    np.testing.assert_allclose(decode_audio(content, RATE), as_libsndfile_reads(content), atol=1e-6)


def test_an_mp3_may_have_only_a_few_frames():
    content = encoded(sweep(0.02, RATE), RATE, "mp3", "libmp3lame", write_xing="0", id3v2_version="0")
    assert len(decode_audio(content, RATE)) >= 0.02 * RATE


@pytest.mark.parametrize(
    ("kind", "channels"), [("WAV", 6), ("WAV", 100), ("FLAC", 8), ("OGG", 8), ("OGG", 12)]
)
def test_every_channel_counts_the_same(kind, channels):
    content = written(np.random.default_rng(0).uniform(-0.5, 0.5, (RATE, channels)), RATE, kind)
    np.testing.assert_allclose(decode_audio(content, RATE), as_libsndfile_reads(content), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [("WAV", "MS_ADPCM"), ("WAV", "GSM610"), ("WAV", "G721_32"), ("AIFF", "IMA_ADPCM"), ("AIFF", "GSM610"),
     ("AU", "G721_32"), ("SVX", "PCM_16"), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", "MPEG_LAYER_III")],
)  # fmt: skip
def test_compressed_sound_is_heard_as_libsndfile_hears_it(kind, subtype):
    content = written(sweep(3, 8000), 8000, kind, subtype)
    heard, expected = decode_audio(content, RATE), as_libsndfile_reads(content)
    assert 3 * RATE <= len(heard) < 3.05 * RATE
    assert np.corrcoef(heard[: 3 * RATE], expected[: 3 * RATE])[0, 1] > 0.97


RECORDINGS = {
    "wav": ("wav", "pcm_s16le", {}),
    "rf64": ("wav", "pcm_s16le", {"rf64": "always"}),
    "w64": ("w64", "pcm_s16le", {}),
    "aiff": ("aiff", "pcm_s16be", {}),
    "caf": ("caf", "pcm_s16le", {}),
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "adts": ("adts", "aac", {}),
    "fragmented m4a": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
    "webm": ("webm", "libopus", {"live": "1"}),
    "ogg": ("ogg", "libopus", {}),
    "video": ("matroska", "aac", {"video": True}),
}


def piped(name, samples=SOUND, rate=RATE, **more):
    container, codec, options = RECORDINGS[name]
    return encoded(samples, rate, container, codec, target=Pipe(), **options, **more)


@pytest.mark.parametrize("name", RECORDINGS)
def test_sound_that_was_written_to_a_pipe_is_whole(name):
    assert_ends_with(decode_audio(piped(name), RATE), SOUND, 3)


@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}, {"video": True}])
def test_mp4_is_read_with_its_index_at_either_end(options, tmp_path):
    content = encoded(SOUND, RATE, "mp4", "aac", target=tmp_path / "memo.m4a", **options)
    assert_ends_with(decode_audio(content, RATE), SOUND, 3)


@pytest.mark.parametrize("claimed", [0, 2048, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_is_whole_whatever_length_its_header_gives(claimed):
    true = written(SOUND, RATE)
    content = bytearray(true)
    struct.pack_into("<I", content, 4, min(claimed + 36, 0xFFFFFFFF))
    struct.pack_into("<I", content, 40, claimed)
    np.testing.assert_array_equal(decode_audio(bytes(content), RATE), as_libsndfile_reads(true))


@pytest.mark.parametrize("claimed", [0, 4096, (1 << 36) - 1])
def test_a_flac_is_whole_whatever_length_its_header_gives(claimed):
    true = written(SOUND, RATE, "FLAC")
    field = int.from_bytes(true[18:26]) >> 36 << 36 | claimed
    content = true[:18] + field.to_bytes(8) + true[26:]
    np.testing.assert_array_equal(decode_audio(content, RATE), as_libsndfile_reads(true))


@pytest.mark.parametrize(
    "ending",
    [b"LIST" + struct.pack("<I", 200) + b"x" * 200, b"TAG" + b"x" * 125, b"\r\n", bytes(4000)],
    ids=len,
)
def test_what_follows_a_wavs_samples_is_not_heard(ending):
    content = written(SOUND, RATE)
    np.testing.assert_array_equal(decode_audio(content + ending, RATE), as_libsndfile_reads(content))


def test_a_variable_rate_mp3_without_a_header_is_whole():
    sound = sweep(3, 44_100)
    sound[:4410] = np.random.default_rng(0).normal(
        0, 0.2, 4410
    )  # Large frames, by which lengths are guessed.
    content = written(sound, 44_100, "MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    bare = content[content.index(b"\xff\xfb", 4) :]
    assert b"Xing" not in bare
    assert_ends_with(decode_audio(bare, RATE), SOUND, 3)


@pytest.mark.parametrize("name", RECORDINGS)
def test_joined_files_are_whole_though_the_rate_and_the_channels_change(name):
    content = piped(name, sweep(1, 48_000), 48_000, layout="stereo") + piped(name)
    assert_ends_with(decode_audio(content, RATE), SOUND, 4)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_joined_files_are_whole_though_the_first_gives_its_own_length(kind):
    content = written(sweep(1, 44_100), 44_100, kind) + written(sweep(12, RATE), RATE, kind)
    assert_ends_with(decode_audio(content, RATE), sweep(12, RATE), 13)


@pytest.mark.parametrize(("name", "size"), [("wav", 30), ("flac", 42), ("ogg", 47), ("webm", 200)])
def test_a_header_without_sound_after_a_file_is_passed_over(name, size):
    content = piped(name)
    np.testing.assert_array_equal(decode_audio(content + content[:size], RATE), decode_audio(content, RATE))


def test_a_cover_picture_between_joined_mp3s_is_not_heard():
    size = bytes([0, 8, 0, 0])  # Seven bits a byte.
    song = b"ID3\x03\x00\x00" + size + b"APIC" + noise((8 << 14) - 4) + written(SOUND, RATE, "MP3")
    assert_ends_with(decode_audio(song + song, RATE), SOUND, 6)


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "adts", "fragmented m4a", "webm"])
def test_a_file_that_was_cut_off_is_heard_up_to_the_cut(name):
    content = piped(name)
    whole, cut = decode_audio(content, RATE), decode_audio(content[:-1001], RATE)
    assert 2.5 * RATE < len(cut) < len(whole)
    np.testing.assert_allclose(cut[: 2 * RATE], whole[: 2 * RATE], atol=1e-6)


def test_a_flac_that_is_cut_off_before_the_length_that_it_states_is_refused():
    content = written(SOUND, RATE, "FLAC")
    with pytest.raises(InputError, match="cut off"):
        decode_audio(content[: len(content) // 2], RATE)


def damaged(content, start, size):
    return content[:start] + noise(size) + content[start + size :]


@pytest.mark.parametrize("name", ["flac", "mp3", "adts"])
def test_decoding_goes_on_after_a_bad_packet(name):
    content = piped(name, sweep(3, 48_000), 48_000)
    heard = decode_audio(damaged(content, len(content) // 3, 100), RATE)
    assert_ends_with(heard, SOUND, 3, margin=0.5)  # In an MP3, it takes several packets to find the next one.


@pytest.mark.parametrize("filling", [bytes, noise])
@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "libmp3lame"), ("flac", "flac"), ("adts", "aac"), ("ogg", "libopus"),
     ("mpegts", "aac"), ("flv", "aac")],
)  # fmt: skip
def test_a_file_that_has_lost_a_stretch_is_refused(container, codec, filling):
    content = encoded(sweep(10, 48_000), 48_000, container, codec)
    assert len(decode_audio(content, RATE)) >= 10 * RATE
    start, size = len(content) // 3, len(content) // 5
    with pytest.raises(InputError, match="damaged"):
        decode_audio(content[:start] + filling(size) + content[start + size :], RATE)


@pytest.mark.parametrize("cluster_milliseconds", ["1000", "30000"])
def test_a_damaged_webm_is_refused_as_good_sound_would_be_skipped(cluster_milliseconds):
    content = piped("webm", cluster_time_limit=cluster_milliseconds, cluster_size_limit="1000000")
    with pytest.raises(InputError, match="a part of it cannot be read"):
        decode_audio(damaged(content, len(content) // 8, 700), RATE)


def test_an_mp4_with_a_damaged_fragment_is_refused():
    content = piped("fragmented m4a")
    with pytest.raises(InputError, match="a part of it cannot be read"):
        decode_audio(damaged(content, content.index(b"moof", len(content) // 3) - 4, 40), RATE)


def test_a_file_with_many_bad_packets_is_refused():
    content = encoded(SOUND, RATE, "mp4", "aac")
    with pytest.raises(InputError, match="packets cannot be decoded"):
        decode_audio(damaged(content, len(content) // 3, len(content) // 3), RATE)


def test_a_refusal_says_what_is_read():
    silent_film = io.BytesIO()
    with av.open(silent_film, "w", format="mp4") as output:
        stream = output.add_stream("mpeg4", rate=25, width=32, height=32)
        output.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        output.mux(stream.encode(None))
    for content in (
        noise(5000),
        b"some words",
        silent_film.getvalue(),
        encoded(SOUND, RATE, "mp4", "aac")[:3000],
    ):
        with pytest.raises(InputError, match=r"send WAV, FLAC, MP3, AAC, M4A, .*WebM"):
            decode_audio(content, RATE)


def test_a_playlist_opens_neither_a_file_nor_a_url(tmp_path, monkeypatch):
    (tmp_path / "private.aac").write_bytes(piped("adts"))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/private.aac"
        for name in ("private.aac", (tmp_path / "private.aac").as_uri(), url):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{name}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile '{name}'\n"):
                with pytest.raises(InputError, match="not a sound"):
                    decode_audio(playlist.encode(), RATE)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("rate", [50, 8000, 192_000])
def test_the_limit_is_in_seconds_at_any_rate(rate):
    content = written(np.zeros(2 * rate), rate)
    assert len(decode_audio(content, RATE, 2)) == 2 * RATE
    with pytest.raises(InputError, match=r"max_audio_seconds \(1\.9\)"):
        decode_audio(content, RATE, 1.9)


def test_the_limit_is_for_all_the_joined_files_together():
    with pytest.raises(InputError, match="max_audio_seconds"):
        decode_audio(written(SOUND, RATE) * 2, RATE, 5)


def test_the_work_of_decoding_many_channels_is_bounded_too(monkeypatch):
    monkeypatch.setattr("backends.media.sound._MAX_SAMPLES_A_SECOND", 10)  # 144,000 in four hours.
    assert len(decode_audio(written(np.zeros((RATE, 9)), RATE), RATE)) == RATE
    with pytest.raises(InputError, match="with fewer channels"):
        decode_audio(written(np.zeros((RATE, 10)), RATE), RATE)


def test_an_absurd_sample_rate_is_refused():
    with pytest.raises(InputError, match="sample rate is 1,000,000,000 Hz"):
        decode_audio(written(SOUND, 10**9), RATE)


def test_a_sound_without_samples_is_refused():
    with pytest.raises(InputError, match="no samples"):
        decode_audio(written(SOUND[:0], RATE), RATE)
