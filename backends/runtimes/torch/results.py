"""Name the parts of what a torch model returns, and turn them into arrays."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeGuard

import numpy as np
import torch

from backends.errors import BundleError
from backends.tensors.conversion import to_numpy

_VALUES = (torch.Tensor, np.ndarray, np.generic, int, float, str, bytes)


def named(result: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten a result into named outputs.

    One tensor is `output`, a tuple's are `output_0` and so on, and a dict or a record keeps its own names.
    """
    result = as_plain(result)
    if isinstance(result, Mapping):
        parts = {f"{prefix}.{key}" if prefix else str(key): value for key, value in result.items()}
    elif isinstance(result, list | tuple):
        parts = {f"{prefix or 'output'}_{index}": value for index, value in enumerate(result)}
    else:
        return {} if result is None else {prefix or "output": result}
    return {name: value for key, part in parts.items() for name, value in named(part, key).items()}


def as_plain(value: Any) -> Any:
    """Convert a dataclass or a named tuple to a dict. Return anything else unchanged."""
    if is_dataclass(value) and not isinstance(value, Mapping):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else value


def writable(parts: dict[str, Any]) -> dict[str, Any]:
    """Keep the outputs that JSON can hold. Of any other object, such as a cache, keep its public tensors."""
    kept: dict[str, Any] = {}
    for name, value in parts.items():
        if isinstance(value, _VALUES):
            kept[name] = value
            continue
        for key, attribute in getattr(value, "__dict__", {}).items():
            if isinstance(attribute, torch.Tensor) and not key.startswith("_"):
                kept[key if name == "output" else f"{name}.{key}"] = attribute
    if parts and not kept:
        kind = type(next(iter(parts.values()))).__name__
        raise BundleError(
            f"the model returns {kind}, which JSON cannot hold; add a `postprocess` to handler.py"
        )
    return {
        name: torch.view_as_real(value.resolve_conj()) if is_complex(value) else value
        for name, value in kept.items()
    }


def is_complex(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.is_complex()


def to_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.dequantize() if value.is_quantized else value.to_dense()
        if "float8" in str(value.dtype):
            value = value.float()
    return np.asarray(to_numpy(value))
