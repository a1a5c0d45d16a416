"""What a named key allows."""

from typing import Annotated, Literal

from pydantic import Field, StrictFloat, field_validator

from settings.backend import BackendId
from settings.checking import Record, in_words

Role = Literal["predict", "read", "deploy", "admin"]
"""Each may do all that those before it may."""

_BUILT_IN_ACTORS = ("admin", "predict", "anonymous", "server", "declaration")
_Pattern = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9._*?-]{1,128}$"),
    in_words("give a backend's id, in which * stands for any characters and ? for one"),
]


class KeySettings(Record):
    name: BackendId
    """Who it is for. The audit trail shows this as the actor."""
    role: Role
    backends: Annotated[tuple[_Pattern, ...], Field(min_length=1, max_length=100)] | None = None
    """The backend ids that it is limited to, which may have * and ?. Default: all."""
    rate: StrictFloat | None = Field(default=None, ge=0.001, le=1_000_000)
    """Requests a second. Default: no limit."""

    @field_validator("name")
    @classmethod
    def _refuse_built_in_name(cls, name: str) -> str:
        if name.lower() in _BUILT_IN_ACTORS:
            raise ValueError(f'"{name}" already stands for another actor in the audit trail; choose another')
        return name
