"""Keys, the audit trail and jobs."""

import pytest
from playwright.sync_api import expect

from modelbay import Client
from tests.console.pages import begin, confirm, fact, press, unlock
from tests.servers import Server, refused, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    running = Server(tmp_path_factory.mktemp("server"), MODELBAY_TOKEN="secret")
    yield running
    running.kill()


@pytest.fixture
def enter(server, visit):
    def open_page(place, token="secret"):
        page = visit(server.url, place)
        unlock(page, token)
        return page

    return open_page


def column(page, name):
    return page.locator(f'td[data-column="{name}"]')


def test_a_key_is_added_shown_once_and_revoked(server, enter, name):
    page = enter("keys")
    press(page, "Add a key")
    page.get_by_label("Name").fill(name)
    page.get_by_label("deploy:").check()
    page.get_by_label("Backends").fill("search, fraud/*")
    expect(confirm(page, "Add").get_by_role("alert")).to_contain_text("Backends: give a backend's id")
    page.get_by_label("Backends").fill("search, fraud-*")
    page.get_by_label("Requests a second").fill("50")
    confirm(page, "Add")
    token = page.get_by_role("group", name="Token").inner_text()
    press(page, "Close")
    expect(page.get_by_role("row", name=f"{name} deploy search, fraud-* 50/s")).to_be_visible()
    expect(page.get_by_text(token)).to_have_count(0)
    with Client(server.url, token) as client:
        assert client.caller() == {"name": name, "role": "deploy", "backends": ["search", "fraud-*"]}
        press(page, f"Revoke {name}")
        expect(confirm(page, "Revoke", reason="left the team")).to_have_count(0)
        with refused("unauthorized"):
            client.caller()
    assert server.client.audit(name)[0]["reason"] == "left the team"


def test_a_key_that_was_replaced_while_its_dialog_was_open_is_not_revoked(server, enter, name):
    server.client.add_key(name, "read")
    page = enter("keys")
    press(page, f"Revoke {name}")
    server.client.revoke_key(name)
    server.client.add_key(name, "read")
    expect(confirm(page, "Revoke").get_by_role("alert")).to_contain_text("has changed")
    assert name in [key["name"] for key in server.client.list_keys()]


def test_a_reader_is_told_what_it_may_not_do_and_causes_no_denials_by_looking(server, enter, puppet, name):
    server.client.start("b", server.add(puppet()))
    job = server.client.submit("b", "x")["id"]
    page = enter("keys", server.client.add_key(name, "read")["token"])
    expect(page.get_by_text(f"You are using the key {name}, with the role read.")).to_be_visible()
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("row", name=job)).to_be_visible()
    expect(page.get_by_role("row", name=job).get_by_role("button")).to_have_count(0)
    page.goto(f"{server.url}/#/backends/b/settings")
    press(page, "Restart")
    assert server.client.audit(actor=name) == []
    expect(confirm(page, "Restart").get_by_role("alert")).to_contain_text("role read, and this needs deploy")


def test_the_trail_has_the_reasons_given_here_and_what_judged_each_change(
    server, enter, puppet, name, tmp_path
):
    server.client.start("b", server.add(puppet()))
    server.output("b", "fine")
    bad = server.add(puppet(turns=str(tmp_path)))
    page = enter("backends/b/switch")
    page.get_by_label("Reason").fill("retrained on März")
    begin(page, "Switch", bad)
    expect(page.get_by_role("heading", name="Last change failed")).to_be_visible()
    expect(page.get_by_label("Reason")).to_have_value("")
    wait_until(lambda: not server.client.backend("b")["candidate"])
    press(page, "Restart")
    expect(confirm(page, "Restart", reason="to be safe")).to_have_count(0)
    page.get_by_role("link", name="Overview").click()
    page.get_by_role("link", name="Who changed it").click()
    expect(column(page, "Reason")).to_contain_text(["to be safe", "retrained on März"])
    expect(column(page, "Outcome")).to_contain_text(["succeeded", "refused"])
    page.get_by_role("row", name="März").get_by_role("button").click()
    dialog = page.get_by_role("dialog")
    expect(fact(dialog, "Version")).to_have_text(bad)
    expect(dialog.get_by_role("heading", name="Replay of recent requests refused")).to_be_visible()


def test_the_trail_is_filtered_and_paged_and_a_reload_keeps_the_filter(server, enter, puppet, name):
    server.add(puppet())
    for number in range(52):
        server.client.set_metadata(name, {"run": number}, reason=f"edit {number}")
    page = enter("audit")
    page.get_by_label("Backend, model or key").fill(name)
    page.keyboard.press("Enter")
    page.reload()
    expect(column(page, "Reason")).to_have_count(50)
    press(page, "Older")
    expect(column(page, "Action")).to_have_text(["edit", "edit", "import"])
    press(page, "Newest")
    expect(column(page, "Reason").first).to_have_text("edit 51")
    page.get_by_label("Actor").fill("nobody")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No entry has exactly that name.")).to_be_visible()


def test_jobs_are_listed_read_cancelled_and_cleared(server, enter, puppet, name, tmp_path):
    def status(job):
        return server.client.job(job)["status"]

    server.client.start(name, server.add(puppet()))
    with Client(server.url, server.client.add_key(name, "predict")["token"]) as client:
        client.job(theirs := client.submit(name, "theirs")["id"], wait=True)
    failed = server.client.submit(name, "poison")["id"]
    wait_until(lambda: status(failed) == "failed")
    slow = server.client.submit(name, {"wait": str(tmp_path / "go")})["id"]
    page = enter(f"jobs?backend={name}")
    expect(column(page, "Status")).to_have_text(["running", "failed", "done"])
    expect(column(page, "Owner")).to_have_text(["admin", "admin", name])
    for job, content in ((theirs, '"echo": "theirs"'), (failed, "poisoned")):
        press(page, f"Show {job}")
        expect(page.get_by_role("dialog")).to_contain_text(content)
        press(page, "Close")

    # A job that has finished meanwhile keeps its result.
    press(page, f"Cancel {slow}")
    (tmp_path / "go").touch()
    wait_until(lambda: status(slow) == "done")
    expect(confirm(page, "Cancel the job").get_by_role("alert")).to_contain_text("has changed")
    confirm(page, "Cancel")
    press(page, f"Delete {slow}")
    confirm(page, "Delete")
    expect(column(page, "Job")).to_have_text([failed, theirs])

    page.get_by_label("Status").select_option("done")
    expect(column(page, "Job")).to_have_text([theirs])
    press(page, "Clear all that match…")
    expect(page.get_by_role("dialog")).to_contain_text("Clear 1 job?")
    server.client.job(server.client.submit(name, "later")["id"], wait=True)
    expect(confirm(page, "Clear").get_by_role("alert")).to_contain_text("has changed")
    confirm(page, "Cancel")
    press(page, "Clear all that match…")
    confirm(page, "Clear")
    expect(page.get_by_role("status")).to_have_text("Cleared 2 jobs.")
    assert [job["id"] for job in server.client.jobs(backend=name)] == [failed]
