"""Bring the backends up: those that were stored, and those that the settings or the command line declare.

A declaration is applied only when it has changed since it was last applied. Otherwise the stored state wins,
so a restart never undoes a switch, a rollback or a stop.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from serving.errors import ModelbayError
from serving.faults import translate
from serving.machine import Operation
from serving.revisions import Revision
from serving.service import Service
from settings.server import Declaration
from storage.records import Manifest

log = logging.getLogger("modelbay")


def start_up(service: Service, sources: Sequence[str]) -> None:
    """Raises only for a source on the command line: whoever typed it is there to mend it."""
    typed = _import_all(service, sources)
    declarations = {each.id: each for each in service.settings.backends}
    for id, manifest in typed.items():
        settings = declarations[id].given() if id in declarations else {}
        declarations[id] = Declaration.parse({"id": id, "model": manifest.ref, **settings})
    operations = [_restore(service, id) for id in service.backends.keys() - declarations.keys()]
    operations += [_apply(service, each, typed.get(id)) for id, each in declarations.items()]
    for operation in filter(None, operations):
        operation.done.wait()
    service.started.set()


def _import_all(service: Service, sources: Sequence[str]) -> dict[str, Manifest]:
    manifests: dict[str, Manifest] = {}
    for source in sources:
        try:
            manifest = service.import_source(source).manifest
        except Exception as error:
            cause = translate(error)
            raise ModelbayError(cause.code, f"cannot import {source}: {cause}") from None
        if manifests.setdefault(manifest.name, manifest) != manifest:
            message = f'two sources are both called "{manifest.name}"; give one a `name:` in its model.yaml'
            raise ModelbayError("backend_exists", message)
    return manifests


def _restore(service: Service, id: str) -> Operation | None:
    backend = service.backends.get(id)
    with suppress(ModelbayError):  # A client was quicker, and has begun something else.
        if backend and not backend.machine.pool.serving:
            return backend.restore()
    return None


def _apply(service: Service, declaration: Declaration, manifest: Manifest | None) -> Operation | None:
    id = declaration.id
    try:
        if declaration.source:
            manifest = service.import_source(declaration.source).manifest
        content = f"{manifest.ref}@{manifest.digest}" if manifest else declaration.model
        wanted = {"model": content, "settings": declaration.given()}
        applied = service.database.get("declarations", id)
        if wanted == applied:
            if id not in service.backends:
                log.warning(
                    "not started, because it was stopped; `modelbay start` does", extra={"backend": id}
                )
            return _restore(service, id)
        with service.registry.no_deletes:
            manifest = manifest or service.registry.resolve(str(declaration.model)).manifest
            return _switch(service, id, manifest, wanted, applied)
    except Exception as error:
        reason = f"its declaration cannot be applied: {translate(error)}"
    if id in service.backends:
        log.error("%s", reason, extra={"backend": id})
        return _restore(service, id)
    with suppress(ModelbayError):
        service.add_backend(id, (Revision("", "", declaration.given(), ran=False),)).machine.fail(reason)
    return None


def _switch(service: Service, id: str, manifest: Manifest, wanted: dict[str, Any], applied: Any) -> Operation:
    untried = (Revision(manifest.ref, manifest.digest, wanted["settings"], ran=False),)
    backend = service.backends.get(id) or service.add_backend(id, untried)
    backend.journal.declaration = wanted
    # A key that the declaration no longer has goes back to its default.
    changes = dict.fromkeys(applied["settings"] if applied else ()) | wanted["settings"]
    if not backend.active.ran:
        return backend.switch(manifest, changes, "overlap", "start")
    if applied and applied["model"] == wanted["model"]:  # New settings are no reason to undo a switch.
        return backend.change(changes, None)
    return backend.switch(manifest, changes, "overlap")
