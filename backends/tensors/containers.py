"""Read the inputs that are not tensors: Python's scalars, and lists, tuples and maps of values.

A reader takes a request's value and the name to call it by, and gives what the model takes. Readers nest as
types do.
"""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from backends.errors import InputError
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec
from backends.tensors.conversion import cast, shaped, to_numpy

Reader = Callable[[Any, str], Any]

JSON = "json"
"""The dtype of an input or an output that no one tensor can hold. On /v2 it is JSON text."""


def tensor(spec: TensorSpec) -> Reader:
    def read(value: Any, name: str) -> Any:
        named = dataclasses.replace(spec, name=name)
        return shaped(cast(value, named), named)

    return read


def scalar(dtype: str) -> Reader:
    def read(value: Any, name: str) -> Any:
        array = cast(value, TensorSpec(name, dtype))
        if array.size != 1:
            raise InputError(f'input "{name}" takes one value ({dtype}), not {array.size}')
        return array.item()

    return read


def optional(inner: Reader) -> Reader:
    return lambda value, name: None if value is None else inner(value, name)


def any_of(choices: Sequence[Reader]) -> Reader:
    def read(value: Any, name: str) -> Any:
        errors = []
        for choice in choices:
            try:
                return choice(value, name)
            except InputError as error:
                errors.append(str(error))
        raise InputError("; or ".join(errors))

    return read


def list_of(element: Reader, build: Callable[[list[Any]], Any] = list) -> Reader:
    def read(value: Any, name: str) -> Any:
        return build([element(part, f"{name}[{index}]") for index, part in enumerate(parts_of(value, name))])

    return read


def tuple_of(elements: Sequence[Reader]) -> Reader:
    def read(value: Any, name: str) -> Any:
        parts = parts_of(value, name)
        if len(parts) != len(elements):
            raise InputError(f'input "{name}" takes a list of {len(elements)} values, not {len(parts)}')
        return tuple(elements[index](part, f"{name}[{index}]") for index, part in enumerate(parts))

    return read


def map_of(key: Reader, element: Reader) -> Reader:
    def read(value: Any, name: str) -> Any:
        entries = _entries_of(value, name).items()
        return {key(text, name): element(part, f"{name}.{text}") for text, part in entries}

    return read


def number_key(dtype: str) -> Reader:
    """Read a map's numeric key. JSON writes every key as text, so text is parsed first."""

    def read(value: Any, name: str) -> Any:
        try:
            return scalar(dtype)(json.loads(value) if isinstance(value, str) else value, name)
        except (ValueError, RecursionError):
            shown = json.dumps(value, default=repr)[:60]
            raise InputError(f'input "{name}" takes numbers ({dtype}) as its keys, not {shown}') from None

    return read


def record(fields: Mapping[str, Reader], required: Collection[str], build: Callable[..., Any]) -> Reader:
    """Read named fields from an object, or from a list in the fields' order."""

    def read(value: Any, name: str) -> Any:
        if isinstance(value, list | tuple) and len(value) <= len(fields):
            value = dict(zip(fields, value, strict=False))
        entries = _entries_of(value, name)
        for key in entries:
            if key not in fields:
                raise InputError(f'input "{name}": {unknown("field", str(key), fields)}')
        for key in required:
            if key not in entries:
                raise InputError(f'input "{name}.{key}" is missing')
        return build(**{key: fields[key](part, f"{name}.{key}") for key, part in entries.items()})

    return read


def from_json_text(value: Any, name: str) -> Any:
    """Parse a BYTES tensor of one element as JSON. Return any other value unchanged."""
    if not (isinstance(value, np.ndarray) and value.size == 1 and isinstance(value.item(), bytes)):
        return value
    try:
        return json.loads(value.item())
    except (ValueError, RecursionError) as error:
        raise InputError(f'input "{name}" takes JSON text: {error}') from None


def parts_of(value: Any, name: str) -> list[Any]:
    """A list's values, or a tensor's along its first axis."""
    value = to_numpy(value)
    if isinstance(value, np.ndarray) and value.ndim:
        return [value[index, ...] for index in range(len(value))]
    if not isinstance(value, list | tuple):
        raise InputError(f'input "{name}" takes a list')
    return list(value)


def _entries_of(value: Any, name: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f'input "{name}" takes an object')
    return value
