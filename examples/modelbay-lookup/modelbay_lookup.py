"""A whole third-party runtime. Its models are `.lookup` files: CSV with a key and a value on each line."""

import csv
from dataclasses import dataclass
from typing import Any

from modelbay import Bundle, BundleError, Context, InputError, Runner, Runtime, hookimpl


@dataclass
class Options:
    default: str | None = None
    """The answer to an unknown key."""


class Table(Runner):
    task = "lookup"

    def __init__(self, rows: dict[str, str]) -> None:
        self._rows = rows

    def prepare(self, item: Any, context: Context) -> str:
        if not isinstance(item, str):
            raise InputError("the key must be a string")
        return item

    def predict(self, items: list[Any], contexts: list[Context]) -> list[str | None]:
        return [self._rows.get(key, contexts[0].options["default"]) for key in items]


class Lookup(Runtime):
    name = "lookup"
    options = Options

    def recognise(self, bundle: Bundle) -> bool:
        return bool(bundle.having(".lookup"))

    def load(self, bundle: Bundle, context: Context) -> Runner:
        with (bundle.path / bundle.pick(".lookup")).open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.reader(file) if row]
        if any(len(row) != 2 for row in rows):
            raise BundleError("each line needs a key and a value")
        return Table(dict(rows))


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Lookup()]
