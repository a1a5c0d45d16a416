"""Make a virtual environment with uv.

Where a package that this Python has will do, it is linked in and not downloaded. That keeps the machine's own
build of torch, and saves gigabytes. uv prefers what is installed, so the new environment begins with a
placeholder for each such package: its metadata alone. uv replaces or removes those that do not suit, and the
rest are then filled in.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from backends.errors import BundleError

_PLACEHOLDER = "modelbay placeholder"
_OF_PLACEHOLDERS = (" - ", "Uninstalled ", "Using ")
_ERROR_START = re.compile(r"error: | *\N{MULTIPLICATION SIGN} ")  # Older releases draw a tree of causes.
_TREE_LINES = " \n│├╰─▶"
_MAX_ERROR_LENGTH = 1500
# Seed packages would collide with placeholders, and symbolic links would not outlast the cache.
_IGNORED_VARIABLES = ("PYTHONPATH", "UV_VENV_SEED", "UV_LINK_MODE")


def install(
    target: Path, requirements: Sequence[str], constraints: Sequence[str], folder: Path, cache: Path
) -> list[str]:
    """Make the environment `target`, which may be moved afterwards. Returns its packages, as name==version.

    uv runs in `folder`, which the requirements' relative paths refer to. A wheel there is preferred to this
    Python's copy of the package. uv's output is printed.
    """
    _run_uv(
        ["venv", "--quiet", "--no-project", "--relocatable", "--python", sys.executable, target],
        folder,
        cache,
    )
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(target)}))
    brought = {canonicalize_name(wheel.name.partition("-")[0]) for wheel in folder.rglob("*.whl")}
    installed = {name: package for name, package in _installed_here().items() if name not in brought}
    placeholders = {name: _write_placeholder(site, name, package) for name, package in installed.items()}

    (folder / "requirements.in").write_text("\n".join(requirements), encoding="utf-8")
    (folder / "constraints.in").write_text("\n".join(constraints), encoding="utf-8")
    arguments: list[str | Path] = ["pip", "install", "--python", target, "--exact", "--compile-bytecode"]
    arguments += ["--requirements", "requirements.in"]
    if constraints:
        arguments += ["--constraints", "constraints.in"]
    _run_uv(arguments, folder, cache)

    for name, placeholder in placeholders.items():
        if (placeholder / "INSTALLER").exists() and (placeholder / "INSTALLER").read_text() == _PLACEHOLDER:
            shutil.rmtree(placeholder)
            if name != "modelbay":  # A worker is given the server's own code when it starts.
                _link_files(installed[name], site, target)
    packages = importlib.metadata.distributions(path=[str(site)])
    return sorted({f"{canonicalize_name(package.name)}=={package.version}" for package in packages})


def _installed_here() -> dict[str, importlib.metadata.Distribution]:
    """This Python's packages by name, without those whose files are not on record or that uv cannot read."""
    found: dict[str, importlib.metadata.Distribution] = {}
    for package in importlib.metadata.distributions():
        if package.read_text("METADATA") and package.read_text("RECORD") and _is_version(package.version):
            found.setdefault(canonicalize_name(package.name), package)
    return found


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def _write_placeholder(site: Path, name: str, package: importlib.metadata.Distribution) -> Path:
    metadata = str(package.read_text("METADATA"))
    if name == "modelbay":  # For a plugin that depends on it. The server's dependencies are not needed.
        metadata = f"Metadata-Version: 2.1\nName: modelbay\nVersion: {package.version}\n"
    folder = site / f"{name.replace('-', '_')}-{package.version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(metadata, encoding="utf-8")
    (folder / "INSTALLER").write_text(_PLACEHOLDER)
    (folder / "RECORD").write_text(
        "".join(f"{folder.name}/{file},,\n" for file in ("METADATA", "INSTALLER", "RECORD"))
    )
    return folder


def _link_files(package: importlib.metadata.Distribution, site: Path, environment: Path) -> None:
    """Hard-link or copy a package's files, so that they outlast an upgrade of the original."""
    for file in package.files or ():
        source, target = Path(str(file.locate())), Path(os.path.normpath(site / file))
        if not target.is_relative_to(environment) or target.exists() or not source.is_file():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.parent == environment / "bin" and _is_python_script(source):
            # It names the server's Python. The environment's comes first on a worker's PATH.
            target.write_bytes(b"#!/usr/bin/env python\n" + source.read_bytes().partition(b"\n")[2])
            shutil.copymode(source, target)
            continue
        try:
            target.hardlink_to(source.resolve())
        except OSError:
            shutil.copy2(source, target)


def _is_python_script(file: Path) -> bool:
    with file.open("rb") as stream:
        first_line = stream.readline(4096)
    return first_line.startswith(b"#!") and b"python" in first_line


def _run_uv(arguments: Sequence[str | Path], folder: Path, cache: Path) -> None:
    from uv import find_uv_bin

    inherited = {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES}
    variables = {"UV_CACHE_DIR": str(cache), **inherited, "UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1"}
    error: list[str] = []
    with subprocess.Popen(
        [find_uv_bin(), "--color", "never", "--no-progress", *arguments],
        cwd=folder,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as uv:
        for line in uv.stdout or ():
            if not line.startswith(_OF_PLACEHOLDERS):
                print(line, end="")
            if start := _ERROR_START.match(line):
                error.append(line[start.end() :].strip())
            elif error:
                error.append(line.strip(_TREE_LINES))
    if uv.returncode:
        cause = " ".join(error)[:_MAX_ERROR_LENGTH] or f"uv exited with status {uv.returncode}"
        raise BundleError(f"its environment could not be built: {cause} (the backend's log has uv's output)")
