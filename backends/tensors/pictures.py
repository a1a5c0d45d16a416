"""Turn a request's picture into a tensor model's input, as `options.image` says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from backends.errors import BundleError, InputError
from backends.media import decoding, pictures
from backends.plugins.context import Context
from backends.plugins.image_option import ImageOption, layout_of, per_channel
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec
from backends.tensors.conversion import as_text
from backends.tensors.resizing import resize_and_crop

_MAX_VALUES = 1 << 26
"""How many values the pictures of one BYTES tensor may become: 256 MiB as float32."""
_RAW_DTYPES = ("uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


class PictureInput:
    """The input of a model that takes pictures, with `options.image` completed from it and checked.

    A `TensorRunner` owns it, and it does not change once built.
    """

    def __init__(self, option: ImageOption, inputs: Sequence[TensorSpec]) -> None:
        self._option = option
        self._spec = spec = _chosen_input(option, inputs)
        self.layout = _layout(option, spec)
        axes = dict(zip(self.layout, spec.shape or (), strict=False))
        fixed = {axis: size for axis, size in axes.items() if isinstance(size, int)}
        if fixed.get("n", 1) != 1:
            raise BundleError(
                f"options.image gives one picture at a time, but {_takes(spec)}; export the model with a "
                "batch axis that is free, or 1"
            )
        self._height, self._width = _size(option, spec, fixed.get("h"), fixed.get("w"))
        self._channels = _channels(option, spec, fixed.get("c") if "c" in self.layout else 1)
        _check_scaling(option, spec, self._channels)
        self._mean = np.array(per_channel(option.mean, 0), np.float32)
        self._std = np.array(per_channel(option.std, 1), np.float32)
        self.is_enough = not any(other.required for other in inputs if other is not spec)
        """Whether a picture alone is a whole request."""

    @classmethod
    def of(cls, context: Context, inputs: Sequence[TensorSpec]) -> PictureInput | None:
        """None for a model without the option. A plugin's own option of that name is left to the plugin."""
        given = context.options.get("image")
        if not isinstance(given, dict) or given.keys() != {*ImageOption.__struct_fields__}:
            return None
        return cls(msgspec.convert(given, ImageOption), inputs)

    def facts(self) -> dict[str, Any]:
        """What the status shows: the option as it is applied, and that a picture is all it takes, if so."""
        applied = msgspec.to_builtins(self._option) | {
            "input": self._spec.name,
            "size": [self._height, self._width],
            "layout": self.layout,
            "channels": self._channels,
        }
        return {"image": applied, "modalities": ["image"]} if self.is_enough else {"image": applied}

    def convert(self, item: Any, context: Context) -> Any:
        """Return the item with its picture, bare or under the input's name, as an array. Tensors pass."""
        name = self._spec.name
        if _is_picture(item):
            return {name: self._batch(item, context)}
        if isinstance(item, Mapping) and _is_picture(item.get(name)):
            return {**item, name: self._batch(item[name], context)}
        return item

    def _batch(self, value: Any, context: Context) -> NDArray[Any]:
        if not isinstance(value, np.ndarray):
            return self._array(value, context)
        channel_count = 1 if self._channels == "grey" else 3
        max_count = max(1, _MAX_VALUES // (self._height * self._width * channel_count))
        if "n" not in self.layout or (self._spec.shape and self._spec.shape[0] == 1):
            max_count = 1
        if not 1 <= value.size <= max_count:
            raise InputError(
                f'input "{self._spec.name}" has {value.size} pictures; send at least one, and at most '
                f"{max_count} in a request"
            )
        return np.concatenate([self._array(file, context) for file in as_text("", value).flat])

    def _array(self, file: Any, context: Context) -> NDArray[Any]:
        picture = context.image(file)
        if self._channels == "grey":
            picture = picture.convert("L")
        pixels = np.atleast_3d(np.asarray(resize_and_crop(picture, self._option, self._height, self._width)))
        if self._channels == "bgr":
            pixels = pixels[:, :, ::-1]
        if self._spec.dtype not in _RAW_DTYPES:
            pixels = (pixels / np.float32(self._option.divide_by or 1) - self._mean) / self._std
        if "c" not in self.layout:
            pixels = pixels[:, :, 0]
        elif self.layout.endswith("chw"):
            pixels = pixels.transpose(2, 0, 1)
        return np.array(pixels[None] if "n" in self.layout else pixels, order="C")


def missing_option(item: Any, inputs: Sequence[TensorSpec], context: Context) -> str | None:
    """What to add, if a refused item holds a picture that the model might take with `options.image`."""
    candidates = _candidates(inputs)
    if context.options.get("image", False) is not None or not candidates:
        return None
    values = item.values() if isinstance(item, Mapping) else [item]
    if not any(_is_picture_file(value, context) for value in values):
        return None
    spec = candidates[0]
    keys = []
    layout = layout_of(spec.shape)
    if not (layout and spec.shape and isinstance(spec.shape[layout.index("h")], int)):
        keys.append("size: 224")
    if not layout:
        keys.append("layout: nchw")
    if spec.dtype not in _RAW_DTYPES:
        keys.append("divide_by: 255, mean: [...], std: [...]")
    return (
        "this model takes tensors, and does not say how a picture becomes one; add "
        f"`options: {{image: {{{', '.join(keys)}}}}}` to its model.yaml, with the values that it was trained "
        "with. `modelbay init` drafts that, and docs/pictures.md has every key"
    )


def _is_picture(value: Any) -> bool:
    """Whether the value is meant as a picture, as it cannot be a tensor of numbers."""
    import PIL.Image

    if isinstance(value, np.ndarray):  # A BYTES tensor.
        return value.dtype.kind == "O" and all(isinstance(element, bytes) for element in value.flat)
    if isinstance(value, dict):
        return value.keys() == {"b64"}
    return isinstance(value, bytes | str | PIL.Image.Image)


def _is_picture_file(value: Any, context: Context) -> bool:
    if isinstance(value, np.ndarray) and value.size:
        value = as_text("", value.flat[:1]).item()
    try:
        return pictures.is_picture(decoding.file_content(value, "a picture"), context.max_image_pixels)
    except InputError:
        return False


def _holds_pixels(spec: TensorSpec) -> bool:
    return spec.dtype is None or "float" in spec.dtype or spec.dtype in _RAW_DTYPES


def _candidates(inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The inputs that may be a batch of pictures."""
    main_inputs = [spec for spec in inputs if spec.required] or inputs[:1]
    return [spec for spec in main_inputs if _holds_pixels(spec) and _may_have_channels(spec.shape)]


def _may_have_channels(shape: Sequence[int | str] | None) -> bool:
    if shape is None:
        return True
    return len(shape) == 4 and any(isinstance(size, str) or size in (1, 3) for size in (shape[1], shape[3]))


def _takes(spec: TensorSpec) -> str:
    shape = "" if spec.shape is None else f" [{', '.join(map(str, spec.shape))}]"
    return f'the input "{spec.name}" takes {spec.dtype or "a tensor"}{shape}'


def _chosen_input(option: ImageOption, inputs: Sequence[TensorSpec]) -> TensorSpec:
    specs = {spec.name: spec for spec in inputs}
    if option.input is None:
        candidates = inputs if len(inputs) == 1 else _candidates(inputs)
        if len(candidates) != 1:
            raise BundleError(
                f"set options.image.input to the input that takes the picture: {', '.join(specs) or 'none'}"
            )
        [spec] = candidates
    elif option.input in specs:
        spec = specs[option.input]
    else:
        raise BundleError(unknown("options.image.input", option.input, specs))
    if not _holds_pixels(spec):
        raise BundleError(f"options.image gives pixels, but {_takes(spec)}; remove the option")
    return spec


def _layout(option: ImageOption, spec: TensorSpec) -> str:
    if spec.shape is not None and len(spec.shape) not in (3, 4):
        raise BundleError(f"options.image gives 3 or 4 axes, but {_takes(spec)}; use a `preprocess` instead")
    layout = option.layout or layout_of(spec.shape)
    if not layout:
        raise BundleError(
            f"set options.image.layout, as {_takes(spec)}, which does not show it: nchw, as is usual in "
            "PyTorch, or nhwc; or for three axes chw, hwc or nhw"
        )
    if spec.shape is not None:
        channel_count = spec.shape[layout.index("c")] if "c" in layout[: len(spec.shape)] else 1
        if len(layout) != len(spec.shape) or (isinstance(channel_count, int) and channel_count not in (1, 3)):
            raise BundleError(
                f"options.image.layout is {layout}, with 1 or 3 channels as c, but {_takes(spec)}"
            )
    return layout


def _size(option: ImageOption, spec: TensorSpec, height: int | None, width: int | None) -> tuple[int, int]:
    """The height and the width to give the model, from the option and from the axes that are fixed."""
    if option.size is not None:
        size = _pair(option.size)
        if size != (height or size[0], width or size[1]):
            raise BundleError(
                f"options.image.size is {size[0]} high and {size[1]} wide, but {_takes(spec)}; correct it, "
                "or leave it out"
            )
        height, width = size
    if not (height and width):
        raise BundleError(
            f"set options.image.size to the size that the model was trained at, as {_takes(spec)}, which "
            "does not show it"
        )
    resized_height, resized_width = _pair(option.resize or [height, width])
    if resized_height < height or resized_width < width:
        raise BundleError(
            f"options.image.resize is smaller than the {height} by {width} pixels that are cut out of it; "
            "raise it, or leave it out to stretch the picture"
        )
    return height, width


def _pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _channels(option: ImageOption, spec: TensorSpec, count: int | None) -> str:
    channels = option.channels or ("grey" if count == 1 else "rgb")
    if count and (count == 1) != (channels == "grey"):
        raise BundleError(f"options.image.channels is {channels}, but {_takes(spec)}; leave it out")
    return channels


def _check_scaling(option: ImageOption, spec: TensorSpec, channels: str) -> None:
    if spec.dtype in _RAW_DTYPES:
        if option.divide_by not in (None, 1) or option.mean is not None or option.std is not None:
            raise BundleError(
                f"{_takes(spec)}, so it gets pixels as they are; remove divide_by, mean and std from "
                "options.image"
            )
    elif option.divide_by is None:
        raise BundleError(
            "set options.image.divide_by, as a model does not show how its pixels were scaled in training: "
            "255 for values from 0 to 1, or 1 for 0 to 255. Add `mean` and `std` if they were then normalised"
        )
    for key, given in (("mean", option.mean), ("std", option.std)):
        if channels == "grey" and len(per_channel(given, 1)) != 1:
            raise BundleError(f"options.image.{key} has 3 numbers, but the picture is grey; give one")
