"""Routes that predict behind live traffic: jobs, which are stored, and batches, which are not."""

import re
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from serving import schemas
from serving.api import batches, bodies, predict
from serving.api.manage.backends import BACKEND
from serving.api.pages import PageQuery
from serving.api.request import HttpRequest
from serving.api.response import JsonSplicer, Response
from serving.api.routing import Routes
from serving.concurrency import compute
from serving.errors import Error, ModelbayError
from serving.predictions import Timing
from serving.service import Service
from settings.backend import BackendId
from settings.checking import Record
from storage import jobs

routes = Routes(batches.routes)

_JOBS = "/api/v1/jobs"
_JOB = f"{_JOBS}/<job>"
_RESULT_FIELDS = msgspec.json.Decoder(dict[str, Raw])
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


class ListedJob(Struct):
    """`owner` is the key that made it, if that is known. `size` is the bytes of its request or its result."""

    id: str
    backend: str
    status: str
    owner: str | None
    created: str
    expires: str
    size: int


class JobPage(Struct):
    jobs: list[ListedJob]
    next: int | None
    """Give it as `before` to get the older jobs. Null on the last page."""


class Cleared(Struct):
    deleted: int


class JobsQuery(Record):
    backend: BackendId | None = None
    status: Literal["queued", "running", "done", "failed"] | None = None


class JobPageQuery(JobsQuery, PageQuery):
    pass


_GIVES = {"application/json": Job}


@routes(
    "POST",
    f"{BACKEND}/jobs",
    access="predict",
    statuses=(202,),
    described={"takes": predict.TAKES | {"application/json": Submission}, "gives": _GIVES},
)
async def submit_job(service: Service, http: HttpRequest, id: str) -> Response:
    """Store a predict request, to run behind live traffic. `?id=` or Idempotency-Key may name the job too."""
    backend = service.backend(id, http.caller)
    content = await bodies.read_body(http, backend.id)
    request, id_in_body = await predict.parse_request(http, backend, content, Submission)
    given = [_decode_id(id_in_body)] if id_in_body else []
    given += [value for key, value in http.query_pairs() if key == "id"]
    if (key := http.header(b"idempotency-key")) is not None:
        given += key.split(",")
    if any(job_id != given[0] for job_id in given):
        raise ModelbayError("invalid_input", "the request gives the job two different ids", "id")
    chosen = given[0] if given else None
    if chosen is not None and not _ID.fullmatch(chosen):
        raise ModelbayError("invalid_input", _ID_RULE, "id")
    return await _response(http, await service.jobs.submit(backend, chosen, request, http.caller), status=202)


@routes("GET", _JOBS, access="predict")
async def list_jobs(service: Service, http: HttpRequest, query: JobPageQuery) -> JobPage:
    """Jobs without their results, newest first. A key with the role predict gets only its own."""
    _refuse_empty_id(http)
    wanted = jobs.JobFilter(backend=query.backend, status=query.status, before=query.before)
    found = await service.jobs.find(wanted, http.caller, query.limit + 1)
    page = found[: query.limit]
    return JobPage([_listed(job) for job in page], page[-1].number if len(found) > query.limit else None)


@routes("DELETE", _JOBS, access="predict", action="clear_jobs", audited_from="admin")
async def clear_jobs(service: Service, http: HttpRequest, query: JobsQuery) -> Cleared:
    """Cancel or drop every job that matches. Only an admin's request reaches other keys' jobs."""
    if http.change:
        http.change.describe(backend=query.backend)
    _refuse_empty_id(http)
    _refuse_ignored_filters(http)
    wanted = jobs.JobFilter(backend=query.backend, status=query.status)
    return Cleared(await service.jobs.clear(wanted, http.caller))


@routes("GET", _JOB, access="predict", described={"gives": _GIVES})
async def read_job(service: Service, http: HttpRequest, job: str) -> Response:
    """A job, with its result once it has one. An admin adds `?owner=` for another key's job."""
    return await _response(http, await service.jobs.get(job, http.caller, http.query().get("owner")))


@routes("DELETE", _JOB, access="predict", described={"gives": _GIVES})
async def delete_job(service: Service, http: HttpRequest, job: str) -> Response:
    """Cancel a job, or drop its result. An admin adds `?owner=` for another key's job."""
    stored = await service.jobs.get(job, http.caller, http.query().get("owner"))
    response = await _response(http, stored)  # First, as there may be no room for it.
    await service.jobs.delete(stored)
    return response


def _refuse_empty_id(http: HttpRequest) -> None:
    """The router ignores a last slash, but here it means that a job's id was left out."""
    if http.path.endswith("/"):
        raise ModelbayError("not_found", f"the job's id is empty; give it after {_JOBS}/")


def _refuse_ignored_filters(http: HttpRequest) -> None:
    """Other routes pass over these mistakes. Here that would delete more than was meant."""
    if http.content_length or http.header(b"transfer-encoding"):
        raise ModelbayError(
            "invalid_input", "this route takes no body; give ?backend= and ?status= in the URL"
        )
    first_values = http.query()
    for key, value in http.query_pairs():
        if key != "reason" and (not value or value != first_values[key]):
            message = f"the filter {key[:200]!r} is empty or repeated; give it one value, or leave it out"
            raise ModelbayError("invalid_input", message, key[:200])


def _decode_id(raw: Raw) -> str | None:
    """The body's `id`. Only its syntax has been checked so far, so it may be 1e999, or not UTF-8."""
    try:
        id: str | None = msgspec.json.decode(raw, type=str | None)
    except (msgspec.DecodeError, UnicodeError):
        raise ModelbayError("invalid_input", _ID_RULE, "id") from None
    return id


async def _response(http: HttpRequest, job: jobs.StoredJob, status: int = 200) -> Response:
    splicer = JsonSplicer()
    result: dict[str, Any] = {}
    if job.status == "failed":
        result = {"error": Raw(job.content)}
    elif job.status == "done":
        http.permit(job.backend).charge(len(job.content))
        result = await compute(len(job.content), _RESULT_FIELDS.decode, job.content)
        outputs = "outputs" if "outputs" in result else "output"
        result[outputs] = splicer.raw(memoryview(result[outputs]))
    created, expires = _timestamp(job.created), _timestamp(job.expires)
    shown = Job(id=job.id, backend=job.backend, status=job.status, created=created, expires=expires, **result)
    return splicer.response(shown, status)


def _listed(job: jobs.StoredJob) -> ListedJob:
    created, expires = _timestamp(job.created), _timestamp(job.expires)
    return ListedJob(job.id, job.backend, job.status, job.owner, created, expires, job.size)


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
