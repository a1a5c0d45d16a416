"""Give each CSV column one type, decided by all of its cells."""

import enum
import math
import re
from collections.abc import Callable, Container, Iterable
from typing import Any

import msgspec

from backends.csv_files.errors import UnreadableFile

Converter = Callable[[str], Any]


class Kind(enum.Enum):
    """What one cell looks like."""

    INTEGER = enum.auto()
    DECIMAL_POINT = enum.auto()
    DECIMAL_COMMA = enum.auto()
    POINT_OR_THOUSANDS = enum.auto()  # 1.234
    COMMA_OR_THOUSANDS = enum.auto()  # 1,234
    FORMATTED_NUMBER = enum.auto()  # 1,234.50 or 12% or $5
    MISSING_MARKER = enum.auto()  # NA
    BOOLEAN = enum.auto()
    JSON = enum.auto()
    BROKEN_JSON = enum.auto()
    TEXT = enum.auto()


_POINTS = {Kind.DECIMAL_POINT, Kind.POINT_OR_THOUSANDS}
_COMMAS = {Kind.DECIMAL_COMMA, Kind.COMMA_OR_THOUSANDS}
_NUMBERS = {Kind.INTEGER, *_POINTS, *_COMMAS}

# Leading zeros, and more digits than 64 bits hold, mark an identifier, which is text.
_WHOLE = r"(?:0|[1-9][0-9]{0,17})"
_EXPONENT = r"(?:e[+-]?[0-9]{1,3})"
_GROUPED = r"[1-9][0-9]{0,2}(?:[.,'\u2019\s][0-9]{2,3}){0,5}[.,'\u2019\s][0-9]{3}"
_AMOUNT = rf"(?:{_GROUPED}|{_WHOLE})(?:[.,][0-9]+)?"
_UNIT = r"[%$€£¥]"
_PATTERNS = {
    Kind.INTEGER: rf"[+-]?{_WHOLE}",
    Kind.POINT_OR_THOUSANDS: r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}",
    Kind.COMMA_OR_THOUSANDS: r"[+-]?[1-9][0-9]{0,2},[0-9]{3}",
    Kind.DECIMAL_POINT: rf"[+-]?(?:{_WHOLE}?\.[0-9]+{_EXPONENT}?|{_WHOLE}{_EXPONENT})",
    Kind.DECIMAL_COMMA: rf"[+-]?{_WHOLE},[0-9]+{_EXPONENT}?",
    Kind.FORMATTED_NUMBER: rf"[-+(]?(?:{_UNIT}\s?)?-?{_AMOUNT}(?:\s?{_UNIT})?[-)]?",
    Kind.MISSING_MARKER: r"n/?a|nan|null|none|[-?]|-?inf(?:inity)?|\#(?:n/a|div/0!|value!|ref!|num!|name\?)",
    Kind.BOOLEAN: r"true|false",
}
_ASCII_NUMERALS = str.maketrans(
    {"\N{MINUS SIGN}": "-"}
    | {chr(ord(character) + 0xFEE0): character for character in "0123456789+-.,"}  # Full-width forms.
)
_KINDS = re.compile("|".join(f"(?P<{kind.name}>{form})" for kind, form in _PATTERNS.items()), re.IGNORECASE)


