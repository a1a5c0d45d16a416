"""An error's link leads to its own traceback, or to none: never to that of another fault."""

import json
import os
import signal
from datetime import UTC, datetime
from urllib.parse import parse_qs

import pytest
from playwright.sync_api import expect

from tests.console.pages import press, settled
from tests.servers import refused, wait_until

pytestmark = pytest.mark.slow

NO_TRACEBACK = "The log has no traceback for that error."

# It fails as its input says. It loads once its `gate` exists, and then fails as that file says, if at all.
FAULTY = """
    import ctypes, os, signal, time
    from pathlib import Path

    def fail(how):
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "crash":
            ctypes.string_at(0)
        raise ValueError(how)

    class Model:
        def __init__(self, context):
            if gate := context.options.get("gate"):
                while not Path(gate).exists():
                    time.sleep(0.01)
                if how := Path(gate).read_text():
                    fail(how)

        def predict(self, items, contexts):
            fail(*items)
"""


@pytest.fixture
def faulty(server, folder, name):
    def add(gate=None, **declared):
        declared["options"] = {"gate": gate and str(gate)}
        return server.add(folder({"handler.py": FAULTY, "model.yaml": json.dumps(declared)}), name)

    return add


def link_of(page):
    return page.get_by_role("link", name="Show it in the logs")


def send(page, how):
    page.get_by_label("Request").fill(json.dumps({"input": how}))
    with page.expect_response("**/predict"):
        press(page, "Send")
    expect(link_of(page)).to_be_visible()


def wait_until_past(page):
    """Until what a worker writes is too late to belong to the error that is shown."""
    query = wait_until(lambda: (href := link_of(page).get_attribute("href")) and "until=" in href and href)
    [until] = parse_qs(query)["until"]
    wait_until(lambda: datetime.now(UTC) > datetime.fromisoformat(until))


def test_a_models_error_does_not_link_to_the_crash_before_it(server, visit, faulty):
    server.client.start("b", faulty())
    page = visit(server.url, "backends/b/try")
    send(page, "crash")
    send(page, "mine")
    link_of(page).click()
    expect(page.locator(".sought").last).to_contain_text("ValueError: mine")


def test_a_killed_worker_does_not_link_to_a_later_crash(server, visit, faulty):
    server.client.start("b", faulty())
    page = visit(server.url, "backends/b/try")
    send(page, "kill")
    wait_until_past(page)
    with refused("worker_crashed"):
        server.output("b", "crash")
    link_of(page).click()
    expect(page.get_by_text(NO_TRACEBACK)).to_be_visible()


@pytest.mark.parametrize(("how", "shown"), [("kill", NO_TRACEBACK), ("at load", "ValueError: at load")])
def test_a_backend_in_error_links_to_what_brought_it_down(server, visit, faulty, gate, how, shown):
    server.client.start("b", faulty(gate))
    with refused("model_error"):
        server.output("b", "a caller's")
    gate.write_text(how)
    os.kill(*server.pids("b"), signal.SIGKILL)
    wait_until(lambda: server.client.backend("b")["state"] == "Error")
    for tab in ("overview", "switch"):
        page = visit(server.url, f"backends/b/{tab}")
        link_of(page).click()
        expect(page.locator(".sought, p.muted").filter(has_text=shown)).to_be_visible()


def test_a_failed_switch_links_to_no_traceback_of_a_request_or_from_later(
    server, visit, faulty, gate, tmp_path
):
    server.client.start("b", faulty())
    gate.unlink()
    server.client.switch("b", faulty(gate), wait=False)
    with refused("model_error"):
        server.output("b", "a caller's")
    (tmp_path / "how").write_text("kill")
    (tmp_path / "how").rename(gate)
    settled(server)
    page = visit(server.url, "backends/b/switch")
    wait_until_past(page)
    with refused("worker_crashed"):
        server.output("b", "crash")
    link_of(page).click()
    expect(page.get_by_text(NO_TRACEBACK)).to_be_visible()


def test_a_refused_switch_links_to_the_new_versions_error_and_not_to_a_clients(
    server, visit, puppet, faulty, gate
):
    server.client.start("b", server.add(puppet()))
    for _ in range(3):
        server.output("b", "replayed")
    gate.unlink()
    server.client.switch("b", faulty(gate), wait=False)
    with refused("model_error"):
        server.output("b", "poison")
    gate.touch()
    settled(server)
    page = visit(server.url, "backends/b/switch")
    link_of(page).first.click()
    expect(page.locator(".sought").last).to_contain_text("ValueError: replayed")


def test_a_failed_example_links_to_its_traceback(server, visit, faulty):
    server.client.start("b", faulty(examples=[{"input": "an example"}]), wait=False)
    page = visit(server.url, "backends/b")
    link_of(page).click()
    expect(page.locator(".sought").last).to_contain_text("ValueError: an example")
