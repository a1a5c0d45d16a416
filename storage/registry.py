"""The registry: which versions exist, what they are called, and who may remove them."""

import dataclasses
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from storage import age, metadata, records, sealed, snapshot, version_metadata
from storage.archives import PeekableStream
from storage.blobs import Stamp
from storage.bundle import Describe, StagedBundle, stage
from storage.database import Database
from storage.distro import edited
from storage.errors import Damaged, InUse, InvalidBundle, ModelNotFound, VersionConflict
from storage.folder import StorageFolder
from storage.incremental import IncrementalStaging
from storage.known_files import KnownFiles
from storage.names import checked_label, nearest
from storage.records import Distro, Manifest, Version
from storage.staging import Limits, Readable, Staging
from storage.vault import Vault
from storage.version_store import VersionStore

UnlistIfUnused = Callable[[Manifest, Callable[[], None]], str | None]
"""Returns how a version is in use, if it is. If not, it calls the function, which takes the version off the
list. It must do both as one step, so that nothing can begin to use the version in between."""


class Registry:
    """The stored versions, with their distros and metadata. One per server; any thread may use it.

    Looking up versions never blocks. Other methods block on the disk, and writers take turns under a lock.
    """

    def __init__(
        self, folder: StorageFolder, database: Database, limits: Limits, vault: Vault | None = None
    ) -> None:
        self.limits = limits
        self._folder = folder
        self._database = database
        self._vault = vault
        self.known_files = KnownFiles(folder, limits)
        self._store = VersionStore(folder)
        self._write_lock = threading.RLock()
        # Replaced on every change, never edited, so that readers need no lock. Oldest first.
        self._versions: dict[str, Version] = {}
        distros = database.all("distros")
        metadata_by_ref = database.all("metadata")
        for manifest in sorted(self._store.manifests(), key=lambda manifest: manifest.sequence):
            distro = msgspec.convert(distros.get(manifest.ref, {}), Distro)
            self._versions[manifest.ref] = _version(manifest, distro, metadata_by_ref.get(manifest.ref, {}))

    def versions(self, model: str | None = None) -> list[Version]:
        """Return the versions whose name or implhash is `model`, or all of them, oldest first.

        If none match, `model` is tried as a legacy implhash.
        """
        all_versions = self._versions.values()
        own = [
            version
            for version in all_versions
            if model in (None, version.manifest.name, version.manifest.implhash)
        ]
        return own or [
            version for version in all_versions if model == version.manifest.declared.legacy_implhash
        ]

    def get(self, ref: str) -> Version | None:
        return self._versions.get(ref)

    def resolve(self, address: str) -> Version:
        """Find `name:version` or `implhash:version`; without a version, the last one added."""
        model, colon, label = address.partition(":")
        known = self.versions(model)
        if not known:
            names = sorted({version.manifest.name for version in self.versions()})
            way_out = f"import it, or {nearest(model[:200], names)}" if names else "import it first"
            raise ModelNotFound(f"there is no model {model[:200]!r}; {way_out}")
        if wanted := [version for version in known if not colon or version.manifest.version == label]:
            if len(names := sorted({version.manifest.name for version in wanted})) > 1:
                raise ModelNotFound(f"{address} could be {' or '.join(names)}; use the name")
            return wanted[-1]
        labels = ", ".join(version.manifest.version for version in known[-10:])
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
        """Yield a point-in-time copy of the storage folder, made of hard links so that deletes can go on."""
        try:
            with self.workspace() as copy:
                # Jobs first: they may be large, and nothing else depends on them.
                snapshot.copy_database(self._folder.jobs, copy)
                with self._write_lock:
                    versions = {self.path(version.manifest): version.manifest for version in self.versions()}
                    snapshot.copy_versions(self._folder, versions, copy)
                    snapshot.copy_database(self._folder.database, copy)
                yield copy
        finally:
            with self._write_lock:
                self._store.release_unused()

    @contextmanager
    def staged(
        self, stream: Readable, filename: str, describe: Describe, *, incremental: bool = False
    ) -> Iterator[StagedBundle]:
        """Unpack and check an upload in a temporary folder, which lasts until the context exits."""
        try:
            with self._staging(incremental) as staging:
                upload = PeekableStream(stream)
                if self._vault and age.is_encrypted(upload.head):
                    yield sealed.stage_sealed(upload, filename, staging, describe, self._vault)
                else:
                    yield stage(upload, filename, staging, describe)
        except OSError:
            with self._write_lock:
                self._store.release_unused()
            raise

    @contextmanager
    def _staging(self, incremental: bool) -> Iterator[Staging]:
        try:
            with self.workspace() as folder:
                if incremental:
                    staging = IncrementalStaging(folder, self.limits, self.known_files)
                    with staging.keeping_if_interrupted():
                        yield staging
                else:
                    yield Staging(folder, self.limits)
        finally:
            if incremental:  # Its links have kept the blobs of any version that was deleted meanwhile.
                with self._write_lock:
                    self._store.release_unused()

    def add(
        self,
        bundle: StagedBundle,
        name: str | None = None,
        label: str | None = None,
        distro: Any = None,
        metadata_changes: Mapping[str, Any] | None = None,
    ) -> tuple[Version, bool]:
        """Store a staged bundle, and return the version and whether it is new.

        Importing content that is already stored repairs that version's files. Its distro stays, and its
        metadata gains only those of the bundle's keys that it lacks. `metadata_changes` always apply.
        """
        name = name or bundle.name
        label = label or bundle.version
        if not name:
            raise InvalidBundle("the bundle has no name; add ?name=NAME, or `name:` in model.yaml")
        checked_label("name", name)
        checked_label("version", label or "1")
        initial = bundle.distro if distro is None else edited(Distro(), distro, bundle.declared.labels)
        with self._write_lock:
            stored = [version.manifest for version in self._versions.values()]
            existing = self._find_duplicate(bundle, name, label)
            earlier = bundle.metadata | (existing.metadata if existing else {})
            new_metadata = version_metadata.merged(earlier, metadata_changes or {})
            if existing:
                good = self._repair(existing.manifest, bundle, stored)
                if metadata_changes or new_metadata != existing.metadata:
                    self._database.put("metadata", good.ref, new_metadata)
                return self._publish(good, existing.distro, new_metadata), False
            manifest = Manifest(
                name=name,
                version=self._claim_label(name, label, bundle.preferred_version),
                implhash=records.implhash(name, bundle.declared),
                digest=bundle.digest,
                created=datetime.now(UTC).isoformat(timespec="milliseconds"),
                sequence=stored[-1].sequence + 1 if stored else 1,
                declared=bundle.declared,
                files=bundle.files,
                examples_distro=bundle.examples_distro,
                sealed=bundle.sealed,
                defaults=bundle.defaults,
            )
            if initial is None:
                siblings = self.versions(manifest.implhash)
                initial = siblings[-1].distro if siblings else Distro()
            self._database.put("distros", manifest.ref, initial)
            if new_metadata:
                self._database.put("metadata", manifest.ref, new_metadata)
            else:  # A crash may have left that of a deleted version.
                self._database.delete("metadata", manifest.ref)
            self._store.place(manifest, bundle.tree, stored)
            return self._publish(manifest, initial, new_metadata), True

    def edit(
        self, address: str, distro_changes: Any, metadata_changes: Any, if_disthash: str | None = None
    ) -> Version:
        """Change the distro and the metadata, or neither if one is wrong. None clears the metadata."""
        with self._write_lock:
            version = self.resolve(address)
            manifest = version.manifest
            if if_disthash not in (None, version.disthash):
                raise VersionConflict(
                    f"the distro of {manifest.ref} has been changed since it was read; read it again"
                )
            distro = edited(version.distro, distro_changes, manifest.declared.labels)
            new_metadata = {}
            if metadata_changes is not None:
                new_metadata = version_metadata.merged(version.metadata, metadata_changes)
            if distro_changes:
                self._database.put("distros", manifest.ref, distro)
            if metadata_changes != {}:
                self._database.put("metadata", manifest.ref, new_metadata)
            return self._publish(manifest, distro, new_metadata)

    def problems(self, manifest: Manifest) -> list[str]:
        """Hash all of a version's files, and describe each fault found."""
        return self._store.problems(manifest, {})

    def verify(self, manifest: Manifest, verified: dict[str, Stamp] | None = None) -> None:
        """Raise if a version is damaged. Pass the same `verified` again to skip unchanged files."""
        if problems := self._store.problems(manifest, {} if verified is None else verified):
            if not self.get(manifest.ref):
                raise ModelNotFound(f"{manifest.ref} has just been deleted; import it again if it is needed")
            raise Damaged(
                f"{manifest.ref} is damaged: {'; '.join(problems[:10])}. Import a good copy to repair it"
            )

    @contextmanager
    def contents(self, manifest: Manifest) -> Iterator[StagedBundle]:
        """Yield the files that a worker loads. A sealed version is decrypted until the context exits."""
        folder = self.path(manifest)
        if manifest.sealed:
            assert self._vault
            with sealed.opened(folder, manifest, self.limits, self._vault) as bundle:
                yield dataclasses.replace(bundle, sealed=True)
        else:
            yield StagedBundle(
                tree=folder,
                files=manifest.files,
                declared=manifest.declared,
                digest=manifest.digest,
                name=manifest.name,
                version=manifest.version,
                distro=None,
                examples_distro=manifest.examples_distro,
            )

    def export_sealed(self, manifest: Manifest) -> Path:
        self.verify(manifest)
        return self.path(manifest) / sealed.FILE_NAME

    def export(self, version: Version, *, with_distro: bool) -> dict[str, Path | bytes]:
        """The files of a bundle that imports as this version."""
        self.verify(version.manifest)
        folder = self.path(version.manifest)
        files: dict[str, Path | bytes] = {file.path: folder / file.path for file in version.manifest.files}
        # A TorchServe archive may have a model.yaml of its own.
        free_name = next(name for name in metadata.FILE_NAMES if name not in files)
        return {free_name: metadata.write(version, with_distro=with_distro), **files}

    def delete(self, address: str, unlist_if_unused: UnlistIfUnused) -> Version:
        with self._write_lock:
            version = self.resolve(address)
            manifest = version.manifest
            if use := unlist_if_unused(manifest, lambda: self._unlist(manifest)):
                raise InUse(f"{manifest.ref} is {use}; switch or stop that backend first")
            self._store.remove(manifest)
            self._database.delete("distros", manifest.ref)
            self._database.delete("metadata", manifest.ref)
            return version

    def prune(
        self, model: str, keep: int, unlist_if_unused: UnlistIfUnused
    ) -> tuple[list[Version], list[Version]]:
        """Delete all but the last `keep` versions and those in use. Return (deleted, kept)."""
        with self._write_lock:
            self.resolve(model)
            versions = self.versions(model)
            deleted = []
            for version in versions[: max(0, len(versions) - keep)]:
                try:
                    deleted.append(self.delete(version.manifest.ref, unlist_if_unused))
                except InUse:
                    continue
            return deleted, self.versions(model)

    def _repair(self, manifest: Manifest, bundle: StagedBundle, stored: list[Manifest]) -> Manifest:
        """Repair a version from a bundle of the same content, and return its manifest as it is now."""
        if manifest.sealed != bundle.sealed:  # Neither can repair the other.
            return manifest
        good = msgspec.structs.replace(manifest, files=bundle.files, declared=bundle.declared)
        self._store.repair(good, bundle.tree, [*stored, good])
        self._store.release(manifest)  # Sealing gives other bytes each time.
        return good

    def _find_duplicate(self, bundle: StagedBundle, name: str, label: str | None) -> Version | None:
        """Return the version that already has this content. Raise if `label` is taken by other content."""
        if label is None:
            same_content = (
                version for version in self.versions(name)[::-1] if version.manifest.digest == bundle.digest
            )
            return next((version for version in same_content if version.manifest.name == name), None)
        existing = self.get(f"{name}:{label}")
        if existing and existing.manifest.digest != bundle.digest:
            raise VersionConflict(
                f"{name}:{label} already exists with other content, and versions never change; "
                "give another version, or none to get the next number"
            )
        return existing

    def _claim_label(self, name: str, label: str | None, preferred: str | None) -> str:
        """Return `label`, or else `preferred` if it is free, or else the next version number.

        The counter is stored apart from the versions, so that a deleted version's number is never reused.
        """
        labels = [version.manifest.version for version in self.versions(name)]
        counted = int(self._database.get("counters", name) or 0)
        highest = max([counted, *(int(taken) for taken in labels if taken.isdigit())])
        if preferred and not label:
            is_free = int(preferred) > highest if preferred.isdigit() else preferred not in labels
            label = preferred if is_free else None
        label = label or checked_label("version", str(highest + 1))
        if label.isdigit() and int(label) > counted:
            self._database.put("counters", name, label)
        return label

    def _unlist(self, manifest: Manifest) -> None:
        self._versions = {ref: version for ref, version in self._versions.items() if ref != manifest.ref}

    def _publish(self, manifest: Manifest, distro: Distro, own_metadata: dict[str, Any]) -> Version:
        version = _version(manifest, distro, own_metadata)
        self._versions = {**self._versions, manifest.ref: version}
        return version


def _version(manifest: Manifest, distro: Distro, own_metadata: dict[str, Any]) -> Version:
    return Version(manifest, distro, records.canonical_hash(distro), own_metadata)
