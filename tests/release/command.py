"""Print the facts of the command and of the server's settings, from its help and its errors.

This is a script that calls the command's entry point many times, as a process for each would take too long.
It writes to its working directory.
"""

import functools
import io
import os
import re
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

NONSENSE = "z" * 60  # So far from any name that the error lists them all.


@functools.cache
def entry_point():
    return entry_points(group="console_scripts")["modelbay"].load()


def run(*arguments, **variables):
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["modelbay", *arguments]),
        mock.patch.dict(os.environ, variables),
        redirect_stdout(printed),
        redirect_stderr(printed),
        suppress(SystemExit),
    ):
        entry_point()()
    return printed.getvalue()


def entries(page, heading):
    """The (term, description) pairs under a heading of a help page."""
    section = page.partition(f"\n{heading}:\n")[2].partition("\n\n")[0]
    for entry in re.split(r"(?m)^  (?=\S)", section)[1:]:
        term, _, description = entry.replace("\n", "  ").partition("  ")
        yield term, " ".join(description.split())


def command_facts(thing, page):
    yield f"{thing}: exists"
    for position, (term, description) in enumerate(entries(page, "Arguments"), start=1):
        argument, name = f"{thing} argument-{position}", re.search(r"\w+", term)[0].upper()
        yield f"{argument}: exists"
        yield f"{argument}: is {name}"
        if "..." in term:
            yield f"{argument}: repeatable"
        if "required]" in description:
            yield f"{argument}: required"
    for term, description in entries(page, "Options"):
        names, _, value = re.fullmatch(r"(-[\w-]+(?:(?:, | / )-[\w-]+)*)( ?)(.*)", term).groups()
        names = re.split(", | / ", names)
        flag = f"{thing} {next(name for name in names if name.startswith('--'))}"
        yield f"{flag}: {'takes a value' if value else 'takes no value'}"
        yield from (f"{flag}: also {name}" for name in names if not flag.endswith(f" {name}"))
        if "|" in value:
            yield from (f"{flag}: may be {choice}" for choice in re.findall(r"[\w.-]+", value))
        yield from (f"{flag}: variable {name}" for name in re.findall(r"env var: (\w+)", description))
        if "required]" in description:
            yield f"{flag}: required"


def names_offered(message):
    """The list at the end of an error about an unknown name."""
    assert NONSENSE in message.lower(), message
    return re.findall(r"\w+", message.rpartition(":")[2])


def facts():
    top = run("--help")
    yield from command_facts("command modelbay", top)
    for name, _ in entries(top, "Commands"):
        yield from command_facts(f"command modelbay {name}", run(name, "--help"))

    # The port is out of range, so that no server starts, whatever is accepted.
    serve = ("serve", "--port", "99999")
    for thing, text in {
        "setting ": f"{NONSENSE}: 1",
        "setting backends[].": f"backends: [{NONSENSE}: 1]",
    }.items():
        Path("settings.yaml").write_text(text)
        message = run("keygen", "--config", "settings.yaml", "--identity", "identity.txt")
        yield from (f"{thing}{name}: exists" for name in names_offered(message))
    message = run(*serve, **{f"MODELBAY_{NONSENSE.upper()}": "1"})
    yield from (f"variable {name}: exists" for name in names_offered(message))

    # AI-Serving's variable is in no list. A folder that is taken shows where a restore would have gone.
    Path("taken").mkdir()
    Path("taken/file").touch()
    if "taken" in run("restore", "settings.yaml", AISRV_STORAGE="taken", XDG_DATA_HOME=str(Path.cwd())):
        yield "variable AISRV_STORAGE: exists"


if __name__ == "__main__":
    print(*facts(), sep="\n")
