"""MLflow's /invocations, for the clients of `mlflow models serve`. The worker reads the body."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from backends.messages import Item
from backends.tables.protocol import CSV_TYPE, INVOCATION, JSON_TYPE
from serving import json_text
from serving.api import bodies, response
from serving.api.file_schemas import FILE
from serving.api.manage.backends import BACKEND
from serving.api.predict import new_request
from serving.api.request import HttpRequest
from serving.api.response import Response
from serving.api.routing import Routes
from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.service import Service

routes = Routes()

_IMPLS = ("sklearn", "xgboost", "lightgbm", "mlflow")


class Invocation(Struct):
    """Give exactly one of the first four."""

    dataframe_split: Annotated[dict[str, Any], Meta(description="`columns` and `data`.")] | UnsetType = UNSET
    dataframe_records: list[Any] | UnsetType = UNSET
    instances: list[Any] | UnsetType = UNSET
    inputs: Annotated[Any, Meta(description="A tensor, rows, or columns by name.")] = UNSET
    params: dict[str, Any] | UnsetType = UNSET


class Invoked(Struct):
    predictions: Any


_DETAILS: dict[str, Any] = {
    "access": "predict",
    "direct": True,
    "described": {"takes": {JSON_TYPE: Invocation, CSV_TYPE: FILE}, "gives": {JSON_TYPE: Invoked}},
}


@routes("POST", f"{BACKEND}/invocations", **_DETAILS)
async def invocations(service: Service, http: HttpRequest, id: str) -> Response:
    """Run a table model or an MLflow model, as MLflow's scoring server does."""
    backend = service.backend(id, http.caller)
    if (impl := _impl_of(service, backend)) not in _IMPLS:
        raise ModelbayError(
            "invalid_input",
            f'"{id}" has the impl {impl}, and this route needs one of {", ".join(_IMPLS)}; use its /predict',
        )
    return await _invoke(http, backend)


@routes("POST", "/invocations", **_DETAILS)
async def invocations_of_only_backend(service: Service, http: HttpRequest) -> Response:
    """The same, for the only backend that has such a model."""
    if not service.started:  # Another may be about to be added.
        raise ModelbayError("not_ready", "the server is starting")
    able = [
        backend for backend in service.visible_backends(http.caller) if _impl_of(service, backend) in _IMPLS
    ]
    if not able:
        raise ModelbayError("backend_not_found", "no backend has a table model or an MLflow model; start one")
    if len(able) > 1:
        ids = ", ".join(sorted(backend.id for backend in able))
        raise ModelbayError(
            "invalid_input", f"several backends could answer ({ids}); use /api/v1/backends/ID/invocations"
        )
    return await _invoke(http, able[0])


def _impl_of(service: Service, backend: Backend) -> str | None:
    version = service.registry.get(backend.revision.model)
    return version.manifest.declared.impl if version else None


async def _invoke(http: HttpRequest, backend: Backend) -> Response:
    media_type = http.media_type
    if media_type not in (JSON_TYPE, CSV_TYPE):
        message = f"the Content-Type must be {JSON_TYPE} or {CSV_TYPE}, not {media_type[:100] or 'empty'}"
        raise ModelbayError("unsupported_media_type", message, status=415)
    content = await bodies.read_body(http, backend.id)
    max_depth = http.settings.max_json_depth
    if media_type == JSON_TYPE and await compute(len(content), json_text.deeper_than, content, max_depth):
        raise ModelbayError("invalid_input", f"the body is nested deeper than max_json_depth ({max_depth})")
    request = new_request(http, backend, [Item(content, False)], {INVOCATION: media_type}, False, "input")
    if (await backend.learn_description()).hooks:
        raise ModelbayError(
            "invalid_input", f'"{backend.id}" has a handler, which this route would bypass; use its /predict'
        )
    [outcome] = (await backend.predict(request)).outcomes
    return Response(200, [response.JSON_TYPE], [outcome.output, b"\n"])
