"""The OpenAPI description, generated from the routes' own types."""

import http
import importlib.metadata
import inspect
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from serving.api.auditing import Reason
from serving.api.failures import MLFLOW_PATHS, TORCHSERVE_PATHS, failure_for
from serving.api.routing import Route

_REFERENCE = "#/components/schemas/{name}"
_TAGS = {
    "MLflow": MLFLOW_PATHS.pattern,
    "Models": "/api/v1/models",
    "Predict": "/api/v1/(jobs|.*/(jobs|predict|batch|inputs))",
    "Backends": "/api/v1/backends",
    "Language models": "/(v1|copilot_internal)/",
    "Open Inference Protocol": "/v2",
    "TorchServe": TORCHSERVE_PATHS.pattern,
}
_PATH_PARAMETER = re.compile(r"<(?:path:)?(\w+)>")


def describe(routes: Iterable[Route], path_prefix: str) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    paths: dict[str, Any] = {}
    for route in routes:
        path = _PATH_PARAMETER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "modelbay", "version": importlib.metadata.version("modelbay")},
        "servers": [{"url": path_prefix or "/"}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    gives = _content(route.described.get("gives") or {"application/json": route.result_type()}, schemas)
    responses = {
        str(code): {"description": http.HTTPStatus(code).phrase, "content": gives} for code in route.statuses
    }
    failure = {
        "description": "An error",
        "content": _content({"application/json": failure_for(route.path)}, schemas),
    }
    operation: dict[str, Any] = {
        "operationId": route.name,
        "tags": [_tag(route.path)],
        "summary": inspect.getdoc(route.view),
        "parameters": _parameters(route),
        "responses": responses | {"default": failure},
        "security": [] if route.access == "open" else [{"token": []}, {}],
    }
    if body := route.body_type:
        schema = body.model_json_schema(ref_template=_REFERENCE.replace("name", "model"))
        schemas |= schema.pop("$defs", {})
        if route.action:
            schema["properties"] |= Reason.model_json_schema()["properties"]
        content = {"application/json": {"schema": schema}}
        operation["requestBody"] = {
            "required": "required" in schema or route.method == "PUT",
            "content": content,
        }
    elif takes := route.described.get("takes"):
        operation["requestBody"] = {"required": True, "content": _content(takes, schemas)}
    return operation


def _tag(path: str) -> str:
    return next((tag for tag, pattern in _TAGS.items() if re.match(pattern, path)), "Server")


def _parameters(route: Route) -> list[dict[str, Any]]:
    names = _PATH_PARAMETER.findall(route.path)
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
    ]
    queries = [route.query_type] if route.query_type else []
    if route.action:
        queries.append(Reason)
    for query in queries:
        whole = query.model_json_schema()
        for name, schema in whole["properties"].items():
            required = name in whole.get("required", ())
            parameters.append({"name": name, "in": "query", "required": required, "schema": schema})
    return parameters


def _content(by_media_type: dict[str, Any], schemas: dict[str, Any]) -> dict[str, Any]:
    content = {}
    for media_type, kind in by_media_type.items():
        if inspect.isroutine(kind):  # It makes a schema that would slow the server's start.
            kind = kind()
        if not isinstance(kind, dict):
            (kind,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
            if any(schemas.setdefault(name, schema) != schema for name, schema in components.items()):
                raise TypeError(f"two of the API's structs have one name, among {[*components]}")
        content[media_type] = {"schema": kind}
    return content
