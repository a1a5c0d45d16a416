"""Check a request's JSON schema, and turn it into a rule of llguidance's grammar."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from backends.errors import InputError
from backends.language.generation.structured import narrowing
from backends.language.generation.structured.narrowing import MAX_EXACT_INTEGER, Schema

# Other requests wait while a schema is compiled.
MAX_SCHEMA_BYTES = 100_000
MAX_SUBSCHEMAS = 2000

_HOLD_ONE = ("items", "additionalProperties", "additionalItems")
_HOLD_A_LIST = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLD_A_MAPPING = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SUBSCHEMAS = {*_HOLD_ONE, *_HOLD_A_LIST, *_HOLD_A_MAPPING}

_COMPILER_OPTIONS = {
    # One line, so that a weak model cannot write white space without end.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}


class UnsupportedSchema(InputError):
    """The schema cannot be followed. The message names the keyword or the limit."""


@dataclass(frozen=True)
class CompiledSchema:
    rule: str
    """Matches JSON that is valid under the schema."""
    size: int
    """As `MAX_SUBSCHEMAS` counts it."""
    validator: Any

    def check(self, text: str) -> None:
        """Raise if a finished answer is invalid after all, through a gap in llguidance that is not known."""
        if error := next(self.validator.iter_errors(json.loads(text)), None):
            raise ValueError(f"the model's answer breaks its schema ({error.message[:300]}); ask again")


class _ObjectKeywords(msgspec.Struct, rename="camel"):
    properties: dict[str, Any] = {}
    required: list[str] = []
    min_properties: int = 0


def compile_schema(schema: Schema) -> CompiledSchema:
    text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    if (size := len(text.encode())) > MAX_SCHEMA_BYTES:
        raise UnsupportedSchema(f"the schema has {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
    return _compile(text)


@lru_cache(maxsize=256)
def _compile(text: str) -> CompiledSchema:
    schema = json.loads(text)
    parts = dict(_subschemas(schema, "#"))
    for path, part in parts.items():
        _check_object_keywords(part, path)
        _check_constants(part, path)
        narrowing.narrow_keywords(part)
    if (size := _size(parts)) > MAX_SUBSCHEMAS:
        raise UnsupportedSchema(f"the schema has {size:,} subschemas, and the limit is {MAX_SUBSCHEMAS:,}")
    if error := _compile_error(schema):
        raise _blame(schema, parts, error)
    narrowing.close_objects(parts.values())  # No sooner: it would hide that the choices of a oneOf overlap.
    options = _COMPILER_OPTIONS | {"json_allowed_escapes": narrowing.allowed_escapes(parts.values())}
    return CompiledSchema(f"%json {json.dumps(schema | {'x-guidance': options})}", size, _validator(text))


def _validator(text: str) -> Any:
    import jsonschema_rs

    try:
        return jsonschema_rs.validator_for(
            json.loads(text),
            validate_formats=False,
            offline=True,
            pattern_options=jsonschema_rs.RegexOptions(),
        )
    except jsonschema_rs.ValidationError as error:
        path = "/".join(["#", *map(str, error.instance_path)])
        raise UnsupportedSchema(f"the schema is not valid at {path[:200]}: {error.message[:300]}") from None


def _size(parts: dict[str, Schema]) -> int:
    """Count the subschemas. A reference that is merged with other keywords counts as a copy of its target."""
    size = sum(map(_own_size, parts.values()))
    for path, part in parts.items():
        target = part.get("$ref")
        is_merged = narrowing.is_intersection(part) or path.rpartition("/")[0].endswith("/allOf")
        if is_merged and isinstance(target, str) and size <= MAX_SUBSCHEMAS:
            size += sum(_own_size(copied) for _, copied in _subschemas(parts.get(target), target))
    return size


def _own_size(schema: Schema) -> int:
    """A property counts as a subschema even if it has none, or only `true`."""
    properties = schema.get("properties", {})
    names = {*properties, *schema.get("required", ())}
    return 1 + sum(not isinstance(properties.get(name), dict) for name in names)


def _subschemas(schema: Any, path: str) -> Iterator[tuple[str, Schema]]:
    """Yield the schema and all within it, each with its JSON pointer."""
    if not isinstance(schema, dict):
        return
    yield path, schema
    for keyword, value in schema.items():
        if keyword in _HOLD_A_LIST and isinstance(value, list):
            for index, child in enumerate(value):
                yield from _subschemas(child, f"{path}/{keyword}/{index}")
        elif keyword in _HOLD_A_MAPPING and isinstance(value, dict):
            for name, child in value.items():
                escaped = name.replace("~", "~0").replace("/", "~1")
                yield from _subschemas(child, f"{path}/{keyword}/{escaped}")
        elif keyword in _HOLD_ONE:
            yield from _subschemas(value, f"{path}/{keyword}")


def _check_object_keywords(schema: Schema, path: str) -> None:
    try:
        keywords = msgspec.convert(schema, _ObjectKeywords)
    except msgspec.ValidationError as error:
        raise UnsupportedSchema(f"the schema is not valid at {path[:200]}: {error}") from None
    if keywords.min_properties > len(keywords.required) + 1:
        raise _unsupported("minProperties", path, 'a name could be repeated; list the names in "required"')


def _check_constants(schema: Schema, path: str) -> None:
    def is_exact(value: Any) -> bool:
        if isinstance(value, dict | list):
            return all(map(is_exact, value.values() if isinstance(value, dict) else value))
        return not isinstance(value, int) or abs(value) <= MAX_EXACT_INTEGER

    for keyword in ("const", "enum"):
        if not is_exact(schema.get(keyword)):
            raise _unsupported(keyword, path, "a whole number beyond 2^53 would be rounded; make it a string")


def _compile_error(schema: Schema) -> str:
    import llguidance

    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema | {"x-guidance": _COMPILER_OPTIONS})
    return " ".join(llguidance.LLMatcher.validate_grammar(grammar).split())[:300]


def _blame(schema: Schema, parts: dict[str, Schema], error: str) -> UnsupportedSchema:
    """Find the keyword that fails alone. llguidance says neither where it is, nor always which."""
    for path, part in parts.items():
        for keyword, value in part.items():
            if keyword == "$ref" and (not isinstance(value, str) or value not in parts):
                return _unsupported(keyword, path, "it must point to a part of this schema")
            if keyword in _HOLD_SUBSCHEMAS or keyword == "$ref":
                continue
            if own_error := _compile_error({keyword: value}):
                return _unsupported(keyword, path, own_error)
    with_one_of = [path for path, part in parts.items() if "oneOf" in part]
    for path in with_one_of:
        parts[path]["anyOf"] = parts[path].pop("oneOf")
    if with_one_of and not _compile_error(schema):
        return _unsupported("oneOf", " or ".join(with_one_of), 'its choices may overlap; use "anyOf"')
    return UnsupportedSchema(f"the schema cannot be followed: {error}")


def _unsupported(keyword: str, path: str, reason: str) -> UnsupportedSchema:
    return UnsupportedSchema(f'the schema\'s "{keyword[:50]}" at {path[:200]} cannot be followed: {reason}')
