"""The registry: which versions exist, what they are called, and who may remove them."""

import dataclasses
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from storage import age, metadata, records, sealed, snapshot
from storage.archives import Peeked
from storage.blobs import Stamp
from storage.bundle import Describe, StagedBundle, stage
from storage.database import Database
from storage.distro import edited
from storage.errors import Damaged, InUse, InvalidBundle, ModelNotFound, VersionConflict
from storage.folder import StorageFolder
from storage.names import checked_label, nearest
from storage.records import Distro, Manifest, Version
from storage.staging import Limits, Readable, Staging
from storage.vault import Vault
from storage.version_store import VersionStore

UnlistIfUnused = Callable[[Manifest, Callable[[], None]], str | None]
"""Says how a version is in use, if it is. If not, it calls the function, which takes the version off the
list. It must do both as one step, so that nothing can begin to use the version in between."""


class Registry:
    """Any thread may use it. Finding versions never waits; all else does, and writers take turns."""

    def __init__(
        self, folder: StorageFolder, database: Database, limits: Limits, vault: Vault | None = None
    ) -> None:
        self.limits = limits
        self._folder = folder
        self._database = database
        self._vault = vault
        self._store = VersionStore(folder)
        self._writing = threading.RLock()
        # Replaced on every change, never edited, so that readers need no lock. Oldest first.
        self._versions: dict[str, Version] = {}
        distros = database.all("distros")
        for manifest in sorted(self._store.manifests(), key=lambda each: each.sequence):
            distro = msgspec.convert(distros.get(manifest.ref, {}), Distro)
            self._versions[manifest.ref] = _version(manifest, distro)

    def versions(self, model: str | None = None) -> list[Version]:
        """All versions, or those with this name or implhash, or else this legacy implhash, oldest first."""
        every = self._versions.values()
        own = [each for each in every if model in (None, each.manifest.name, each.manifest.implhash)]
        return own or [each for each in every if model == each.manifest.declared.legacy_implhash]

    def get(self, ref: str) -> Version | None:
        return self._versions.get(ref)

    def resolve(self, address: str) -> Version:
        """Find `name:version` or `implhash:version`; without a version, the last one added."""
        model, colon, label = address.partition(":")
        known = self.versions(model)
        if not known:
            names = sorted({each.manifest.name for each in self.versions()})
            way_out = f"import it, or {nearest(model[:200], names)}" if names else "import it first"
            raise ModelNotFound(f"there is no model {model[:200]!r}; {way_out}")
        if wanted := [each for each in known if not colon or each.manifest.version == label]:
            if len(names := sorted({each.manifest.name for each in wanted})) > 1:
                raise ModelNotFound(f"{address} could be {' or '.join(names)}; use the name")
            return wanted[-1]
        labels = ", ".join(each.manifest.version for each in known[-10:])
        raise ModelNotFound(f"{model} has no version {label[:200]!r}; its latest are: {labels}")

    def path(self, manifest: Manifest) -> Path:
        return self._store.path(manifest)

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A temporary folder on the storage's own disk."""
        with tempfile.TemporaryDirectory(dir=self._folder.temporary) as folder:
            yield Path(folder)

    @contextmanager
    def snapshot(self) -> Iterator[Path]:
        """A copy of the storage folder as it is now. Its files are hard links, so deletes can go on."""
        try:
            with self.workspace() as copy:
                # Jobs first: they may be large, and nothing else depends on them.
                snapshot.copy_database(self._folder.jobs, copy)
                with self._writing:
                    versions = {self.path(each.manifest): each.manifest for each in self.versions()}
                    snapshot.copy_versions(self._folder, versions, copy)
                    snapshot.copy_database(self._folder.database, copy)
                yield copy
        finally:
            with self._writing:
                self._store.release_unused()

    @contextmanager
    def staged(self, stream: Readable, filename: str, describe: Describe) -> Iterator[StagedBundle]:
        try:
            with self.workspace() as folder:
                upload, staging = Peeked(stream), Staging(folder, self.limits)
                if self._vault and age.is_encrypted(upload.head):
                    yield sealed.stage_sealed(upload, filename, staging, describe, self._vault)
                else:
                    yield stage(upload, filename, staging, describe)
        except OSError:
            with self._writing:
                self._store.release_unused()
            raise

    def add(
        self, bundle: StagedBundle, name: str | None = None, label: str | None = None, distro: Any = None
    ) -> tuple[Version, bool]:
        """Store a staged bundle. Also says whether the version is new."""
        name, label = name or bundle.name, label or bundle.version
        if not name:
            raise InvalidBundle("the bundle has no name; add ?name=NAME, or `name:` in model.yaml")
        checked_label("name", name)
        checked_label("version", label or "1")
        initial = bundle.distro if distro is None else edited(Distro(), distro, bundle.declared.labels)
        with self._writing:
            stored = [each.manifest for each in self._versions.values()]
            if existing := self._same(bundle, name, label):
                if existing.manifest.sealed != bundle.sealed:  # Neither can mend the other.
                    return existing, False
                good = msgspec.structs.replace(
                    existing.manifest, files=bundle.files, declared=bundle.declared
                )
                self._store.repair(good, bundle.tree, [*stored, good])
                self._store.release(existing.manifest)  # Sealing gives other bytes each time.
                return self._publish(good, existing.distro), False
            manifest = Manifest(
                name=name,
                version=self._claim_label(name, label),
                implhash=records.implhash(name, bundle.declared),
                digest=bundle.digest,
                created=datetime.now(UTC).isoformat(timespec="milliseconds"),
                sequence=stored[-1].sequence + 1 if stored else 1,
                declared=bundle.declared,
                files=bundle.files,
                examples_distro=bundle.examples_distro,
                sealed=bundle.sealed,
            )
            if initial is None:
                siblings = self.versions(manifest.implhash)
                initial = siblings[-1].distro if siblings else Distro()
            self._database.put("distros", manifest.ref, initial)
            self._store.place(manifest, bundle.tree, stored)
            return self._publish(manifest, initial), True

    def edit_distro(self, address: str, changes: Any) -> Version:
        with self._writing:
            version = self.resolve(address)
            distro = edited(version.distro, changes, version.manifest.declared.labels)
            self._database.put("distros", version.manifest.ref, distro)
            return self._publish(version.manifest, distro)

    def problems(self, manifest: Manifest) -> list[str]:
        """Hash a version's files again."""
        return self._store.problems(manifest, {})

    def verify(self, manifest: Manifest, verified: dict[str, Stamp] | None = None) -> None:
        """Raise if a version is damaged. Pass the same `verified` again to skip unchanged files."""
        if problems := self._store.problems(manifest, {} if verified is None else verified):
            raise Damaged(
                f"{manifest.ref} is damaged: {'; '.join(problems[:10])}. Import a good copy to repair it"
            )

    @contextmanager
    def contents(self, manifest: Manifest) -> Iterator[StagedBundle]:
        """What a worker loads. A sealed version's files last only as long as this."""
        folder = self.path(manifest)
        if manifest.sealed:
            assert self._vault
            with sealed.opened(folder, manifest, self.limits, self._vault) as bundle:
                yield dataclasses.replace(bundle, sealed=True)
        else:
            names = (manifest.name, manifest.version)
            yield StagedBundle(
                folder,
                manifest.files,
                manifest.declared,
                manifest.digest,
                *names,
                None,
                manifest.examples_distro,
            )

    def export_sealed(self, manifest: Manifest) -> Path:
        self.verify(manifest)
        return self.path(manifest) / sealed.FILE_NAME

    def export(self, version: Version, *, with_distro: bool) -> dict[str, Path | bytes]:
        """The files of a bundle that imports as this version."""
        self.verify(version.manifest)
        folder = self.path(version.manifest)
        files: dict[str, Path | bytes] = {"model.yaml": metadata.write(version, with_distro=with_distro)}
        return files | {file.path: folder / file.path for file in version.manifest.files}

    def delete(self, address: str, unlist_if_unused: UnlistIfUnused) -> Version:
        with self._writing:
            version = self.resolve(address)
            manifest = version.manifest
            if use := unlist_if_unused(manifest, lambda: self._unlist(manifest)):
                raise InUse(f"{manifest.ref} is {use}; switch or stop that backend first")
            self._store.remove(manifest)
            self._database.delete("distros", manifest.ref)
            return version

    def prune(
        self, model: str, keep: int, unlist_if_unused: UnlistIfUnused
    ) -> tuple[list[Version], list[Version]]:
        """Delete all but the last `keep` versions and those in use. Gives the deleted and the kept."""
        with self._writing:
            self.resolve(model)
            versions, deleted = self.versions(model), []
            for version in versions[: max(0, len(versions) - keep)]:
                try:
                    deleted.append(self.delete(version.manifest.ref, unlist_if_unused))
                except InUse:
                    continue
            return deleted, self.versions(model)

    def _same(self, bundle: StagedBundle, name: str, label: str | None) -> Version | None:
        if label is None:
            twins = (each for each in self.versions(name)[::-1] if each.manifest.digest == bundle.digest)
            return next((each for each in twins if each.manifest.name == name), None)
        existing = self.get(f"{name}:{label}")
        if existing and existing.manifest.digest != bundle.digest:
            raise VersionConflict(
                f"{name}:{label} already exists with other content, and versions never change; "
                "give another version, or none to get the next number"
            )
        return existing

    def _claim_label(self, name: str, label: str | None) -> str:
        """Numbers are counted apart from the versions, so that a deleted one is never given out again."""
        labels = [each.manifest.version for each in self.versions(name)]
        counted = int(self._database.get("counters", name) or 0)
        highest = max([counted, *(int(each) for each in labels if each.isdigit())])
        label = label or checked_label("version", str(highest + 1))
        if label.isdigit() and int(label) > counted:
            self._database.put("counters", name, label)
        return label

    def _unlist(self, manifest: Manifest) -> None:
        self._versions = {ref: each for ref, each in self._versions.items() if ref != manifest.ref}

    def _publish(self, manifest: Manifest, distro: Distro) -> Version:
        version = _version(manifest, distro)
        self._versions = {**self._versions, manifest.ref: version}
        return version


def _version(manifest: Manifest, distro: Distro) -> Version:
    return Version(manifest, distro, records.canonical_hash(distro))
