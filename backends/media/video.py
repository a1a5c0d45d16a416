"""Decode chosen frames of a video with FFmpeg, through PyAV, in memory that does not grow with its length.

The file is read twice. Its packets give the number of frames and the length without decoding, so that the
caller can choose frames, and a video past a limit is refused at once. Then only the stretches from a key
frame to a chosen frame are decoded.
"""

from __future__ import annotations

import io
import math
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from backends.errors import InputError
from backends.messages import MediaLimits

if TYPE_CHECKING:
    import numpy as np
    from av.container import InputContainer
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream
    from numpy.typing import NDArray

    Pixels = NDArray[np.uint8]

# Plain containers only. Others, such as hls, concat, dash and sdp, open the files and URLs that they name.
_FORMATS = ("mov", "matroska", "avi", "flv", "mpeg", "mpegts", "ogg", "asf", "gif")
_FORMATS_WITH_TRUE_TIMES = {"mov", "matroska"}
_SUPPORTED_FORMATS_HINT = "send MP4, MOV, WebM, MKV, AVI or MPEG"
_MAX_FRAME_PIXELS = 8192 * 4352  # 8K. A decoder holds up to 16 frames.
_MAX_KEPT_PIXELS = 1 << 26  # 32 frames of 1920 x 1080.
_MAX_FRAMES_A_SECOND = 240
_MAX_PIXELS_A_SECOND = 1280 * 720 * 30
_MIN_DECODED_SHARE = 0.9  # Some codecs have packets that are never shown.
_ASSUMED_FPS = 25


@dataclass(frozen=True)
class Track:
    """A whole video's measures, in the terms that transformers' video processors choose frames by."""

    total_num_frames: int
    fps: float
    duration: float
    width: int
    height: int


@dataclass(frozen=True)
class Video:
    """Some frames of a video."""

    frames: Pixels
    """Upright RGB, as [frame, height, width, 3]."""
    indices: Sequence[int]
    """Each frame's position in the whole video."""
    track: Track


