"""The options of table models: what model.yaml may add to what the model says of its columns."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(kw_only=True)
class TableOptions:
    file: str | None = None
    columns: list[str] | None = None
    """Names, in order, for a model that was fitted without any."""
    types: dict[
        str, Literal["number", "integer", "boolean", "text", "datetime"] | list[str | int | float]
    ] = field(default_factory=dict)
    """By column. A list gives a categorical column's categories, in the order of their codes."""
    batchable: bool | None = None
    best_iteration: bool | None = None
