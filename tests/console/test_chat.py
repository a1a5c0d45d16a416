"""The chat of the console's Try it tab."""

import json
import os
import signal

import pytest
from playwright.sync_api import expect

from tests.console.try_tab import MARKUP, PHONE, by_curl, send, visit_logs
from tests.fakes import ticker
from tests.servers import Server, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    running = Server(
        tmp_path_factory.mktemp("server"), PYTHONPATH=ticker.install(tmp_path_factory.mktemp("p"))
    )
    yield running
    running.kill()


@pytest.fixture
def chatting(server, visit, folder, name):
    """The model writes `mark` until the file that the message names exists."""

    def start(mark, **options):
        server.client.start("b", server.add(folder(ticker.bundle(mark)), name))
        return visit(server.url, "backends/b/try", **options)

    return start


def say(page, text):
    page.get_by_label("Message").fill(str(text))
    page.keyboard.press("Enter")


def wait_for_the_end(page):
    expect(page.locator("form[aria-busy]")).to_have_count(0)


def fill_the_storage(page):
    page.evaluate("""() => {
        for (let size = 1 << 22, key = 0; size > 10; key++) {
            try { sessionStorage.setItem(key, "x".repeat(size)); } catch { size >>= 1; }
        }
    }""")


def test_a_chat_streams_remembers_and_stops(chatting, tmp_path):
    page = chatting("<b>é")
    turns = page.get_by_role("log").locator("p")
    page.get_by_label("Message").fill(str(gate := tmp_path / "gate"))
    page.keyboard.press("Enter")
    expect(turns).to_have_text([str(gate), "<b>é"])
    gate.touch()
    expect(turns.last).to_have_text("<b>é<b>é")
    wait_for_the_end(page)
    page.get_by_label("Message").fill(str(gate))
    assert by_curl(page, tmp_path).endswith("data: [DONE]\n\n")

    page.get_by_label("Message").fill(str(later := tmp_path / "later"))
    with page.expect_request("**/chat/completions") as sent:
        send(page)
    assert [each["content"] for each in sent.value.post_data_json["messages"]] == [
        str(gate),
        "<b>é<b>é",
        str(later),
    ]
    expect(turns).to_have_count(4)
    expect(turns.last).to_have_text("<b>é")
    page.get_by_role("button", name="Stop writing").click()
    wait_for_the_end(page)
    later.touch()
    page.get_by_label("Message").fill("bad")
    send(page)
    expect(page.get_by_role("alert")).to_contain_text("a bad prompt")
    expect(page.get_by_label("Message")).to_have_value("bad")
    expect(turns.last).to_have_text("<b>é")


