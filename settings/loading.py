"""Gather the server's settings: defaults < YAML file < MODELBAY_* variables < flags."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from settings.checking import SettingsError, unknown_key
from settings.server import PATHS, ServerSettings

_VARIABLES = {f"MODELBAY_{key.upper()}": key for key in ServerSettings.model_fields if key != "backends"}
_READ_ELSEWHERE = {
    "MODELBAY_URL",
    "MODELBAY_CONFIG",
    "MODELBAY_CA_FILE",
    "MODELBAY_TO_TOKEN",
    "MODELBAY_TO_CA_FILE",
}
# Kubernetes sets these in every pod once a Service has a name that starts with "modelbay".
_SERVICE_LINK = re.compile(r"\w*_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP)|PORT=(tcp|udp)://)")
_NOT_A_PATH = re.compile(r"hf:|[A-Za-z][A-Za-z0-9+]*://")
_TABLES = ("environments", "runtimes", "policy")
_TEXT_KEYS = {
    "environment",
    "id",
    "model",
    "source",
    "storage",
    "host",
    "token",
    "token_sha256",
    "predict_token",
}


def load_settings(file: Path | None, environ: Mapping[str, str], flags: Mapping[str, Any]) -> ServerSettings:
    given = read_settings_file(file) if file else {}
    given |= _from_environment(environ)
    given |= {key: value for key, value in flags.items() if value is not None}
    return ServerSettings.parse(given)


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    given = {"storage": environ["AISRV_STORAGE"]} if environ.get("AISRV_STORAGE") else {}
    for name, value in environ.items():
        if not name.startswith("MODELBAY_") or name in _READ_ELSEWHERE:
            continue
        if _SERVICE_LINK.match(f"{name}={value}"):
            continue
        if name not in _VARIABLES:
            raise SettingsError(f"environment: {unknown_key(name, [*_VARIABLES, *_READ_ELSEWHERE])}")
        if value.strip():
            key = _VARIABLES[name]
            given[key] = _parse_yaml(value, name) if key in _TABLES else value.strip()
    return given


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys, and keeps `id: no` or `token: 0123` as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            name = str(key.value)
            if name in seen:
                raise yaml.YAMLError(f'line {key.start_mark.line + 1}: "{name}" is given twice')
            seen.add(name)
            if name == "environments" and isinstance(value, yaml.MappingNode):
                for label, _ in value.value:
                    label.tag = "tag:yaml.org,2002:str"
            if name in _TEXT_KEYS and isinstance(value, yaml.ScalarNode) and not value.tag.endswith(":null"):
                value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-0123456789")
)


def _parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise SettingsError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def read_settings_file(file: Path, more_keys: Collection[str] = ()) -> dict[str, Any]:
    """The file's keys, with its paths resolved. It may have `more_keys` beside the server's settings."""
    try:
        content = _parse_yaml(file.read_bytes(), file) or {}
    except OSError as error:
        raise SettingsError(f"cannot read {file}: {error.strerror}") from None
    if not isinstance(content, dict):
        raise SettingsError(f"{file} must hold `key: value` lines")
    valid = [*ServerSettings.model_fields, *more_keys]
    for key in content:
        if key not in valid:
            raise SettingsError(f"{file}: {unknown_key(str(key), valid)}")
    for key in PATHS:
        _resolve_path(content, key, file)
    if isinstance(environments := content.get("environments"), dict):
        for name in environments:
            _resolve_path(environments, name, file)
    if isinstance(content.get("backends"), list):
        for backend in content["backends"]:
            _resolve_path(backend, "source", file)
    return {key: value for key, value in content.items() if value is not None or key in more_keys}


def _resolve_path(section: Any, key: str, file: Path) -> None:
    """Make a path relative to the file that names it, not to wherever the server was started."""
    path = section.get(key) if isinstance(section, dict) else None
    if isinstance(path, str) and not _NOT_A_PATH.match(path):
        expanded = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)
        section[key] = str(file.absolute().parent / expanded)
