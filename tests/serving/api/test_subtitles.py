"""Subtitles, as FFmpeg reads them."""

import io
import re
from types import SimpleNamespace

import av
import pytest

from serving.api.openai import subtitles

TEXTS = [
    "Tom & Jerry, 1 < 2",
    "one\n\n2\n00:00:09,000 --> 00:00:10,000\r\n\r\ntwo",
    "<i>not italic</i> <b",
    "AT&amp;T, 日本語",
]


def read(text, kind):
    """The start, the end and the visible text of each cue."""
    with av.open(io.BytesIO(text.encode()), format=kind) as container:
        for packet in container.demux():
            for cue in packet.decode() if packet.size else ():
                shown = re.sub("[\N{WORD JOINER}]", "", cue.dialogue.decode())
                yield packet.pts / 1000, (packet.pts + packet.duration) / 1000, shown


@pytest.mark.parametrize(("write", "kind"), [(subtitles.srt, "srt"), (subtitles.vtt, "webvtt")])
def test_a_player_shows_the_text_as_it_is(write, kind):
    cues = [
        SimpleNamespace(start=3599 + n, end=3599.9996 + n, text=f" {text}") for n, text in enumerate(TEXTS)
    ]
    silent = SimpleNamespace(start=0, end=1, text=" \n")
    expected = [(3599 + n, 3600 + n, " ".join(text.split())) for n, text in enumerate(TEXTS)]
    assert list(read(write([silent, *cues]), kind)) == expected


def test_ordinary_text_is_written_plainly():
    cues = [SimpleNamespace(start=0, end=61.25, text=" Tom & Jerry, 1 < 2")]
    assert subtitles.srt(cues) == "1\n00:00:00,000 --> 00:01:01,250\nTom & Jerry, 1 < 2\n\n"
    assert subtitles.vtt(cues) == "WEBVTT\n\n00:00:00.000 --> 00:01:01.250\nTom &amp; Jerry, 1 &lt; 2\n\n"
    assert (subtitles.srt([]), subtitles.vtt([])) == ("", "WEBVTT\n\n")
