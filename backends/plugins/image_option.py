"""`options.image`, which says how a picture becomes a tensor model's input.

What is wrong whatever the model is refused here, and so at import. `tensors/pictures.py` checks the rest
against the model's input, at load.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec

_Side = Annotated[int, msgspec.Meta(ge=1, le=8192)]
# Not a tuple: beside a bounded number in a union, that makes msgspec 0.23 crash the garbage collector.
_Pair = Annotated[list[_Side], msgspec.Meta(min_length=2, max_length=2)]
_CHOICES = {
    "interpolation": ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"),
    "layout": ("nchw", "nhwc", "chw", "hwc", "nhw"),
    "channels": ("rgb", "bgr", "grey", "gray"),
}


class ImageOption(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A picture is resized, its centre is cut out, and each value becomes (pixel / divide_by - mean) / std.

    A pair is (height, width). None leaves a key to the model's input.
    """

    input: str | None = None
    size: _Side | _Pair | None = None
    resize: _Side | _Pair | None = None
    """The size before the crop. One number is the shorter side. None stretches the picture to `size`."""
    keep_ratio: bool = False
    """Scale the picture until it covers a `resize` that is a pair, and do not stretch it."""
    interpolation: str = "bilinear"
    antialias: bool = True
    divide_by: Annotated[float, msgspec.Meta(ge=1)] | None = None
    mean: float | list[float] | None = None
    std: float | list[float] | None = None
    layout: str | None = None
    channels: str | None = None

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            if (value := getattr(self, key)) is None:
                continue
            if value.lower() not in choices:
                raise ValueError(f'unknown {key} "{value}"; choose from: {", ".join(choices)}')
            setattr(self, key, value.lower().replace("gray", "grey"))
        if self.keep_ratio and self.resize is None:
            raise ValueError("keep_ratio needs `resize`, the size that the picture is to cover")
        if not self.antialias and self.interpolation != "bilinear":
            raise ValueError(f"`antialias: false` is for bilinear interpolation, not {self.interpolation}")
        for key in ("mean", "std"):
            if (count := len(per_channel(getattr(self, key), 1))) not in (1, 3):
                raise ValueError(f"{key} has {count} numbers; give one, or one for each of 3 channels")
        if min(per_channel(self.std, 1)) <= 0:
            raise ValueError("std must be above 0, as values are divided by it")
        if self.divide_by and (mean := max(per_channel(self.mean, 0))) > 255 / self.divide_by:
            raise ValueError(
                f"a mean of {mean:g} is above every pixel once they are divided by {self.divide_by:g}; "
                "for a mean on the scale of 0 to 255, set `divide_by: 1`"
            )


def per_channel(given: float | list[float] | None, default: float) -> list[float]:
    if given is None:
        return [default]
    return given if isinstance(given, list) else [given]


def layout_of(shape: Sequence[int | str] | None) -> str | None:
    """The layout of a batch of pictures with this shape. None unless just one axis can be the channels."""
    if shape is None or len(shape) != 4:
        return None
    fitting = [layout for layout in ("nchw", "nhwc") if shape[layout.index("c")] in (1, 3)]
    return fitting[0] if len(fitting) == 1 else None
