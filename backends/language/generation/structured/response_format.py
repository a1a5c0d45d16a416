"""OpenAI's `response_format`."""

from msgspec import Struct

from backends.errors import InputError
from backends.language.generation.structured.narrowing import Schema
from backends.language.generation.structured.schemas import CompiledSchema, UnsupportedSchema, compile_schema


class TextFormat(Struct, tag="text"):
    pass


class JsonObjectFormat(Struct, tag="json_object", forbid_unknown_fields=True):
    pass


class _NamedSchema(Struct):
    schema: Schema


class JsonSchemaFormat(Struct, tag="json_schema"):
    json_schema: _NamedSchema


ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat


def answer_schema(response_format: ResponseFormat | None) -> CompiledSchema | None:
    """Return the schema of the whole answer, or None if that is free text."""
    if isinstance(response_format, JsonObjectFormat):
        return compile_schema({"type": "object"})
    if not isinstance(response_format, JsonSchemaFormat):
        return None
    try:
        return compile_schema(response_format.json_schema.schema)
    except UnsupportedSchema as error:
        raise InputError(str(error), param="response_format") from None
