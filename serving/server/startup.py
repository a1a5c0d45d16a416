"""Bring the backends up: those that were stored, and those that the settings or the command line declare.

A declaration is applied only when it has changed since it was last applied. Otherwise the stored state wins,
so a restart never undoes a switch, a rollback or a stop.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from serving.errors import ModelbayError
from serving.lifecycle.journal import Stored
from serving.lifecycle.states import State
from serving.revisions import Revision
from serving.service import Service
from serving.translation import translate
from settings.guards import Guards
from settings.server import Declaration
from storage.bundle import StagedBundle

log = logging.getLogger("modelbay")


def start_up(service: Service, sources: Sequence[str]) -> None:
    """Raises only for a source on the command line: whoever typed it is there to mend it."""
    declared = {each.id: each for each in service.settings.backends}
    # Backends that no declaration has ever named need not wait for any download.
    for id in service.backends.keys() - declared.keys() - service.database.all("declarations").keys():
        _restore(service, id)
    typed: list[str] = []
    for source in sources:
        typed.append(_serve_source(service, source, declared, typed))
    for id, declaration in declared.items():
        if id not in typed:
            _declare(service, declaration)
    for id in service.backends:
        _restore(service, id)
    service.jobs.start()
    for id in service.backends:
        _await(service, id)
    service.started.set()


def _serve_source(service: Service, source: str, declared: dict[str, Declaration], taken: list[str]) -> str:
    try:
        with service.staged(source) as bundle:
            if not bundle.name or bundle.name in taken:
                raise ModelbayError("invalid_bundle", "it needs a name of its own; set `name:` in model.yaml")
            settings = declared[bundle.name].given() if bundle.name in declared else {}
            _apply(service, bundle.name, bundle, settings)
            return bundle.name
    except Exception as error:
        cause = translate(error)
        raise ModelbayError(cause.code, f"cannot serve {source}: {cause}") from None


def _declare(service: Service, declaration: Declaration) -> None:
    id, settings = declaration.id, declaration.given()
    try:
        if declaration.source:
            with service.staged(declaration.source) as bundle:
                _apply(service, id, bundle, settings)
        else:
            _apply(service, id, str(declaration.model), settings)
    except Exception as error:
        reason = f"its declaration cannot be applied: {translate(error)}"
        try:
            service.add_backend(id, Stored((Revision("", "", settings, ran=False),))).machine.fail(reason)
        except ModelbayError:  # It has a stored revision, which is served.
            log.error("%s", reason, extra={"backend": id})


def _apply(service: Service, id: str, model: str | StagedBundle, settings: dict[str, Any]) -> None:
    # A source is known by its own name and content. The number that it was given may since have been pruned.
    content = model if isinstance(model, str) else f"{model.name}:{model.version or ''}@{model.digest}"
    wanted, applied = {"model": content, "settings": settings}, service.database.get("declarations", id)
    # A key that the declaration no longer has goes back to its default.
    changes = dict.fromkeys(applied["settings"] if applied else ()) | settings
    _await(service, id)
    if wanted != applied:
        service.refuse_taken_names(id, settings.get("aliases"))
    backend = service.backends.get(id)
    if wanted == applied and not backend:
        log.warning("not started, because it was stopped; `modelbay start` does", extra={"backend": id})
    elif backend and applied and applied["model"] == content:  # New settings are no reason to undo a switch.
        if isinstance(model, StagedBundle) and model.digest == backend.active.digest:
            service.registry.add(model, *backend.active.model.split(":"))  # A good copy mends any damage.
        if wanted != applied:
            backend.journal.declaration = wanted
            backend.change(changes, None)
        _restore(service, id)
    else:
        address = model if isinstance(model, str) else service.registry.add(model)[0].manifest.ref
        with service.registry.no_deletes:
            manifest = service.registry.resolve(address).manifest
            untried = Stored((Revision(manifest.ref, manifest.digest, settings, ran=False),))
            backend = backend or service.add_backend(id, untried)
            backend.journal.declaration = wanted
            backend.switch(manifest, changes, "overlap", Guards() if backend.active.ran else None)


def _restore(service: Service, id: str) -> None:
    backend = service.backends.get(id)
    with suppress(ModelbayError):  # Something else has begun already.
        if backend and backend.machine.state is State.INITIALIZED:
            backend.restore()


def _await(service: Service, id: str) -> None:
    if (backend := service.backends.get(id)) and (operation := backend.machine.operation):
        operation.done.wait()
