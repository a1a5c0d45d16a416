"""Read an archive's manifest and its model config. This runs in the server too."""

import json
import posixpath
from dataclasses import dataclass
from typing import Any

from backends.errors import BundleError
from backends.plugins.base import Bundle
from backends.plugins.bundle_text import read_text

MANIFEST = "MAR-INF/MANIFEST.json"
WORKFLOW_MANIFEST = "WAR-INF/MANIFEST.json"

_REBUILD = "make the archive again with torch-model-archiver"


@dataclass(frozen=True)
class Archive:
    manifest: dict[str, Any]
    name: str | None
    version: str | None
    handler: str
    """`module[.py][:function]`, or the name of a built-in handler."""
    requirements_file: str | None
    config_file: str | None
    config: dict[Any, Any]

    @property
    def handler_module(self) -> str:
        return posixpath.basename(self.handler.partition(":")[0]).removesuffix(".py")


def read(bundle: Bundle) -> Archive:
    manifest = _read_manifest(bundle)
    model = manifest["model"]
    if not (handler := _text(model, "handler")):
        raise BundleError(f'{MANIFEST} names no "handler"; {_REBUILD} --handler')
    config_file = _file(bundle, model, "configFile")
    return Archive(
        manifest=manifest,
        name=_text(model, "modelName"),
        version=_text(model, "modelVersion"),
        handler=handler,
        requirements_file=_file(bundle, model, "requirementsFile"),
        config_file=config_file,
        config=_read_config(bundle, config_file) if config_file else {},
    )


def _read_manifest(bundle: Bundle) -> dict[str, Any]:
    if MANIFEST not in bundle.files:
        raise BundleError(f"the bundle has no {MANIFEST}; import what torch-model-archiver wrote")
    try:
        manifest = json.loads(read_text(bundle, MANIFEST))
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{MANIFEST} is not valid JSON ({error}); {_REBUILD}") from None
    if not (isinstance(manifest, dict) and isinstance(manifest.get("model"), dict)):
        raise BundleError(f'{MANIFEST} has no "model" object; {_REBUILD}')
    return manifest


def _text(model: dict[str, Any], key: str) -> str | None:
    value = model.get(key)
    if isinstance(value, dict | list | bool):
        raise BundleError(f'"{key}" in {MANIFEST} must be text; {_REBUILD}')
    return None if value is None else str(value).strip() or None


def _file(bundle: Bundle, model: dict[str, Any], key: str) -> str | None:
    if not (given := _text(model, key)):
        return None
    if (file := posixpath.normpath(given)) not in bundle.files:
        raise BundleError(f'"{key}" in {MANIFEST} names "{given[:200]}", which is not in the archive; add it')
    return file


def _read_config(bundle: Bundle, file: str) -> dict[Any, Any]:
    import yaml

    try:
        config = yaml.safe_load(read_text(bundle, file))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BundleError(f'"{file}" is not valid YAML: {" ".join(str(error).split())}') from None
    if not isinstance(config, dict | None):
        raise BundleError(f'"{file}" is the archive\'s config file, and must hold `key: value` lines')
    return config or {}
