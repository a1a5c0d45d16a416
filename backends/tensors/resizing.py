"""Resize a picture and cut out its centre, to the very pixels that torchvision and timm give."""

from __future__ import annotations

from typing import TYPE_CHECKING

from backends.plugins.image_option import ImageOption

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_RESIZED_PIXELS = 1 << 24
_MAX_SOURCE_SIDE = 1 << 15
_REDUCING_GAP = 16


def resize_and_crop(picture: Image, option: ImageOption, height: int, width: int) -> Image:
    """Return the picture at `height` by `width`, in memory that does not grow with its aspect ratio."""
    import PIL.Image

    resample = PIL.Image.Resampling[option.interpolation.upper()]
    full_height, full_width = _resized_size(picture, option) or (height, width)
    top = round((full_height - height) / 2)
    left = round((full_width - width) / 2)
    is_ordinary = full_height * full_width <= _MAX_RESIZED_PIXELS and max(picture.size) <= _MAX_SOURCE_SIDE
    if option.antialias and is_ordinary:
        resized = picture.resize((full_width, full_height), resample)
        return resized.crop((left, top, left + width, top + height))
    # Only the part that the crop keeps is resized. Pillow rounds a few of its pixels differently.
    kept = (
        left * picture.width / full_width,
        top * picture.height / full_height,
        (left + width) * picture.width / full_width,
        (top + height) * picture.height / full_height,
    )
    if not option.antialias:
        return picture.transform((width, height), PIL.Image.Transform.EXTENT, kept, resample)
    return picture.resize((width, height), resample, kept, reducing_gap=_REDUCING_GAP)


def _resized_size(picture: Image, option: ImageOption) -> tuple[int, int] | None:
    """The height and width before the crop. Each form rounds as the library that has it does."""
    if isinstance(option.resize, int):  # torchvision's Resize
        shorter = min(picture.size)
        return int(option.resize * picture.height / shorter), int(option.resize * picture.width / shorter)
    if option.resize is None:
        return None
    height, width = option.resize
    if option.keep_ratio:  # timm's ResizeKeepRatio
        ratio = min(picture.height / height, picture.width / width)
        return round(picture.height / ratio), round(picture.width / ratio)
    return height, width
