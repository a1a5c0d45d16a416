"""Check a request's JSON schema, and turn it into a rule of llguidance's grammar."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from backends.errors import InputError

MAX_SCHEMA_BYTES = 100_000
MAX_SUBSCHEMAS = 1000
MAX_PROPERTIES = 1000
"""Compiling takes time with the square of an object's optional properties, and other requests wait for it."""

Schema = dict[str, Any]

_HOLD_ONE = ("items", "additionalProperties", "additionalItems")
_HOLD_A_LIST = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLD_A_MAPPING = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SUBSCHEMAS = {*_HOLD_ONE, *_HOLD_A_LIST, *_HOLD_A_MAPPING}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties"}
_NO_EFFECT = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
"""Values that allow everything, of keywords that llguidance would refuse."""

_COMPILER_OPTIONS = {
    # One line, so that a weak model cannot write white space without end.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # With \u or \/, an additional property could spell the name of one that has a schema.
    "json_allowed_escapes": 'nrbtf\\"',
}

_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|({_LEAP_YEAR})-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_PATTERNS_BY_FORMAT = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}
"""llguidance's own formats allow the year 0, a leap day in any year, and a leap second in any minute."""


class UnsupportedSchema(InputError):
    """The schema cannot be followed. The message names the keyword or the limit."""


class _ObjectKeywords(msgspec.Struct, rename="camel"):
    properties: dict[str, Any] = {}
    required: list[str] = []
    min_properties: int = 0


def grammar_rule(schema: Schema) -> str:
    """Return a rule that matches only JSON which is valid under the schema."""
    text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    if (size := len(text.encode())) > MAX_SCHEMA_BYTES:
        raise UnsupportedSchema(f"the schema has {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
    return _rule_for(text)


@lru_cache(maxsize=256)
def _rule_for(text: str) -> str:
    schema = json.loads(text)
    parts = dict(_subschemas(schema, "#"))
    if len(parts) > MAX_SUBSCHEMAS:
        raise UnsupportedSchema(
            f"the schema has {len(parts):,} subschemas, and the limit is {MAX_SUBSCHEMAS:,}"
        )
    for path, part in parts.items():
        _check_object_keywords(part, path)
        for keyword, value in _NO_EFFECT:
            if part.get(keyword) == value:
                del part[keyword]
    if error := _compile_error(schema):
        raise _blame(schema, parts, error)

    may_close = not any(map(_is_intersection, parts.values()))
    for part in parts.values():
        if part.get("format") in [*_PATTERNS_BY_FORMAT] and not part.keys() & {"pattern", "enum", "const"}:
            part["pattern"] = _PATTERNS_BY_FORMAT[part["format"]]
        if may_close and _lists_its_properties(part):
            part["additionalProperties"] = False
    return _as_rule(schema)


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
    if (count := len({*keywords.properties, *keywords.required})) > MAX_PROPERTIES:
        raise _unsupported("properties", path, f"there are {count:,}, and the limit is {MAX_PROPERTIES:,}")
    if keywords.min_properties > len(keywords.required) + 1:
        raise _unsupported("minProperties", path, 'a name could be repeated; list the names in "required"')


def _is_intersection(schema: Schema) -> bool:
    """Whether a value must satisfy several schemas at once, each of which may list other properties."""
    if "allOf" in schema:
        return True
    sources = [keyword for keyword in ("anyOf", "oneOf", "$ref") if keyword in schema]
    describes_itself = bool(schema.keys() & {*_OBJECT_KEYWORDS, "items", "prefixItems", "enum", "const"})
    return len(sources) + describes_itself > 1


def _lists_its_properties(schema: Schema) -> bool:
    """Whether an object has no use for further properties, which a model would otherwise invent."""
    listed = schema.get("properties")
    if not listed:
        return False
    if schema.keys() & {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}:
        return False
    return all(name in listed for name in schema.get("required", ()))


def _as_rule(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _COMPILER_OPTIONS})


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
