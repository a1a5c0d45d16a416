"""Find the version that a declaration means on one server. These are plain functions of values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from serving.cli.output import ref
from serving.client import urls
from settings.apply_file import WantedBackend

Json = dict[str, Any]


@dataclass(frozen=True)
class Source:
    """What an import of a declaration's `source` would store."""

    location: str
    digest: str
    name: str | None = None
    """None if the source was not opened, because its digest is pinned."""
    version: str | None = None
    """If the bundle gives itself one."""
    distro: Json = field(default_factory=dict, compare=False)
    """Its threshold and mapping, which are outside the digest."""

    @property
    def shown(self) -> str:
        """The location, without the secrets that a URL may have."""
        return urls.shown(self.location)


@dataclass(frozen=True)
class Target:
    """A version that the server has, as `ref`, or else a `source` that it has to import."""

    digest: str
    ref: str | None = None
    source: Source | None = None

    @property
    def short_digest(self) -> str:
        return self.digest[:19]


class Unresolved(Exception):
    """The server has no version that the declaration could mean."""


def find_target(
    backend: WantedBackend, sources: Mapping[str, Source], versions: Sequence[Json], active: Json | None
) -> Target:
    """`sources` are by backend, and `versions` oldest first. Of equal versions, `active` is chosen."""
    if backend.id in sources:
        return _of_source(sources[backend.id], versions, active)
    name, colon, label = str(backend.model).partition(":")
    for source in reversed(dict.fromkeys(sources.values())):  # Another declaration may be about to import it.
        if (
            source.name == name
            and (not colon or source.version == label)
            and backend.digest in (None, source.digest)
        ):
            target = _of_source(source, versions, active)
            if not target.ref:
                return target

    named = [version for version in versions if name in (version["name"], version["implhash"])]
    named = named or [version for version in versions if name == version["legacy_implhash"]]
    found = [version for version in named if not colon or version["version"] == label]
    if not found:
        latest = ", ".join(map(ref, named[-5:]))
        way_out = f"its latest are {latest}" if named else "import or copy it first, or give a `source`"
        raise Unresolved(f"the server has no model {backend.model}; {way_out}")
    if not backend.digest:
        return Target(found[-1]["digest"], ref(found[-1]))
    if pinned := _with_digest(backend.digest, found, active):
        return pinned
    raise Unresolved(f"{ref(found[-1])} has the digest {found[-1]['digest']}, not {backend.digest}")


def _of_source(source: Source, versions: Sequence[Json], active: Json | None) -> Target:
    named = [
        version
        for version in versions
        if source.name in (None, version["name"]) and source.version in (None, version["version"])
    ]
    if stored := _with_digest(source.digest, named, active):
        return stored
    if named and source.version:
        raise Unresolved(
            f"the server has {ref(named[0])} with other content than {source.shown}, and versions never "
            "change; give the source another version"
        )
    return Target(source.digest, source=source)


def _with_digest(digest: str, versions: Sequence[Json], active: Json | None) -> Target | None:
    refs = [ref(version) for version in versions if version["digest"] == digest]
    if not refs:
        return None
    return Target(digest, ref(active) if ref(active) in refs else refs[-1])
