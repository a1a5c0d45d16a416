"""Read YAML as its writer meant it.

YAML 1.1 turns `no` into False, `010` into 8 and `1.10` into 1.1. So scalars stay as typed here, and the
caller, who knows what each key holds, says how to read them.
"""

import codecs
import json
import math
import re
from collections.abc import Callable
from typing import Any

import yaml

from storage.errors import InvalidValue

Scalar = Callable[[str], Any]

_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]{0,400})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_MAX_VALUES = 2_000_000  # Aliases can expand a small file without limit.


def as_text(typed: str) -> str | None:
    return None if typed in ("", "~", "null") else typed


def as_json(typed: str) -> Any:
    """Numbers, true, false and null as JSON has them; anything else is text."""
    if typed.lower() in ("true", "false"):
        return typed.lower() == "true"
    if _NUMBER.fullmatch(typed) and math.isfinite(float(typed)):
        return int(typed) if typed.lstrip("+-").isdigit() else float(typed)
    return as_text(typed)


def as_option(typed: str) -> Any:
    """Like JSON, but `no` switches an option off; as text it would count as true."""
    return _BOOLEAN_WORDS.get(typed.lower(), as_json(typed))


def decode(content: bytes) -> str:
    """Text as editors save it: UTF-8 or UTF-16, with or without a byte order mark, any line ends."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidValue(f"line {line} is not UTF-8 text; save the file as UTF-8") from None


def read_table(content: bytes, scalar_for: Callable[[str], Scalar]) -> dict[str, Any]:
    """A YAML or JSON document's top-level keys, each one's scalars read as `scalar_for(key)` says."""
    text = decode(content)
    try:
        root = _compose(text)
        if root is None or root.value == "":
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise InvalidValue("expected `key: value` lines")
        reader = _Reader()
        return {key: reader.value(node, scalar_for(key)) for key, node in _pairs(root).items()}
    except yaml.YAMLError as error:
        raise InvalidValue(f"not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InvalidValue("the values are nested too deeply") from None


def write_table(table: dict[str, Any]) -> bytes:
    """YAML that `read_table` reads back exactly: each value as JSON, with only YAML's own escapes."""
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items())
    unprintable = r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"
    return re.sub(unprintable, lambda found: f"\\u{ord(found[0]):04x}", "".join(lines)).encode()


def _compose(text: str) -> yaml.Node | None:
    if text.lstrip().startswith("{"):  # Tabs may indent JSON, but not YAML.
        text = re.sub(r"(?m)^\t+", " ", text)
    root: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    return root


def _join_surrogates(text: str) -> str:
    """Join the surrogate pairs that JSON writers escape emoji as."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _pairs(node: yaml.MappingNode) -> dict[str, yaml.Node]:
    merged: dict[str, yaml.Node] = {}
    own: dict[str, yaml.Node] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise InvalidValue(f"line {line}: a key must be plain text")
        if key.value == "<<" and not key.style and isinstance(value, yaml.MappingNode):
            merged |= _pairs(value)
        elif own.setdefault(_join_surrogates(key.value), value) is not value:
            raise InvalidValue(f'line {line}: "{key.value}" is given twice')
    return merged | own


class _Reader:
    """Converts one document's nodes to Python values, and counts them. One `read_table` call owns it."""

    def __init__(self) -> None:
        self._seen = 0

    def value(self, node: yaml.Node, scalar: Scalar) -> Any:
        self._seen += 1
        if self._seen > _MAX_VALUES:
            raise InvalidValue(f"more than {_MAX_VALUES:,} values; put large examples in a file")
        if isinstance(node, yaml.ScalarNode):
            return _join_surrogates(node.value) if node.style else scalar(node.value)
        if isinstance(node, yaml.MappingNode):
            return {key: self.value(child, scalar) for key, child in _pairs(node).items()}
        return [self.value(child, scalar) for child in node.value]
