"""Draft `options.image`. It is written as a comment, since no model shows how it was trained."""

import json
from typing import Any

from backends.plugins.image_option import layout_of
from serving.cli.init.survey import Survey

_IF_PICTURES = "If the model takes pictures, this lets clients send one."
_PICTURES = "This lets clients send a picture."
_CHECK = "Check each line against the training code: a wrong\n# value gives wrong answers, and no error."


def picture_input(found: Survey) -> dict[str, Any] | None:
    """The model's input that is shaped like a batch of pictures, if just one is, and still takes none."""
    if "image" not in found.options or not found.status or "image" in found.status.facts:
        return None
    shaped = [spec for spec in found.status.inputs if spec["required"] and _fits_pictures(spec["shape"])]
    return shaped[0] if len(shaped) == 1 else None


def _fits_pictures(shape: list[int | str] | None) -> bool:
    """Whether the shape shows its channels, or has four free axes, as Optimum exports picture models."""
    if shape is None or len(shape) != 4:
        return False
    return bool(layout_of(shape)) or all(isinstance(size, str) for size in shape[1:])


def needs_no_handler(found: Survey) -> bool:
    """Whether the model takes a picture and gives scores or a vector. Boxes and masks need code."""
    if not (found.status and picture_input(found)):
        return False
    return all(len(spec["shape"] or ()) <= 2 for spec in found.status.outputs)


def advice(found: Survey, *, is_drafted: bool) -> str | None:
    if not picture_input(found):
        return None
    if is_drafted:
        return (
            "To send the model pictures, check `options.image` in model.yaml, and remove its comment marks."
        )
    return f"To send the model pictures, add to model.yaml:\n{options_draft(found)}"


def options_draft(found: Survey) -> str | None:
    """The commented `options` for a model that takes pictures, or that may, as it declares no shapes."""
    if spec := picture_input(found):
        opening, keys = _PICTURES, _keys(spec["shape"], spec["dtype"])
        if found.status and len(found.status.inputs) > 1:
            keys.insert(0, (f"input: {json.dumps(spec['name'])}", "The input that takes the picture."))
    elif found.impl.startswith("torch") and not (found.status and found.status.outputs):
        opening, keys = _IF_PICTURES, _keys(None, None)
    else:
        return None
    lines = [f"#     {key:<30} # {comment}" for key, comment in keys]
    return "\n".join([f"# {opening} {_CHECK}", "# options:", "#   image:", *lines])


def _keys(shape: list[int | str] | None, dtype: str | None) -> list[tuple[str, str]]:
    """Each line of the option, with its comment. What the input's shape and dtype settle is left out."""
    layout = layout_of(shape)
    axes = dict(zip(layout or "", shape or (), strict=False))
    height, width = axes.get("h"), axes.get("w")
    keys = []
    if not (isinstance(height, int) and isinstance(width, int)):
        height = height if isinstance(height, int) else 224
        width = width if isinstance(width, int) else 224
        keys.append((f"size: [{height}, {width}]", "The height and width that it was trained at."))
    if not layout:
        keys.append(("layout: nchw", "Or nhwc, if the channels come last."))
    if (height, width) == (224, 224):
        keys.append(("resize: 256", "The shorter side, before a centre crop. Without it: stretched."))
    else:
        keys.append(
            (f"resize: [{height}, {width}]", "Stretched. One number is the shorter side, then cropped.")
        )
    keys.append(("interpolation: bilinear", "Most of timm's models have bicubic."))
    if axes.get("c") != 1:
        keys.append(("channels: rgb", "Or bgr, if OpenCV read the training pictures."))
    if dtype and "int" in dtype:
        return keys
    keys.append(("divide_by: 255", "For values from 0 to 1. With 1, they stay 0 to 255."))
    if axes.get("c") == 1:
        keys.append(("mean: 0", "Then subtracted,"))
        keys.append(("std: 1", "and divided by. These two change nothing."))
    else:
        keys.append(("mean: [0.485, 0.456, 0.406]", "Then subtracted,"))
        keys.append(
            ("std: [0.229, 0.224, 0.225]", "and divided by. These are ImageNet's; remove both for none.")
        )
    return keys
