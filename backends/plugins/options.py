"""Check options against a runtime's dataclass, and refuse unknown names."""

import dataclasses
import difflib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec

from backends.errors import BundleError
from backends.plugins.base import Runtime
from backends.plugins.image_option import ImageOption
from backends.plugins.runner import TensorSpec

_Dtype = Literal[
    "float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"
]


class InputOption(msgspec.Struct, forbid_unknown_fields=True):
    """One entry of `options.inputs`, which overrides what the model declares for that input."""

    dtype: _Dtype | None = None
    shape: list[int | str] | None = None


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """The error message for an unknown name. It suggests the nearest valid one, or lists them all."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f'unknown {kind} "{name}"; did you mean "{nearest[0]}"?'
    advice = f"choose from: {', '.join(names)}" if names else "there are none"
    return f'unknown {kind} "{name}"; {advice}'


def checked_options(runtime: Runtime, given: dict[str, Any]) -> dict[str, Any]:
    """Validate a bundle's options, and fill in their defaults."""
    return _checked(runtime.options, given, f"{runtime.name} option", "options")


def checked_settings(runtime: Runtime, given: dict[str, Any]) -> dict[str, Any]:
    return _checked(runtime.settings, given, f"{runtime.name} setting", f"runtimes.{runtime.name}")


def with_input_options(inputs: Sequence[TensorSpec], given: dict[str, Any]) -> list[TensorSpec]:
    """Override the declared inputs' dtypes and shapes with those in `options.inputs`."""
    specs = {spec.name: spec for spec in inputs}
    for name, wanted in given.items():
        if name not in specs:
            raise BundleError(unknown("input in options.inputs", name, specs))
        shape = specs[name].shape
        if wanted["shape"] is not None:
            shape = tuple("any" if size == -1 else size for size in wanted["shape"])
        specs[name] = dataclasses.replace(
            specs[name], dtype=wanted["dtype"] or specs[name].dtype, shape=shape
        )
    return list(specs.values())


def _checked(schema: type[Any] | None, given: dict[str, Any], kind: str, place: str) -> dict[str, Any]:
    if schema is None:
        return dict(given)
    valid = {field.name: field.type for field in dataclasses.fields(schema)}
    for key, value in given.items():
        if key not in valid:
            raise BundleError(unknown(kind, key, valid))
        if valid[key] == ImageOption | None and isinstance(value, dict):
            _check_image_keys(value)
    try:
        checked = msgspec.convert(given, schema)
    except msgspec.ValidationError as error:
        raise BundleError(str(error).replace("`$", f"`{place}")) from None
    return {key: msgspec.to_builtins(getattr(checked, key)) for key in valid}


def _check_image_keys(given: dict[str, Any]) -> None:
    """List every key in the error, as other libraries' names for them are rarely near ours."""
    valid = ImageOption.__struct_fields__
    for key in given:
        if key not in valid:
            raise BundleError(f'unknown key "{key}" in options.image; choose from: {", ".join(valid)}')
