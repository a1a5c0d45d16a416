"""Bring the backends up: those that were stored, and those that the settings or the command line declare.

A declaration is applied only when it has changed since it was last applied. Otherwise the stored state wins,
so a restart never undoes a switch, a rollback or a stop.
"""

import dataclasses
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from backends.triton_folders import layout
from backends.triton_folders.refusals import refuse_unsupported_features
from serving.concurrency import run_blocking
from serving.errors import ModelbayError
from serving.lifecycle.journal import Stored
from serving.revisions import Revision
from serving.schemas import State
from serving.service import Service
from serving.translation import translate
from settings.backend import BackendSettings
from settings.guards import Guards
from settings.server import Declaration
from storage.bundle import StagedBundle
from storage.names import label_from_text

log = logging.getLogger("modelbay")


async def start_up(service: Service, sources: Sequence[str], source_settings: dict[str, Any]) -> None:
    """Returns once every backend has loaded or failed.

    Raises only for a source on the command line, because whoever typed it is there to correct it.
    """
    declared = {declaration.id: declaration for declaration in service.settings.backends}
    ever_declared = await run_blocking(service.database.all, "declarations")
    # Backends that no declaration has ever named need not wait for any download.
    for id in service.backends.keys() - declared.keys() - ever_declared.keys():
        _restore(service, id)

    from_sources = _Sources(service, declared, source_settings)
    for source in sources:
        await from_sources.serve(source, is_only_source=len(sources) == 1)
    for id, declaration in declared.items():
        if id not in from_sources.ids:
            await _declare(service, declaration)
    for id in service.backends:
        _restore(service, id)

    await service.jobs.start()
    for backend in list(service.backends.values()):
        await backend.settled()
    service.mark_started()
    await service.sweep_environments()


class _Sources:
    """Serves the sources on the command line. Lives on the event loop, during start-up."""

    def __init__(self, service: Service, declared: Mapping[str, Declaration], flags: dict[str, Any]) -> None:
        self.ids: list[str] = []
        self._service = service
        self._declared = declared
        self._flags = flags

    async def serve(self, source: str, *, is_only_source: bool) -> None:
        try:
            folder = Path(source).expanduser()
            models = await run_blocking(layout.models_in_repository, folder)
            if len(models) > 1:
                await self._serve_repository(folder, models)
                return
            async with _staged(self._service, str(models[0]) if models else source) as bundle:
                if models:
                    await self._serve_lone_model(folder, models[0], bundle, may_add_alias=is_only_source)
                else:
                    await self._serve(bundle.name, bundle)
        except Exception as error:
            cause = translate(error)
            raise ModelbayError(cause.code, f"cannot serve {source}: {cause}") from None

    async def _serve_repository(self, repository: Path, models: Sequence[Path]) -> None:
        """Serve each model under the name of its folder. One that is refused is in Error."""
        refusals = {}
        for model in models:
            id = _id_of(model)
            try:
                await run_blocking(refuse_unsupported_features, model)
                async with _staged(self._service, str(model)) as bundle:
                    await self._serve_by_name(repository, id, bundle)
            except Exception as error:
                refusals[id or model.name] = translate(error)
        if len(refusals) == len(models):
            raise ModelbayError(
                "invalid_bundle", "; ".join(f"{id}: {error}" for id, error in refusals.items())
            )
        for id, refusal in refusals.items():
            await _give_up(self._service, id, {}, f"it cannot be served: {refusal}")

    async def _serve_lone_model(
        self, repository: Path, model: Path, bundle: StagedBundle, *, may_add_alias: bool
    ) -> None:
        """A folder around one model file is also a plain bundle, whose id programs rely on."""
        name = _id_of(model)
        id = _plain_id(repository, bundle)
        is_plain_bundle = not bundle.preferred_version and bundle.declared.impl != "triton"
        if not is_plain_bundle or not name or name == id or await self._was_served_by_name(name, id):
            await self._serve_by_name(repository, name, bundle)
            return
        owner = self._service.named(name)
        is_free = may_add_alias and name not in self._declared and (not owner or owner.id == id)
        await self._serve(id, dataclasses.replace(bundle, name=id), {"aliases": [name]} if is_free else {})
        log.info("give %s itself as the source, to have %s as the id", model, name, extra={"backend": id})

    async def _was_served_by_name(self, name: str, plain_id: str | None) -> bool:
        """Whether an earlier start gave the model's name as an id, as when the repository held more."""
        backends = self._service.backends
        if name not in backends or plain_id in backends or name in self._declared or name in self.ids:
            return False
        return bool(await run_blocking(self._service.database.get, "declarations", name))

    async def _serve_by_name(self, repository: Path, name: str | None, bundle: StagedBundle) -> None:
        """Serve a repository's model. If it began as a plain bundle, it stays the backend that it was."""
        owner = self._service.named(name) if name else None
        if owner and owner.id != name and owner.id == _plain_id(repository, bundle):
            await self._serve(owner.id, dataclasses.replace(bundle, name=owner.id), {"aliases": [name]})
        else:
            await self._serve(name, bundle)

    async def _serve(self, id: str | None, bundle: StagedBundle, base: dict[str, Any] | None = None) -> None:
        if not id or id in self.ids:
            raise ModelbayError("invalid_bundle", "it needs a name of its own; set `name:` in model.yaml")
        declared = self._declared[id].given() if id in self._declared else {}
        settings = BackendSettings().changed((base or {}) | declared | self._flags).given()
        await _apply(self._service, id, bundle, settings)
        self.ids.append(id)


def _plain_id(repository: Path, bundle: StagedBundle) -> str | None:
    """The id of a repository that is served as one plain bundle."""
    return bundle.name if bundle.declares_name else _id_of(repository)


def _id_of(folder: Path) -> str | None:
    return label_from_text(Path(os.path.abspath(folder)).name)  # noqa: PTH100 (links keep their names)


async def _declare(service: Service, declaration: Declaration) -> None:
    id, settings = declaration.id, declaration.given()
    try:
        if declaration.source:
            async with _staged(service, declaration.source) as bundle:
                await _apply(service, id, bundle, settings)
        else:
            await _apply(service, id, str(declaration.model), settings)
    except Exception as error:
        await _give_up(service, id, settings, f"its declaration cannot be applied: {translate(error)}")


async def _give_up(service: Service, id: str, settings: dict[str, Any], reason: str) -> None:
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
