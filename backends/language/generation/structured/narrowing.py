"""Rewrite a schema to allow less: where llguidance would allow too much, or would refuse it needlessly.

What is valid under the result is valid under the original, with one exception. Bounds as wide as a 64-bit
integer's are dropped, and left to the check of the finished answer.
"""

import re
from collections.abc import Collection
from typing import Any

Schema = dict[str, Any]

MAX_EXACT_INTEGER = 2**53
"""llguidance holds numbers as doubles."""

_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties"}
_DECIDE_OTHER_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}
_NO_EFFECT = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
_ANY_STRING_FORMATS = ("binary", "password", "path", "file-path", "directory-path")
_NARROWER_FORMATS = {"uri-reference": "uri", "iri": "uri", "idn-email": "email", "uuid4": "uuid"}

_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|({_LEAP_YEAR})-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_PATTERNS_BY_FORMAT = {
    "date": f"^{_DATE}",
    "time": f"^{_TIME}",
    "date-time": f"^{_DATE}.{_TIME}",
    "uuid4": "^.{14}4.{4}[89ab]",
}
"""llguidance's own formats allow the year 0, a leap day in any year, and a leap second in any minute."""

_NEGATED_CLASS = re.compile(r"\[\^(?:\\.|[^\]\\])*\]")


def narrow_keywords(schema: Schema) -> None:
    """Narrow one subschema's own keywords, in place."""
    for keyword, value in _NO_EFFECT:
        if schema.get(keyword) == value:
            del schema[keyword]
    _narrow_format(schema)
    _narrow_bounds(schema)


def close_objects(subschemas: Collection[Schema]) -> None:
    """Forbid properties that an object does not list, which a model would otherwise invent."""
    if any(map(is_intersection, subschemas)):
        return
    for schema in subschemas:
        listed = schema.get("properties")
        says_more = schema.keys() & _DECIDE_OTHER_PROPERTIES
        if listed and not says_more and all(name in listed for name in schema.get("required", ())):
            schema["additionalProperties"] = False


def is_intersection(schema: Schema) -> bool:
    """Whether a value must satisfy several schemas at once, each of which may list other properties."""
    if "allOf" in schema:
        return True
    sources = [keyword for keyword in ("anyOf", "oneOf", "$ref") if keyword in schema]
    describes_itself = bool(schema.keys() & {*_OBJECT_KEYWORDS, "items", "prefixItems", "enum", "const"})
    return len(sources) + describes_itself > 1


def allowed_escapes(subschemas: Collection[Schema]) -> str:
    """The letters that may follow a backslash. llguidance lets `[^"]` match an escaped quote, for one."""
    patterns = [schema["pattern"] for schema in subschemas if isinstance(schema.get("pattern"), str)]
    excluded = "".join(found for pattern in patterns for found in _NEGATED_CLASS.findall(pattern))
    quote = "" if '"' in excluded else '"'
    backslash = "" if "\\\\" in excluded else "\\"
    return f"nrbtfu{quote}{backslash}"


def _narrow_format(schema: Schema) -> None:
    name = schema.get("format")
    if not isinstance(name, str):
        return
    if name in _PATTERNS_BY_FORMAT and not schema.keys() & {"pattern", "enum", "const"}:
        schema["pattern"] = _PATTERNS_BY_FORMAT[name]
    if name in _ANY_STRING_FORMATS:
        del schema["format"]
    else:
        schema["format"] = _NARROWER_FORMATS.get(name, name)


def _narrow_bounds(schema: Schema) -> None:
    lower = _numbers(schema, "minimum", "exclusiveMinimum")
    upper = _numbers(schema, "maximum", "exclusiveMaximum")
    for keyword, bound in (lower | upper).items():
        outwards = -bound if keyword in lower else bound
        if outwards > MAX_EXACT_INTEGER:
            del schema[keyword]
    if not lower or not upper:
        return
    low, high = max(lower.values()), min(upper.values())
    # In a range shorter than 1, llguidance allows an exclusive bound itself.
    if -MAX_EXACT_INTEGER < low < high < low + 1:
        margin = (high - low) / 1e6
        if lower.get("exclusiveMinimum") == low:
            schema["minimum"] = low + margin
        if upper.get("exclusiveMaximum") == high:
            schema["maximum"] = high - margin


def _numbers(schema: Schema, *keywords: str) -> dict[str, float]:
    return {keyword: schema[keyword] for keyword in keywords if type(schema.get(keyword)) in (int, float)}
