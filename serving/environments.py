"""The server's part in `environment: bundle`: what each version was run with, and what may be removed."""

import logging
from collections.abc import Collection
from typing import Any

import msgspec

from backends.environments.store import Store
from backends.messages import BundleEnvironment, Lock
from serving.errors import ModelbayError
from settings.backend import BackendSettings
from settings.server import ServerSettings
from storage.database import Database
from storage.folder import StorageFolder
from storage.records import Manifest
from storage.registry import Registry

log = logging.getLogger("modelbay")


class Environments:
    """Keeps each version's `Lock`, by digest. One per server. Its methods block; any thread may call them."""

    def __init__(
        self, settings: ServerSettings, folder: StorageFolder, database: Database, registry: Registry
    ) -> None:
        self._settings = settings
        self._store = Store(folder.environments)
        self._database = database
        self._registry = registry

    def check(self, settings: BackendSettings, manifest: Manifest) -> None:
        """Raise if the settings ask for a build that this server or this version does not allow."""
        if not settings.builds_environment(self._settings.environments):
            return
        if not self._settings.build_environments:
            obstacle = "this server has `build_environments: false`"
        elif manifest.sealed:
            obstacle = "a sealed bundle's requirements must not reach the disk"
        else:
            return
        message = f"no environment is built, as {obstacle}; use one of the server's `environments`"
        raise ModelbayError("invalid_input", message, "environment")

    def usable_defaults(self, manifest: Manifest) -> dict[str, Any]:
        """A version's default settings, without an environment that could not be built. It never blocks."""
        defaults = dict(manifest.defaults.settings)
        if manifest.sealed or not self._settings.build_environments:
            defaults.pop("environment", None)
        return defaults

    def wanted_by(self, settings: BackendSettings, digest: str) -> BundleEnvironment | None:
        """What to tell a new worker, if it is to run in its bundle's environment."""
        if not settings.builds_environment(self._settings.environments):
            return None
        folder = None if self._settings.cluster else str(self._store.root)
        return BundleEnvironment(folder, msgspec.convert(self._database.get("locks", digest), Lock | None))

    def record(self, digest: str, lock: Lock) -> None:
        if self._database.get("locks", digest) != msgspec.json.decode(msgspec.json.encode(lock)):
            self._database.put("locks", digest, lock)

    def sweep(self, in_use: Collection[str]) -> None:
        """Forget deleted versions' locks, and remove unused environments. `in_use` holds digests."""
        try:
            locks = msgspec.convert(self._database.all("locks"), dict[str, Lock])
            for digest in locks.keys() - {version.manifest.digest for version in self._registry.versions()}:
                self._database.delete("locks", digest)
                del locks[digest]
            keep = {lock.environment for digest, lock in locks.items() if digest in in_use}
            for id in self._store.sweep(keep, known={lock.environment for lock in locks.values()}):
                log.info("removed the unused environment %s", id)
        except OSError as error:  # The next sweep tries again.
            log.warning("unused environments were not removed: %s", error)
