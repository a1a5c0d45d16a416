"""Apply a backend that the settings or the command line declare.

A declaration is applied only when it has changed since it was last applied. Otherwise the stored state wins,
so a restart never undoes a switch, a rollback or a stop.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

from serving.access.audit import Change
from serving.concurrency import run_blocking
from serving.errors import ModelbayError
from serving.lifecycle.journal import Stored
from serving.revisions import Revision, same_settings
from serving.schemas import State
from serving.service import Service
from serving.translation import translate
from settings.guards import Guards
from settings.server import Declaration
from storage.bundle import StagedBundle

_ACTOR = "declaration"

log = logging.getLogger("modelbay")


async def declare(service: Service, declaration: Declaration) -> None:
    id, settings = declaration.id, declaration.given()
    try:
        if declaration.source:
            async with staged(service, declaration.source) as bundle:
                await apply(service, id, bundle, settings)
        else:
            await apply(service, id, str(declaration.model), settings)
    except Exception as error:
        await give_up(service, id, settings, f"its declaration cannot be applied: {translate(error)}")


async def give_up(service: Service, id: str, settings: dict[str, Any], reason: str) -> None:
    _change(service, "switch" if id in service.backends else "start", id, settings).end("failed", reason)
    await service.fail_jobs_unless_starting(id)
    try:
        service.add_backend(id, Stored((Revision("", "", settings, ran=False),))).give_up(reason)
    except ModelbayError:  # It has a stored revision, which is served.
        log.error("%s", reason, extra={"backend": id})


async def apply(service: Service, id: str, model: str | StagedBundle, settings: dict[str, Any]) -> None:
    # A source is known by its own name and content. The number that it was given may since have been pruned.
    content = model if isinstance(model, str) else f"{model.name}:{model.version or ''}@{model.digest}"
    wanted = {"model": content, "settings": settings}
    applied = await run_blocking(service.database.get, "declarations", id)
    has_same_model = bool(applied) and applied["model"] == content
    is_applied = has_same_model and same_settings(applied["settings"], settings)
    # A key that the declaration no longer has goes back to its default.
    changes = dict.fromkeys(applied["settings"] if applied else ()) | settings

    if id in service.backends:
        await service.backends[id].settled()
    if not is_applied:
        service.refuse_taken_names(id, settings.get("aliases"))
    backend = service.backends.get(id)

    if is_applied and not backend:
        log.warning("not started, because it was stopped; `modelbay start` does", extra={"backend": id})
    elif backend and has_same_model:  # New settings are no reason to undo a switch.
        if isinstance(model, StagedBundle) and model.digest == backend.revision.digest:
            # Importing a good copy repairs any damage.
            await run_blocking(service.registry.add, model, *backend.revision.model.split(":"))
        if not is_applied:
            backend.expect_declaration(wanted)
            backend.change(changes, None).report_to(_change(service, "change", id, changes))
        restore(service, id)
    else:
        if isinstance(model, StagedBundle):
            version, is_new = await run_blocking(service.registry.add, model)
            model = version.manifest.ref
            if is_new:
                service.audit.change(_ACTOR, "import", model=model, digest=version.manifest.digest).end()
        await service.fail_jobs_unless_starting(id)
        manifest = service.registry.resolve(model).manifest
        backend = backend or service.add_backend(id, service.untried(manifest, settings))
        backend.expect_declaration(wanted)
        if backend.revision.ran:
            operation = backend.switch(manifest, changes, "overlap", Guards())
        else:
            operation = backend.start(manifest, changes)
        operation.report_to(_change(service, operation.kind, id, changes))


def _change(service: Service, action: str, id: str, settings: dict[str, Any]) -> Change:
    return service.audit.change(_ACTOR, action, backend=id, request=settings)


def restore(service: Service, id: str) -> None:
    backend = service.backends.get(id)
    if backend and backend.state is State.INITIALIZED:
        with suppress(ModelbayError):  # Something else has begun already.
            backend.restore()


@asynccontextmanager
async def staged(service: Service, source: str) -> AsyncIterator[StagedBundle]:
    """`Service.staged`, with the download, the unpacking and the cleaning up in a thread."""
    stack = ExitStack()
    try:
        yield await run_blocking(lambda: stack.enter_context(service.staged(source)))
    finally:
        await run_blocking(stack.close)
