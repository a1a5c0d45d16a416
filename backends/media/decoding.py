"""Decode the bytes, pictures and sounds that requests bring. Never opens a URL or a path.

NumPy and the codec libraries are imported on first use, so that the server and a worker that needs none stay
small and start sooner. Our own modules are imported at once, because a bundle with a `backends.py` takes that
name over later.
"""

from __future__ import annotations

import base64
import binascii
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

from backends.errors import InputError
from backends.media import pictures, sound
from backends.messages import MediaLimits

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

FILE_NAMES = {"image": "a picture", "audio": "a sound", "video": "a video"}
"""What messages call a file of each modality."""

_DEFAULTS = MediaLimits()
_HOW_TO_SEND = 'send the file itself: as the body, as multipart, as {"b64": "..."} or as a data: URL'
# Browsers leave the comma of "codecs=vp8,opus" in a recording's type.
_DATA_URL = re.compile(r"\s*data:([^,]{0,200}codecs=.{0,100}?;base64|[^,]{0,200}),", re.IGNORECASE)


def decode_base64(text: Any) -> bytes:
    """Decode standard or URL-safe base64, with or without padding, line breaks or a data: prefix."""
    if not isinstance(text, str):
        raise InputError('"b64" must be a string')
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    try:
        compact = b"".join(unquote_to_bytes(text).split()).rstrip(b"=")
        return base64.b64decode(compact + b"=" * (-len(compact) % 4), altchars=b"-_", validate=True)
    except binascii.Error as error:
        raise InputError(f"the data is not valid base64 ({error})") from None


def unwrap(item: Any) -> Any:
    """Bytes for `{"b64": ...}`; any other value as it is."""
    return decode_base64(item["b64"]) if isinstance(item, dict) and item.keys() == {"b64"} else item


def data_url(text: str) -> bytes | None:
    """What a data: URL holds; None for other text."""
    if not (prefix := _DATA_URL.match(text)):
        return None
    if prefix[1].lower().endswith(";base64"):
        return decode_base64(text)
    return unquote_to_bytes(text[prefix.end() :])


def file_content(item: Any, kind: str) -> bytes:
    """The bytes of a file that came raw, as `{"b64": ...}`, as a data: URL or as bare base64."""
    item = unwrap(item)
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise InputError(f"this model takes {kind}; {_HOW_TO_SEND}")
    if (content := data_url(item)) is not None:
        return content
    if len(item) >= 64 and "." not in item:  # No media file is shorter, and base64 has no dots.
        with suppress(InputError):
            return decode_base64(item)
    raise InputError(f"this model takes {kind}, and never opens a URL or a path; {_HOW_TO_SEND}")


def decode_image(item: Any, max_pixels: int = _DEFAULTS.max_image_pixels) -> Image:
    """The upright, eight-bit sRGB picture, with white behind whatever is transparent."""
    import PIL.Image

    if isinstance(item, PIL.Image.Image):
        return pictures.to_srgb(item)
    return pictures.decode(file_content(item, "a picture"), max_pixels)


def decode_audio(
    item: Any, rate: int, max_seconds: float = _DEFAULTS.max_audio_seconds, max_samples: int | None = None
) -> NDArray[Any]:
    """Decode a sound, or its first `max_samples`, into mono float32 at `rate`. An array is only cut."""
    import numpy as np

    if isinstance(item, np.ndarray):
        return item[:max_samples]
    content = bytearray()  # It grows in place, where joining a list of blocks would hold them twice.
    for block in sound.decode_blocks(file_content(item, "a sound"), rate, max_seconds):
        content += block.tobytes()
        if max_samples is not None and len(content) >= max_samples * block.itemsize:
            break
    return np.frombuffer(content, np.float32)[:max_samples]
