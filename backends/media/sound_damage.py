"""Detect damage that makes FFmpeg skip good sound without reporting an error.

In Matroska and WebM it jumps to the next cluster, which may be half a minute on. In a fragmented MP4 it
stops. Both leave bytes that belong to no packet. In other formats it looks for the next frame, however far.
"""

from __future__ import annotations

import re
from collections.abc import Generator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av.audio.stream import AudioStream
    from av.container import InputContainer
    from av.packet import Packet

_MAX_GAP_SECONDS = 0.5
_NO_TIMESTAMPS = ("mp3", "aac", "loas", "ac3", "eac3", "amr")
_MAX_HEADER_BYTES = 256
_MAX_PAUSE_SECONDS = 0.1
# What may follow the last packet in Matroska: cues, tags, a seek head, attachments, chapters or padding.
_MATROSKA_END = re.compile(
    rb".{0,64}(?:\x1c\x53\xbb\x6b|\x12\x54\xc3\x67|\x11\x4d\x9b\x74|\x19\x41\xa4\x69|\x10\x43\xa7\x70|\0{64})",
    re.DOTALL,
)
_MP4_FRAGMENT = re.compile(rb"\0\0\0\x10mfhd|\0\0\0.tfhd", re.DOTALL)


def skips_sound(file: bytes, container: InputContainer, track: AudioStream) -> Generator[None, None, bool]:
    """Return whether reading `file`, which is open as `container`, leaves a part out. Yields per packet."""
    is_matroska = container.format.name.startswith("matroska")
    if not is_matroska and not container.format.name.startswith("mov"):
        return False
    time_base = float(track.time_base or 0)
    position = end = largest_packet = unread_bytes = 0
    previous_end_time: float | None = None
    for packet in container.demux():
        yield
        if packet.pos is None:
            continue
        if packet.pos != position:  # Else the packets share a block.
            unread_bytes = max(unread_bytes, packet.pos - end)
            position, end = packet.pos, max(end, packet.pos)
        end = end + packet.size if is_matroska else max(end, position + packet.size)
        largest_packet = max(largest_packet, packet.size)
        if is_matroska and packet.stream.index == track.index and packet.pts is not None:
            # A recorder may pause, and a file may hold other things. Only both at once mean a loss.
            if (
                previous_end_time is not None
                and packet.pts * time_base > previous_end_time + _MAX_PAUSE_SECONDS
                and unread_bytes > _MAX_HEADER_BYTES
            ):
                return True
            previous_end_time = (packet.pts + (packet.duration or 0)) * time_base
            unread_bytes = 0
    if len(file) - end <= 2 * largest_packet + _MAX_HEADER_BYTES:  # At most a packet that was cut off.
        return False
    if is_matroska:
        return not _MATROSKA_END.match(file, end)
    return bool(_MP4_FRAGMENT.search(file, end))


class GapDetector:
    """Finds sound that is missing between packets.

    One decoding pass over one file owns it, and gives it each decoded packet in order.
    """

    def __init__(self, file: bytes, container: InputContainer, track: AudioStream) -> None:
        self._file = file
        self._format = container.format.name
        self._time_base = float(track.time_base or 0)
        self._stated_seconds = (track.duration or 0) * self._time_base
        self._decoded_bytes = 0
        self._decoded_seconds = 0.0
        self._end_position = 0
        self._end_time = 0.0
        self._max_skipped_bytes = 0

    def has_gap_before(self, packet: Packet[AudioStream]) -> bool:
        if packet.pts is None or self._format.startswith(("matroska", "mov")):  # See `skips_sound`.
            return False
        position = max(packet.pos or 0, self._end_position)  # In Ogg, a page's packets share its offset.
        if self._format == "aac":  # Its positions do not count the bytes that were passed over.
            position = self._file.find(bytes(packet), position)
            if position < 0:
                return True
        time = packet.pts * self._time_base
        duration = (packet.duration or 0) * self._time_base
        missing = self._missing_seconds(position - self._end_position, time - self._end_time)
        self._end_position = position + packet.size
        self._end_time = time + duration
        self._decoded_bytes += packet.size
        self._decoded_seconds += duration
        return missing > _MAX_GAP_SECONDS

    def is_truncated(self) -> bool:
        """Whether it ended before its stated duration. Only FLAC's is exact; FFmpeg may guess others."""
        return self._format == "flac" and self._end_time + _MAX_GAP_SECONDS < self._stated_seconds

    def _missing_seconds(self, skipped_bytes: int, skipped_seconds: float) -> float:
        if not self._decoded_bytes:
            return 0
        if self._format == "flac":  # Its timestamps are exact, and damaged bytes join the packet before.
            return skipped_seconds
        seconds_per_byte = self._decoded_seconds / self._decoded_bytes
        if self._format in _NO_TIMESTAMPS:
            return skipped_bytes * seconds_per_byte
        # A recorder may pause, so bytes must be missing too. In Ogg, the time jumps a page after they do.
        self._max_skipped_bytes = max(self._max_skipped_bytes, skipped_bytes)
        return min(self._max_skipped_bytes * seconds_per_byte, skipped_seconds)
