"""Read config.pbtxt with protobuf's parser, into the dict that Triton gives to models and to clients."""

import copy
import functools
import importlib.util
from collections.abc import Collection
from pathlib import Path
from typing import Any

from backends.errors import BundleError
from backends.plugins.base import Bundle
from backends.plugins.bundle_text import read_text
from backends.triton_folders import layout

Config = dict[str, Any]

_PLATFORMS = {"onnxruntime": "onnxruntime_onnx", "pytorch": "pytorch_libtorch", "tensorrt": "tensorrt_plan"}
_BACKENDS = {platform: backend for backend, platform in _PLATFORMS.items()}


def read(bundle: Bundle) -> Config | None:
    """The bundle's config with its defaults, or None without config.pbtxt."""
    if layout.CONFIG not in bundle.files:
        return None
    return parse(read_text(bundle, layout.CONFIG, max_mib=2, errors="replace"))


def parse(text: str) -> Config:
    """Parse a config's text. `parse("")` is the config of a folder that has none."""
    return copy.deepcopy(_parse_once(text))


@functools.lru_cache(maxsize=4)  # At an import, each runtime that may serve the folder reads its config.
def _parse_once(text: str) -> Config:
    message = _message_class()()
    from google.protobuf import text_format

    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        problem = str(error)
        if error.GetLine() is None:
            raise BundleError(f"{layout.CONFIG}: {problem[:400]}") from None
        place = f"line {error.GetLine()}, column {error.GetColumn()}"
        raise BundleError(f"{layout.CONFIG}, {place}: {problem.partition(' : ')[2][:400]}") from None
    except ValueError as error:  # An enum's number that is out of range.
        raise BundleError(f"{layout.CONFIG}: {str(error)[:400]}") from None
    return _with_defaults(_plain(message))


def from_dict(values: Config) -> Config:
    """Check a config that a model's own code has changed, and fill in its defaults."""
    message = _message_class()()
    from google.protobuf import json_format

    try:
        json_format.ParseDict(values, message)
    except json_format.ParseError as error:
        raise BundleError(f"the model's config is not valid: {error}") from None
    return _with_defaults(_plain(message))


def completed(config: Config, *, name: str, backend: str, device: str) -> Config:
    """A copy with what Triton fills in at load: the name, the backend, and each group's name and kind."""
    config = copy.deepcopy(config)
    config["name"] = config["name"] or name
    config["backend"] = config["backend"] or backend
    for index, group in enumerate(config["instance_group"]):
        group["name"] = group["name"] or f"{config['name']}_{index}"
        if group["kind"] == "KIND_AUTO":
            group["kind"] = "KIND_CPU" if device == "cpu" else "KIND_GPU"
    return _with_defaults(config)


def allowed_versions(config: Config | None, files: Collection[str]) -> list[int]:
    """The versions that Triton would serve, in ascending order."""
    present = layout.versions(files)
    policy: Config = config["version_policy"] if config else {"latest": {"num_versions": 1}}
    if "specific" in policy:
        return [version for version in present if version in policy["specific"]["versions"]]
    if "latest" in policy:
        return present[max(len(present) - policy["latest"]["num_versions"], 0) :]
    return present


def served_version(config: Config | None, files: Collection[str]) -> int | None:
    """The highest version that `version_policy` allows, or None if it allows none of those present."""
    return max(allowed_versions(config, files), default=None)


def is_decoupled(config: Config) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


@functools.cache
def _message_class() -> Any:
    """tritonclient's ModelConfig. Its module is loaded by path, as its package would import grpcio."""
    package = importlib.util.find_spec("tritonclient")
    missing = BundleError(
        f"reading {layout.CONFIG} needs tritonclient and protobuf: pip install 'modelbay[triton]'"
    )
    if package is None or not package.submodule_search_locations:
        raise missing
    path = Path(next(iter(package.submodule_search_locations)), "grpc", "model_config_pb2.py")
    spec = importlib.util.spec_from_file_location("tritonclient.grpc.model_config_pb2", path)
    if spec is None or spec.loader is None:
        raise missing
    module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # Too old a protobuf fails in a different way in each release.
        raise BundleError(f"{missing} ({error})") from None
    return module.ModelConfig


def _plain(message: Any) -> Config:
    """A message as a dict. Protobuf's own conversion would write 64-bit integers as strings."""
    values: Config = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            value_field = field.message_type.fields_by_name["value"]
            values[field.name] = {str(key): _plain_value(value_field, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            values[field.name] = [_plain_value(field, element) for element in value]
        elif not field.has_presence or message.HasField(field.name):
            values[field.name] = _plain_value(field, value)
    return values


def _plain_value(field: Any, value: Any) -> Any:
    if field.message_type:
        return _plain(value)
    if field.enum_type:
        if value not in field.enum_type.values_by_number:
            raise BundleError(f"{layout.CONFIG}: {value} is not a valid {field.name}")
        return field.enum_type.values_by_number[value].name
    return value


def _with_defaults(config: Config) -> Config:
    """Fill in the defaults that Triton adds to protobuf's."""
    config["backend"] = config["backend"] or _BACKENDS.get(config["platform"], "")
    config["platform"] = config["platform"] or _PLATFORMS.get(config["backend"], "")
    if not config["default_model_filename"]:
        config["default_model_filename"] = layout.MODEL_FILES.get(config["backend"], "")
    config["version_policy"] = config.get("version_policy") or {"latest": {"num_versions": 1}}
    blank = _message_class()(optimization={}, instance_group=[{}])
    optimization = config.setdefault("optimization", _plain(blank.optimization))
    optimization.setdefault("input_pinned_memory", {"enable": True})
    optimization.setdefault("output_pinned_memory", {"enable": True})
    if not config["instance_group"]:
        config["instance_group"] = [_plain(blank.instance_group[0]) | {"name": config["name"]}]
    for group in config["instance_group"]:
        group["count"] = max(group["count"], 1)
    batching = config.get("dynamic_batching")
    if batching and config["max_batch_size"] > 0 and not batching["preferred_batch_size"]:
        batching["preferred_batch_size"] = [config["max_batch_size"]]
    return config
