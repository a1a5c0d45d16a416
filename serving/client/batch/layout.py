"""Decide which of a row's columns the model gets, and which are copied to the output."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from serving.client.batch.rows import Row
from serving.errors import ModelbayError


@dataclass(frozen=True)
class Wanted:
    """What the model and the command line say about columns."""

    inputs: Sequence[Mapping[str, Any]]
    """As the backend's status lists them."""
    is_handler: bool
    input_column: str | None
    keep: Sequence[str]

    @cached_property
    def model_columns(self) -> dict[str, Mapping[str, Any]]:
        """By name. A lone input called "input" stands for the whole item, so it is no column."""
        columns = {spec["name"]: spec for spec in self.inputs}
        return {} if columns.keys() == {"input"} else columns

    @property
    def whole_input(self) -> Mapping[str, Any] | None:
        """What a model takes that has one input, and no name for its columns."""
        return self.inputs[0] if self.inputs and not self.model_columns else None

    def model_column(self, name: str) -> Mapping[str, Any] | None:
        """The one that a name in the file stands for. LightGBM stores "a b" as "a_b"."""
        columns = self.model_columns
        return columns.get(name) or columns.get(name.replace(" ", "_")) or self._aliases.get(name)

    @cached_property
    def _aliases(self) -> dict[str, Mapping[str, Any]]:
        return {spec["alias"]: spec for spec in self.model_columns.values() if "alias" in spec}

    def check(self, names: Collection[str]) -> None:
        """Raise if the command line names a column that is not among these."""
        for name in (self.input_column, *self.keep):
            if name is not None and name not in names:
                present = ", ".join(map(repr, list(names)[:30])) or "none"
                raise ModelbayError(
                    "invalid_input", f"there is no column {name!r}; the columns are {present}"
                )


@dataclass(frozen=True)
class Layout:
    """The part that each column plays. The input is one column, a file that one names, or a record."""

    kept: list[str]
    input: str | None = None
    file: str | None = None
    record: Sequence[str] = ()
    parameters: str | None = None
    by_position: bool = False
    """Whether the record is sent as a list."""

    def fill(self, row: Row, values: Mapping[str, Any], folder: Path) -> None:
        """Give a row its input and its parameters. Files that rows name are relative to `folder`."""
        if self.input is not None:
            row.input = values[self.input]
        elif self.by_position:
            row.input = [values[name] for name in self.record]
        elif self.file is None:
            row.input = {name: values[name] for name in self.record}
        elif isinstance(name := values[self.file], str) and name:
            row.file = folder / name.replace("\\", "/")
        else:
            raise ModelbayError("invalid_input", f'"{self.file}" must be the name of a file')
        if self.parameters is not None and (parameters := values[self.parameters]) is not None:
            if not isinstance(parameters, dict):
                raise ModelbayError("invalid_input", f'"{self.parameters}" must be a JSON object')
            row.parameters = parameters


def layout_of(names: Sequence[str], wanted: Wanted) -> Layout:
    """For a CSV header, or the keys of one JSON object."""
    taken = [name for name in names if wanted.model_column(name)]
    others = {name.lower(): name for name in names if name not in taken}
    parameters = others.get("parameters")

    def kept_beside(*used: str | None) -> list[str]:
        return [name for name in names if name not in used or name in wanted.keep]

    if (input := wanted.input_column or others.get("input")) is not None:
        if input not in names:
            raise ModelbayError("invalid_input", f'it has no "{input}", which --input-column names')
        return Layout(kept_beside(input, parameters), input=input, parameters=parameters)
    if taken:
        return Layout(kept_beside(*taken, parameters), record=taken, parameters=parameters)
    if "file" in others:
        return Layout(kept_beside(parameters), file=others["file"], parameters=parameters)

    # The model does not say what it takes. Only a handler can have a use for the id.
    id, held_back = others.get("id"), {"", others.get("expected"), *wanted.keep}
    record = [name for name in names if name not in held_back and (name != id or wanted.is_handler)]
    return Layout([name for name in names if name in held_back or name == id], record=record)
