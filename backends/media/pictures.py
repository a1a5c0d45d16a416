"""Decode a picture with Pillow into what a person would see.

Modes, transparency and colour profiles are converted tile by tile, so that a large picture needs memory only
for the decoded original and the result.
"""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from backends.errors import InputError
from backends.media import heif

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    Conversion = Callable[[Image], Image]

# Not everything that Pillow reads: EPS, for one, is run through Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO")
_MAX_SIDE = 1 << 24
_TILE_PIXELS = 1 << 18
_MIN_PILLOW_LIMIT = 1 << 24
_REDUCED_PIXELS = 16_000_000


def limit_pillow(max_pixels: int) -> None:
    """Have Pillow refuse larger pictures throughout this process, before it allocates them.

    Pillow applies its limit to crops too, so the limit is kept above any model's input size.
    """
    import PIL.Image

    PIL.Image.MAX_IMAGE_PIXELS = (max(max_pixels, _MIN_PILLOW_LIMIT) + 1) // 2  # It refuses at twice this.
    warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


def _too_large(max_pixels: int) -> InputError:
    return InputError(
        f"the picture has more pixels than the server's max_image_pixels ({max_pixels:,}); scale it down"
    )


def check_size(content: bytes, max_pixels: int) -> None:
    """Refuse a picture past the limit, for code that will decode it itself. Any other data passes."""
    import PIL.Image

    try:
        picture = _open(content, max_pixels)
    except PIL.Image.DecompressionBombError:
        raise _too_large(max_pixels) from None
    except Exception:  # Whoever decodes it may know more formats, or may not want a picture.
        return
    _check_opened(picture, max_pixels)


def is_picture(content: bytes, max_pixels: int) -> bool:
    """Whether the data starts as a picture does, of whatever size. Nothing is decoded."""
    import PIL.Image

    try:
        _open(content, max_pixels)
    except PIL.Image.DecompressionBombError:
        return True
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError):
        return False
    return True


def decode(content: bytes, max_pixels: int) -> Image:
    """Decode a file into an upright sRGB picture. Raises `InputError` if it is unreadable or too large."""
    import PIL.Image
    import PIL.ImageOps

    try:
        picture = _open(content, max_pixels)
        _check_opened(picture, max_pixels)
        picture.load()
        with suppress(Exception):  # Viewers show a picture whose EXIF block is broken as it is stored.
            PIL.ImageOps.exif_transpose(picture, in_place=True)
        return to_srgb(picture)
    except InputError:
        raise
    except PIL.UnidentifiedImageError:
        raise InputError("the data is not a JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF picture") from None
    except PIL.Image.DecompressionBombError:
        raise _too_large(max_pixels) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise InputError(f"the picture is damaged ({str(error).strip()})") from None


def _open(content: bytes, max_pixels: int) -> Image:
    import PIL.Image

    limit_pillow(max_pixels)
    PIL.Image.init()
    if heif.is_heic(content):
        return heif.open_heic(content)
    return PIL.Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in PIL.Image.OPEN])


def _check_opened(picture: Image, max_pixels: int) -> None:
    import PIL.TiffImagePlugin

    if picture.width * picture.height > max_pixels:
        raise _too_large(max_pixels)
    if max(picture.size) > _MAX_SIDE:  # Each row takes memory of its own, as much as several pixels.
        raise InputError(f"the picture has a side of more than {_MAX_SIDE:,} pixels; scale it down")
    if isinstance(picture, PIL.TiffImagePlugin.TiffImageFile):
        # A tile is decoded whole, however little of it the picture covers.
        width = picture.tag_v2.get(PIL.TiffImagePlugin.TILEWIDTH)
        height = picture.tag_v2.get(PIL.TiffImagePlugin.TILELENGTH)
        tile_pixels = width * height if isinstance(width, int) and isinstance(height, int) else 0
        if tile_pixels > max(max_pixels, _MIN_PILLOW_LIMIT):
            raise _too_large(max_pixels)


def to_srgb(picture: Image) -> Image:
    """A new picture in eight-bit sRGB, with white behind whatever is transparent."""
    import PIL.Image

    if not (conversions := _conversions(picture)):
        return picture.convert("RGB")
    result = PIL.Image.new("RGB", picture.size)
    for box in _tiles(picture):
        tile = picture.crop(box)
        for convert in conversions:
            tile = convert(tile)
        tile = tile.convert("RGB")
        result.paste(tile, box)
        result.info = tile.info
    return result


def reduced(picture: Image) -> Image:
    """Shrink a huge picture by a whole factor, for a model that scales it to a small size anyway.

    This saves memory: transformers copies a picture four times before it scales it.
    """
    pixels = picture.width * picture.height
    if pixels < 4 * _REDUCED_PIXELS:
        return picture
    return picture.reduce(math.isqrt(pixels // _REDUCED_PIXELS))


def _tiles(picture: Image) -> Iterator[tuple[int, int, int, int]]:
    width = max(1, min(picture.width, _TILE_PIXELS))
    height = _TILE_PIXELS // width
    for top in range(0, picture.height, height):
        for left in range(0, picture.width, width):
            yield left, top, min(left + width, picture.width), min(top + height, picture.height)


def _conversions(picture: Image) -> list[Conversion]:
    """The steps that bring a tile of this picture to opaque eight-bit sRGB, in order."""
    if picture.mode in ("I", "F") or picture.mode.startswith("I;"):
        return [_to_eight_bit(picture)]
    conversions: list[Conversion] = []
    mode = picture.mode
    if picture.has_transparency_data:
        conversions.append(_on_white)
        mode = "RGB"
    if profile := picture.info.get("icc_profile"):
        colour_conversion = _from_profile(profile, "RGB" if mode == "P" else mode)
    else:
        colour_conversion = heif.from_colour_codes(picture)
    return [*conversions, colour_conversion] if colour_conversion else conversions


def _on_white(tile: Image) -> Image:
    import PIL.Image

    white = PIL.Image.new("RGBA", tile.size, "white")
    return PIL.Image.alpha_composite(white, tile.convert("RGBA")).convert("RGB")


def _to_eight_bit(picture: Image) -> Conversion:
    """The conversion that scales 16-bit, 32-bit or float greys to eight bits. Pillow's own clips them."""
    import numpy as np
    import PIL.Image

    def values(tile: Image) -> NDArray[np.float32]:
        return np.nan_to_num(np.asarray(tile, dtype=np.float32))

    if picture.mode.startswith("I;16") or picture.format == "PPM":
        white = 65535.0
    else:  # These modes name no range, so take the usual one that fits.
        peak = max(float(values(picture.crop(box)).max()) for box in _tiles(picture))
        ranges = (1.0, 255.0, 65535.0) if picture.mode == "F" else (255.0, 65535.0)
        white = next((level for level in ranges if peak <= level), peak)
    return lambda tile: PIL.Image.fromarray(
        (values(tile) * (255 / white)).clip(0, 255).round().astype(np.uint8)
    )


def _from_profile(profile: bytes, mode: str) -> Conversion | None:
    """The conversion from an ICC profile to sRGB, if one is needed."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):  # Viewers ignore a profile that is broken or does not fit.
        return None
    return lambda tile: transform.apply(tile.convert(mode))
