"""Tell from a file's content whether it is a picture, a sound or a video."""

import re

from backends.media import pictures, video

_SOUND = re.compile(
    rb"R(IFF|IFX|F64)....WAVE|FORM....AIF[FC]|caff\0\1|fLaC[\0\x80]|ID3[\2-\4]|#!AMR(-WB)?\n|\.snd\0"
    rb"|\xff[\xe2\xe3\xf0-\xf5\xf8-\xfd]",  # A frame of MPEG audio or AAC.
    re.DOTALL,
)


def kind_of(content: bytes, max_pixels: int) -> str | None:
    """Return "image", "audio" or "video", or None for other data and for rare formats of sound.

    A container such as MP4 or WebM is a sound if it has no moving picture. Cover art is not one.
    """
    if _SOUND.match(content):
        return "audio"
    if pictures.is_picture(content, max_pixels):
        return "image"
    return video.kind_of_container(content)
