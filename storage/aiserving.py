"""Read an AI-Serving bundle's configs.json or distros.json as the metadata that model.yaml would give."""

import hashlib
import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from storage import yaml_values
from storage.errors import InvalidValue
from storage.metadata import Metadata, head
from storage.names import label_from_text
from storage.records import Declared

FILE_NAMES = ("distros.json", "configs.json")
"""If a bundle has both, the first is used."""

_HANDLERS = ("pre_dataprocess.py", "post_dataprocess.py")
_WEIGHTS = ("model_dore", "model_core")
_TORCH, _PROTOBUF = rb"PK|\x80", rb"[\x08\x0a\x12\x22]"
_WEIGHTS_MAGIC = {
    "pytorch.structureSplit": _TORCH,
    "pytorch.structureEmbed": _TORCH,
    "tensorflow.frozen": _PROTOBUF,
    "tensorflow.unfrozen": _PROTOBUF,
    "tensorflow-lite": rb"....TFL3",
    "tensorflow-serving": b"",
    "rknn": rb"(?![0-9]{16})",  # An encrypted file opens with its length, in 16 digits.
}
"""For each impl, a pattern for the first bytes of its weights file."""


class _Config(msgspec.Struct):
    impl: str
    implhash: str
    name: str = ""
    version: str | int | None = None
    labels: tuple[str, ...] = ()
    head: str = ""
    bone: str = ""
    modelext: str | dict[str, Any] | None = None
    threshold: list[Any] | None = None
    mapping: list[Any] | None = None


class _Tensors(msgspec.Struct):
    input: list[str]
    output: list[str]
    input_type: list[int] | None = None


def is_bundle(tree: Path, files: Collection[str]) -> bool:
    """Whether these files are an AI-Serving bundle.

    The file name is not enough: other bundles may have an unrelated configs.json.
    """
    found = next((name for name in FILE_NAMES if name in files), None)
    with suppress(InvalidValue):
        return bool(found) and (
            any(name in files for name in _HANDLERS) or "implhash" in _table(tree / str(found))
        )
    return False


def read(file: Path) -> Metadata:
    config = _convert(_table(file), _Config)
    if config.impl not in _WEIGHTS_MAGIC:
        raise InvalidValue(f'unknown impl "{config.impl[:200]}"; choose from: {", ".join(_WEIGHTS_MAGIC)}')
    identity = "".join((*config.labels, config.head, config.bone, config.impl))
    implhash = hashlib.md5(identity.encode(), usedforsecurity=False).hexdigest()
    if config.implhash.lower() != implhash:
        raise InvalidValue(
            f"implhash is {config.implhash[:100]}, but the labels, head, bone and impl give {implhash}; "
            "one of them was changed"
        )
    for name in _HANDLERS:
        if not (file.parent / name).is_file():
            raise InvalidValue(f"the bundle has no {name}")
    declared = Declared(
        impl=config.impl,
        labels=config.labels,
        task="tensors",  # Not a classifier, despite its labels: post_dataprocess shapes the output.
        head=config.head or None,
        bone=config.bone or None,
        options=_options(config, file.parent),
        legacy_implhash=implhash,
    )
    distro = {key: value for key in ("threshold", "mapping") if (value := getattr(config, key))}
    version = None if config.version is None else label_from_text(str(config.version))
    return Metadata(_name(config.name) or implhash, version, declared, distro)


def _name(given: str) -> str | None:
    """Make a valid model name. A non-ASCII name loses characters, so a hash keeps it unique."""
    if given.isascii():
        return label_from_text(given)
    return f"{(label_from_text(given) or 'model')[:100]}-{hashlib.sha256(given.encode()).hexdigest()[:8]}"


def _options(config: _Config, folder: Path) -> dict[str, Any]:
    if config.impl == "tensorflow-serving":
        return {"model": config.name, "signature": "predict"}
    is_split = config.impl == "pytorch.structureSplit"
    candidates = ("param.pth", *_WEIGHTS) if is_split else _WEIGHTS
    options: dict[str, Any] = {"file": _weights(config.impl, folder, candidates)}
    if is_split:
        options["weights_key"] = "state_dict"
    elif config.impl == "pytorch.structureEmbed":
        options["allow_pickle"] = True  # This impl is a pickled module by definition.
    elif config.impl == "tensorflow-lite":
        options["raw_integers"] = True
    elif config.impl.startswith("tensorflow."):
        options |= _tensor_options(config.modelext)
    return options


def _weights(impl: str, folder: Path, names: tuple[str, ...]) -> str:
    name = next((name for name in names if (folder / name).is_file()), None)
    if name is None:
        raise InvalidValue(f"the bundle has no weights: {' or '.join(names)}")
    with (folder / name).open("rb") as file:
        if not re.match(_WEIGHTS_MAGIC[impl], file.read(16), re.DOTALL):
            raise InvalidValue(
                f'"{name}" is encrypted, or is not a {impl} model. AI-Serving\'s encryption is not read; '
                "put the plain weights in the bundle as model_dore"
            )
    return name


def _tensor_options(modelext: str | dict[str, Any] | None) -> dict[str, Any]:
    try:
        table = _parse(modelext or "{}") if not isinstance(modelext, dict) else modelext
        tensors = _convert(table.get("tensors", {}), _Tensors)
    except InvalidValue as error:
        raise InvalidValue(f"modelext needs tensors: {{input, output, input_type}} ({error})") from None
    kinds = [1] * len(tensors.input) if tensors.input_type is None else tensors.input_type
    if not (tensors.input and tensors.output) or len(kinds) != len(tensors.input) or {*kinds} - {0, 1}:
        raise InvalidValue("modelext needs inputs, outputs, and an input_type of 0 or 1 for each input")
    shared = [name for name, kind in zip(tensors.input, kinds, strict=True) if kind == 0]
    return {"inputs": tensors.input, "outputs": tensors.output, "shared_inputs": shared}


def _table(file: Path) -> dict[str, Any]:
    return _parse(yaml_values.decode(head(file)))


def _parse(text: str) -> dict[str, Any]:
    try:
        table = json.loads(text, parse_float=str)  # Version 1.10 is not 1.1.
        json.dumps(table, ensure_ascii=False).encode()  # Raises on a lone surrogate.
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"not valid JSON: {error}") from None
    if not isinstance(table, dict):
        raise InvalidValue("expected a JSON object")
    return table


def _convert(table: Any, form: type[Any]) -> Any:
    try:
        return msgspec.convert(table, form, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidValue(str(error).replace("`$.", "`")) from None
