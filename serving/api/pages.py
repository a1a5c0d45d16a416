"""The query of a list that comes in pages, newest first."""

from pydantic import Field

from settings.checking import Record


class PageQuery(Record):
    limit: int = Field(default=100, ge=1, le=1000)
    before: int | None = Field(default=None, ge=1, lt=1 << 63)
    """The `next` of the page before this one."""
