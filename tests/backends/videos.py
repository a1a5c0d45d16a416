"""Videos that tests write, in which every frame differs from the others."""

import io
from fractions import Fraction

import av
import numpy as np


def frame_pixels(index, width, height):
    pixels = np.full((height, width, 3), (index * 7 % 256, index * 3 % 256, 90), np.uint8)
    pixels[: height // 3, : width // 4] = 255
    pixels[height // 2 :, index % width] = 0
    return pixels


def video(
    frames, fps=10, size=(64, 48), container="mp4", codec="libx264", sound=None, turn=None, first=0, **options
):
    """`turn` is a player's rotation and mirroring. An MP4 hides the frames before 0 if `first` is below."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        stream = file.add_stream(codec, Fraction(fps), options={"g": "12", **options})
        stream.width, stream.height = size
        if turn:
            stream.set_display_rotation(**turn)
        if sound is not None:
            _add_sound(file, sound, "libopus" if container == "webm" else "aac")
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(frame_pixels(index, *size))
            frame.pts = first + index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()


def repeated(content, times):
    """An MP4 that plays a video again and again, made without encoding."""
    buffer = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(buffer, "w", "mp4") as file:
        original = source.streams.video[0]
        stream = file.add_stream_from_template(original)
        packets = [packet for packet in source.demux(original) if packet.size]
        for turn in range(times):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts = packet.pts + turn * original.duration
                copy.dts = packet.dts + turn * original.duration
                copy.duration, copy.time_base = packet.duration, packet.time_base
                copy.is_keyframe, copy.stream = packet.is_keyframe, stream
                file.mux(copy)
    return buffer.getvalue()


def sound_only(samples, container, codec, cover=False):
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        if cover:
            picture = file.add_stream("mjpeg", width=32, height=32, pix_fmt="yuvj420p")
            picture.disposition = av.stream.Disposition.attached_pic
        _add_sound(file, samples, codec)
        if cover:
            file.mux(
                [*picture.encode(av.VideoFrame.from_ndarray(frame_pixels(0, 32, 32))), *picture.encode()]
            )
    return buffer.getvalue()


def _add_sound(file, samples, codec):
    stream = file.add_stream(codec, 16_000, layout="mono")
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
    frame.sample_rate, frame.pts = 16_000, 0
    file.mux([*stream.encode(frame), *stream.encode()])


def all_frames(content):
    with av.open(io.BytesIO(content)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
