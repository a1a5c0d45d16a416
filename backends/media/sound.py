"""Decode a sound with FFmpeg, through PyAV, into mono samples at a model's rate."""

from __future__ import annotations

import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from backends.errors import InputError
from backends.media import sound_damage, sound_files
from backends.messages import MediaLimits

if TYPE_CHECKING:
    import numpy as np
    from av.audio.codeccontext import AudioCodecContext
    from av.audio.frame import AudioFrame
    from av.audio.stream import AudioStream
    from av.container import InputContainer
    from numpy.typing import NDArray

    Samples = NDArray[np.float32]

# Plain containers only. Others, such as hls, concat, dash and sdp, open the files and URLs that they name.
_FORMATS = (
    *("wav", "w64", "aiff", "caf", "au", "flac", "mp3", "aac", "loas", "ogg", "mov", "matroska"),
    *("amr", "ac3", "eac3", "wv", "ape", "tta", "asf", "avi", "flv", "mpeg", "mpegts"),
    *("nistsphere", "ircam", "voc", "avr", "epaf", "iff", "pvf", "sox"),
)
_SUPPORTED_FORMATS_HINT = (
    "send WAV, FLAC, MP3, AAC, M4A, Ogg, Opus, WebM, AIFF, CAF or AMR, or a video with sound"
)
_DAMAGED_MESSAGE = "the sound is damaged, and a part of it cannot be read; encode it again"
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MAX_HEADER_SIZE = 1024
_MAX_FRAME_SAMPLES = 1 << 24
_MAX_PACKET_SECONDS = 100
_MAX_LOST_PACKETS = 10
_MAX_RATE = 10_000_000
_MAX_SAMPLES_A_SECOND = 8 * 48_000
_BLOCK_SAMPLES = 1 << 16
_PACKETS_A_TURN = 30_000


def decode_blocks(content: bytes, rate: int, max_seconds: float) -> Iterator[Samples]:
    """Yield a file's samples at `rate` in small blocks, decoding only as far as they are read.

    The packets are checked first. That takes seconds for a long file, so an empty block is yielded now and
    then, for the caller to do other work. Damage or a length that they do not show raises when it is reached.
    """
    import numpy as np

    files = _files(content)
    is_empty = True
    with _damage_refused():
        for count, _ in enumerate(_check_packets(files, max_seconds), 1):
            if count % _PACKETS_A_TURN == 0:
                yield np.empty(0, np.float32)
        for block in _resampled(_within_limits(_frames(files), max_seconds), rate):
            if len(block):
                is_empty = False
                yield block
    if is_empty:
        raise InputError("the sound has no samples")


def _files(content: bytes) -> list[bytes]:
    files = sound_files.split(content)
    if len(files) > 1:
        return [file for file in files if not _is_only_a_header(file)]
    return files


@contextmanager
def _damage_refused() -> Iterator[None]:
    import av

    try:
        yield
    except av.error.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise InputError(f"the sound is damaged ({error.strerror}); encode it again") from None


@functools.cache
def _sound_decoders() -> str:
    """The names of FFmpeg's audio decoders, as a value for `codec_whitelist`."""
    import av

    names = []
    for name in av.codecs_available:
        try:
            codec = av.Codec(name, "r")
        except ValueError:  # Only an encoder has this name.
            continue
        if codec.type == "audio":
            names.append(codec.name)
    return ",".join(names)


@contextmanager
def _opened(file: bytes) -> Iterator[tuple[InputContainer, AudioStream]]:
    """The container, and the sound track that a player would choose."""
    import av

    options = {
        "format_whitelist": ",".join(_FORMATS),
        "protocol_whitelist": "none",
        "codec_whitelist": _sound_decoders(),  # Or opening decodes a cover or a video frame, of any size.
        "max_samples": str(_MAX_FRAME_SAMPLES),
    }
    forced_format = "mp3" if _MP3_FRAME.match(file) else None  # FFmpeg's probe misses a very short MP3.
    try:
        container = av.open(io.BytesIO(file), "r", forced_format, options=options, metadata_errors="ignore")
    except (av.error.FFmpegError, OSError, ValueError, OverflowError):  # The last three: a bad seek.
        raise InputError(
            f"the data is not a sound, or is damaged or cut off; {_SUPPORTED_FORMATS_HINT}"
        ) from None
    with container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
            raise InputError(f"the data has no sound track that can be decoded; {_SUPPORTED_FORMATS_HINT}")
        stream.codec_context.options = {"max_samples": str(_MAX_FRAME_SAMPLES)}
        if container.format.name == "caf" and stream.codec_context.name == "alac":
            # FFmpeg would cut the padding from a last packet that has none.
            stream.codec_context.options["flags2"] = "+skip_manual"
        yield container, stream


def _decoder(file: bytes, stream: AudioStream) -> AudioCodecContext:
    """The stream's decoder, except for big-endian WAV, where FFmpeg picks the little-endian one."""
    import av

    default = stream.codec_context
    if not (file.startswith(b"RIFX") and re.fullmatch(r"pcm_\w+le", default.name)):
        return default
    decoder = cast("AudioCodecContext", av.CodecContext.create(default.name.removesuffix("le") + "be", "r"))
    decoder.sample_rate, decoder.layout = default.sample_rate, default.layout
    return decoder


