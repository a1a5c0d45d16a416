"""Serve the sources on the command line: each a bundle, or a Triton repository of them."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from backends.triton_folders import layout
from backends.triton_folders.refusals import refuse_unsupported_features
from serving.access.callers import SERVER
from serving.client import urls
from serving.concurrency import run_blocking
from serving.errors import ModelbayError
from serving.server.declarations import apply, give_up, staged
from serving.service import Service
from serving.translation import translate
from settings.backend import BackendSettings
from settings.server import Declaration
from storage.bundle import StagedBundle
from storage.names import label_from_text

log = logging.getLogger("modelbay")


class Sources:
    """Gives each its id. Lives on the event loop, during start-up."""

    def __init__(self, service: Service, declared: Mapping[str, Declaration], flags: dict[str, Any]) -> None:
        self.ids: list[str] = []
        self._service = service
        self._declared = declared
        self._flags = flags

    async def serve(self, source: str, *, is_only_source: bool) -> None:
        try:
            folder = Path(source).expanduser()
            models = [] if urls.is_url(source) else await run_blocking(layout.models_in_repository, folder)
            if len(models) > 1:
                await self._serve_repository(folder, models)
                return
            async with staged(self._service, str(models[0]) if models else source) as bundle:
                if models:
                    await self._serve_lone_model(folder, models[0], bundle, may_add_alias=is_only_source)
                else:
                    await self._serve(bundle.name, bundle)
        except Exception as error:
            cause = translate(error)
            raise ModelbayError(cause.code, f"cannot serve {urls.shown(source)}: {cause}") from None

    async def _serve_repository(self, repository: Path, models: Sequence[Path]) -> None:
        """Serve each model under the name of its folder. One that is refused is in Error."""
        refusals = {}
        for model in models:
            id = _id_of(model)
            try:
                await run_blocking(refuse_unsupported_features, model)
                async with staged(self._service, str(model)) as bundle:
                    await self._serve_by_name(repository, id, bundle)
            except Exception as error:
                refusals[id or model.name] = translate(error)
        if len(refusals) == len(models):
            raise ModelbayError(
                "invalid_bundle", "; ".join(f"{id}: {error}" for id, error in refusals.items())
            )
        for id, refusal in refusals.items():
            await give_up(self._service, id, {}, f"it cannot be served: {refusal}")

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
        owner = self._service.named(name, SERVER)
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
        owner = self._service.named(name, SERVER) if name else None
        if owner and owner.id != name and owner.id == _plain_id(repository, bundle):
            await self._serve(owner.id, dataclasses.replace(bundle, name=owner.id), {"aliases": [name]})
        else:
            await self._serve(name, bundle)

    async def _serve(self, id: str | None, bundle: StagedBundle, base: dict[str, Any] | None = None) -> None:
        if not id or id in self.ids:
            raise ModelbayError("invalid_bundle", "it needs a name of its own; set `name:` in model.yaml")
        declared = self._declared[id].given() if id in self._declared else {}
        settings = BackendSettings().changed((base or {}) | declared | self._flags).given()
        await apply(self._service, id, bundle, settings)
        self.ids.append(id)


def _plain_id(repository: Path, bundle: StagedBundle) -> str | None:
    """The id of a repository that is served as one plain bundle."""
    return bundle.name if bundle.declares_name else _id_of(repository)


def _id_of(folder: Path) -> str | None:
    return label_from_text(Path(os.path.abspath(folder)).name)  # noqa: PTH100 (links keep their names)
