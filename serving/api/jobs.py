"""Routes that predict behind live traffic: jobs, which are stored, and batches, which are not."""

import re
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from serving import schemas
from serving.api import batches, bodies, predict
from serving.api.manage.backends import BACKEND
from serving.api.request import HttpRequest
from serving.api.response import JsonSplicer, Response
from serving.api.routing import Routes
from serving.concurrency import compute
from serving.errors import Error, ModelbayError
from serving.predictions import Timing
from serving.service import Service
from storage import jobs

routes = Routes(batches.routes)

_JOB = "/api/v1/jobs/<job>"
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
    return await _response(http, await service.jobs.submit(backend, chosen, request), status=202)


@routes("GET", _JOB, access="predict", described={"gives": _GIVES})
async def read_job(service: Service, http: HttpRequest, job: str) -> Response:
    """A job, with its result once it has one."""
    return await _response(http, await service.jobs.get(job))


@routes("DELETE", _JOB, access="predict", described={"gives": _GIVES})
async def delete_job(service: Service, http: HttpRequest, job: str) -> Response:
    """Cancel a job, or drop its result."""
    stored = await service.jobs.get(job)
    response = await _response(http, stored)  # First, as there may be no room for it.
    await service.jobs.delete(stored)
    return response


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


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
