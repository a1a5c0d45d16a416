"""Routes for what a backend judges new versions by: its release policy and its evaluation set."""

import shutil

import flask

from serving import schemas
from serving.api.file_schemas import FILE
from serving.api.manage.backends import BACKEND
from serving.api.routing import Routes
from serving.datasets.reading import read_rows
from serving.errors import ModelbayError
from serving.evaluation import sets
from serving.management import Management
from settings.checking import Record
from settings.policy import PolicyChanges

routes = Routes()

_POLICY = f"{BACKEND}/policy"
_EVALUATION = f"{BACKEND}/evaluation"


class MetricQuery(Record):
    metric: str | None = None
    """accuracy, f1, mae, wer, or a plugin's. Default: that of the backend's present set, or else accuracy."""


@routes("GET", _POLICY, access="read")
def read_policy(management: Management, id: str) -> schemas.Policy:
    """The rules for every switch of this backend, with the server's defaults filled in."""
    return management.status(id).policy


@routes("PUT", _POLICY, access="admin", action="replace_policy")
def replace_policy(management: Management, id: str, body: PolicyChanges) -> schemas.Policy:
    """Set the policy. Keys that are left out go back to the server's defaults."""
    return management.change_policy(id, body, replaces=True)


@routes("PATCH", _POLICY, access="admin", action="change_policy")
def change_policy(management: Management, id: str, body: PolicyChanges) -> schemas.Policy:
    """Change some keys of the policy. Null brings the server's default back."""
    return management.change_policy(id, body, replaces=False)


@routes("GET", _EVALUATION, access="read")
def read_evaluation(management: Management, id: str) -> schemas.EvaluationSet:
    """The labelled set that every switch of this backend is scored on."""
    return _labelled_set(management, id).status()


@routes(
    "PUT",
    _EVALUATION,
    is_transfer=True,
    described={"takes": {"application/jsonl": FILE, "text/csv": FILE}},
    access="admin",
    action="replace_evaluation",
)
def replace_evaluation(management: Management, id: str, query: MetricQuery) -> schemas.EvaluationSet:
    """Upload the labelled set: JSON Lines of `input` and `expected`, or CSV with a column `expected`."""
    present, settings, store = management.labelled_set(id), management.settings, management.evaluations
    name = query.metric or (present.stored.metric if present else sets.DEFAULT_METRIC)
    metric = sets.find_metric(management.catalog, name)
    if flask.request.mimetype == "multipart/form-data":
        raise ModelbayError(
            "invalid_input", "send the set as the body itself, as `curl -T FILE` does, not in a form"
        )
    with store.scratch_file() as upload:
        shutil.copyfileobj(flask.request.stream, upload)
        upload.seek(0)
        rows = read_rows(upload, max_row_bytes=settings.max_body_size, max_depth=settings.max_json_depth)
        stored = sets.store_rows(store, rows, metric, settings.max_bundle_size)
    management.describe_change(
        request={"metric": stored.metric, "rows": stored.rows, "digest": stored.digest}
    )
    try:
        management.change_set(id, stored)
    except Exception:
        store.remove(stored.folder)
        raise
    return sets.LabelledSet(stored, store, management.catalog).status()


@routes("PATCH", _EVALUATION, is_transfer=True, access="admin", action="change_evaluation")
def change_evaluation(management: Management, id: str, query: MetricQuery) -> schemas.EvaluationSet:
    """Score the same set by another metric."""
    present = _labelled_set(management, id)
    metric = sets.find_metric(management.catalog, query.metric or present.stored.metric)
    management.change_set(id, sets.with_metric(present, metric), instead_of=present)
    return _labelled_set(management, id).status()


@routes("DELETE", _EVALUATION, access="admin", action="delete_evaluation")
def delete_evaluation(management: Management, id: str) -> schemas.EvaluationSet:
    """Delete the labelled set, so that switches are no longer scored."""
    present = _labelled_set(management, id)
    management.change_set(id, None)
    return present.status()


def _labelled_set(management: Management, id: str) -> sets.LabelledSet:
    if labelled := management.labelled_set(id):
        return labelled
    raise ModelbayError(
        "not_found", f'"{id}" has no evaluation set; give it one with `modelbay evaluation {id} FILE`'
    )
