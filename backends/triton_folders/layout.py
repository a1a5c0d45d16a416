"""Recognise Triton's model folders and repositories by the names of their files."""

import re
from collections.abc import Collection
from pathlib import Path

CONFIG = "config.pbtxt"
MODEL_FILES = {"python": "model.py", "onnxruntime": "model.onnx", "pytorch": "model.pt"}
"""The file that each of the served backends looks for in a version's folder."""

_VERSION = re.compile(r"(0|[1-9][0-9]{0,17})/")
_MODEL_FILE = re.compile(_VERSION.pattern + r"model\.(py|onnx|onnx/model\.onnx|pt|plan)")
_NOTES = (".pbtxt", ".txt", ".md", ".gitkeep", ".gitignore")
_BUNDLE_SUFFIXES = (
    *("model.yaml", "handler.py", "config.json", "mlmodel", "saved_model.pb", ".safetensors", ".gguf"),
    *(".onnx", ".pt", ".pt2", ".pth", ".ckpt", ".torchscript", ".jit", ".tflite", ".rknn", ".joblib", ".pkl"),
)


def versions(files: Collection[str]) -> list[int]:
    """The numbers of the version folders that hold a file, in ascending order."""
    return sorted({int(match[1]) for file in files if (match := _VERSION.match(file))})


def is_model_folder(files: Collection[str]) -> bool:
    """Whether these are one model's files: a config with version folders, or `<version>/model.*` alone."""
    if CONFIG not in files:
        return any(map(_MODEL_FILE.fullmatch, files))
    # An ensemble's version folder is empty, so its files do not show it.
    return bool(versions(files)) or all(file.endswith(_NOTES) for file in files)


def model_names(files: Collection[str]) -> list[str]:
    """The model folders among a repository's files, sorted. Empty if they are not a repository's."""
    top_level = [file for file in files if "/" not in file]
    if is_model_folder(files) or any(file.lower().endswith(_BUNDLE_SUFFIXES) for file in top_level):
        return []
    folders: dict[str, set[str]] = {}
    for file in files:
        name, slash, rest = file.partition("/")
        if slash and not name.startswith("."):
            folders.setdefault(name, set()).add(rest)
    models = {name: inside for name, inside in folders.items() if is_model_folder(inside)}
    has_config = any(CONFIG in inside for inside in models.values())
    if len(models) == 1 and _may_be_plain_bundle(files, has_config=has_config):
        return []
    return sorted(models)


def _may_be_plain_bundle(files: Collection[str], *, has_config: bool) -> bool:
    """Whether a folder around one model folder may be a bundle that happens to have a numbered folder."""
    suffixes = ("saved_model.pb",) if has_config else _BUNDLE_SUFFIXES
    return any(file.lower().endswith(suffixes) for file in files)


def models_in_repository(folder: Path) -> list[Path]:
    """The model folders of a repository on disk, sorted. Empty if the folder is not a repository."""
    # Deep enough for <name>/<version>/model.onnx/model.onnx. Unlike `**`, these patterns follow links.
    paths = [path for pattern in ("*", "*/*", "*/*/*", "*/*/*/*") for path in folder.glob(pattern)]
    files = {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
    return [folder / name for name in model_names(files)]
