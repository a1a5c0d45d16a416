"""Bring the backends up: those that were stored, and those that the settings or the command line declare.

A declaration is applied only when it has changed since it was last applied. Otherwise the stored state wins,
so a restart never undoes a switch, a rollback or a stop.
"""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

from serving.concurrency import run_blocking
from serving.errors import ModelbayError
from serving.lifecycle.journal import Stored
from serving.revisions import Revision
from serving.schemas import State
from serving.service import Service
from serving.translation import translate
from settings.guards import Guards
from settings.server import Declaration
from storage.bundle import StagedBundle

log = logging.getLogger("modelbay")


async def start_up(service: Service, sources: Sequence[str]) -> None:
    """Returns once every backend has loaded or failed.

    Raises only for a source on the command line, because whoever typed it is there to correct it.
    """
    declared = {declaration.id: declaration for declaration in service.settings.backends}
    ever_declared = await run_blocking(service.database.all, "declarations")
    # Backends that no declaration has ever named need not wait for any download.
    for id in service.backends.keys() - declared.keys() - ever_declared.keys():
        _restore(service, id)

    from_sources: list[str] = []
    for source in sources:
        from_sources.append(await _serve_source(service, source, declared, from_sources))
    for id, declaration in declared.items():
        if id not in from_sources:
            await _declare(service, declaration)
    for id in service.backends:
        _restore(service, id)

    await service.jobs.start()
    for backend in list(service.backends.values()):
        await backend.settled()
    service.mark_started()
    await service.sweep_environments()


async def _serve_source(
    service: Service, source: str, declared: dict[str, Declaration], taken: list[str]
) -> str:
    try:
        async with _staged(service, source) as bundle:
            if not bundle.name or bundle.name in taken:
                raise ModelbayError("invalid_bundle", "it needs a name of its own; set `name:` in model.yaml")
            settings = declared[bundle.name].given() if bundle.name in declared else {}
            await _apply(service, bundle.name, bundle, settings)
            return bundle.name
    except Exception as error:
        cause = translate(error)
        raise ModelbayError(cause.code, f"cannot serve {source}: {cause}") from None


async def _declare(service: Service, declaration: Declaration) -> None:
    id, settings = declaration.id, declaration.given()
    try:
        if declaration.source:
            async with _staged(service, declaration.source) as bundle:
                await _apply(service, id, bundle, settings)
        else:
            await _apply(service, id, str(declaration.model), settings)
    except Exception as error:
        reason = f"its declaration cannot be applied: {translate(error)}"
        await service.fail_jobs_unless_starting(id)
        try:
            service.add_backend(id, Stored((Revision("", "", settings, ran=False),))).give_up(reason)
        except ModelbayError:  # It has a stored revision, which is served.
            log.error("%s", reason, extra={"backend": id})


async def _apply(service: Service, id: str, model: str | StagedBundle, settings: dict[str, Any]) -> None:
    # A source is known by its own name and content. The number that it was given may since have been pruned.
    content = model if isinstance(model, str) else f"{model.name}:{model.version or ''}@{model.digest}"
    wanted = {"model": content, "settings": settings}
    applied = await run_blocking(service.database.get, "declarations", id)
    # A key that the declaration no longer has goes back to its default.
    changes = dict.fromkeys(applied["settings"] if applied else ()) | settings

    if id in service.backends:
        await service.backends[id].settled()
    if wanted != applied:
        service.refuse_taken_names(id, settings.get("aliases"))
    backend = service.backends.get(id)

    if wanted == applied and not backend:
        log.warning("not started, because it was stopped; `modelbay start` does", extra={"backend": id})
    elif backend and applied and applied["model"] == content:  # New settings are no reason to undo a switch.
        if isinstance(model, StagedBundle) and model.digest == backend.revision.digest:
            # Importing a good copy repairs any damage.
            await run_blocking(service.registry.add, model, *backend.revision.model.split(":"))
        if wanted != applied:
            backend.expect_declaration(wanted)
            backend.change(changes, None)
        _restore(service, id)
    else:
        if isinstance(model, StagedBundle):
            version, _ = await run_blocking(service.registry.add, model)
            model = version.manifest.ref
        await service.fail_jobs_unless_starting(id)
        manifest = service.registry.resolve(model).manifest
        backend = backend or service.add_backend(id, service.untried(manifest, settings))
        backend.expect_declaration(wanted)
        if backend.revision.ran:
            backend.switch(manifest, changes, "overlap", Guards())
        else:
            backend.start(manifest, changes)


def _restore(service: Service, id: str) -> None:
    backend = service.backends.get(id)
    if backend and backend.state is State.INITIALIZED:
        with suppress(ModelbayError):  # Something else has begun already.
            backend.restore()


@asynccontextmanager
async def _staged(service: Service, source: str) -> AsyncIterator[StagedBundle]:
    """`Service.staged`, with the download, the unpacking and the cleaning up in a thread."""
    stack = ExitStack()
    try:
        yield await run_blocking(lambda: stack.enter_context(service.staged(source)))
    finally:
        await run_blocking(stack.close)
