"""Prepare the bytes of a sound so that FFmpeg reads all of them.

FFmpeg believes a header's length and stops at the end of the first file. But a program that writes to a pipe
cannot go back to fill the length in, and recordings made in pieces are often joined byte by byte.
"""

import itertools
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

# How files begin. Each pattern is long enough never to occur in sound by chance.
_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"R(?:IFF|IFX|F64).{4}WAVE",
        rb"riff\x2e\x91\xcf\x11\xa5\xd6",
        rb"FORM.{4}AIF[FC]",
        rb"caff\x00\x01\x00\x00desc",
        rb"fLaC[\x00\x80]\x00\x00\x22",
        rb"\x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86]",  # Matroska and WebM
        rb"\x00\x00\x00.ftyp[ -~]{4}",  # MP4
    )
]
_OGG_PAGE = re.compile(rb"OggS\x00(?P<type>[\x00-\x07])")
_OGG_FIRST_PAGE = b"\x02"
_ID3_TAG = re.compile(rb"ID3[\x02-\x04]\x00[\x00\x40\x80\xc0]([\x00-\x7f]{4})[A-Z\x00][A-Z0-9\x00]{2}")
_MPEG_START = re.compile(rb"ID3|\xff[\xe0-\xff]")
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_MAX_PADDING = 64
_WAV_G721 = b"\x40\x00"
_SWAP_NIBBLES = bytes((byte << 4 | byte >> 4) & 0xFF for byte in range(256))


class _Layout(NamedTuple):
    """How a format that is made of chunks, each with a name and a size, writes them."""

    first_chunk: int
    sound_chunk: bytes
    size: struct.Struct
    alignment: int
    name_length: int = 4
    counted_header: int = 0
    """How many bytes of a chunk's header its size includes."""


_WAV = _Layout(12, b"data", struct.Struct("<I"), 2)
_LAYOUTS = {
    b"RIFF": _WAV,
    b"RF64": _WAV,
    b"RIFX": _Layout(12, b"data", struct.Struct(">I"), 2),
    b"FORM": _Layout(12, b"SSND", struct.Struct(">I"), 2),
    b"caff": _Layout(8, b"data", struct.Struct(">Q"), 1),
    b"riff": _Layout(40, b"data", struct.Struct("<Q"), 8, name_length=16, counted_header=24),
}
_RF64_SIZE_OFFSET = 28


class _Chunk(NamedTuple):
    name: bytes
    start: int
    """Where its content starts."""
    end: int


def split(content: bytes) -> list[bytes]:
    """The files that were joined to make `content`, usually one, each with a true length in its header."""
    if _MPEG_START.match(content):
        return [_without_inner_tags(content)]
    starts = _file_offsets(content)
    return [_repaired(content[start:end]) for start, end in itertools.pairwise([*starts, len(content)])]


def _file_offsets(content: bytes) -> list[int]:
    """The offset at which each of the joined files starts."""
    if _OGG_PAGE.match(content):
        # Streams that play together, such as sound and video, have their first pages in a row.
        pages = itertools.pairwise(_OGG_PAGE.finditer(content))
        offsets = [0]
        for previous, page in pages:
            if page["type"] == _OGG_FIRST_PAGE and previous["type"] != _OGG_FIRST_PAGE:
                offsets.append(page.start())
        return offsets
    for signature in _SIGNATURES:
        if signature.match(content):
            return [found.start() for found in signature.finditer(content)]
    return [0]


def _without_inner_tags(content: bytes) -> bytes:
    """Joined MP3 or AAC files as one stream. The cover picture in a later file's tag would become noise."""
    kept = []
    position = 0
    for tag in _ID3_TAG.finditer(content):
        if tag.start() >= position:
            kept.append(content[position : tag.start()])
            size = sum(byte << shift for byte, shift in zip(tag[1], (21, 14, 7, 0), strict=True))
            position = tag.end(1) + size
    return b"".join([*kept, content[position:]])


def _repaired(file: bytes) -> bytes:
    """Correct a wrong length in the header of a WAV, AIFF or CAF file. Other formats pass unchanged."""
    if not (layout := _LAYOUTS.get(file[:4])):
        return file
    chunks = {}
    for chunk in _chunks(file, layout, layout.first_chunk):
        chunks[chunk.name] = chunk
        if chunk.name == layout.sound_chunk:
            break
    else:
        return file
    size = layout.size
    size_offset = chunk.start - size.size
    if b"ds64" in chunks and chunk.start > _RF64_SIZE_OFFSET + 8:
        size = struct.Struct("<Q")  # RF64 keeps a 64-bit size in its ds64 chunk.
        size_offset = _RF64_SIZE_OFFSET
        chunk = chunk._replace(end=chunk.start + size.unpack_from(file, size_offset)[0])
    is_padded = chunk.start < chunk.end < len(file) and file.count(0, chunk.end) == len(file) - chunk.end
    if not is_padded and not _is_true_end(file, layout, chunk.end):
        chunk = chunk._replace(end=len(file))
        patched = bytearray(file)
        size.pack_into(patched, size_offset, chunk.end - chunk.start + layout.counted_header)
        if file.startswith(b"FORM"):  # Only for AIFF does FFmpeg read the size of the whole file.
            size.pack_into(patched, 4, len(file) - 8)
        file = bytes(patched)
    if layout is _WAV and b"fmt " in chunks and file.startswith(_WAV_G721, chunks[b"fmt "].start):
        # libsndfile, which writes these, packs two samples into a byte in the other order than FFmpeg.
        return file[: chunk.start] + file[chunk.start : chunk.end].translate(_SWAP_NIBBLES)
    return file


def _chunks(file: bytes, layout: _Layout, position: int) -> Iterator[_Chunk]:
    """The chunks from `position` on, for as long as the bytes look like chunks."""
    while (start := position + layout.name_length + layout.size.size) <= len(file):
        if not (name := _CHUNK_NAME.match(file, position)):
            return
        [size] = layout.size.unpack_from(file, start - layout.size.size)
        end = start + max(0, size - layout.counted_header)
        yield _Chunk(name[0], start, end)
        position = end + -end % layout.alignment


def _is_true_end(file: bytes, layout: _Layout, end: int) -> bool:
    """Whether the sound ends where its header says: at the end of the file, or before a chunk or a tag."""
    if end > len(file):
        return False
    if len(file) - end <= _MAX_PADDING:
        return True
    for position in (end, end + -end % layout.alignment):  # Some writers leave the padding out.
        following = next(_chunks(file, layout, position), None)
        if file.startswith(_TAGS, position) or (following and following.end <= len(file)):
            return True
    return False
