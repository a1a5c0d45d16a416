"""Turn the API's types into JSON Schema."""

import ast
import dataclasses
import functools
import inspect
import itertools
import sys
import typing
from typing import Any

import msgspec
import pydantic

from serving.api.openapi.shapes import FIELDS, READ_BY_THE_MODEL
from settings.checking import Record

Schema = dict[str, Any]

_PLACE = "#/components/schemas/"
_KEPT_KEYWORDS = ("description", "default", "minItems", "minProperties")


class Components:
    """Collects the named schemas of one description, in the thread that writes it."""

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}

    def of(self, kind: Any) -> Schema:
        """`kind` is a type, a tuple of types to choose from, a schema, or a function that makes one.

        The function, which is for a schema that would slow the server's start, is given `of_record`.
        """
        if inspect.isroutine(kind):
            kind = kind(self.of_record)
        if isinstance(kind, dict):
            return kind
        if isinstance(kind, tuple):
            return {"anyOf": [*map(self.of, kind)]}
        if isinstance(kind, type) and issubclass(kind, Record):
            self._add(kind.__name__, self.of_record(kind))
            return {"$ref": _PLACE + kind.__name__}

        (schema,), named = msgspec.json.schema_components([kind], ref_template=_PLACE + "{name}")
        for cls in _classes_in(kind):
            self._refine(named[cls.__name__], cls)
        for name, own in named.items():
            self._add(name, own)
        return _with_public_names(schema)

    def of_record(self, record: type[Record]) -> Schema:
        """Its own schema, not a reference."""
        schema = record.model_json_schema(ref_template=_PLACE + "{model}")
        named = schema.pop("$defs", {})
        for cls in _classes_in(record):
            self._refine(schema if cls is record else named[cls.__name__], cls)
        for name, own in named.items():
            self._add(name, own)
        return schema

    def _refine(self, schema: Schema, cls: type) -> None:
        """Put in the fields' docstrings, and the shapes that their annotations leave open."""
        for name, text in _field_docstrings(cls).items():
            if name in schema["properties"]:
                schema["properties"][name].setdefault("description", text)
        for base in reversed(cls.__mro__):
            for name, kind in FIELDS.get(base, {}).items():
                loose = schema["properties"][name]
                kept = {key: loose[key] for key in _KEPT_KEYWORDS if key in loose}
                schema["properties"][name] = kept | self.of(kind)
        if cls in READ_BY_THE_MODEL:
            schema["x-model-requires"] = schema.pop("required")

    def _add(self, name: str, schema: Schema) -> None:
        schema = _with_public_names(schema)
        if self.schemas.setdefault(name.lstrip("_"), schema) != schema:
            raise TypeError(f"two of the API's types have the name {name}")


def _with_public_names(schema: Schema) -> Schema:
    """A class that is private to its module needs no underscore here."""
    text = msgspec.json.encode(schema).decode()
    text = text.replace(f"{_PLACE}_", _PLACE).replace('"title":"_', '"title":"')
    return msgspec.json.decode(text, type=Schema)


def _classes_in(kind: Any) -> set[type]:
    """The records, structs and dataclasses that a type is made of."""
    if isinstance(kind, type) and issubclass(kind, Record):
        return {kind}.union(*(_classes_in(field.annotation) for field in kind.model_fields.values()))
    if isinstance(kind, type) and (issubclass(kind, msgspec.Struct) or dataclasses.is_dataclass(kind)):
        return {kind}.union(*map(_classes_in, typing.get_type_hints(kind).values()))
    return set[type]().union(*map(_classes_in, typing.get_args(kind)))


def _field_docstrings(cls: type) -> dict[str, str]:
    """The strings that follow its fields in the source. pydantic would read them while the server starts."""
    found = {}
    for base in reversed(cls.__mro__):
        if base is pydantic.BaseModel or not inspect.get_annotations(base):
            continue
        body = _class_bodies(base.__module__).get(base.__name__, [])  # An upgrade may have replaced the file.
        for statements in itertools.pairwise(body):
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found


@functools.cache
def _class_bodies(module: str) -> dict[str, list[ast.stmt]]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node.body for node in tree.body if isinstance(node, ast.ClassDef)}
