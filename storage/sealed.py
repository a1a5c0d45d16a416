"""Sealed (encrypted) bundles. Each is stored as uploaded, as one age file, with only a partial manifest."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from storage.bundle import Describe, StagedBundle, stage
from storage.errors import Damaged
from storage.names import name_from_file
from storage.records import Declared, Distro, File, Manifest
from storage.staging import Limits, Readable, Staging
from storage.vault import Vault

FILE_NAME = "sealed.age"


def stage_sealed(
    stream: Readable, filename: str, staging: Staging, describe: Describe, vault: Vault
) -> StagedBundle:
    """Check a sealed upload by decrypting it in memory, and stage the encrypted file.

    The result declares only what a listing shows, so that the rest stays secret.
    """
    content = staging.write(stream)
    tree = staging.folder / "tree"
    with _unpacked(content.location, staging.limits, describe, vault) as inner:
        whole = inner.declared
    tree.mkdir()
    content.location.rename(tree / FILE_NAME)
    shown = Declared(
        whole.impl, whole.labels, head=whole.head, bone=whole.bone, legacy_implhash=whole.legacy_implhash
    )
    name = inner.name or name_from_file(filename.removesuffix(".age"))
    files = (File(FILE_NAME, content.size, content.sha256),)
    return dataclasses.replace(
        inner, name=name, tree=tree, files=files, declared=shown, examples_distro=Distro(), sealed=True
    )


@contextmanager
def opened(folder: Path, manifest: Manifest, limits: Limits, vault: Vault) -> Iterator[StagedBundle]:
    """Decrypt a stored version in memory, check its digest, and yield its files."""

    def as_at_import(_: Path, __: object, declared: Declared) -> Declared:
        return msgspec.structs.replace(declared, impl=manifest.declared.impl, labels=manifest.declared.labels)

    with _unpacked(folder / FILE_NAME, limits, as_at_import, vault) as bundle:
        if bundle.digest != manifest.digest:
            raise Damaged(f"{manifest.ref} does not match its digest. Import a good copy to repair it")
        yield bundle


@contextmanager
def _unpacked(sealed: Path, limits: Limits, describe: Describe, vault: Vault) -> Iterator[StagedBundle]:
    with vault.opened(sealed) as plain:
        with plain.open("rb") as stream:
            bundle = stage(stream, "", Staging(plain.parent, limits), describe)
        plain.unlink()
        yield bundle
