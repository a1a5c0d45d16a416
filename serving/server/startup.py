"""Bring the backends up: those that were stored, and those that are declared or given as sources."""

from collections.abc import Sequence
from typing import Any

from serving.concurrency import run_blocking
from serving.server.declarations import declare, restore
from serving.server.sources import Sources
from serving.service import Service


async def start_up(service: Service, sources: Sequence[str], source_settings: dict[str, Any]) -> None:
    """Returns once every backend has loaded or failed.

    Raises only for a source on the command line, because whoever typed it is there to correct it.
    """
    declared = {declaration.id: declaration for declaration in service.settings.backends}
    ever_declared = await run_blocking(service.database.all, "declarations")
    # Backends that no declaration has ever named need not wait for any download.
    for id in service.backends.keys() - declared.keys() - ever_declared.keys():
        restore(service, id)

    from_sources = Sources(service, declared, source_settings)
    for source in sources:
        await from_sources.serve(source, is_only_source=len(sources) == 1)
    for id, declaration in declared.items():
        if id not in from_sources.ids:
            await declare(service, declaration)
    for id in service.backends:
        restore(service, id)

    await service.jobs.start()
    for backend in list(service.backends.values()):
        await backend.settled()
    service.mark_started()
    await service.sweep_environments()
