"""The last release, installed from the repository's history. It uses today's libraries where it can."""

import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "818b555"
ROOT = Path(__file__).parents[1]

_COMMAND = """#!/bin/sh
PYTHONPATH='{site}' exec '{python}' -P '{site}/bin/modelbay' "$@"
"""


def released_command(folder):
    """Install the release in `folder`. Gives its `modelbay` command, as `Server` takes it. This is slow."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the history does not go back to {RELEASE}")
    tree, site, command = folder / "release", folder / "site", folder / "modelbay"
    tree.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
    ]
    subprocess.run([*install, tree, "granian>=2.8,<2.9", "click"], check=True)
    command.write_text(_COMMAND.format(site=site, python=sys.executable))
    command.chmod(0o755)
    return command
