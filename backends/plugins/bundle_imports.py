"""What a bundle's Python files import. They are read, not run."""

import importlib.util
import re
from collections.abc import Iterable, Sequence

from backends.plugins.base import Bundle

_IMPORT = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_RELATIVE_IMPORT = re.compile(rb"from[ \t]+\.(?:(\w+)|[ \t]+import[ \t]+([\w, \t]+))")
_BUILT_ON_TORCH = {"transformers", "sentence_transformers", "diffusers", "timm", "torchvision", "ultralytics"}
_MAX_BYTES = 4 << 20


def reached_files(bundle: Bundle, module: str, folders: Sequence[str] = ("",)) -> set[str]:
    """The files of a module, and of the bundle's modules that it imports, directly or through others.

    `folders` are those on the import path: "" for the bundle's top, others with a slash at the end.
    """
    names = {module}
    reached: set[str] = set()
    unread = set(bundle.having(".py"))
    while found := {file for file in unread if names & _top_level_names(file, folders)}:
        unread -= found
        reached |= found
        names |= _imported_names(bundle, found, _IMPORT) | _imported_names(bundle, found, _RELATIVE_IMPORT)
    return reached


def ml_libraries(bundle: Bundle, files: Iterable[str]) -> set[str]:
    """The installed libraries that these files import, of those that a device has to set up."""
    names = _imported_names(bundle, files, _IMPORT)
    if names & _BUILT_ON_TORCH:
        names.add("torch")
    return {name for name in names & {"torch", "onnxruntime"} if importlib.util.find_spec(name)}


def _top_level_names(file: str, folders: Sequence[str]) -> set[str]:
    paths = [file.removeprefix(folder) for folder in folders if file.startswith(folder)]
    return {path.partition("/")[0].removesuffix(".py") for path in paths}


def _imported_names(bundle: Bundle, files: Iterable[str], pattern: re.Pattern[bytes]) -> set[str]:
    names = set()
    for file in files:
        for groups in pattern.findall(bundle.head(file, _MAX_BYTES)):
            names.update(re.findall(r"(?:^|,)\s*(\w+)", b"".join(groups).decode()))
    return names
