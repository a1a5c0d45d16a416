"""Read a folder as timm publishes it, without importing timm. transformers loads it as a TimmWrapper."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from backends.errors import BundleError
from backends.huggingface import folder
from backends.plugins.base import Bundle
from backends.plugins.bundle_code import defines_model
from backends.plugins.context import Context

_OTHER_MODELS = (".onnx", ".pt2", ".pt", ".pth", ".ckpt", ".gguf", ".pb", ".tflite", ".rknn")
# timm saves `num_classes` among the model's arguments, and transformers passes it a second time. The others
# would have timm fetch weights from elsewhere.
_NOT_FOR_THE_MODEL = ("num_classes", "pretrained", "checkpoint_path", "cache_dir")
_MAX_LABELS = 1_000_000


def is_timm_config(config: dict[str, Any]) -> bool:
    """timm writes no `model_type`, which every other folder for transformers has."""
    return "pretrained_cfg" in config and "architecture" in config and "model_type" not in config


def has_model(bundle: Bundle) -> bool:
    return is_timm_config(folder.read_config(bundle)) and folder.weights_file(bundle) is not None


def is_only_model(bundle: Bundle) -> bool:
    """Whether the folder has a timm model, and nothing that another runtime would serve."""
    if not any(map(folder.WEIGHTS.fullmatch, bundle.files)) or bundle.having(*_OTHER_MODELS):
        return False
    return (
        has_model(bundle) and "model.py" not in bundle.files and not defines_model(bundle.path, bundle.files)
    )


def architecture(config: dict[str, Any]) -> str:
    """The class that transformers would have saved it as."""
    return "TimmWrapperModel" if config.get("num_classes") == 0 else "TimmWrapperForImageClassification"


def labels(config: dict[str, Any]) -> list[str]:
    """The labels that the folder names. ImageNet's are not there: timm supplies them at load."""
    names = config.get("label_names") or []
    if isinstance(names, dict) and isinstance(count := config.get("num_classes"), int):  # It may have gaps.
        names = [names.get(str(index), f"LABEL_{index}") for index in range(min(count, _MAX_LABELS))]
    if not isinstance(names, list):
        raise BundleError("label_names in config.json must be a list, with a name for each class")
    return [*map(str, names)]


@contextmanager
def as_transformers_reads_it(config: dict[str, Any], context: Context) -> Iterator[None]:
    """Point `context.path` at a copy of the folder, made of links, with a config.json for transformers."""
    arguments = config.get("model_args") or {}
    if arguments.get("in_chans", 3) != 3:
        raise BundleError(
            f"this timm model takes {arguments['in_chans']} channels, and pictures are given as RGB; wrap it "
            "in a handler.py with `impl: python`"
        )
    kept = {name: value for name, value in arguments.items() if not name.startswith(_NOT_FOR_THE_MODEL)}
    original, copy = context.path, Path(tempfile.mkdtemp(dir=context.scratch))
    for entry in original.iterdir():
        if entry.name != "config.json":
            (copy / entry.name).symlink_to(entry)
    changes = {"model_args": kept, "label_names": labels(config) or None}
    (copy / "config.json").write_text(json.dumps(config | changes))
    context.path = copy
    try:
        yield
    finally:
        context.path = original
