"""The Open Inference Protocol's routes that list, load and unload models."""

from typing import Any

from msgspec import Struct
from pydantic import Field

from serving.api.health import Status
from serving.api.routing import Routes
from serving.errors import ModelbayError
from serving.management import Management
from settings.checking import Record
from settings.guards import Guards

routes = Routes()

_MODEL = "/v2/repository/models/<name>"


class Index(Record):
    ready: bool = False
    """List only those that are ready."""


class Load(Record):
    parameters: dict[str, Any] = Field(default_factory=dict)


class Indexed(Struct, omit_defaults=True):
    """`state` is READY, LOADING or UNAVAILABLE."""

    name: str
    version: str
    state: str
    reason: str = ""


@routes("POST", "/v2/repository/index", access="read")
def repository_index(management: Management, body: Index) -> list[Indexed]:
    """Every backend, and every stored model whose name is not a backend's."""
    stored = (version.manifest for version in management.registry.versions())
    index = {
        manifest.name: Indexed(manifest.name, manifest.version, "UNAVAILABLE", "not loaded")
        for manifest in stored
        if management.caller.sees(manifest.name)
    }
    for backend in management.statuses():
        version = backend.model.version if backend.model else ""
        if backend.ready:
            index[backend.id] = Indexed(backend.id, version, "READY")
        elif backend.state == "Error":
            index[backend.id] = Indexed(backend.id, version, "UNAVAILABLE", backend.last_error or "")
        else:
            index[backend.id] = Indexed(backend.id, version, "LOADING")
    return [entry for _, entry in sorted(index.items()) if entry.state == "READY" or not body.ready]


@routes("POST", f"{_MODEL}/load", access="deploy", action="load")
def repository_load(management: Management, name: str, body: Load) -> Status:
    """Start a model's last added version. If a backend has that name, switch it to its model's."""
    if body.parameters:
        raise ModelbayError("invalid_input", "a config or files cannot be given here; use `modelbay import`")
    if backend := management.named(name):
        management.describe_change(backend=backend.id)
        latest = management.registry.resolve(backend.model.name if backend.model else name).manifest
        is_latest = backend.model and backend.model.version == latest.version
        if not (is_latest and backend.ready):
            management.switch(backend.id, latest.ref, None, {}, "overlap", Guards(), wait=True)
    else:
        management.caller.require_backend(name.partition(":")[0])
        management.start(None, name, None, {}, wait=True)
    return Status("ok")


@routes("POST", f"{_MODEL}/unload", access="admin", action="unload")
def repository_unload(management: Management, name: str, body: Load) -> Status:
    """Stop a backend. A stored model that has none is left as it is."""
    if backend := management.named(name):
        management.stop(backend.id)
    elif not (management.registry.versions(name) and management.caller.sees(name)):
        management.stop(name)
    return Status("ok")
