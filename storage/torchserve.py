"""Tell a TorchServe archive's own model.yaml, which is one of its files, from our metadata."""

import posixpath
from collections.abc import Collection
from pathlib import Path

import msgspec

from storage import metadata, yaml_values
from storage.errors import InvalidValue

MANIFEST = "MAR-INF/MANIFEST.json"

_KEYS_ONLY_WE_HAVE = {"impl", "examples"}


class _Model(msgspec.Struct, rename="camel"):
    config_file: str | None = None


class _Manifest(msgspec.Struct):
    model: _Model


def is_archives_own(tree: Path, files: Collection[str], name: str) -> bool:
    """Whether the file of this name is the archive's config, or another file for its handler."""
    if MANIFEST not in files or name not in files:
        return False
    is_config = name == _config_file(tree)
    try:
        keys = metadata.read_table(metadata.head(tree / name)).keys()
    except InvalidValue:
        return is_config  # Either way, whoever reads it says what is wrong.
    if keys <= set(metadata.KEYS):
        return is_config and "impl" not in keys
    return is_config or not keys & _KEYS_ONLY_WE_HAVE


def _config_file(tree: Path) -> str | None:
    try:
        manifest = msgspec.json.decode(yaml_values.decode(metadata.head(tree / MANIFEST)), type=_Manifest)
    except (InvalidValue, msgspec.DecodeError, RecursionError):  # The runtime reports that.
        return None
    return posixpath.normpath((manifest.model.config_file or "").strip())