def _is_only_a_header(file: bytes) -> bool:
    """Whether a piece of a joined file is tiny and has no decodable sound.

    An encoder leaves one when it tries to rewrite its header in a pipe, or is stopped as it restarts.
    """
    import av

    if len(file) > _MAX_HEADER_SIZE:
        return False
    try:
        return next(_frames([file]), None) is None
    except (InputError, av.error.FFmpegError):
        return True


def _too_long(max_seconds: float) -> InputError:
    return InputError(
        f"the sound is longer than the server's max_audio_seconds ({max_seconds:,.10g}); send it in parts"
    )


def _check_packets(files: Sequence[bytes], max_seconds: float) -> Iterator[None]:
    """Refuse, without decoding, a sound whose packets add up to too much, or lack some. Yields per packet."""
    seconds = 0.0
    for file in files:
        with _opened(file) as (container, stream):
            time_base = float(stream.time_base or 0)
            for packet in container.demux(stream):
                yield
                duration = (packet.duration or 0) * time_base
                if 0 < duration < _MAX_PACKET_SECONDS:  # The last one of a short Ogg file can claim days.
                    seconds += duration
                if seconds > 1.01 * max_seconds + 1:  # Packets include an encoder's padding.
                    raise _too_long(max_seconds)
        with _opened(file) as (container, stream):
            if (yield from sound_damage.skips_sound(file, container, stream)):
                raise InputError(_DAMAGED_MESSAGE)


def _within_limits(frames: Iterable[AudioFrame], max_seconds: float) -> Iterator[AudioFrame]:
    """Pass the frames on, and raise at the first that makes the sound too long or too large."""
    max_samples = max(max_seconds, MediaLimits().max_audio_seconds) * _MAX_SAMPLES_A_SECOND
    seconds = 0.0
    samples = 0
    for rate, stretch in itertools.groupby(frames, lambda frame: frame.sample_rate):
        if not 0 < rate <= _MAX_RATE:
            raise InputError(f"the sound's sample rate is {rate:,} Hz; it must be from 1 to {_MAX_RATE:,}")
        length = 0
        for frame in stretch:
            length += frame.samples
            samples += frame.samples * frame.layout.nb_channels
            if seconds + length / rate > max_seconds:
                raise _too_long(max_seconds)
            if samples > max_samples:
                raise InputError(
                    f"the sound has more samples than the server's max_audio_seconds ({max_seconds:,.10g}) "
                    "allows; send it in parts, or at a lower rate or with fewer channels"
                )
            yield frame
        seconds += length / rate


def _frames(files: Sequence[bytes]) -> Iterator[AudioFrame]:
    """Every frame that can be decoded.

    A few bad packets are skipped, as players do: a stream that was cut starts or ends with one.
    """
    import av

    for file in files:
        with _opened(file) as (container, stream):
            decoder = _decoder(file, stream)
            gaps = sound_damage.GapDetector(file, container, stream)
            packets = 0
            lost = 0
            for packet in container.demux(stream):
                packets += 1
                try:
                    yield from decoder.decode(packet)
                except av.error.FFmpegError:
                    lost += 1
                    continue
                if gaps.has_gap_before(packet):
                    raise InputError(_DAMAGED_MESSAGE)
            if lost and gaps.is_truncated():
                raise InputError("the sound is cut off before the length that it states; send all of it")
            if lost > min(_MAX_LOST_PACKETS + packets // 100, packets // 2):
                raise InputError(
                    f"the sound is damaged: {lost:,} of its {packets:,} packets cannot be decoded; "
                    "encode it again"
                )


def _resampled(frames: Iterable[AudioFrame], rate: int) -> Iterator[Samples]:
    import numpy as np
    import soxr

    for source_rate, stretch in itertools.groupby(frames, lambda frame: frame.sample_rate):
        blocks = map(_mono, stretch)
        if source_rate == rate:
            yield from blocks
            continue
        resampler = soxr.ResampleStream(source_rate, rate, 1, dtype="float32")
        # From a low rate, one frame can become gigabytes.
        step = max(1, _BLOCK_SAMPLES * source_rate // rate)
        for block in blocks:
            for start in range(0, len(block), step):
                yield resampler.resample_chunk(block[start : start + step])
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _mono(frame: AudioFrame) -> Samples:
    """The mean of a frame's channels, from -1 to 1. FFmpeg's own mix would weigh them by their positions."""
    raw: NDArray[Any] = frame.to_ndarray()
    raw = raw.T if frame.format.is_planar else raw.reshape(frame.samples, -1)
    channels = raw.astype("float32", order="C")
    if raw.dtype.kind == "u":
        channels -= 128
    if raw.dtype.kind != "f":
        channels /= 1 << (8 * raw.itemsize - 1)
    mean: Samples = channels[:, 0] if channels.shape[1] == 1 else channels.mean(axis=1)
    return mean
