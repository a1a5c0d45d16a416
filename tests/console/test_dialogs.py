"""The console does what it has shown, and nothing that was out of sight."""

import pytest
from playwright.sync_api import expect

from tests import bundles
from tests.console.pages import confirm, press, settled, steps
from tests.servers import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("tab", "sign_of_a_trial"), [("switch", "Promote"), ("overview", "Candidate")])
def test_a_change_is_never_shown_beside_the_status_from_before_it(
    server, visit, puppet, name, gate, tab, sign_of_a_trial
):
    def promote_and_then_hold(route):
        """Promote in the middle of a refresh. Later refreshes get no answer, so the view stays as drawn."""
        if server.client.backend("b")["candidate"]:
            server.client.promote("b")
            route.continue_()

    server.client.start("b", server.add(puppet()))
    server.client.switch("b", server.add(puppet(gate=str(gate))), canary=50)
    page = visit(server.url, f"backends/b/{tab}")
    sign = page.get_by_text(sign_of_a_trial, exact=True)
    expect(sign).to_be_visible()
    page.route("**/events?*", promote_and_then_hold)
    promotion = f"{name}:2 (promote)"
    expect(page.get_by_title(promotion).or_(page.get_by_text(promotion)).first).to_be_visible()
    assert sign.count() == 0
    page.unroute_all(behavior="ignoreErrors")


def test_roll_back_opened_during_a_restart_does_nothing_after_it(server, visit, puppet, name, gate):
    server.client.start("b", server.add(puppet()))
    server.client.switch("b", server.add(puppet(gate=str(gate))))
    gate.unlink()
    server.client.restart("b", wait=False)
    page = visit(server.url, "backends/b/switch")
    press(page, "Roll back")
    dialog = page.get_by_role("dialog")
    expect(dialog).not_to_contain_text(f"{name}:1")
    gate.touch()
    expect(steps(page).last).to_have_text("Running")
    press(dialog, "Roll back")
    expect(dialog.get_by_role("alert")).to_contain_text("has changed")
    assert settled(server)["model"]["version"] == "2"


def test_the_server_refuses_a_change_that_comes_after_the_dialogs_last_look(server, visit, puppet, gate):
    def finish_the_restart(route):
        gate.touch()
        wait_until(lambda: not server.client.backend("b")["candidate"])
        route.continue_()

    server.client.start("b", server.add(puppet()))
    server.client.switch("b", server.add(puppet(gate=str(gate))))
    gate.unlink()
    server.client.restart("b", wait=False)
    page = visit(server.url, "backends/b/switch")
    page.route("**/rollback?*", finish_the_restart)
    press(page, "Roll back")
    press(page.get_by_role("dialog"), "Roll back")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("nothing was rolled back")
    assert settled(server)["model"]["version"] == "2"


def test_roll_back_during_a_restart_in_probation_names_the_old_version(server, visit, puppet, name, gate):
    server.client.start("b", server.add(puppet()))
    server.client.switch("b", server.add(puppet(gate=str(gate))), probation=600)
    gate.unlink()
    server.client.restart("b", wait=False)
    page = visit(server.url, "backends/b/switch")
    press(page, "Roll back")
    expect(page.get_by_role("dialog")).to_contain_text(f"{name}:1 takes over")
    press(page.get_by_role("dialog"), "Roll back")
    expect(page.get_by_role("heading", name="Last change rolled back")).to_be_visible()
    assert settled(server)["model"]["version"] == "1"


def test_roll_back_is_not_offered_during_a_rollback(server, visit, puppet, name, gate):
    server.client.start("b", server.add(puppet()))
    server.client.switch("b", server.add(puppet(gate=str(gate))))
    server.client.switch("b", server.add(puppet(mark=3)))
    gate.unlink()
    server.client.rollback("b", wait=False)
    page = visit(server.url, "backends/b/switch")
    expect(page.get_by_role("heading", name="Last change in progress")).to_be_visible()
    expect(page.get_by_role("button", name="Roll back")).to_have_count(0)
    gate.touch()
    press(page, "Roll back")
    expect(page.get_by_role("dialog")).to_contain_text(f"{name}:1 takes over")


def test_roll_back_does_not_undo_other_settings_than_those_it_was_opened_on(server, visit, puppet):
    server.client.start("b", server.add(puppet()))
    server.client.set("b", max_queue=10)
    page = visit(server.url, "backends/b/switch")
    press(page, "Roll back")
    server.client.set("b", max_queue=20)
    press(page.get_by_role("dialog"), "Roll back")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("has changed")
    assert settled(server)["settings"]["max_queue"] == 20


def test_the_choices_under_more_hold_for_one_switch(server, visit, puppet, name):
    def switch_to(version):
        page.get_by_role("combobox").select_option(f"{name}:{version}")
        with page.expect_response("**/switch?*") as reply:
            press(page, "Switch")
        expect(page.locator("form")).not_to_have_attribute("aria-busy", "true")
        settled(server)
        sent = reply.value.request.post_data_json
        return sent["force"], sent["strategy"], sent["min_agreement"]

    server.client.start("b", server.add(puppet()))
    server.add(puppet(mark=2))
    page = visit(server.url, "backends/b/switch")
    more = page.get_by_text("More", exact=True)
    more.click()
    page.get_by_label("Skip the replay").check()
    page.get_by_label("Unload the old version first").check()
    page.get_by_label("Least agreement").fill("50")
    more.click()
    assert switch_to(2) == (True, "replace", 0.5)  # The server refuses force with min_agreement.
    expect(page.get_by_label("Skip the replay")).to_be_visible()
    page.get_by_label("Least agreement").fill("")
    more.click()
    assert switch_to(2) == (True, "replace", None)
    assert switch_to(1) == (False, "overlap", None)

    more.click()
    page.get_by_label("Least agreement").fill("50")
    more.click()
    assert switch_to(2) == (False, "overlap", 0.5)
    assert switch_to(2) == (False, "overlap", None)


