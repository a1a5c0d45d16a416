"""Choosing frames of a video, its limits, and telling kinds of file apart."""

import io
import json
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from backends.errors import InputError
from backends.media import decoding, kinds
from backends.media.video import VideoFile
from backends.messages import MediaLimits
from tests.backends.media.test_media import saved
from tests.backends.videos import all_frames, repeated, sound_only, video

LIMITS = MediaLimits()
TONE = np.sin(np.arange(16_000) / 5) / 2


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {"sound": TONE}),
        ("mp4", "libx264", {"x264-params": "open-gop=1:b-adapt=0:bframes=3:scenecut=0:keyint=10"}),
        ("mp4", "libx264", {"x264-params": "intra-refresh=1"}),
        ("mp4", "libx264", {"first": -5}),
        ("mov", "libx265", {"x265-params": "log-level=none:pools=none"}),
        ("webm", "libvpx", {}),
        ("webm", "libvpx-vp9", {"sound": TONE, "deadline": "realtime"}),
        ("avi", "libx264", {}),
        ("mpegts", "mpeg2video", {"bf": "2"}),
    ],
)
def test_chosen_frames_are_those_of_a_full_decoding(container, codec, options):
    content = video(50, 25, container=container, codec=codec, **options)
    expected = all_frames(content)
    file = VideoFile(content, LIMITS)
    assert file.track.total_num_frames == len(expected)
    assert (file.track.fps, file.track.duration) == pytest.approx((25, len(expected) / 25), rel=0.05)
    for indices in ([0], [9, 23, 23, 35, len(expected) - 1], [38, 11], range(len(expected))):
        np.testing.assert_array_equal(file.read(indices).frames, expected[indices])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_turned_as_a_player_would(degrees, mirrored):
    content = video(2, turn={"degrees": degrees, "hflip": mirrored})
    expected = np.rot90(all_frames(content), degrees // 90, axes=(1, 2))
    frames = VideoFile(content, LIMITS).read([0, 1]).frames
    np.testing.assert_array_equal(frames, expected[:, :, ::-1] if mirrored else expected)


def test_a_video_past_a_limit_is_refused():
    content = video(20)
    assert VideoFile(content, MediaLimits(max_video_seconds=2)).track.duration == 2
    with pytest.raises(InputError, match=r"longer than the server's max_video_seconds \(1\.9\)"):
        VideoFile(content, MediaLimits(max_video_seconds=1.9))
    with pytest.raises(InputError, match="more than 3,000 pixels"):
        VideoFile(content, MediaLimits(max_image_pixels=3000))


def test_what_is_not_a_whole_video_is_refused(tmp_path):
    index_first = {"movflags": "faststart"}
    with (
        av.open(io.BytesIO(video(40))) as source,
        av.open(tmp_path / "a.mp4", "w", options=index_first) as file,
    ):
        stream = file.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            file.mux(packet)
    cases = [
        ("cut off before the length", (tmp_path / "a.mp4").read_bytes()[:-200]),
        ("not a video, or is damaged or cut off", video(40)[:1000]),
        ("not a video", f"ffconcat version 1.0\nfile '{tmp_path}/a.mp4'\n".encode()),
        ("no video track", sound_only(TONE, "mp4", "aac", cover=True)),
    ]
    for cause, content in cases:
        with pytest.raises(InputError, match=cause):
            VideoFile(content, LIMITS)


def test_the_content_decides_the_kind():
    picture = Image.new("RGB", (64, 64))
    files = {
        "image": [saved(picture, format) for format in ("PNG", "JPEG", "GIF", "AVIF")],
        "audio": [
            sound_only(TONE, "mp4", "aac", cover=True),
            sound_only(TONE, "mp3", "libmp3lame", cover=True),
            sound_only(TONE, "mp4", "aac"),
            sound_only(TONE, "adts", "aac"),
            sound_only(TONE, "webm", "libopus"),
            sound_only(TONE, "ogg", "libopus"),
            sound_only(TONE, "wav", "pcm_s16le"),
        ],
        "video": [
            video(3, sound=TONE),
            video(3, container="webm", codec="libvpx"),
            video(9, container="mpegts"),
        ],
        None: [b"", b"BMW makes cars", b"P1 is a priority", b"#EXTM3U\na.ts", bytes(100)],
    }
    for kind, contents in files.items():
        assert [kinds.kind_of(content, 10**6) for content in contents] == [kind] * len(contents)


def test_a_browsers_recording_may_list_its_codecs_in_a_data_url():
    assert decoding.data_url("data:video/webm;codecs=vp8,opus;base64,YWJj") == b"abc"


READ = """
import json, re, sys
from pathlib import Path
import av, numpy
from backends.media.video import VideoFile
from backends.messages import MediaLimits

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

content = sys.stdin.buffer.read()
before = peak()
file, count = VideoFile(content, MediaLimits()), int(sys.argv[1])
frames = file.read([n * file.track.total_num_frames // count for n in range(count)]).frames
print(json.dumps([peak() - before, frames.shape]))
"""


def growth(content, frames):
    """The bytes by which reading so many frames raised a new process's peak, and their array's shape."""
    command = [sys.executable, "-c", READ, str(frames)]
    return json.loads(subprocess.run(command, input=content, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.slow
def test_memory_does_not_grow_with_a_videos_length():
    second = video(30, 30, (640, 360), g="30")
    short, _ = growth(repeated(second, 32), 32)
    long, _ = growth(repeated(second, 1800), 32)
    assert long < short + 10e6


@pytest.mark.slow
def test_many_large_frames_are_scaled_down_as_they_are_decoded():
    grown, (count, height, width, _) = growth(repeated(video(1, size=(3840, 2160)), 40), 40)
    assert (count, width / height) == (40, pytest.approx(16 / 9, rel=0.01))
    assert grown < 0.5 * 40 * 3840 * 2160 * 3


@pytest.mark.slow
def test_a_small_file_with_too_much_to_decode_is_refused():
    content = repeated(video(1, 100, (3840, 2160), crf="51"), 13_000)
    with pytest.raises(InputError, match="more to decode than the server's max_video_seconds"):
        VideoFile(content, LIMITS).read(range(13_000))