def test_a_chat_takes_a_picture_a_schema_and_tools(server, visit, tmp_path):
    from tests.backends.image_text_models import image_text, picture
    from tests.backends.language.schemas import record, tool

    image_text(tmp_path / "m", "llava")
    picture(1).save(tmp_path / "a.png")
    server.client.start("b", server.add(tmp_path / "m"))
    page = visit(server.url, "backends/b/try", viewport={"width": 360, "height": 700})
    log = page.get_by_role("log")
    page.get_by_text("Schema, tools and more").click()
    page.get_by_label("Tools, as JSON").fill("{}")
    page.get_by_label("Message").fill("Look.")
    send(page)
    expect(page.get_by_role("alert")).to_contain_text("must be a JSON list")

    page.get_by_label("Tools, as JSON").fill(json.dumps([tool("show", record(text={"const": MARKUP}))]))
    page.get_by_label("It must call a tool").check()
    page.get_by_label("Other settings").fill('{"parallel_tool_calls": false}')
    page.get_by_label("Pictures").set_input_files(tmp_path / "a.png")
    expect(page.get_by_label("Command")).to_contain_text("data:image/png")
    send(page)
    call = f"show({json.dumps({'text': MARKUP})})"
    expect(log.locator("p.mono")).to_have_text(call)
    assert log.get_by_alt_text("a.png").bounding_box()["width"] == 40

    page.get_by_label(f"Result of {call}").fill("Shown.")
    page.get_by_label("Tools, as JSON").fill("")
    page.get_by_label("JSON schema").fill(json.dumps(record(done={"const": True})))
    with page.expect_request("**/chat/completions") as sent:
        send(page)
    expect(log).to_contain_text('{"done": true}')
    asked, called, result = sent.value.post_data_json["messages"]
    assert [part["type"] for part in asked["content"]] == ["image_url", "text"]
    assert result == {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "Shown."}
    expect(page.get_by_label("Result of")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    wait_for_the_end(page)
    expect(log.locator(".unfinished")).to_have_count(0)
    page.get_by_label("It must call a tool").uncheck()
    page.get_by_label("Token limit").fill("3")
    say(page, "Again.")
    expect(log.locator(".unfinished")).to_have_text("Cut off at the token limit.")
    wait_for_the_end(page)
    page.get_by_label("Token limit").fill("100000")
    say(page, "More.")
    expect(page.get_by_role("alert")).to_contain_text("“Token limit” is 100000")
    expect(page.get_by_role("alert")).to_contain_text("lower the limit, or clear the chat")
    page.reload()
    expect(log.get_by_alt_text("a.png")).to_have_js_property("naturalWidth", 40)


@pytest.mark.parametrize("viewport", [PHONE, {"width": 1280, "height": 720}], ids=["phone", "desk"])
def test_stop_stays_in_view_and_a_double_click_on_it_loses_nothing(chatting, tmp_path, viewport):
    page = chatting("many words " * 150, viewport=viewport)
    log, stop = page.get_by_role("log"), page.get_by_role("button", name="Stop writing")
    for turn in range(1, 5):
        say(page, tmp_path / "never")
        expect(log.get_by_text("many words")).to_have_count(turn)
        expect(stop).to_be_in_viewport(ratio=1)
        expect(log.locator("small").last).to_be_in_viewport()
        stop.dblclick(delay=100)
        wait_for_the_end(page)
        expect(log.locator(".unfinished")).to_have_text(["Stopped by you, so it is not whole."] * turn)
        expect(page.get_by_label("Message")).to_be_focused()

    page.get_by_role("button", name="Clear").dblclick()
    expect(page.locator(".transcript")).to_be_empty()
    page.get_by_role("button", name="Undo").click()
    expect(log.get_by_text("many words")).to_have_count(4)


def test_the_transcript_follows_the_text_only_while_it_is_scrolled_to_its_end(chatting, tmp_path):
    page = chatting("W", viewport=PHONE)
    log = page.get_by_role("log")

    def wait_for_more_lines():
        height = log.evaluate("log => log.scrollHeight")
        wait_until(lambda: log.evaluate("log => log.scrollHeight") > height + 50)

    say(page, tmp_path / "never")
    wait_for_more_lines()
    assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 4
    log.evaluate("log => log.scrollTop = 10")
    wait_for_more_lines()
    assert log.evaluate("log => log.scrollTop") == 10
    log.evaluate("log => log.scrollTop = log.scrollHeight")
    wait_for_more_lines()
    assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 4


def test_a_chat_outlasts_the_logs_and_a_reload_and_marks_each_answer_that_is_not_whole(
    chatting, server, name, tmp_path
):
    page = chatting("ab")
    log, message = page.get_by_role("log"), page.get_by_label("Message")
    say(page, tmp_path)
    expect(log.locator("p")).to_have_text([str(tmp_path), "ab"])
    wait_for_the_end(page)
    say(page, tmp_path / "never")
    expect(log.get_by_text("ab", exact=True)).to_have_count(2)
    os.kill(*server.pids("b"), signal.SIGKILL)
    expect(log.locator(".unfinished")).to_have_text("It broke off, so it is not whole.")
    expect(page.get_by_role("alert")).to_contain_text("worker")

    page.get_by_label("Temperature").fill("0.5")
    for count, leave in ((3, visit_logs), (4, lambda page: page.reload())):
        say(page, tmp_path / "never")
        expect(log.get_by_text("ab", exact=True)).to_have_count(count)
        message.fill("a draft")
        leave(page)
        expect(log.get_by_text("not whole")).to_have_count(count - 1)
        expect(log.get_by_text("ab", exact=True)).to_have_count(count)
        expect(message).to_have_value("a draft")
    with page.expect_request("**/chat/completions") as sent:
        say(page, tmp_path)
    assert (len(sent.value.post_data_json["messages"]), sent.value.post_data_json["temperature"]) == (9, 0.5)

    server.client.start("other", name)
    page.goto(f"{server.url}/#/backends/other/try")
    expect(page.get_by_role("heading", name="other")).to_be_visible()
    expect(page.get_by_label("Temperature")).to_have_value("")
    expect(page.locator(".transcript")).to_be_empty()


def test_a_chat_that_the_browser_has_no_room_for_says_so_and_stays_in_the_page(chatting, tmp_path):
    page = chatting("ab")
    warning, message = page.get_by_text("a reload will lose it"), page.get_by_label("Message")
    say(page, tmp_path)
    expect(page.get_by_role("log").locator("p")).to_have_text([str(tmp_path), "ab"])
    wait_for_the_end(page)
    fill_the_storage(page)
    message.fill("long " * 500)
    expect(warning).to_be_in_viewport()
    visit_logs(page)
    expect(message).to_have_value("long " * 500)
    expect(warning).to_be_visible()
    message.fill("")
    expect(warning).to_have_count(0)
    page.reload()
    expect(page.get_by_role("log").locator("p")).to_have_count(2)


def test_a_cleared_chat_can_be_brought_back_after_a_visit_to_the_logs(chatting, tmp_path):
    page = chatting("é")
    say(page, tmp_path)
    expect(page.get_by_role("log")).to_contain_text("é")
    wait_for_the_end(page)
    page.get_by_role("button", name="Clear").click()
    visit_logs(page)
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("log")).to_contain_text(str(tmp_path))


def test_clear_erases_the_stored_chat(chatting, tmp_path):
    page = chatting("a secret")
    say(page, tmp_path)
    expect(page.get_by_role("log")).to_contain_text("a secret")
    wait_for_the_end(page)
    stored = "JSON.stringify({ ...sessionStorage })"
    assert "a secret" in page.evaluate(stored)
    page.get_by_role("button", name="Clear").click()
    assert "a secret" not in page.evaluate(stored)
    page.reload()
    expect(page.get_by_role("button", name="Clear")).to_be_visible()
    expect(page.get_by_role("button", name="Undo")).to_have_count(0)


def test_clear_lifts_the_warning_that_there_is_no_room(chatting, tmp_path):
    page = chatting("many words " * 150)
    warning = page.get_by_text("a reload will lose it")
    page.get_by_label("Message").fill("room " * 100)
    fill_the_storage(page)
    say(page, tmp_path)
    expect(warning).to_be_visible()
    wait_for_the_end(page)
    page.get_by_role("button", name="Clear").click()
    expect(warning).to_have_count(0)
