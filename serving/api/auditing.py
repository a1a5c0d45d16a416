"""Enter requests in the audit trail, whatever their protocol: each change, and each denial."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import Field

from serving.access.audit import AuditTrail, outcome_of
from serving.access.callers import OutOfScope
from serving.api import bodies
from serving.api.request import HttpRequest
from serving.api.routing import Route
from serving.errors import ModelbayError
from settings.checking import Record

_MAX_REASON_LENGTH = 1000


class Reason(Record):
    reason: str | None = Field(default=None, max_length=_MAX_REASON_LENGTH)
    """Why, for the audit trail."""


def open_change(http: HttpRequest, trail: AuditTrail, action: str, parameters: Mapping[str, Any]) -> None:
    """Call before the caller is checked. `parameters` are those of the route's path."""
    model = ":".join(parameters[key] for key in ("model", "version") if key in parameters)
    http.change = change = trail.change(http.caller.name, action, request_id=http.id)
    change.describe(backend=parameters.get("id") or parameters.get("name"), model=model or None)
    change.describe(reason=http.query().get("reason", "")[:_MAX_REASON_LENGTH] or None)
    if "key" in parameters:
        change.describe(target=parameters["key"])


async def read_change(http: HttpRequest, route: Route, query: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON body. The reason moves from that or from `query` to the entry, which notes the rest."""
    if not http.caller.has_role(route.audited_from):
        http.change = None
    body = {}
    if route.body_type:
        body = await bodies.read_object(http)
    elif "takes" not in route.described:
        with suppress(ModelbayError):  # The route has no use for a body, so it may be anything.
            body = await bodies.read_object(http)
    in_query, in_body = query.pop("reason", None), body.pop("reason", None)
    reason = Reason.parse({"reason": in_query if in_body is None else in_body}).reason
    if http.change:
        arguments = _known(query, route.query_type) | _known(body, route.body_type)
        http.change.describe(reason=reason or None, request=arguments)
    return body


def _known(given: Mapping[str, Any], record: type[Record] | None) -> dict[str, Any]:
    """Other keys could hold anything, such as a password, or a prediction's input sent to the wrong route."""
    return {key: value for key, value in given.items() if record and key in record.model_fields}


async def begin(http: HttpRequest, trail: AuditTrail) -> None:
    """Return once the entry is on disk."""
    if http.change:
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
        backend = error.backend_id if isinstance(error, OutOfScope) else None
        http.change.describe(target=f"{http.method} {http.path}", backend=backend)
    end(http, outcome_of(error), error.message)
