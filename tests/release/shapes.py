"""Facts about the shape of JSON. `a.b` is a field, `a[]` an item of a list, and `a.*` any key of a table."""

import functools

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def json_schema(thing, schema, document, *, is_input, followed=()):
    """References are followed, so a component's name does not count.

    An input's choices and required fields count too, and that it may be null. An output may lose those.
    """
    follow = functools.partial(json_schema, document=document, is_input=is_input, followed=followed)
    yield f"{thing}: exists"
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in followed:
        target = functools.reduce(dict.__getitem__, reference.split("/")[1:], document)
        yield from follow(thing, target, followed=(*followed, reference))
    for key in ("anyOf", "oneOf", "allOf"):
        for branch in schema.get(key, ()):
            yield from follow(thing, branch)

    types = schema.get("type", [])
    for kind in [types] if isinstance(types, str) else types:
        if is_input or kind != "null":
            yield f"{thing}: {kind}"
    for name, field in schema.get("properties", {}).items():
        yield from follow(f"{thing}.{name}", field)
    if schema.get("items"):
        yield from follow(f"{thing}[]", schema["items"])
    if isinstance(values := schema.get("additionalProperties"), dict) and values:
        yield from follow(f"{thing}.*", values)
    if is_input:
        choices = [schema["const"]] if "const" in schema else schema.get("enum", ())
        yield from (f"{thing}: may be {choice!r}" for choice in choices)
        yield from (f"{thing}.{name}: required" for name in schema.get("required", ()))


def json_value(thing, value):
    """For an answer that no schema describes."""
    yield f"{thing}: exists" if value is None else f"{thing}: {_TYPES[type(value)]}"
    if isinstance(value, dict):
        for name, field in value.items():
            yield from json_value(f"{thing}.{name}", field)
    if isinstance(value, list):
        for item in value:
            yield from json_value(f"{thing}[]", item)
