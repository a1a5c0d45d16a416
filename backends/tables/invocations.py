"""Read the bodies of MLflow's /invocations. The server passes them on unparsed, with their media type."""

import json
from typing import Any

from backends.errors import InputError
from backends.tables.schema import Schema, Table

FORMS = ("dataframe_split", "dataframe_records", "instances", "inputs")


def parse(body: bytes) -> dict[str, Any]:
    """The body's object. Python's parser is used since MLflow's clients write a missing number as NaN."""
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise _no_form()
    if not isinstance(parsed.get("params") or {}, dict):
        raise InputError('"params" must be an object')
    return parsed


def read_table(body: dict[str, Any], schema: Schema) -> Table:
    forms = [form for form in FORMS if form in body]
    if len(forms) != 1:
        raise _no_form()
    [form] = forms
    given = body[form]
    if form == "dataframe_split":
        return schema.from_rows(_split_rows(given, schema))
    if form == "dataframe_records" and not isinstance(given, list):
        raise InputError('"dataframe_records" must be a list of records')
    # With one column, a flat list is that column. With several, it can only be one record.
    table = (
        schema.from_rows(given)
        if isinstance(given, list) and len(schema.columns) == 1
        else schema.read(given)
    )
    table.is_record = False
    return table


def _split_rows(given: Any, schema: Schema) -> list[Any]:
    is_valid = isinstance(given, dict) and given.keys() <= {"columns", "data", "index"}
    if not is_valid or not isinstance(given.get("data"), list):
        raise InputError('"dataframe_split" must be an object with a list "data", and optionally "columns"')
    rows: list[Any] = given["data"]
    if (names := given.get("columns")) is None:
        return rows
    if not isinstance(names, list) or len(names := [*map(str, names)]) != len(set(names)):
        raise InputError('"columns" must be a list that names each column once')
    rows = [row if isinstance(row, list) else [row] for row in rows]
    for index, row in enumerate(rows):
        if len(row) != len(names):
            raise InputError(f'row {index} has {len(row)} values, but "columns" has {len(names)}')
    if not schema.has_names and set(names) != set(schema.names):
        return rows
    return [dict(zip(names, row, strict=True)) for row in rows]


def _no_form() -> InputError:
    return InputError(f"the body must be a JSON object with exactly one of the keys {', '.join(FORMS)}")
