"""The manual's commands work, and its links and tables match the product."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import typer

from serving.cli.main import build
from settings.backend import BackendSettings
from settings.server import ServerSettings
from tests.servers import COMMAND, environment, free_port, wait_until

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md")]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
PATH = f"{Path(COMMAND).parent}:{os.environ['PATH']}"


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in prose(PAGES[0])] == []


def test_every_setting_and_command_is_in_its_table():
    for page, names in {
        "settings.md": ServerSettings.model_fields,
        "backends.md": BackendSettings.model_fields,
        "cli.md": [command.name for command in build().registered_commands],
    }.items():
        listed = "".join(re.findall(r"(?m)^\| (`.*?) \|", prose(ROOT / "docs" / page)))
        assert [name for name in names if not re.search(rf"`{name}\b", listed)] == []


def test_every_command_line_names_a_real_command_and_its_flags():
    flags = {
        name: {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        for name, command in typer.main.get_command(build()).commands.items()
    }
    lines = []
    for page in PAGES:
        scripts = [script for kind, script in BLOCK.findall(page.read_text()) if kind in ("sh", "console")]
        for text in [*scripts, *re.findall(r"`([^`]+)`", prose(page))]:
            lines += re.findall(r"(?m)^(?:[$ ]*|.*=\S+ )modelbay ([a-z]+)([^#|\n]*)", text)
    assert lines
    unknown = [
        name + arguments
        for name, arguments in lines
        if name not in flags or not flags[name].issuperset(re.findall(r" (--?[a-z][\w-]*)", arguments))
    ]
    assert unknown == []


def shell(script, **variables):
    variables = environment(PATH=PATH, no_proxy="*", **variables)
    return subprocess.Popen(
        ["bash", "-ec", script],
        cwd=ROOT,
        env=variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def is_ready(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health/ready", trust_env=False).is_success


@pytest.mark.slow
def test_the_tour(tmp_path):
    ports = [str(free_port()), str(free_port())]
    text = (ROOT / "docs/tour.md").read_text().replace("/tmp/tour", str(tmp_path))
    text = re.sub(r"\b808([01])\b", lambda found: ports[int(found[1])], text)
    assert "examples/tour" in text
    blocks, defaults = (
        BLOCK.findall(text),
        {"MODELBAY_PORT": ports[0], "MODELBAY_URL": f"127.0.0.1:{ports[0]}"},
    )
    with ExitStack() as servers:
        for (kind, script), (_, expected) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
            if script.startswith("modelbay serve"):
                servers.callback(servers.enter_context(shell(f"exec {script}", **defaults)).terminate)
                wait_until(lambda port=ports["--port" in script]: is_ready(port))
            elif kind == "sh":
                process = shell(script, **defaults)
                printed = process.communicate()[0]
                assert re.search(".*".join(map(re.escape, expected.split("..."))), printed), printed
                assert process.returncode == expected.startswith("error:"), printed


@pytest.mark.slow
def test_the_readmes_commands(server):
    (_, commands), (_, program) = BLOCK.findall(PAGES[0].read_text().partition("## Ship your own")[2])
    printed = shell(commands, MODELBAY_URL=server.url).communicate()[0]
    assert printed.endswith("words is running word-count:2\nwords is running word-count:1\n"), printed
    answer = subprocess.check_output(
        [sys.executable, "-c", program], env=environment(MODELBAY_URL=server.url)
    )
    assert answer == b"{'words': 4} 1\n"
