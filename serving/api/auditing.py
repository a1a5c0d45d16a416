"""Enter requests in the audit trail, whatever their protocol: each change, and each denial."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from serving.api.request import HttpRequest
from serving.audit import AuditTrail, outcome_of
from serving.errors import ModelbayError
from settings.checking import Record


class Reason(Record):
    reason: str | None = Field(default=None, max_length=1000)
    """Why, for the audit trail."""


def open_change(http: HttpRequest, trail: AuditTrail, action: str, parameters: Mapping[str, Any]) -> None:
    """Call before the caller is checked. `parameters` are those of the route's path."""
    model = ":".join(parameters[key] for key in ("model", "version") if key in parameters)
    http.change = change = trail.change(http.caller.name, action, request_id=http.id)
    change.describe(backend=parameters.get("id") or parameters.get("name"), model=model or None)
    if "key" in parameters:
        change.describe(target=parameters["key"])


def take_reason(http: HttpRequest, query: dict[str, Any], body: dict[str, Any]) -> None:
    """Move the reason out of what was given, into the entry, and note the rest."""
    assert http.change
    in_query, in_body = query.pop("reason", None), body.pop("reason", None)
    reason = Reason.parse({"reason": in_query if in_body is None else in_body}).reason
    http.change.describe(reason=reason or None, request=query | body)


async def begin(http: HttpRequest, trail: AuditTrail) -> None:
    """Return once the entry is on disk."""
    assert http.change
    http.change.describe(actor=http.caller.name)
    http.change.begin()
    await trail.flush()


def end(http: HttpRequest, outcome: str = "succeeded", message: str | None = None) -> None:
    """Call before the answer is sent, so that its client finds the outcome in the trail."""
    if http.change and not http.change.has_operation:
        http.change.describe(actor=http.caller.name)
        http.change.end(outcome, message)


def failed(http: HttpRequest, trail: AuditTrail, error: ModelbayError) -> None:
    """A missing token on a route that changes nothing is left out: each visit to the console begins so."""
    if not http.change and error.code == "forbidden":
        http.change = trail.change(http.caller.name, "access", request_id=http.id)
        http.change.describe(target=f"{http.method} {http.path}")
    end(http, outcome_of(error), error.message)
