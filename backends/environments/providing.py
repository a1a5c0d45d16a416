"""Find the environment that a bundle needs, or build it."""

import hashlib
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from backends.environments import installing, needs, requirements
from backends.environments.store import Store
from backends.errors import BundleError
from backends.messages import Lock
from backends.plugins.base import Bundle, Runtime


@dataclass(frozen=True)
class _Recipe:
    """All that decides what is installed, apart from what the indexes offer."""

    packages: list[str]
    needed: list[str]
    """By the worker and the runtime."""
    constraints: list[str]
    sources: list[str]
    files: dict[str, str]
    """The SHA-256 of each archive in the bundle that the sources refer to."""
    python: tuple[str, ...]


def provide(
    store: Store, bundle: Bundle, runtime: Runtime, requires: Sequence[str], lock: Lock | None, scratch: Path
) -> Lock:
    """Hold an environment for the bundle: one with the packages of `lock`, if it has run before."""
    recipe = _recipe_for(bundle, runtime, requires)
    inputs = _hash(recipe)

    def hold_existing() -> Lock | None:
        if not lock:
            id = store.resolved_before(inputs)
            return store.hold(id, inputs) if id else None
        return store.hold(lock.environment, inputs) if lock.inputs == inputs else None

    if held := hold_existing():
        return held
    print("Building the bundle's environment")
    with store.building(inputs):
        if held := hold_existing():  # Another worker has built it meanwhile.
            return held
        try:
            id = _build(store, bundle, recipe, _pins_to_keep(lock, recipe) if lock else (), scratch)
        except BundleError:
            if not lock or lock.inputs == inputs:
                raise
            print("Python or modelbay has changed, and the earlier packages do not suit; resolving anew")
            id = _build(store, bundle, recipe, (), scratch)
        held = store.hold(id, inputs)
    assert held, "nothing is swept during a build"
    return held


def _recipe_for(bundle: Bundle, runtime: Runtime, requires: Sequence[str]) -> _Recipe:
    found = requirements.read(bundle, requires, requirements.file_for(runtime, bundle))
    if found.problems:
        raise BundleError(found.problems[0])
    lines = [line for requirement, line in found.named if not needs.is_modelbay(requirement)]
    needed = needs.needs(runtime, bundle, [requirement for requirement, _ in found.named])
    files = {}
    for file in sorted(found.files):
        with (bundle.path / file).open("rb") as stream:
            files[file] = hashlib.file_digest(stream, "sha256").hexdigest()
    python = (sys.base_prefix, sys.implementation.cache_tag, sysconfig.get_platform())
    return _Recipe(sorted(set(lines)), needed, sorted(found.constraints), found.sources, files, python)


def _pins_to_keep(lock: Lock, recipe: _Recipe) -> list[str]:
    """The earlier packages, but for a plugin: that follows the server's."""
    plugins = {canonicalize_name(line.partition("==")[0]) for line in recipe.needed if "==" in line}
    return [pin for pin in lock.pins if pin.partition("==")[0] not in plugins]


def _build(store: Store, bundle: Bundle, recipe: _Recipe, pinned: Sequence[str], scratch: Path) -> str:
    """Install in the scratch folder, which goes with the worker, and only then add it to the store."""
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        draft, folder = Path(temporary, "environment"), Path(temporary, "inputs")
        folder.mkdir()
        for file in recipe.files:  # uv would take settings from the bundle's own folder.
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(bundle.path / file, folder / file)
        lines = [*recipe.sources, *recipe.packages, *recipe.needed]
        try:
            pins = installing.install(draft, lines, [*recipe.constraints, *pinned], folder, store.cache)
        except BundleError as error:
            raise BundleError(f"{error}{_version_conflict_hint(recipe.needed, str(error))}") from None
        urls = [constraint for constraint in recipe.constraints if "@" in constraint]
        id = _hash([pins, [*recipe.sources, *urls], recipe.files, recipe.python])
        store.add(draft, Lock(id, _hash(recipe), tuple(pins)))
    return id


def _version_conflict_hint(needed: Sequence[str], cause: str) -> str:
    """Name modelbay's own requirements in uv's error, which reports them as if they were the bundle's."""
    words = re.findall(r"[\w-]+", cause)
    bounded = [need for need in map(Requirement, needed) if need.specifier and need.name in words]
    if not bounded:
        return ""
    return f"; modelbay itself needs {' and '.join(map(str, bounded))}, so the bundle must allow that"


def _hash(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]
