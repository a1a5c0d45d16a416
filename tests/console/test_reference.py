"""The API reference, in a browser."""

import json
import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests import bundles
from tests.fakes import example_models
from tests.servers import Server, program

pytestmark = pytest.mark.slow

BACKEND = "/api/v1/backends/{id}"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    running = Server(
        folder / "server", MODELBAY_TOKEN="secret", PYTHONPATH=example_models.install(folder / "plugin")
    )
    yield running
    running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture
def page(visit, served):
    """The reference needs no token."""
    opened = visit(served.url, "api")
    expect(opened.locator(".operation").first).to_be_visible()
    return opened


def row_of(page, method, path):
    rows = page.locator(".operation").filter(has=page.locator(f".method.{method.lower()}"))
    return rows.filter(has=page.locator("summary > code").get_by_text(path, exact=True))


def open_operation(page, method, path):
    row = row_of(page, method, path)
    row.locator("summary").first.click()
    return row


def open_fields(within, *titles):
    for title in titles:
        summary = within.get_by_text(f"Fields of {title}", exact=True).first
        summary.click()
        within = summary.locator("..")
    return within


def test_each_route_is_in_its_group_with_its_role(page):
    for group, method, path, role in [
        ("Jobs", "GET", "/api/v1/jobs", "predict"),
        ("Keys", "POST", "/api/v1/keys", "admin"),
        ("Audit trail", "GET", "/api/v1/audit", "read"),
        ("Switching", "POST", f"{BACKEND}/switch", "deploy"),
        ("Server", "GET", "/health/live", "open"),
    ]:
        row = row_of(page, method, path)
        expect(row.locator("xpath=ancestor::section/h2")).to_have_text(group)
        expect(row.locator(".badge")).to_have_text(role)
    expect(open_operation(page, "POST", "/api/v1/keys")).to_contain_text("admin, with no limit on backends")


def test_a_route_is_found_by_its_words(page):
    page.get_by_label("Find a route").fill("delete /KEYS")
    expect(page.locator(".operation:visible code")).to_have_text(["/api/v1/keys/{key}"])
    expect(page.locator("h2:visible")).to_have_text(["Keys"])
    page.get_by_label("Find a route").fill("<b>")
    expect(page.get_by_text("No route has those words.")).to_be_visible()


def test_chat_shows_every_form_of_its_messages_and_answers(page):
    chat = open_operation(page, "POST", CHAT)
    message = open_fields(chat, "Message")
    expect(message).to_contain_text("role required")
    expect(message).to_contain_text("string or list of (TextPart or ImagePart) or null")
    expect(open_fields(message, "ImagePart")).to_contain_text("image_url")
    for title in ("TextFormat", "JsonObjectFormat", "JsonSchemaFormat", "NamedTool", "AllowedTools"):
        expect(chat.get_by_text(f"Fields of {title}", exact=True)).to_be_visible()
    expect(open_fields(chat, "ChatChoice", "AssistantMessage", "ToolCall")).to_contain_text("tool_call_id")
    expect(open_fields(chat, "ChatCompletionChunk", "ChatChunkChoice", "Delta")).to_contain_text("tool_calls")


def test_choosing_an_example_changes_the_request_and_the_answer_together(page):
    chat = open_operation(page, "POST", CHAT)
    expect(chat.get_by_label("Example answer")).to_contain_text("It is Oslo.")
    chat.get_by_role("button", name="A tool call").click()
    expect(chat.get_by_role("button", pressed=True)).to_have_text("A tool call")
    expect(chat.get_by_label("Command")).to_contain_text('"tool_choice": "required"')
    expect(chat.get_by_label("Example answer")).to_contain_text('"finish_reason": "tool_calls"')


def test_every_operation_opens_with_an_example_and_fits_a_phone(page):
    page.set_viewport_size({"width": 380, "height": 800})
    page.evaluate("document.querySelectorAll('.operation > details').forEach((each) => (each.open = true))")
    expect(page.locator(".operation .command")).to_have_count(page.locator(".operation").count())
    for line in page.locator(".operation .command pre").all_text_contents():
        assert not re.search(r"^curl \S*\{|undefined|\\\s*$", line), line
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert page.get_by_label("Example answer").first.bounding_box()["width"] > 250


def test_the_curl_lines_run_as_they_are(visit, served, folder, tmp_path):
    program("curl")
    page = visit(served.url)
    page.get_by_label("Token").fill("secret")
    page.get_by_role("button", name="Unlock").click()
    expect(page.get_by_label("Token")).to_have_count(0)
    page.goto(f"{served.url}/#/api")
    served.client.start("chat", served.add(folder(example_models.language_model("chat"))))
    for file in ("sentiment.tar", "retrained.tar"):
        (tmp_path / file).write_bytes(bundles.tar(example_models.sentiment(file)))

    def run(row, example=None):
        if example:
            row.get_by_role("button", name=example).click()
        line = row.get_by_label("Command").text_content()
        variables = {"PATH": os.environ["PATH"], "MODELBAY_TOKEN": "secret"}
        return subprocess.run(
            line, shell=True, cwd=tmp_path, env=variables, capture_output=True, check=True
        ).stdout

    importing = open_operation(page, "POST", "/api/v1/models")
    assert [json.loads(run(importing, name))["version"] for name in ("An archive", "A form")] == ["1", "2"]
    assert json.loads(run(open_operation(page, "POST", "/api/v1/backends")))["state"] == "Running"
    assert json.loads(run(open_operation(page, "PATCH", BACKEND)))["settings"]["timeout"] == 30
    assert json.loads(run(open_operation(page, "GET", f"{BACKEND}/ready"))) == {"status": "ok"}
    assert json.loads(run(open_operation(page, "DELETE", "/api/v1/jobs"))) == {"deleted": 0}
    run(open_operation(page, "GET", "/api/v1/models/{model}/{version}/export"))
    assert (tmp_path / "sentiment-1.zip").read_bytes().startswith(b"PK")

    chat = open_operation(page, "POST", CHAT)
    assert run(chat, "A stream").endswith(b"data: [DONE]\n\n")
    assert json.loads(run(chat, "A tool's result"))["choices"][0]["finish_reason"] == "stop"
