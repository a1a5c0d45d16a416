"""A table model's columns, and how a value that a caller sent becomes a column's own."""

import datetime
import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from backends.errors import InputError

Kind = Literal["number", "integer", "boolean", "text", "datetime", "category", "unknown", "unused"]

MISSING_MARKERS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})
"""In lower case. They mean a missing value only in a column that holds no text."""

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(e[+-]?[0-9]+)?")
_COMMA_OR_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_BOOLEANS = {"true": True, "false": False}
_DTYPES = {"number": "float64", "integer": "int64", "boolean": "bool", "text": "string", "datetime": "string"}
_MAX_LISTED = 10
_MAX_EXACT_FLOAT = 2**53
_YEARS = range(1678, 2262)  # Those that pandas' nanoseconds can hold.


@dataclass(frozen=True)
class Column:
    """One column that a model takes. Its type is `unknown` where the model's own code reads it first."""

    name: str = ""
    kind: Kind = "number"
    categories: tuple[Any, ...] = ()
    """In the model's order, so that a category's position is its code."""
    takes_other_categories: bool = False
    frame_dtype: str | None = None
    """The pandas dtype that the model needs, if not the kind's usual one."""
    required: bool = True
    default: str | None = None
    """What stands for a missing value. A vectorizer takes an empty text, but no NaN."""

    @functools.cached_property
    def codes(self) -> dict[Any, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @functools.cached_property
    def _by_trimmed_name(self) -> dict[str, str]:
        """CSV cells lose their outer spaces, which the categories keep if the training file had ", "."""
        return {name.strip(): name for name in self.categories if isinstance(name, str)}

    @functools.cached_property
    def _by_unpadded_name(self) -> dict[str, str]:
        """A spreadsheet saves "007" as 7."""
        return {name.lstrip("0") or "0": name for name in self._by_trimmed_name if name.isdecimal()}

    @functools.cached_property
    def holds_text(self) -> bool:
        return self.kind in ("text", "datetime") or any(isinstance(name, str) for name in self.categories)

    @functools.cached_property
    def holds_large_integers(self) -> bool:
        """Whether floats would round its categories, as they do hashed ids."""
        return any(isinstance(value, int) and abs(value) > _MAX_EXACT_FLOAT for value in self.categories)

    @property
    def dtype(self) -> str:
        """As a `TensorSpec` names it."""
        if self.holds_large_integers:
            return "int64"
        if self.kind == "category":
            return "string" if self.holds_text else "float64"
        return _DTYPES.get(self.kind, "json")

    @property
    def sample(self) -> Any:
        """A value that the model very likely takes."""
        if self.categories:
            return self.categories[0]
        samples = {"text": "text", "integer": 1, "boolean": True, "datetime": datetime.datetime(2000, 1, 1)}
        return samples.get(self.kind, 1.0)

    def convert(self, value: Any) -> Any:
        """The value in the column's type, or None if it is missing. Text is read as a CSV cell is."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bytes):
            try:
                value = value.decode()
            except UnicodeError:
                raise self._refusal(value, "which is not UTF-8 text") from None
        if value is None or self.kind == "unused" or (isinstance(value, float) and math.isnan(value)):
            return self._missing()
        return getattr(self, f"_as_{self.kind}")(value)

    def _missing(self) -> Any:
        if self.required and self.kind in ("integer", "boolean"):
            raise InputError(f'the column "{self.name}" is empty, but its type, {self.kind}, needs a value')
        return self.default

    def _as_number(self, value: Any) -> Any:
        if isinstance(value, int | float):
            return value
        if not isinstance(value, str):
            raise self._refusal(value, "but takes a number")
        text = value.strip().lower()
        if text in MISSING_MARKERS:
            return self._missing()
        if text in _BOOLEANS:
            return _BOOLEANS[text]
        if _INTEGER.fullmatch(text):
            return int(text)
        if _COMMA_OR_THOUSANDS.fullmatch(text):
            raise self._refusal(value, "where the comma may mark decimals or thousands; write it without one")
        is_number = _NUMBER.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text)
        if not is_number or math.isinf(number := float(text.replace(",", "."))):
            raise self._refusal(value, "but takes a number")
        return number

    def _as_integer(self, value: Any) -> int | None:
        if (number := self._as_number(value)) is None:
            return None
        limits = np.iinfo((self.frame_dtype or "int64").lower())
        if not limits.min <= number <= limits.max or number % 1:
            raise self._refusal(value, f"but takes a whole number that fits {limits.bits} bits")
        return int(number)

    def _as_boolean(self, value: Any) -> bool | None:
        try:
            number = self._as_number(value)
        except InputError:
            number = math.nan
        if number not in (None, 0, 1):
            raise self._refusal(value, "but takes true or false")
        return None if number is None else bool(number)

    def _as_text(self, value: Any) -> str:
        if type(value) is not int and not isinstance(value, str):
            raise self._refusal(value, "but takes text; put it in quotes")
        return str(value)

    def _as_datetime(self, value: Any) -> datetime.datetime | None:
        if value == "":
            return None
        try:
            time = value if isinstance(value, datetime.datetime) else datetime.datetime.fromisoformat(value)
        except (TypeError, ValueError):
            raise self._refusal(value, "but takes a date such as 2024-01-31 or 2024-01-31T09:30:00") from None
        if time.tzinfo:
            raise self._refusal(value, "but takes a time without a zone, in the zone of the training data")
        if time.year not in _YEARS:
            raise self._refusal(value, f"but takes a date in the years {_YEARS[0]} to {_YEARS[-1]}")
        return time

    def _as_category(self, value: Any) -> Any:
        if not isinstance(value, str | int | float):
            raise self._refusal(value, f"but takes one of {listed(self.categories)}")
        if value not in self.codes:
            value = self._spelt_as_category(value) if self.holds_text else self._as_number(value)
        if value in self.codes:
            return self.categories[self.codes[value]]
        if value is None or self.takes_other_categories:
            return value
        raise self._refusal(value, f"but takes one of {listed(self.categories)}")

    def _spelt_as_category(self, value: str | float) -> str | None:
        """A number stands for the category that is spelt the same, but 7 is not "007"."""
        text = str(value)
        if text in self._by_trimmed_name:
            return self._by_trimmed_name[text]
        if padded := self._by_unpadded_name.get(text):
            raise self._refusal(value, f'but takes text such as "{padded}"; keep its leading zeros')
        if isinstance(value, bool):
            return next((word for word in (text.lower(), text.upper()) if word in self.codes), text)
        if isinstance(value, float):
            raise self._refusal(value, f"but takes text, such as {listed(self.categories)}; put it in quotes")
        return text or None

    def _as_unknown(self, value: Any) -> Any:
        if isinstance(value, str) and (_NUMBER.fullmatch(value) or _DECIMAL_COMMA.fullmatch(value)):
            raise self._refusal(
                value,
                "which may be a number or text, and the model does not say which it takes; send a number "
                "without quotes, or give the column's type in options.types",
            )
        return None if isinstance(value, str) and not value else value

    def _refusal(self, value: Any, fault: str) -> InputError:
        return InputError(f'the column "{self.name}" has {shown(value)}, {fault}')


def shown(value: Any) -> str:
    """A value for a message, cut short."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "no value"
    text = f'"{value}"' if isinstance(value, str) else str(value)
    return text if len(text) <= 60 else f"{text[:60]}..."


def listed(values: Iterable[Any]) -> str:
    values = list(values)
    more = f" and {len(values) - _MAX_LISTED} more" if len(values) > _MAX_LISTED else ""
    return ", ".join(map(shown, values[:_MAX_LISTED])) + more
