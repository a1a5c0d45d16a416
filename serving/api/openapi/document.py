"""The OpenAPI description, generated from the routes' own types."""

import http
import importlib.metadata
import inspect
import re
from collections.abc import Iterable
from typing import Any

from msgspec import UNSET

from serving.api.auditing import Reason
from serving.api.failures import MLFLOW_PATHS, TORCHSERVE_PATHS, failure_for
from serving.api.openapi.components import Components
from serving.api.openapi.examples import EXAMPLES, JSON, PATH_VALUES, Example
from serving.api.openapi.shapes import ANSWERS, EVENTS
from serving.api.routing import Access, Route

_BACKEND = "/api/v1/backends/<id>"
# A path is in the group whose pattern matches it whole. The groups are shown in this order.
_GROUPS = {
    "Predict": f"{_BACKEND}/(predict|batch|inputs)",
    "Jobs": f"{_BACKEND}/jobs|/api/v1/jobs.*",
    "Language models": "/v1/(models.*|embeddings|rerank|.*completions)|/copilot_internal/.*",
    "Speech": "/v1/audio/.*",
    "Decisions": "/v1/(systemone|decision/.*)|/decide.*",
    "Models": "/api/v1/(models|files).*",
    "Backends": f"/api/v1/backends|{_BACKEND}(/(restart|ready|examples|events|logs))?",
    "Switching": f"{_BACKEND}/(switch|cancel|promote|rollback|policy|evaluation)",
    "Keys": "/api/v1/(caller|keys.*)",
    "Audit trail": "/api/v1/audit",
    "Server": "/health.*|/metrics|/api/v1/(plugins|backup)",
    "Open Inference Protocol": "/v2.*",
    "MLflow": MLFLOW_PATHS.pattern,
    "TorchServe": f"{TORCHSERVE_PATHS.pattern}.*",
}
_PATH_PARAMETER = re.compile(r"<(?:path:)?(\w+)>")


def describe(routes: Iterable[Route], path_prefix: str) -> dict[str, Any]:
    components = Components()
    paths: dict[str, Any] = {}
    for route in routes:
        path = _PATH_PARAMETER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "modelbay", "version": importlib.metadata.version("modelbay")},
        "servers": [{"url": path_prefix or "/"}],
        "tags": [{"name": name} for name in _GROUPS],
        "paths": paths,
        "components": {
            "schemas": components.schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, components: Components) -> dict[str, Any]:
    examples = EXAMPLES.get(route.name, [])
    operation: dict[str, Any] = {
        "operationId": route.name,
        "tags": [_group(route.path)],
        "summary": inspect.getdoc(route.view),
        **_access(route.access),
        "parameters": _path_parameters(route, examples) + _query_parameters(route, examples, components),
        "responses": _responses(route, examples, components),
    }
    if body := _request_body(route, components):
        for example in examples:
            if example.body is not UNSET:
                _add_example(body["content"][example.takes], example, example.body)
        operation["requestBody"] = body
    return operation


def _group(path: str) -> str:
    return next((name for name, pattern in _GROUPS.items() if re.fullmatch(pattern, path)), "Server")


def _access(access: Access) -> dict[str, Any]:
    """The role that a route needs, for programs and for readers."""
    if access == "open":
        return {"security": [], "description": "It needs no token."}
    role, more = {
        "metrics": ("read", ", unless the server has `public_metrics`"),
        "server": ("admin", ", with no limit on backends"),
    }.get(access, (access, ""))
    # The empty requirement is for a server without a token.
    return {"security": [{"token": [role]}, {}], "description": f"It needs the role `{role}`{more}."}


def _path_parameters(route: Route, examples: list[Example]) -> list[dict[str, Any]]:
    parameters = []
    for name in _PATH_PARAMETER.findall(route.path):
        parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for example in examples:
            _add_example(parameter, example, example.path.get(name) or PATH_VALUES[name])
        parameters.append(parameter)
    return parameters


def _query_parameters(route: Route, examples: list[Example], components: Components) -> list[dict[str, Any]]:
    queries = [route.query_type] if route.query_type else []
    if route.action:
        queries.append(Reason)
    parameters = {}
    for query in queries:
        whole = components.of_record(query)
        for name, schema in whole["properties"].items():
            required = name in whole.get("required", ())
            parameters[name] = {"name": name, "in": "query", "required": required, "schema": schema}
    for example in examples:
        for name, value in example.query.items():
            _add_example(parameters[name], example, value)
    return [*parameters.values()]


def _request_body(route: Route, components: Components) -> dict[str, Any] | None:
    if route.body_type:
        schema = components.of_record(route.body_type)
        if route.action:
            schema["properties"] |= components.of_record(Reason)["properties"]
        is_required = "required" in schema or route.method == "PUT"
        return {"required": is_required, "content": {JSON: {"schema": schema}}}
    if takes := route.described.get("takes"):
        return {"required": True, "content": _content(takes, components)}
    return None


def _responses(route: Route, examples: list[Example], components: Components) -> dict[str, Any]:
    gives = route.described.get("gives") or {JSON: route.result_type()}
    if route.name in ANSWERS:
        gives = gives | {JSON: ANSWERS[route.name]}
    responses: dict[str, Any] = {}
    for status in route.statuses:
        content = _content(gives, components)
        if route.name in EVENTS:  # OpenAPI 3.1 has no word for what a stream's events hold.
            content["text/event-stream"]["x-events"] = components.of(EVENTS[route.name])
        responses[str(status)] = {"description": http.HTTPStatus(status).phrase, "content": content}
    for example in examples:
        if example.answer is not UNSET:
            _add_example(responses[str(route.statuses[0])]["content"][example.gives], example, example.answer)
    failure = _content({JSON: failure_for(route.path)}, components)
    return responses | {"default": {"description": "An error", "content": failure}}


def _content(by_media_type: dict[str, Any], components: Components) -> dict[str, Any]:
    return {media_type: {"schema": components.of(kind)} for media_type, kind in by_media_type.items()}


def _add_example(place: dict[str, Any], example: Example, value: Any) -> None:
    """An example has one name in all its places: the parameters, the request and the answer."""
    place.setdefault("examples", {})[example.name] = {"value": value}
