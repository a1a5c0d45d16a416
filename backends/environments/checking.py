"""Compare what a bundle asks for with the packages of the Python that is about to load it."""

import importlib.metadata
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from backends.environments import needs, requirements
from backends.errors import OWN_ENVIRONMENT, BundleError
from backends.plugins.base import Bundle, Runtime

_SHOWN = 5


def check_requires(requires: Iterable[str]) -> None:
    """Refuse to load if model.yaml's `requires` are not met."""
    for requirement in map(Requirement, requires):
        if found := _shortfall(requirement, requirement.name):
            raise BundleError(
                f"the bundle requires {requirement}, but {found}: pip install '{requirement}', "
                f"or use {OWN_ENVIRONMENT}"
            )


def mismatch(path: Path, files: Sequence[str], runtime: Runtime | None = None) -> str | None:
    """How the installed packages differ from the requirements file, if they do. The model may still work."""
    bundle = Bundle(path=path, files=files, options={})
    file = requirements.file_for(runtime, bundle)
    differences = []
    for requirement, _ in requirements.read(bundle, file=file).named:
        build = needs.installed_build(requirement.name) or requirement.name
        if not needs.is_modelbay(requirement) and (found := _shortfall(requirement, build)):
            differences.append(f"{requirement.name}{requirement.specifier}, but {found}")
    if not differences:
        return None
    shown = "; ".join(differences[:_SHOWN])
    if len(differences) > _SHOWN:
        shown += f"; and {len(differences) - _SHOWN} more differ"
    return f"{file} names {shown}; to install those, use {OWN_ENVIRONMENT}"


def _shortfall(requirement: Requirement, name: str) -> str | None:
    """What is installed under that name, if it does not meet the requirement."""
    if not needs.applies(requirement):
        return None
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "it is not installed"
    if requirement.specifier.contains(version, prereleases=True):
        return None
    return f"version {version} is installed"
