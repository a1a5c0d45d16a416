"""Routes that predict later."""

import re
from datetime import UTC, datetime
from typing import Any

import flask
import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from serving import schemas
from serving.api import predict
from serving.api.manage.backends import BACKEND
from serving.api.routing import Routes
from serving.errors import Error, ModelbayError
from serving.predictions import Timing
from serving.service import Service
from storage import jobs

routes = Routes()

_JOB = "/api/v1/jobs/<job>"
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
_ID_RULE = "a job's id is a string of up to 128 letters, digits, dots, colons, dashes and underscores"


class Submission(predict.Predict):
    """Give `input` or `inputs`. A retry with the same `id` does not run again."""

    id: str | UnsetType = UNSET


class Job(Struct, kw_only=True):
    """`status` is queued, running, done (with predict's fields) or failed (with `error`)."""

    id: str
    backend: str
    status: str
    created: str
    expires: str
    output: Any = UNSET
    outputs: list[Any] | UnsetType = UNSET
    model: schemas.Identity | UnsetType = UNSET
    timing: Timing | UnsetType = UNSET
    usage: dict[str, int] | UnsetType = UNSET
    error: Error | UnsetType = UNSET


@routes(
    "POST",
    f"{BACKEND}/jobs",
    access="predict",
    statuses=(202,),
    holds_thread=True,
    described={"takes": predict.TAKES | {"application/json": Submission}},
)
def submit_job(service: Service, id: str) -> Job:
    """Store a predict request, to run behind live traffic. `?id=` or Idempotency-Key may name the job too."""
    backend = service.backend(id)
    request, fields = predict.read_request(service, backend, Submission)
    given = [_decode_id(fields["id"])] if "id" in fields else []
    given += [*flask.request.args.getlist("id"), *flask.request.headers.getlist("Idempotency-Key")]
    if any(each != given[0] for each in given):
        raise ModelbayError("invalid_input", "the request gives the job two different ids", "id")
    chosen = given[0] if given else None
    if chosen is not None and not _ID.fullmatch(chosen):
        raise ModelbayError("invalid_input", _ID_RULE, "id")
    return _view(service.jobs.submit(backend, chosen, request))


@routes("GET", _JOB, access="predict")
def read_job(service: Service, job: str) -> Job:
    """A job, with its result once it has one."""
    return _view(service.jobs.get(job))


@routes("DELETE", _JOB, access="predict")
def delete_job(service: Service, job: str) -> Job:
    """Cancel a job, or drop its result."""
    return _view(service.jobs.delete(job))


def _decode_id(raw: Raw) -> str | None:
    """The body's `id`. Only its syntax has been checked so far, so it may be 1e999, or not UTF-8."""
    try:
        id: str | None = msgspec.json.decode(raw, type=str | None)
    except (msgspec.DecodeError, UnicodeError):
        raise ModelbayError("invalid_input", _ID_RULE, "id") from None
    return id


def _view(job: jobs.Job) -> Job:
    created, expires = (
        datetime.fromtimestamp(each, UTC).isoformat(timespec="milliseconds")
        for each in (job.created, job.expires)
    )
    more: dict[str, Any] = {"error": Raw(job.content)} if job.status == "failed" else {}
    if job.status == "done":
        more = msgspec.json.decode(job.content, type=dict[str, Raw])
    return Job(id=job.id, backend=job.backend, status=job.status, created=created, expires=expires, **more)
