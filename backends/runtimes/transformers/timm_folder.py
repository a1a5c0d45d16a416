"""Read a folder as timm publishes it, without importing timm. transformers loads it as a TimmWrapper."""

from typing import Any

from backends.errors import BundleError
from backends.huggingface import folder
from backends.plugins.base import Bundle
from backends.plugins.bundle_code import defines_model

_OTHER_MODELS = (".onnx", ".pt2", ".pt", ".pth", ".ckpt", ".gguf", ".pb", ".tflite", ".rknn")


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
    if not isinstance(names, list):
        raise BundleError("label_names in config.json must be a list, with a name for each class")
    return [*map(str, names)]
