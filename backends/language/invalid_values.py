"""Say why a value does not fit its type: where the fault is, what is there, and what is allowed."""

import json
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import inspect

_MAX_SHOWN_CHARACTERS = 40


def fault_of(value: Any, kind: Any, name: str) -> str | None:
    """What is wrong with the value called `name`, or with the innermost part at fault. None if it fits."""
    return _fault(value, kind, path=name, subject="it")


def _fault(value: Any, kind: Any, path: str, subject: str) -> str | None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        own_check = error.__cause__  # What a record's `__post_init__` raised.
    else:
        return None
    members = _members(kind)
    if isinstance(value, dict) and (records := [*filter(_is_record, members)]):
        if fault := _record_fault(value, records, path, subject):
            return fault
        if own_check:
            return f"{own_check} (in {path})"
    for part, part_kind, part_path in _parts(value, members, path):
        if fault := _fault(part, part_kind, part_path, part_path):
            return fault
    return f"{subject} is {_shown(value)}, but must be {_allowed(inspect.type_info(kind))}"


def _members(kind: Any) -> list[Any]:
    """A union's types, or else the one type, without their constraints."""
    origin = typing.get_origin(kind)
    if origin is Annotated:
        return _members(typing.get_args(kind)[0])
    if origin in (typing.Union, types.UnionType):
        return [member for part in typing.get_args(kind) for member in _members(part)]
    return [kind]


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _parts(value: Any, members: list[Any], path: str) -> Iterator[tuple[Any, Any, str]]:
    """Yield each element of a list or a dict, with its type and its path."""
    for member in members:
        origin, arguments = typing.get_origin(member), typing.get_args(member)
        if origin in (list, tuple) and isinstance(value, list):
            yield from ((part, arguments[0], f"{path}[{index}]") for index, part in enumerate(value))
        elif origin is dict and isinstance(value, dict):
            yield from ((part, arguments[1], f"{path}[{_shown(key)}]") for key, part in value.items())


def _record_fault(value: dict[Any, Any], records: list[Any], path: str, subject: str) -> str | None:
    """The fault in an object's keys. Its tag, such as "type", says which of the records it is meant as."""
    record = records[0]
    tag_field = record.__struct_config__.tag_field
    if tag_field and (tag_field in value or len(records) > 1):
        tags = [candidate.__struct_config__.tag for candidate in records]
        if tag_field not in value:
            return f'{subject} needs the key "{tag_field}", which must be {_one_of(tags)}'
        if value[tag_field] not in tags:
            return f"{path}.{tag_field} is {_shown(value[tag_field])}, but must be {_one_of(tags)}"
        record = records[tags.index(value[tag_field])]
    fields = {field.encode_name: field for field in msgspec.structs.fields(record)}
    for key, part in value.items():
        if key in fields:
            if fault := _fault(part, fields[key].type, f"{path}.{key}", f"{path}.{key}"):
                return fault
        elif key != tag_field and record.__struct_config__.forbid_unknown_fields:
            return f"{subject} has the unknown key {_shown(key)}; leave it out"
    for key, field in fields.items():
        if field.required and key not in value:
            return f'{subject} needs the key "{key}"'
    return None


def _allowed(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType():
            parts = (_allowed(part) for part in kind.types if not isinstance(part, inspect.NoneType))
            return ", or ".join(dict.fromkeys(parts))
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType():
            return "a whole number" + _range(kind)
        case inspect.FloatType():
            return "a number" + _range(kind)
        case inspect.StrType():
            pattern = f" that matches {kind.pattern}" if kind.pattern else ""
            return "text" + _length(kind, "character") + pattern
        case inspect.LiteralType():
            return _one_of(kind.values)
        case inspect.CollectionType():
            return "a list" + _length(kind, "value")
        case inspect.DictType():
            return "an object" + _length(kind, "key")
    return "an object"


def _range(kind: inspect.IntType | inspect.FloatType) -> str:
    if kind.ge is not None and kind.le is not None:
        return f" from {_number(kind.ge)} to {_number(kind.le)}"
    limits = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
    words = [f"{relation} {_number(limit)}" for relation, limit in limits.items() if limit is not None]
    return f" that is {' and '.join(words)}" if words else ""


def _number(limit: float) -> str:
    return str(limit).removesuffix(".0")


def _length(kind: inspect.StrType | inspect.CollectionType | inspect.DictType, unit: str) -> str:
    if kind.min_length and kind.max_length:
        return f" of {kind.min_length} to {_counted(kind.max_length, unit)}"
    if kind.max_length:
        return f" of at most {_counted(kind.max_length, unit)}"
    return f" of at least {_counted(kind.min_length, unit)}" if kind.min_length else ""


def _counted(count: int, unit: str) -> str:
    return f"1 {unit}" if count == 1 else f"{count} {unit}s"


def _one_of(values: Sequence[Any]) -> str:
    choices = ", ".join(map(_shown, values))
    return choices if len(values) == 1 else f"one of {choices}"


def _shown(value: Any) -> str:
    """A value as JSON writes it, cut short. Of a list or an object, only the size."""
    if isinstance(value, list | tuple):
        return f"a list of {_counted(len(value), 'value')}"
    if isinstance(value, dict):
        return f"an object of {_counted(len(value), 'key')}"
    if isinstance(value, str) and len(value) > _MAX_SHOWN_CHARACTERS:
        value = f"{value[:_MAX_SHOWN_CHARACTERS]}..."
    return json.dumps(value, ensure_ascii=False, default=lambda other: type(other).__name__)
