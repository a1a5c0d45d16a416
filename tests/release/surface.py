"""Gather the facts, and say which changes break a release."""

import re
import subprocess
import sys
from pathlib import Path

from tests.release import library, server
from tests.servers import environment

RELEASED = Path(__file__).with_name("released.txt")
REQUIRED = ": required"


def released():
    return set(RELEASED.read_text().splitlines())


def record(facts):
    """That a thing exists goes without saying, where there is more to say of it."""
    described = {line.partition(": ")[0] for line in facts if not line.endswith((": exists", REQUIRED))}
    kept = facts - {f"{thing}: exists" for thing in described}
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(kept)))


def read(folder):
    """The facts of the installed modelbay. `folder` is for scratch files."""
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("command.py")],
        env=environment(TYPER_USE_RICH="0"),
        cwd=folder,
        stdout=subprocess.PIPE,
        text=True,
    ) as command:
        facts = {*library.facts(), *server.facts(folder), *command.stdout.read().splitlines()}
    assert command.returncode == 0
    return facts


def breaks(old, new):
    """Every fact must stay, except that something is required: only a new thing may require more."""
    gone = [f"gone: {line}" for line in old - new if not line.endswith(REQUIRED)]
    things = {line.partition(": ")[0] for line in old}
    demanded = [f"new: {line}" for line in new - old if line.endswith(REQUIRED) and _owner(line) in things]
    return sorted(gone + demanded)


def _owner(line):
    return re.sub(r"[ .][^ .]*$", "", line.removesuffix(REQUIRED))
