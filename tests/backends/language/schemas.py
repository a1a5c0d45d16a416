"""Varied JSON schemas, each of whose values is short."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}

SCHEMAS = {
    "flat": record(
        name=WORD, age={"type": "integer", "minimum": 18, "maximum": 120}, member={"type": "boolean"}
    ),
    "enum": record(mood={"enum": ["glad", "très triste", "😀", None, 3]}, version={"const": "a/1"}),
    "nested": record(place=record(city=WORD, floor={"type": ["null", "boolean"]})),
    "list": {"type": "array", "items": record(n=DIGIT), "minItems": 1, "maxItems": 3},
    "tuple": {"type": "array", "prefixItems": [DIGIT, WORD], "items": False, "minItems": 2},
    "pattern": record(code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}),
    "formats": record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    "union": {
        "oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)],
    },
    "references": {
        "$defs": {
            "point": record(x=DIGIT, y={"type": "integer", "multipleOf": 5, "minimum": -20, "maximum": 20})
        },
        **record(
            start={"$ref": "#/$defs/point"}, end={"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]}
        ),
    },
    "optional": {"type": "object", "properties": {"a": DIGIT, 'b"c': WORD}, "additionalProperties": False},
}


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}
