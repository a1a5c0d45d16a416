"""A backend's settings, its policy and its memory."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.pages import confirm, press, settled
from tests.servers import wait_until

pytestmark = pytest.mark.slow


def value_of(page, key):
    return page.locator(f'tr[data-key="{key}"] td[data-column="Value"]')


def change(page, key, value):
    press(page, f"Change {key}")
    control = page.get_by_role("dialog").locator(f'[name="{key}"]')
    if control.evaluate("node => node.matches('select')"):
        control.select_option(value)
    else:
        control.fill(value)
    return confirm(page, "Change", reason="a test")


def test_each_kind_of_setting_is_changed_and_reset(server, visit, puppet):
    server.client.start("b", server.add(puppet()))
    page = visit(server.url, "backends/b/settings")
    expect(value_of(page, "max_queue")).to_have_text("8192")
    expect(page.get_by_text("Maximum number of queued items")).to_be_visible()
    for key, typed, shown in [
        ("max_queue", "10", "10"),
        ("hub_access", "true", "true"),
        ("aliases", '["other"]', '["other"]'),
        ("memory_limit", "8GiB", str(8 << 30)),
        ("options", '{"mark": 1.0}', '{"mark":1}'),
        ("device", "cpu", "cpu"),
        ("max_queue", "", "8192"),
    ]:
        expect(change(page, key, typed)).to_have_count(0)
        expect(value_of(page, key)).to_have_text(shown)
        status = settled(server)
    given = status["given_settings"]
    assert (sorted(given), repr(given["options"])) == (
        ["aliases", "device", "hub_access", "memory_limit", "options"],
        "{'mark': 1.0}",
    )
    assert server.client.audit("b")[0]["reason"] == "a test"


def test_a_change_that_is_refused_or_fails_says_so_and_the_old_value_stays(server, visit, puppet):
    server.client.start("b", server.add(puppet()))
    page = visit(server.url, "backends/b/settings")
    dialog = change(page, "worker_timeout", "500")
    expect(dialog.get_by_role("alert")).to_contain_text("must be shorter than timeout")
    press(dialog, "Cancel")
    expect(change(page, "options", '{"fail": "no such luck"}')).to_have_count(0)
    expect(page.get_by_role("alert")).to_contain_text("no such luck")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(value_of(page, "options")).to_have_text("{}")


@pytest.mark.parametrize("key", ["max_queue", "max_failures"])
def test_a_value_that_someone_else_has_changed_is_not_overwritten(server, visit, puppet, key):
    server.client.start("b", server.add(puppet()))
    page = visit(server.url, "backends/b/settings")
    press(page, f"Change {key}")
    page.get_by_label("Value").fill("10")
    (server.client.set if key == "max_queue" else server.client.set_policy)("b", **{key: 20})
    expect(confirm(page, "Change").get_by_role("alert")).to_contain_text("has changed since this was opened")
    expect(value_of(page, key)).to_have_text("20")


def test_the_policy_is_changed(server, visit, puppet):
    server.client.start("b", server.add(puppet()))
    page = visit(server.url, "backends/b/settings")
    expect(change(page, "min_agreement", "0.9")).to_have_count(0)
    expect(value_of(page, "min_agreement")).to_have_text("0.9")
    page.get_by_role("link", name="Switch").click()
    expect(page.get_by_text("At least 90% of its answers must match")).to_be_visible()


def test_memory_is_shown_by_worker_by_backend_and_against_the_budget(launch, visit, puppet):
    server = launch(MODELBAY_MEMORY_BUDGET="2GiB")
    server.client.start("b", server.add(puppet()))
    held = wait_until(lambda: server.client.backend("b")["workers"][0]["memory"]) / 2**20
    page = visit(server.url)
    expect(page.get_by_text(re.compile(r"^\d+ MiB of 2 GiB$"))).to_be_visible()
    cell = page.locator('td[data-column="Memory"]')
    assert int(cell.inner_text().removesuffix(" MiB")) == pytest.approx(held, rel=0.2)
    page.get_by_role("link", name="b", exact=True).click()
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    assert int(cell.inner_text().removesuffix(" MiB")) == pytest.approx(held, rel=0.2)
