"""A bundle's own Python files: whether they define a model, and how they import each other."""

import importlib
import re
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

_OUR_PACKAGES = ("serving", "backends")
_DEFINES_MODEL = re.compile(rb"^(\xef\xbb\xbf)?class Model\b", re.MULTILINE)
_MAX_SOURCE_BYTES = 4 << 20


def defines_model(bundle: Path, files: Collection[str]) -> bool:
    """Whether handler.py has a `class Model`. It is read, not run."""
    if "handler.py" not in files:
        return False
    with (bundle / "handler.py").open("rb") as source:
        return bool(_DEFINES_MODEL.search(source.read(_MAX_SOURCE_BYTES)))


def make_importable(bundle: Path) -> None:
    """Put the bundle first on `sys.path`, and let its modules shadow ours where the names clash."""
    if str(bundle) in sys.path:
        return
    sys.path.insert(0, str(bundle))
    # Where the bundle uses one of our names, give the name up. Our loaded modules keep working.
    for package in _OUR_PACKAGES:
        if (bundle / f"{package}.py").is_file() or any((bundle / package).glob("*.py")):
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]
    # A folder without __init__.py would lose to any installed package of its name, such as our `storage`.
    for package in (*_OUR_PACKAGES, "settings", "storage"):
        if any((bundle / package).glob("*.py")) and not (bundle / package / "__init__.py").exists():
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [str(bundle / package)]


def import_from_bundle(bundle: Path, name: str) -> ModuleType:
    make_importable(bundle)
    return importlib.import_module(name)
