"""Errors name the page's own controls, and not the flags, arguments and patterns of other clients."""

import ast
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests import bundles
from tests.console.pages import begin, confirm, press

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FLAG_OR_ARGUMENT = re.compile(r"(?<![\w-])--[a-z]|\?\w+=")
# Their messages never reach the console, or have the flags of another program.
ELSEWHERE = (
    *("serving/cli/", "serving/client/", "serving/server/", "serving/api/jobs.py", "serving/api/openapi/"),
    *("storage/backup.py", "storage/folder.py", "storage/staging.py"),
    *("backends/runtimes/torchserve/", "backends/environments/", "backends/huggingface/trainer.py"),
)


def sentences():
    """The strings of the server's source that could be, or be part of, a message."""
    for path in (path for part in ("serving", "backends", "storage") for path in (ROOT / part).rglob("*.py")):
        if path.relative_to(ROOT).as_posix().startswith(ELSEWHERE):
            continue
        nodes = [*ast.walk(ast.parse(path.read_text()))]
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings and " " in str(node.value):
                yield str(node.value)


def advises_a_flag(message):
    """A whole command in backticks says where it is to be typed."""
    return FLAG_OR_ARGUMENT.search(re.sub(r"`[^`]*`", "", message))


def test_no_message_of_the_server_advises_a_flag_or_a_query_argument(server, visit):
    advising = [*filter(advises_a_flag, sentences())]
    assert any("--force" in message for message in advising)
    reword = "async (all) => { const { reworded } = await import('./console/common/advice.js'); "
    shown = visit(server.url).evaluate(reword + "return all.map((each) => reworded(each)); }", advising)
    assert [*filter(advises_a_flag, shown)] == []


def test_an_import_without_a_name_points_to_the_field_for_it(server, visit):
    page = visit(server.url, "models")
    content = bundles.onnx_model().SerializeToString()
    page.get_by_label("Choose files").set_input_files(
        {"name": "模型.onnx", "mimeType": "", "buffer": content}
    )
    expect(page.get_by_role("alert")).to_contain_text("give one under Name the next import")


def test_a_wrong_value_is_reported_under_its_fields_label_and_in_words(server, visit, puppet, name):
    version = server.add(puppet())
    page = visit(server.url, "models")
    press(page, f"Serve {version}")
    page.get_by_label("Backend id").fill("my model")
    expect(confirm(page, "Start").get_by_role("alert")).to_contain_text("Backend id: use up to 128 letters")
    page.get_by_label("Backend id").fill("b")
    confirm(page, "Start")
    expect(page.locator(".summary")).to_contain_text("Running")

    page.get_by_role("link", name="Switch").click()
    page.get_by_label("as a canary").check()
    page.get_by_label("Canary's share").fill("0")
    begin(page, "Switch", version)
    expect(page.get_by_role("alert")).to_have_text(
        "Canary's share, in percent: Input should be greater than 0"
    )
    page.get_by_label("Canary's share").fill("5")
    page.get_by_text("More", exact=True).click()
    page.get_by_label("Unload the old version first").check()
    press(page, "Switch")
    expect(page.get_by_role("alert")).to_contain_text("do not unload the old version first")


def test_the_device_is_chosen_among_the_servers_own(server, visit, puppet):
    version = server.add(puppet())
    page = visit(server.url, "models")
    press(page, f"Serve {version}")
    device, index = page.get_by_role("combobox", name="Device"), page.get_by_label("Its index")
    known = server.client.plugins()["devices"]
    labels = [each["name"] + ("" if each["available"] else " (not on the server)") for each in known]
    expect(device.get_by_role("option")).to_have_text(["auto", *labels])
    device.select_option("cuda")
    index.fill("1")
    device.select_option("cpu")
    expect(index).to_be_hidden()
    confirm(page, "Start")
    expect(page.locator(".summary")).to_contain_text("Running")
    assert server.client.backends()[0]["given_settings"] == {"device": "cpu"}
