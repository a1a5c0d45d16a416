"""Which packages an environment needs beside the bundle's own."""

import importlib.metadata
import re
from collections.abc import Collection, Iterable, Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from backends.plugins.base import Bundle, Runtime

# What a worker imports. The bounds are as loose as its code allows, so that a bundle's own pins seldom clash.
_WORKER = (
    *("msgspec>=0.19", "numpy", "orjson>=3.9", "packaging", "pluggy>=1"),
    *("av>=18.1.1", "pillow>=10.1", "pillow-heif", "soxr"),
)
# Builds of one library under several names, which overwrite each other's files.
_BUILDS = ("", "-cpu", "-gpu", "-rocm", "-migraphx", "-skinny", "-headless")
_BUILD_SUFFIX = re.compile(f"({'|'.join(_BUILDS)})$")


def needs(runtime: Runtime, bundle: Bundle, own: Collection[Requirement]) -> list[str]:
    """The packages of the worker and the runtime, given the bundle's `own`. modelbay itself is left out."""
    chosen = {_library(requirement.name): requirement.name for requirement in own}
    wanted = [*_WORKER, *runtime.requirements(bundle), *_distributions_of(runtime)]
    needed = set()
    for requirement in filter(applies, _expanded([*map(Requirement, wanted), *filter(is_modelbay, own)])):
        build = chosen.get(_library(requirement.name)) or installed_build(requirement.name)
        if build and canonicalize_name(build) != canonicalize_name(requirement.name):
            requirement = Requirement(f"{build}{requirement.specifier}")
        if requirement.name == "onnxruntime-gpu":  # Its CUDA libraries are packages that it does not require.
            requirement.extras |= _installed_extras(requirement.name, ("cuda", "cudnn"))
        needed.add(str(requirement))
    return sorted(needed)


def applies(requirement: Requirement, extra: str = "") -> bool:
    return not requirement.marker or requirement.marker.evaluate({"extra": extra})


def is_modelbay(requirement: Requirement) -> bool:
    return canonicalize_name(requirement.name) == "modelbay"


def _expanded(requirements: Iterable[Requirement]) -> Iterator[Requirement]:
    """Put the packages of modelbay's extras in its place."""
    for requirement in requirements:
        if not is_modelbay(requirement):
            yield requirement
            continue
        for extra in requirement.extras:
            yield from _members("modelbay", extra)


def _members(package: str, extra: str) -> Iterator[Requirement]:
    """What an extra adds to a package of this Python's. Nothing if the package is not installed."""
    for distribution in importlib.metadata.distributions(name=package):
        for member in map(Requirement, distribution.requires or ()):
            if not applies(member) and applies(member, extra):
                member.marker = None
                yield member
        return


def _installed_extras(package: str, extras: Iterable[str]) -> set[str]:
    return {
        extra for extra in extras if any(installed_build(member.name) for member in _members(package, extra))
    }


def _distributions_of(runtime: Runtime) -> list[str]:
    """The installed package that the runtime's plugin comes in. The server and its workers need the same."""
    package = type(runtime).__module__.partition(".")[0]
    plugins = importlib.metadata.entry_points(group="modelbay")
    found = [entry.dist for entry in plugins if entry.dist and entry.module.partition(".")[0] == package]
    return [f"{distribution.name}=={distribution.version}" for distribution in found]


def _library(name: str) -> str:
    return _BUILD_SUFFIX.sub("", canonicalize_name(name))


def installed_build(name: str) -> str | None:
    """The name under which this Python has that library."""
    for candidate in (name, *(_library(name) + suffix for suffix in _BUILDS)):
        if any(importlib.metadata.distributions(name=candidate)):
            return candidate
    return None
