"""What holds on every page."""

import json
import re

import pytest
from playwright.sync_api import expect

from serving.api.app import ROUTES
from tests.console.pages import press

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>'\"</pre><b>$(id)&amp;"
ECHO = "class Model:\n    def predict(self, items, contexts):\n        print(*items)\n        return items"


def test_every_view_shows_markup_as_text_and_fits_a_phone(server, visit, folder, puppet):
    name, long = "m" * 128, "b" * 100
    metadata = {"labels": [MARKUP], "examples": [{"input": MARKUP}]}
    server.client.start(
        long, server.add(folder({"handler.py": ECHO, "model.yaml": json.dumps(metadata)}), name)
    )
    server.client.switch(long, server.add(puppet(fail=MARKUP)), wait=False)
    server.client.set_metadata(name, {MARKUP: MARKUP}, reason=MARKUP)
    job = server.client.submit(long, MARKUP)["id"]
    page = visit(server.url, viewport={"width": 360, "height": 700}, color_scheme="dark")

    def check(text):
        expect(page.get_by_text(text).filter(visible=True).first).to_be_visible()
        assert page.locator("body b, main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    check(name)
    for tab in ("overview", "switch", "logs"):
        page.goto(f"{server.url}/#/backends/{long}/{tab}")
        expect(page.locator(".tabs [aria-current]")).to_have_text(re.compile(tab, re.IGNORECASE))
        check(MARKUP)
    page.get_by_role("link", name="Try it").click()
    expect(page.get_by_label("Text to send")).to_have_value(MARKUP)
    press(page, "Send")
    expect(page.locator(".said")).to_have_text(MARKUP)
    check(MARKUP)
    page.goto(f"{server.url}/#/backends/{MARKUP.replace('/', '')}")
    check("there is no backend")
    page.goto(f"{server.url}/#/models")
    check(name)
    page.get_by_label(f"Tune {name}:1").click()
    check(MARKUP)
    page.goto(f"{server.url}/#/audit")
    check(MARKUP)
    page.get_by_role("button", name="Details").first.click()
    check("The actor's reason")
    page.goto(f"{server.url}/#/jobs")
    press(page, f"Show {job}")
    check("onerror=alert")
    page.goto(f"{server.url}/#/keys")
    check("This server has no token")
    page.goto(f"{server.url}/#/backends/{long}/settings")
    check("max_queue")
    page.goto(f"{server.url}/#/api")
    expect(page.locator(".operation")).to_have_count(len(ROUTES))
    page.get_by_text("/api/v1/backends/{id}/switch").click()
    check("Send this percentage of requests")

    def paper():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    dark = paper()
    page.emulate_media(color_scheme="light")
    assert dark < 50 < 200 < paper()


def test_the_policy_allows_nothing_inline_or_foreign(server):
    reply = server.http.get("/")
    policy = dict(each.split(" ", 1) for each in reply.headers["Content-Security-Policy"].split("; "))
    assert (policy["default-src"], policy["frame-ancestors"], policy["trusted-types"]) == ("'none'",) * 3
    assert {*" ".join(policy.values()).split()} == {"'none'", "'self'", "blob:", "'script'"}
    assert server.http.get("/", headers={"If-None-Match": reply.headers["ETag"]}).status_code == 304
    assert server.http.get("/", headers={"Host": "foreign.example"}).status_code == 403
    for path in (
        "/console/%2e%2e",
        "/console/..%2fclient.py",
        "/console/%00",
        "/console/none.js",
        "/console/common",
        "/console/common/%2e%2e/%2e%2e/errors.py",
    ):
        assert server.http.get(path).status_code == 404


def test_a_double_click_presses_nothing_that_its_first_click_brought_up(server, visit, puppet, name):
    server.add(puppet())
    page = visit(server.url, "models")
    press(page, f"Delete {name}:1")
    box = page.get_by_role("dialog").get_by_role("button", name="Delete").bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.mouse.down(click_count=2)  # As if the dialog had opened with this button under the pointer.
    page.mouse.up(click_count=2)
    press(page.get_by_role("dialog"), "Cancel")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert server.client.model(name)["version"] == "1"