class Column:
    """The kinds of cell in one column. One reader fills it in a first pass, then asks for its converter."""

    def __init__(self, name: str, check_json: Callable[[bytes, int], None] | None = None) -> None:
        """`check_json` gets each cell that looks like JSON, and its line, before it is parsed."""
        self.name = name
        self.examples: dict[Kind, str] = {}
        """The first cell of each kind and where it is, for errors."""
        self._check_json = check_json

    def observe(self, cell: str, line: int) -> None:
        if not cell or Kind.TEXT in self.examples:
            return
        kind = self._kind_of(cell, line)
        if kind not in self.examples:
            self.examples[kind] = f'line {line} has {cell[:40]!r} in the column "{self.name}"'

    def converter(self, decimal_mark: str | None, *, is_input: bool = False) -> Converter:
        """Return what turns a cell into its value, or raise if the column can be read in two ways.

        `decimal_mark` settles 1.234 and 1,234 where the column itself does not. An `input` column is
        text unless it is all JSON or all numbers.
        """
        kinds = self.examples.keys()
        if kinds <= {Kind.JSON}:
            return _json
        if kinds <= _NUMBERS:
            return self._number_converter(decimal_mark)
        if kinds == {Kind.JSON, Kind.BROKEN_JSON}:
            raise self._error(
                Kind.BROKEN_JSON, "which is not valid JSON as other cells there are; correct it"
            )
        if is_input:
            return str
        if kinds == {Kind.BOOLEAN}:
            return _boolean
        if kinds <= {*_NUMBERS, Kind.FORMATTED_NUMBER, Kind.MISSING_MARKER}:
            if Kind.FORMATTED_NUMBER in kinds:
                raise self._error(
                    Kind.FORMATTED_NUMBER,
                    "a formatted number; save numbers plain, without thousands separators, units or brackets",
                )
            if kinds & _NUMBERS:
                raise self._error(
                    Kind.MISSING_MARKER, "whose other cells are numbers; leave a missing number's cell empty"
                )
        return str

    def _kind_of(self, cell: str, line: int) -> Kind:
        if cell[0] in "[{" and cell[-1] in "]}":
            return self._json_kind(cell.encode(), line)
        cell = _in_ascii(cell)
        match = _KINDS.fullmatch(cell)
        if match is None or match.lastgroup is None:
            return Kind.TEXT
        kind = Kind[match.lastgroup]
        if kind in (Kind.DECIMAL_POINT, Kind.DECIMAL_COMMA) and math.isinf(float(cell.replace(",", "."))):
            return Kind.TEXT
        return kind

    def _json_kind(self, cell: bytes, line: int) -> Kind:
        if self._check_json:
            self._check_json(cell, line)
        try:
            msgspec.json.decode(cell)
        except (msgspec.DecodeError, RecursionError):
            return Kind.BROKEN_JSON
        return Kind.JSON

    def _number_converter(self, decimal_mark: str | None) -> Converter:
        kinds = self.examples.keys()
        if kinds == {Kind.INTEGER}:
            return _integer
        mark = _shown_decimal_mark(kinds) or decimal_mark
        for kind in self.examples:
            if (kind in _POINTS and mark != ".") or (kind in _COMMAS and mark != ","):
                raise self._error(
                    kind,
                    "where the mark may separate decimals or thousands; save numbers without thousands "
                    "separators, and with one decimal mark throughout",
                )
        return _decimal

    def _error(self, kind: Kind, fault: str) -> UnreadableFile:
        return UnreadableFile(f"{self.examples[kind]}, {fault}. To give each value's type, use JSON Lines")


def decimal_mark_of(columns: Iterable[Column], delimiter: str) -> str | None:
    """The mark that the numeric columns show, or else the delimiter implies. None if they show both."""
    kinds = {kind for column in columns if column.examples.keys() <= _NUMBERS for kind in column.examples}
    if kinds & {Kind.DECIMAL_POINT, Kind.DECIMAL_COMMA}:
        return _shown_decimal_mark(kinds)
    return "," if delimiter == ";" else "."


def _shown_decimal_mark(kinds: Container[Kind]) -> str | None:
    has_point = Kind.DECIMAL_POINT in kinds
    has_comma = Kind.DECIMAL_COMMA in kinds
    if has_point == has_comma:
        return None
    return "." if has_point else ","


def _in_ascii(number: str) -> str:
    return number if number.isascii() else number.translate(_ASCII_NUMERALS)


def _integer(cell: str) -> int | None:
    return int(_in_ascii(cell)) if cell else None


def _decimal(cell: str) -> float | None:
    return float(_in_ascii(cell).replace(",", ".")) if cell else None


def _boolean(cell: str) -> bool | None:
    return cell.lower() == "true" if cell else None


def _json(cell: str) -> Any:
    return msgspec.json.decode(cell) if cell else None