def test_the_name_given_to_a_failed_import_stays_in_sight(server, visit, tmp_path):
    (tmp_path / "notes.txt").write_text("no model")
    page = visit(server.url, "models")
    page.get_by_text("Name the next import").click()
    page.get_by_label("Name", exact=True).fill("chosen")
    page.get_by_text("Name the next import").click()
    page.get_by_label("Choose files").set_input_files(tmp_path / "notes.txt")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.get_by_label("Name", exact=True)).to_be_visible()


def test_warnings_of_a_version_and_of_its_load_are_shown_as_text(server, visit, folder, name):
    def add_a_warning(route):
        status = route.fetch().json()
        route.fulfill(json=status | {"facts": {"warnings": ["<b>num_beams</b> is ignored"]}})

    version = server.client.import_model(
        folder({"handler.py": bundles.PUPPET, "model.yaml.txt": "task: custom"}), name=name
    )
    [warning] = version["warnings"]
    server.client.start("b", name)
    page = visit(server.url, "models")
    expect(page.locator(".warning")).to_have_text([f"{name}:1: {warning}"])
    page.route("**/api/v1/backends/b", add_a_warning)
    page.get_by_role("link", name="b", exact=True).click()
    expect(page.locator(".warning")).to_have_text([warning, "<b>num_beams</b> is ignored"])
    page.unroute_all(behavior="ignoreErrors")


@pytest.mark.parametrize("verb", ["Stop", "Restart"])
def test_stop_and_restart_do_not_reach_another_version_than_they_named(server, visit, puppet, name, verb):
    server.client.start("b", server.add(puppet()))
    page = visit(server.url, "backends/b")
    press(page, verb)
    expect(page.get_by_role("dialog")).to_contain_text(f"{name}:1")
    server.client.switch("b", server.add(puppet(mark=2)))
    pids = server.pids("b")
    expect(confirm(page, verb).get_by_role("alert")).to_contain_text("b has changed")
    assert server.pids("b") == pids


@pytest.mark.parametrize(("action", "verb"), [("Delete", "Delete"), ("Tune", "Save"), ("Annotate", "Save")])
def test_other_content_under_a_versions_name_is_left_alone(server, visit, puppet, name, action, verb):
    server.add(puppet())
    page = visit(server.url, "models")
    press(page, f"{action} {name}:1")
    expect(page.get_by_role("dialog")).to_be_visible()
    server.client.delete_model(f"{name}:1")
    other = server.client.import_model(puppet(mark=2), version="1")
    expect(confirm(page, verb).get_by_role("alert")).to_contain_text(f"{name}:1 has changed")
    assert server.client.model(name) == other


def test_a_second_enter_stops_nothing(server, visit, puppet):
    server.client.start("b", server.add(puppet()))
    page = visit(server.url, "backends/b")
    page.get_by_role("button", name="Stop").press("Enter")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert server.client.backend("b")["state"] == "Running"


def test_a_dialog_cannot_be_cancelled_once_its_request_is_on_the_way(server, visit, puppet, name):
    server.add(puppet())
    page, held = visit(server.url, "models"), []
    page.route(
        f"**/{name}/1",
        lambda route: held.append(route) if route.request.method == "DELETE" else route.continue_(),
    )
    press(page, f"Delete {name}:1")
    dialog = confirm(page, "Delete")
    wait_until(lambda: page.title() and held)  # Routes are handled only during a call to the page.
    press(dialog, "Cancel")
    page.keyboard.press("Escape")
    assert dialog.is_visible()
    held[0].continue_()
    expect(page.get_by_role("status")).to_have_text(f"Deleted {name}:1.")


def test_a_refusal_is_shown_even_if_the_browser_has_closed_its_dialog(server, visit, puppet, name):
    server.client.start("b", server.add(puppet()))
    page, held = visit(server.url, "models"), []
    press(page, f"Delete {name}:1")
    page.route(
        f"**/{name}/1",
        lambda route: held.append(route) if route.request.method == "DELETE" else route.continue_(),
    )
    dialog = confirm(page, "Delete")
    wait_until(lambda: page.title() and held)
    dialog.evaluate("dialog => dialog.close()")  # As a second Escape does, which a page cannot prevent.
    expect(page.locator("dialog")).to_have_count(0)
    held[0].continue_()
    expect(page.get_by_role("status")).to_contain_text('active on the backend "b"')


def test_an_action_that_has_worked_is_not_failed_by_the_refresh_after_it(server, visit, puppet, name):
    server.add(puppet())
    page = visit(server.url, "models")
    press(page, f"Delete {name}:1")
    page.route("**/api/v1/backends", lambda route: route.abort())
    expect(confirm(page, "Delete")).to_have_count(0)
    expect(page.get_by_role("status")).to_have_text(f"Deleted {name}:1.")


def test_an_import_says_so_if_the_dialog_to_serve_it_cannot_open(server, visit, puppet, name):
    page = visit(server.url)
    page.route("**/api/v1/plugins", lambda route: route.abort())
    page.get_by_label("Choose a folder").set_input_files(puppet())
    expect(page.get_by_role("status")).to_contain_text(
        f"{name}:1 is stored, but the dialog to serve it did not open. The server does not answer."
    )