class VideoFile:
    """A video whose packets have been counted, and are within the limits. One request's thread owns it."""

    def __init__(self, content: bytes, limits: MediaLimits) -> None:
        self._content = content
        self._limits = limits
        self._max_pixels = min(limits.max_image_pixels, _MAX_FRAME_PIXELS)
        # Of each packet, in the order of the file: when it is shown, whether it is, and if it is a key frame.
        self._times = array("q")
        self._is_shown = bytearray()
        self._is_key = bytearray()
        with self._opened() as (container, stream):
            self._has_true_times = bool(_FORMATS_WITH_TRUE_TIMES & {*container.format.name.split(",")})
            self.track = self._scan(container, stream)

    def read(self, indices: Sequence[int], threads: int = 1) -> Video:
        """Decode the frames at these positions. Together they are scaled down to `_MAX_KEPT_PIXELS`."""
        import av

        if self._has_true_times:
            with suppress(av.error.FFmpegError):  # A packet that is marked as a key frame may not be one.
                frames = self._collect(self._seek_frames({*indices}, threads), indices)
                if frames is not None:
                    return Video(frames, indices, self.track)
        try:
            frames = self._collect(self._count_frames({*indices}, threads), indices)
        except av.error.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise _damaged(error.strerror) from None
        if frames is None:
            raise _damaged("some of its frames cannot be decoded")
        return Video(frames, indices, self.track)

    @contextmanager
    def _opened(self, threads: int = 1) -> Iterator[tuple[InputContainer, VideoStream]]:
        if (container := _open(self._content, {"max_pixels": str(_MAX_FRAME_PIXELS)})) is None:
            raise InputError(f"the data is not a video, or is damaged or cut off; {_SUPPORTED_FORMATS_HINT}")
        with container:
            if (stream := _moving_picture(container)) is None:
                raise InputError(f"the data has no video track; {_SUPPORTED_FORMATS_HINT}")
            if stream.codec_context is None:
                raise InputError("the video's codec is not known; encode it as H.264, HEVC, VP9 or AV1")
            stream.codec_context.options = {"max_pixels": str(_MAX_FRAME_PIXELS)}
            stream.codec_context.thread_type = "AUTO"
            stream.codec_context.thread_count = threads
            yield container, stream

    def _scan(self, container: InputContainer, stream: VideoStream) -> Track:
        import av

        width, height = stream.codec_context.width, stream.codec_context.height
        if not 0 < width * height <= self._max_pixels:
            raise InputError(
                f"the video's frames have more than {self._max_pixels:,} pixels, or their size cannot be "
                "read; scale it down, or encode it again"
            )
        if any(entry.pos + entry.size > len(self._content) for entry in stream.index_entries[-1:]):
            raise InputError("the video is cut off before the length that it states; send all of it")
        try:
            seconds = self._scan_packets(container, stream)
        except av.error.FFmpegError as error:
            raise _damaged(error.strerror) from None
        except IndexError:  # PyAV's answer to a track that the file's start does not announce.
            raise _damaged("a track starts in the middle of it") from None
        if not (count := self._is_shown.count(True)):
            raise InputError("the video has no frames")
        seconds = seconds or Fraction(count) / (stream.average_rate or _ASSUMED_FPS)
        if seconds > self._limits.max_video_seconds:
            raise self._too_long()
        return Track(count, float(count / seconds), float(seconds), width, height)

    def _scan_packets(self, container: InputContainer, stream: VideoStream) -> Fraction:
        """Note each packet, and return the seconds that they span, or 0 if they do not say."""
        time_base = stream.time_base or Fraction(0)
        max_span = self._limits.max_video_seconds / time_base if time_base else math.inf
        max_packets = self._allowed_seconds() * _MAX_FRAMES_A_SECOND
        start, end = math.inf, -math.inf
        has_begun = False
        for packet in container.demux(stream):
            if not packet.size:
                continue
            has_begun |= packet.is_keyframe  # A recording of a stream may start between two key frames.
            is_shown = has_begun and not packet.is_discard  # Trimming an MP4 hides frames, and keeps them.
            time = packet.dts if packet.pts is None else packet.pts
            self._times.append(time or 0)
            self._is_shown.append(is_shown)
            self._is_key.append(packet.is_keyframe)
            if is_shown and time is not None:
                start = min(start, time)
                end = max(end, time + (packet.duration or 0))
            if end - start > max_span:
                raise self._too_long()
            if len(self._times) > max_packets:
                raise self._too_much_to_decode()
        return int(end - start) * time_base if end > start else Fraction(0)

    def _seek_frames(self, wanted: set[int], threads: int) -> Iterator[tuple[int, VideoFrame]]:
        """The wanted frames, known by their times. Packets that they do not depend on are skipped."""
        import numpy as np

        times = np.asarray(self._times)
        shown = np.flatnonzero(np.asarray(self._is_shown))
        packet_of_frame = shown[np.argsort(times[shown], kind="stable")]
        keys = np.flatnonzero(np.asarray(self._is_key))
        is_needed = np.zeros(len(times) + 1, bool)
        index_at = {}
        for index in wanted:
            last = packet_of_frame[index]
            # A frame that is shown before its key frame also depends on the key frame before that.
            first = keys[(keys <= last) & (times[keys] <= times[last])].max(initial=0)
            is_needed[first : last + 1] = True
            index_at[int(times[last])] = index
        self._check_work(int(is_needed.sum()))

        with self._opened(threads) as (container, stream):
            decoder = stream.codec_context
            packets = (packet for packet in container.demux(stream) if packet.size)
            for position, packet in zip(range(np.flatnonzero(is_needed)[-1] + 1), packets, strict=False):
                if not is_needed[position]:
                    continue
                frames = decoder.decode(packet)
                if not is_needed[position + 1]:
                    frames += decoder.decode(None)
                    decoder.flush_buffers()
                for frame in frames:
                    if frame.pts in index_at:
                        yield index_at[frame.pts], frame

    def _count_frames(self, wanted: set[int], threads: int) -> Iterator[tuple[int, VideoFrame]]:
        """The wanted frames, found by decoding from the start."""
        last_wanted = max(wanted)
        self._check_work(last_wanted + 1)
        count = 0
        with self._opened(threads) as (container, stream):
            for frame in container.decode(stream):
                if count in wanted:
                    yield count, frame
                if count == last_wanted:
                    return
                count += 1
            if count >= _MIN_DECODED_SHARE * self.track.total_num_frames:
                yield from ((index, frame) for index in wanted if index >= count)

    def _collect(self, found: Iterable[tuple[int, VideoFrame]], indices: Sequence[int]) -> Pixels | None:
        """Put the frames into one array as they come. Return None if any is missing."""
        import numpy as np

        rows = defaultdict(list)
        for row, index in enumerate(indices):
            rows[index].append(row)
        scale = min(1.0, math.sqrt(_MAX_KEPT_PIXELS / (len(indices) * self.track.width * self.track.height)))
        width = max(1, int(scale * self.track.width))
        height = max(1, int(scale * self.track.height))
        frames = None
        for index, frame in found:
            rgb = frame.reformat(width, height, "rgb24", interpolation="AREA" if scale < 1 else None)
            pixels = np.asarray(rgb.to_ndarray(), np.uint8)
            if frames is None:
                orientation = _Orientation.of(frame)
                frames = np.empty((len(indices), *orientation.upright(pixels).shape), np.uint8)
            frames[rows.pop(index, [])] = orientation.upright(pixels)
        return None if rows else frames

    def _allowed_seconds(self) -> float:
        """What the limits on work are reckoned from. Lowering the limit on length does not lower them."""
        return max(self._limits.max_video_seconds, MediaLimits().max_video_seconds)

    def _check_work(self, frames: int) -> None:
        if frames * self.track.width * self.track.height > self._allowed_seconds() * _MAX_PIXELS_A_SECOND:
            raise self._too_much_to_decode()

    def _too_long(self) -> InputError:
        limit = self._limits.max_video_seconds
        return InputError(
            f"the video is longer than the server's max_video_seconds ({limit:,.10g}); send it in parts"
        )

    def _too_much_to_decode(self) -> InputError:
        limit = self._limits.max_video_seconds
        return InputError(
            f"the video has more to decode than the server's max_video_seconds ({limit:,.10g}) allows; "
            "send it in parts, or at a lower resolution or frame rate"
        )


