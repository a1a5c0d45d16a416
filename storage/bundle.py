"""Turn an upload into a checked bundle that is ready to be stored."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from storage import aiserving, archives, metadata, records, torchserve
from storage.distro import edited
from storage.errors import InvalidBundle, InvalidValue
from storage.names import name_from_file
from storage.records import Declared, Defaults, Distro, File
from storage.staging import Readable, Staging

Describe = Callable[[Path, Collection[str], Declared], Declared]
"""Checks the files as their runtime would, and fills in `impl` and `labels`."""

_STANDARD_SUFFIXES = {
    ".onnx": ".onnx",
    ".pt2": ".pt2",
    ".pt": ".pt",
    ".pth": ".pt",
    ".pb": ".pb",
    ".tflite": ".tflite",
    ".rknn": ".rknn",
    ".gguf": ".gguf",
}


@dataclass(frozen=True)
class StagedBundle:
    """A checked bundle whose files are in the folder `tree`, ready to be stored or loaded."""

    tree: Path
    files: tuple[File, ...]
    declared: Declared
    digest: str
    name: str | None
    version: str | None
    distro: Distro | None
    examples_distro: Distro
    sealed: bool = False
    declares_name: bool = False
    """False if `name` was made from that of the upload."""
    preferred_version: str | None = None
    """Without a `version`, it gets this one if that is free."""
    defaults: Defaults = field(default_factory=Defaults)
    metadata: dict[str, Any] = field(default_factory=dict)


def stage(stream: Readable, filename: str, staging: Staging, describe: Describe) -> StagedBundle:
    """Unpack an upload, read its metadata, and check it with `describe`."""
    archives.unpack(stream, filename, staging)
    tree = staging.folder / "tree"
    files, wrapper = staging.lay_out(tree)
    if len(files) == 1:
        files = _under_standard_name(tree, *files.values())
    ours = [name for name in metadata.FILE_NAMES if not torchserve.is_archives_own(tree, files, name)]
    if not ours:  # An export would have no name left for the metadata.
        raise InvalidBundle(
            f"the archive has both {' and '.join(metadata.FILE_NAMES)} of its own; rename one"
        )
    found = [name for name in ours if files.pop(name, None)]
    if len(found) > 1:
        raise InvalidBundle(f"the bundle has both {' and '.join(found)}; keep one")
    read = metadata.read
    if not found and torchserve.MANIFEST not in files and aiserving.is_bundle(tree, files):
        read = aiserving.read
        found = [name for name in aiserving.FILE_NAMES if files.pop(name, None)]
    try:
        meta = read(tree / found[0]) if found else metadata.Metadata()
        for name in found:
            (tree / name).unlink()
        declared = describe(tree, files, meta.declared)
        distro = edited(Distro(), meta.distro, declared.labels) if meta.distro else None
        written_for = meta.distro if meta.examples_distro is None else meta.examples_distro
        examples_distro = edited(Distro(), written_for, declared.labels)
    except InvalidValue as error:
        raise InvalidBundle(f"{found[0] if found else 'model.yaml'}: {error}") from None
    return StagedBundle(
        tree=tree,
        files=tuple(sorted(files.values())),
        declared=declared,
        digest=records.digest(files.values(), declared),
        name=meta.name or name_from_file(filename) or name_from_file(f"{wrapper or ''}/"),
        version=meta.version,
        distro=distro,
        examples_distro=examples_distro,
        declares_name=bool(meta.name),
        metadata=meta.version_metadata,
    )


def _under_standard_name(tree: Path, file: File) -> dict[str, File]:
    """Rename a lone model file to model.SUFFIX, so that its digest does not depend on its name."""
    if suffix := _STANDARD_SUFFIXES.get(PurePosixPath(file.path).suffix.lower()):
        (tree / file.path).rename(tree / f"model{suffix}")
        file = msgspec.structs.replace(file, path=f"model{suffix}")
    return {file.path: file}
