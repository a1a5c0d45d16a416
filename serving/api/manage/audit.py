"""The route that reads the audit trail."""

from msgspec import Struct

from serving.api.pages import PageQuery
from serving.api.routing import Routes
from serving.management import Management
from storage.audit import AuditEntry, AuditFilter

routes = Routes()


class AuditQuery(PageQuery):
    target: str | None = None
    """A backend's id, a model's name, a name:version or a key's name."""
    actor: str | None = None


class AuditPage(Struct):
    entries: list[AuditEntry]
    next: int | None
    """Give it as `before` to get the older entries. Null on the last page."""


@routes("GET", "/api/v1/audit", access="read")
def read_audit(management: Management, query: AuditQuery) -> AuditPage:
    """Changes and refusals, newest first."""
    found = management.audit(AuditFilter(query.before, query.target, query.actor), query.limit + 1)
    entries = found[: query.limit]
    return AuditPage(entries, entries[-1].id if len(found) > query.limit else None)
