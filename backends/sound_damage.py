"""Find the damage after which FFmpeg passes over good sound without an error.

In Matroska and WebM it jumps to the next cluster, which may be half a minute on. In a fragmented MP4 it
stops. Both leave bytes that belong to no packet.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av.audio.stream import AudioStream
    from av.container import InputContainer

_MAX_HEADER = 256
_MAX_PAUSE = 0.1
# What may follow the last packet in Matroska: cues, tags, a seek head, attachments, chapters or padding.
_MATROSKA_END = re.compile(
    rb".{0,64}(?:\x1c\x53\xbb\x6b|\x12\x54\xc3\x67|\x11\x4d\x9b\x74|\x19\x41\xa4\x69|\x10\x43\xa7\x70|\0{64})",
    re.DOTALL,
)
_MP4_FRAGMENT = re.compile(rb"\0\0\0\x10mfhd|\0\0\0.tfhd", re.DOTALL)


def skips_sound(file: bytes, container: InputContainer, track: AudioStream) -> bool:
    """Whether reading `file`, which is open as `container`, leaves a part of it out."""
    is_matroska = container.format.name.startswith("matroska")
    if not is_matroska and not container.format.name.startswith("mov"):
        return False
    tick = float(track.time_base or 0)
    position = end = largest = unread = 0
    heard_until: float | None = None
    for packet in container.demux():
        if packet.pos is None:
            continue
        if packet.pos != position:  # Else the packets share a block.
            unread = max(unread, packet.pos - end)
            position, end = packet.pos, max(end, packet.pos)
        end = end + packet.size if is_matroska else max(end, position + packet.size)
        largest = max(largest, packet.size)
        if is_matroska and packet.stream.index == track.index and packet.pts is not None:
            # A recorder may pause, and a file may hold other things. Only both at once mean a loss.
            if (
                heard_until is not None
                and packet.pts * tick > heard_until + _MAX_PAUSE
                and unread > _MAX_HEADER
            ):
                return True
            heard_until, unread = (packet.pts + (packet.duration or 0)) * tick, 0
    if len(file) - end <= 2 * largest + _MAX_HEADER:  # At most a packet that was cut off.
        return False
    if is_matroska:
        return not _MATROSKA_END.match(file, end)
    return bool(_MP4_FRAGMENT.search(file, end))
