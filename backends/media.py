"""Decode the bytes, pictures and sounds that requests bring. Never opens a URL or a path.

The codec libraries are imported on first use, so that a worker that needs none starts sooner.
"""

from __future__ import annotations

import base64
import binascii
import io
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

from backends.errors import InputError
from backends.messages import MediaLimits

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

_DEFAULTS = MediaLimits()

# Not everything that Pillow reads: EPS, for one, is run through Ghostscript.
_PICTURE_FORMATS = {"JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO"}
_HOW_TO_SEND = 'send the file itself: as the body, as multipart, as {"b64": "..."} or as a data: URL'
_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)


def decode_base64(text: Any) -> bytes:
    """Either alphabet, with or without padding, line breaks or a data: prefix."""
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
    return (
        decode_base64(text)
        if prefix[1].lower().endswith(";base64")
        else unquote_to_bytes(text[prefix.end() :])
    )


def _file_content(item: Any, kind: str) -> bytes:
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
    import PIL.Image
    import PIL.ImageOps

    if isinstance(item, PIL.Image.Image):
        return _as_seen(item)
    content = _file_content(item, "a picture")
    PIL.Image.MAX_IMAGE_PIXELS = max_pixels / 2  # type: ignore[assignment]  # Pillow refuses at twice this.
    PIL.Image.init()
    try:
        picture = PIL.Image.open(io.BytesIO(content), formats=[*_PICTURE_FORMATS & PIL.Image.OPEN.keys()])
        picture.load()
        with suppress(Exception):  # Viewers show a picture whose EXIF block is broken as it is stored.
            PIL.ImageOps.exif_transpose(picture, in_place=True)
        return _as_seen(picture)
    except PIL.UnidentifiedImageError:
        raise InputError("the data is not a JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF picture") from None
    except PIL.Image.DecompressionBombError:
        raise InputError(
            f"the picture has more pixels than the server's max_image_pixels ({max_pixels:,}); scale it down"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"the picture is damaged ({error})") from None


def _as_seen(picture: Image) -> Image:
    """Eight-bit sRGB, with white behind whatever is transparent."""
    import PIL.Image

    if picture.mode in ("I", "F") or picture.mode.startswith("I;"):
        picture = _eight_bit(picture)
    profile = picture.info.get("icc_profile")
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    if profile:
        picture = _in_srgb(picture, profile)
    return picture.convert("RGB")


def _eight_bit(picture: Image) -> Image:
    """Pillow's own conversion clips deep greys to white."""
    import numpy as np
    import PIL.Image

    values = np.nan_to_num(np.asarray(picture, dtype=np.float32))
    peak = float(values.max())
    if picture.mode.startswith("I;16") or picture.format == "PPM":
        white = 65535.0
    else:  # These modes name no range, so take the usual one that fits.
        usual = (1.0, 255.0, 65535.0) if picture.mode == "F" else (255.0, 65535.0)
        white = next((level for level in usual if peak <= level), peak)
    return PIL.Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))


def _in_srgb(picture: Image, profile: bytes) -> Image:
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError, OSError):  # Viewers ignore a profile that is broken or does not fit.
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(source):
            plain = picture.convert("RGB") if picture.mode == "P" else picture
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(plain, source, srgb, outputMode="RGB") or picture
    return picture


def decode_audio(item: Any, rate: int, max_seconds: float = _DEFAULTS.max_audio_seconds) -> NDArray[Any]:
    """Mono float32 samples at `rate`."""
    import numpy as np

    if isinstance(item, np.ndarray):
        return item
    from backends import sound

    return sound.decode(_file_content(item, "a sound"), rate, max_seconds)
