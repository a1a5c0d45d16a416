"""What is stored about a version, and the hashes that identify it.

The records' fields and the hashes are part of the storage format. A field added later needs a default:
defaults are left out of the JSON, which keeps every existing digest as it is.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import msgspec


class File(msgspec.Struct, frozen=True, array_like=True, order=True):
    path: str
    size: int
    sha256: str


class Distro(msgspec.Struct, frozen=True, omit_defaults=True):
    """A deployment's score thresholds and label mapping, one entry per label.

    The threshold is a single number only for a model without labels.
    """

    threshold: tuple[float, ...] | float | None = None
    mapping: tuple[str, ...] | None = None


class Declared(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the metadata says about the content, with `impl` and `labels` resolved."""

    impl: str = ""
    labels: tuple[str, ...] = ()
    task: str | None = None
    head: str | None = None
    bone: str | None = None
    requires: tuple[str, ...] = ()
    options: dict[str, Any] = {}
    examples: tuple[dict[str, Any], ...] = ()
    tolerance: float | None = None
    legacy_implhash: str | None = None
    """Set for a bundle from AI-Serving, which knew it by this hash."""


class Defaults(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a version's own files suggest, such as a Triton config's instances. It is outside the digest."""

    version_alias: str | None = None
    settings: dict[str, Any] = {}


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """Everything recorded about a version at import. It is stored beside the version's files."""

    name: str
    version: str
    implhash: str
    digest: str
    created: str
    sequence: int
    """Orders versions by when they were added, whatever the clock does."""
    declared: Declared
    files: tuple[File, ...]
    examples_distro: Distro = Distro()
    """The distro that the examples' outputs were written for, so that later edits cannot fail a load."""
    sealed: bool = False
    """If true, `files` lists the encrypted file, `declared` is partial, and `digest` is the plaintext's."""
    defaults: Defaults = Defaults()

    @property
    def ref(self) -> str:
        return f"{self.name}:{self.version}"


class Version(msgspec.Struct, frozen=True):
    """A stored version: its manifest, which is fixed, and its distro and metadata, which can be edited."""

    manifest: Manifest
    distro: Distro
    disthash: str
    metadata: dict[str, Any] = {}


def canonical_hash(value: Any) -> str:
    text = json.dumps(msgspec.to_builtins(value), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(text.encode()).hexdigest()


def implhash(name: str, declared: Declared) -> str:
    """Hash what identifies a model across its versions: its name, impl, head, bone and labels."""
    identity = {key: getattr(declared, key) for key in ("impl", "head", "bone", "labels")}
    return canonical_hash({"name": name, **identity})[:32]


def digest(files: Iterable[File], declared: Declared) -> str:
    """Hash a version's content: its files and what is declared about them."""
    return "sha256:" + canonical_hash({"files": sorted(files), "declared": declared})
