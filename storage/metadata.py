"""Read and write `model.yaml`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import InvalidRequirement, Requirement

from storage import version_metadata, yaml_values
from storage.errors import InvalidValue
from storage.names import checked_label, refuse_unknown_keys, safe_path
from storage.records import Declared, Distro, Version

FILE_NAMES = ("model.yaml", "model.yml")
_MAX_BYTES = 4 << 20
KEYS = ("name", "version", "threshold", "mapping", "examples_distro", "metadata", *Declared.__struct_fields__)
_EXAMPLE_KEYS = ("input", "file", "parameters", "output", "tolerance")
_SCALARS: dict[str, yaml_values.Scalar] = {
    "options": yaml_values.as_option,
    "examples": yaml_values.as_json,
    "tolerance": yaml_values.as_json,
    "metadata": version_metadata.as_value,
}
# An export has its metadata in a comment, because a server that does not know the key would refuse it.
_EXPORTED_PREFIX = "#modelbay "
_EXPORTED_METADATA = re.compile(rf"^{_EXPORTED_PREFIX}metadata:(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Metadata:
    """The content of a model.yaml: what is declared about the model, plus its name, version and distro."""

    name: str | None = None
    version: str | None = None
    declared: Declared = field(default_factory=Declared)
    distro: dict[str, Any] = field(default_factory=dict)
    """As written: it can be checked only once the labels are known."""
    examples_distro: Any = None
    version_metadata: dict[str, Any] = field(default_factory=dict)


def read_table(content: bytes) -> dict[str, Any]:
    if len(content) > _MAX_BYTES:
        raise InvalidValue(f"larger than {_MAX_BYTES >> 20} MiB; put large examples in files of their own")
    return yaml_values.read_table(content, lambda key: _SCALARS.get(key, yaml_values.as_text))


def read(file: Path) -> Metadata:
    content = head(file)
    table = read_table(content)
    refuse_unknown_keys(table, KEYS)
    given = {key: value for key, value in table.items() if value is not None}
    name, version = (_optional_label(key, given.pop(key, None)) for key in ("name", "version"))
    distro: dict[str, Any] = {key: given.pop(key) for key in ("threshold", "mapping") if key in given}
    examples_distro = given.pop("examples_distro", None)
    own_metadata = _read_version_metadata(content, given.pop("metadata", {}))
    if "labels" in given:
        given["labels"] = _read_labels(given["labels"], file.parent)
    if isinstance(given.get("requires"), str):
        given["requires"] = [given["requires"]]
    try:
        declared = msgspec.convert(given, Declared)
    except msgspec.ValidationError as error:
        raise InvalidValue(str(error).replace("`$.", "`")) from None
    if declared.legacy_implhash is not None and not re.fullmatch(r"[0-9a-f]{32}", declared.legacy_implhash):
        raise InvalidValue('"legacy_implhash" must be 32 hex digits')
    for requirement in declared.requires:
        _check_requirement(requirement)
    for number, example in enumerate(declared.examples, start=1):
        try:
            _check_example(example, file.parent)
        except InvalidValue as error:
            raise InvalidValue(f"example {number}: {error}") from None
    return Metadata(name, version, declared, distro, examples_distro, own_metadata)


def write(version: Version, *, with_distro: bool) -> bytes:
    """Return the model.yaml for an export of `version`."""
    manifest = version.manifest
    distro = version.distro if with_distro else Distro()
    table: dict[str, Any] = {"name": manifest.name, "version": manifest.version}
    table |= msgspec.to_builtins(manifest.declared) | msgspec.to_builtins(distro)
    if with_distro and distro == Distro():  # Without either key, an import inherits another version's.
        table |= {"threshold": [], "mapping": []}
    if expects_outputs(manifest.declared) and manifest.examples_distro != distro:
        table["examples_distro"] = msgspec.to_builtins(manifest.examples_distro)
    content = yaml_values.write_table(table)
    if version.metadata:
        content += _EXPORTED_PREFIX.encode() + yaml_values.write_table({"metadata": version.metadata})
    return content


def expects_outputs(declared: Declared) -> bool:
    return any("output" in example for example in declared.examples)


def head(file: Path) -> bytes:
    """Read a file up to one byte past the size limit, so that the caller can tell if it is too large."""
    with file.open("rb") as stream:
        return stream.read(_MAX_BYTES + 1)


def _read_version_metadata(content: bytes, given: Any) -> dict[str, Any]:
    """The key `metadata`, over whatever an export has written."""
    comment = _EXPORTED_METADATA.search(yaml_values.decode(content))
    exported = version_metadata.from_json(comment[1]) if comment else {}
    if isinstance(given, dict):
        given = version_metadata.with_commit_as_text(given)
    return version_metadata.merged(exported, given)


def _optional_label(key: str, value: Any) -> str | None:
    return None if value is None else checked_label(key, str(value))


def _read_labels(given: Any, folder: Path) -> Any:
    """Turn the `labels` value, which is a list, a table by index or a file name, into a list."""
    if isinstance(given, str):
        content = head(_file_in(folder, "labels", given))
        if len(content) > _MAX_BYTES:
            raise InvalidValue(f'the labels file "{given}" is larger than {_MAX_BYTES >> 20} MiB')
        try:
            text = yaml_values.decode(content).rstrip()
            if given.lower().endswith(".json"):
                given = _json_labels(text)
            else:
                given = [line.strip() for line in text.split("\n")]
        except InvalidValue as error:
            raise InvalidValue(f'the labels file "{given}": {error}') from None
    if isinstance(given, dict) and given.keys() == {str(index) for index in range(len(given))}:
        given = [given[str(index)] for index in range(len(given))]
    if not isinstance(given, list):
        return given  # The conversion to `Declared` reports the wrong type.
    for number, label in enumerate(given, start=1):
        if not label:  # Skipping it would shift every later label onto the wrong score.
            raise InvalidValue(f'"labels": entry {number} is empty or null; name it, in quotes, or remove it')
    return given


def _json_labels(text: str) -> Any:
    """Parse a JSON labels file.

    It holds a list, or a table from index to label or from label to index. ImageNet's has [id, label] pairs.
    """
    try:
        labels = msgspec.json.decode(text, type=list[str] | dict[str, str | int | tuple[str, str]])
    except msgspec.DecodeError as error:
        raise InvalidValue(f"expected a JSON list of names, or a table by index ({error})") from None
    if isinstance(labels, list):
        return labels
    if all(isinstance(index, int) for index in labels.values()):
        by_index = {str(index): label for label, index in labels.items()}
        return by_index if len(by_index) == len(labels) else labels
    return {index: label[1] if isinstance(label, tuple) else label for index, label in labels.items()}


def _file_in(folder: Path, key: str, name: Any) -> Path:
    if not (isinstance(name, str) and (file := folder / safe_path(name)).is_file()):
        raise InvalidValue(f'"{key}" names the file {name!r}, which is not in the bundle')
    return file


def _check_requirement(text: str) -> None:
    try:
        Requirement(text)
    except InvalidRequirement:
        raise InvalidValue(f'"requires": {text!r} is not a requirement such as "timm>=1.0"') from None


def _check_example(example: dict[str, Any], folder: Path) -> None:
    refuse_unknown_keys(example, _EXAMPLE_KEYS)
    if ("input" in example) == ("file" in example):
        raise InvalidValue('give either "input" or "file"')
    if "file" in example:
        example["file"] = _file_in(folder, "file", example["file"]).relative_to(folder).as_posix()
    if not isinstance(example.get("parameters", {}), dict):
        raise InvalidValue('"parameters" must be a table')
    if not isinstance(example.get("tolerance", 0), int | float):
        raise InvalidValue('"tolerance" must be a number')