@dataclass(frozen=True)
class _Orientation:
    """How a player turns or mirrors the stored frames, as a phone's display matrix asks."""

    is_transposed: bool = False
    column_step: int = 1
    row_step: int = 1

    @classmethod
    def of(cls, frame: VideoFrame) -> _Orientation:
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        x_to_x, x_to_y, _, y_to_x, y_to_y = struct.unpack_from("5i", bytes(matrix))
        is_transposed = abs(x_to_y) > abs(x_to_x)
        to_x, to_y = (y_to_x, x_to_y) if is_transposed else (x_to_x, y_to_y)
        return cls(is_transposed, -1 if to_x < 0 else 1, -1 if to_y < 0 else 1)

    def upright(self, pixels: Pixels) -> Pixels:
        if self.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: self.row_step, :: self.column_step]


def kind_of_container(content: bytes) -> str | None:
    """Return "video" for a container with a moving picture, "audio" for one with only sound, or else None."""
    if (container := _open(content, {"codec_whitelist": "none"})) is None:  # Nothing need be decoded.
        return None
    with container:
        if _moving_picture(container) is not None:
            return "video"
        return "audio" if container.streams.audio else None


def _open(content: bytes, decoder_options: dict[str, str]) -> InputContainer | None:
    import av

    options = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none", **decoder_options}
    try:
        return av.open(io.BytesIO(content), "r", options=options, metadata_errors="ignore")
    except (av.error.FFmpegError, OSError, ValueError, OverflowError):  # The last three: a bad seek.
        return None


def _moving_picture(container: InputContainer) -> VideoStream | None:
    """The first video track that is not cover art."""
    from av.stream import Disposition

    tracks = (
        stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic
    )
    return next(tracks, None)


def _damaged(reason: str | None) -> InputError:
    return InputError(f"the video is damaged ({reason}); encode it again")
