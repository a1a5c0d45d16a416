"""The console reports what has happened, and nothing that has not."""

import re

import pytest
from playwright.sync_api import expect

from tests import bundles
from tests.console.pages import begin, card, confirm, press, settled, steps
from tests.servers import refused, wait_until

pytestmark = pytest.mark.slow


def heading(page, outcome):
    return page.get_by_role("heading", name=f"Last change {outcome}")


def test_a_restart_is_shown_with_its_own_outcome(server, visit, puppet, name, gate, tmp_path):
    server.client.start("b", server.add(puppet()))
    server.client.switch("b", server.add(puppet(gate=str(gate), fuse=str(fuse := tmp_path / "fuse"))))
    page = visit(server.url, "backends/b/switch")
    expect(heading(page, "succeeded")).to_be_visible()
    gate.unlink()
    fuse.touch()
    press(page, "Restart")
    confirm(page, "Restart")
    expect(heading(page, "in progress")).to_be_visible()
    gate.touch()
    expect(heading(page, "failed")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text(f"{name}:2 did not load")
    expect(page.get_by_role("link", name="restart failed")).to_be_visible()
    expect(steps(page)).to_have_text(["Loading", "Running"])

    fuse.unlink()
    with refused("load_failed"):
        wait_until(lambda: not server.client.backend("b")["candidate"])
        server.client.switch("b", server.add(puppet(fail="broken")))
    expect(page.get_by_role("link", name="switch failed")).to_be_visible()
    server.client.restart("b")
    expect(heading(page, "succeeded")).to_be_visible()
    expect(steps(page)).to_have_text(["Loading", "Loaded", "Cleaning", "Cleaned", "Running"])
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_role("link", name="failed")).to_have_count(0)


def test_sleeping_and_waking_are_no_steps_of_the_last_change(server, visit, puppet):
    server.client.start("b", server.add(puppet()))
    server.client.set("b", idle_timeout=0.2)
    wait_until(lambda: server.client.backend("b")["state"] == "Cleaned")
    server.output("b", "wake")
    page = visit(server.url, "backends/b/switch")
    expect(heading(page, "succeeded")).to_be_visible()
    expect(steps(page)).to_have_text(["Running"])


def test_an_import_that_is_cancelled_while_it_is_sent_is_not_stored(server, visit, tmp_path, name):
    files = {"handler.py": bundles.PUPPET, "weights": bytes(1 << 20)}
    (archive := tmp_path / f"{name}.tar").write_bytes(bundles.tar(files))
    page = visit(server.url, "models")
    session = page.context.new_cdp_session(page)
    slowly = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 4000}
    session.send("Network.enable")
    session.send("Network.emulateNetworkConditions", slowly)
    page.get_by_label("Choose files").set_input_files(archive)
    expect(page.get_by_text(re.compile(rf"{name}.tar: .* of "))).to_be_visible()
    press(page, "Cancel")
    expect(page.get_by_text("Cancelled. Nothing was stored.")).to_be_visible()
    with refused("model_not_found"):
        server.client.model(name)


def test_an_import_that_has_arrived_is_never_called_cancelled(server, visit, tmp_path, name):
    (archive := tmp_path / f"{name}.tar").write_bytes(content := bundles.tar({"handler.py": bundles.PUPPET}))

    def deliver_unseen(route):
        """The server gets all of it, and the browser hears nothing of that."""
        sent = {"X-Request-Id": route.request.headers["x-request-id"]}
        server.http.post(route.request.url, content=content, headers=sent)

    page = visit(server.url, "models")
    page.route("**/models?*", deliver_unseen)
    with page.expect_request("**/models?*"):
        page.get_by_label("Choose files").set_input_files(archive)
    expect(page.get_by_role("heading", name=name)).to_be_visible()
    press(page, "Cancel")
    expect(
        page.get_by_text(f"too late to cancel: the server had all of it, and has it as {name}:1")
    ).to_be_visible()
    page.unroute_all(behavior="ignoreErrors")


def test_cancel_is_not_offered_while_the_server_checks_an_import(launch, visit, tmp_path, gate):
    source = f"""
        import time
        from pathlib import Path
        from backends.plugins.hookspecs import hookimpl
        from backends.runtimes.python import Python

        class Slow(Python):
            name = "slow"
            def check(self, bundle):
                while not Path({str(gate)!r}).exists():
                    time.sleep(0.01)

        @hookimpl
        def modelbay_runtimes():
            return [Slow()]
    """
    server = launch(PYTHONPATH=bundles.write(tmp_path / "plugin", bundles.plugin("slow", source)))
    (archive := tmp_path / "m.tar").write_bytes(bundles.tar({"model.yaml": "impl: slow", "a": "a"}))
    gate.unlink()
    page = visit(server.url, "models")
    page.get_by_label("Choose files").set_input_files(archive)
    expect(page.get_by_text("Checking m.tar")).to_be_visible()
    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
    gate.touch()
    expect(page.get_by_role("status")).to_have_text("Imported m:1.")


def test_a_failed_export_says_why(server, visit, folder, name):
    server.add(folder({"handler.py": f"{bundles.PUPPET}\n# {name}"}), name)
    [stored] = [path for path in server.storage.rglob("handler.py") if name in path.read_text()]
    stored.chmod(0o644)
    stored.write_text("damaged")
    page = visit(server.url, "models")
    press(page, f"Export {name}:1")
    expect(page.get_by_role("status")).to_contain_text(f"{name}:1 was not exported. {name}:1 is damaged")


@pytest.mark.parametrize("action", ["Switch", "Compare"])
def test_a_refusal_links_to_its_traceback(server, visit, puppet, name, tmp_path, action):
    server.client.start("b", server.add(puppet()))
    server.output("b", "fine")
    with refused("load_failed"):
        server.client.switch("b", server.add(puppet(fail="an older fault")))
    server.output("b", {"print": "a line\n" * 200})
    version = server.add(puppet(turns=str(tmp_path)))
    page = visit(server.url, "backends/b/switch")
    begin(page, action, version)
    refusal = page.get_by_role("alert").filter(has_text="poisoned")
    expect(refusal).to_be_visible()
    settled(server)
    server.output("b", {"print": "a line\n" * 200})
    refusal.get_by_role("link", name="Show it in the logs").click()
    marked = page.locator(".sought")
    expect(marked.first).to_contain_text("Traceback")
    expect(marked.last).to_contain_text("RuntimeError: poisoned")
    expect(marked.last).to_be_in_viewport()


def test_a_good_restart_is_still_the_last_change_once_the_server_has_started_again(launch, visit, puppet):
    server = launch()
    server.client.start("b", server.add(puppet()))
    with refused("load_failed"):
        server.client.switch("b", server.add(puppet(fail="broken")))
    server.client.restart("b")
    server.stop()
    page = visit(launch().url, "backends/b/switch")
    expect(heading(page, "succeeded")).to_be_visible()
    expect(steps(page)).to_have_text(["Loading", "Loaded", "Cleaning", "Cleaned", "Running"])


def test_a_first_start_that_fails_says_so(server, visit, puppet):
    server.client.start("b", server.add(puppet(fail="broken")), wait=False)
    page = visit(server.url, "backends/b/switch")
    expect(steps(page)).to_have_text(["Loading", "Error"])
    expect(page.get_by_role("alert")).to_contain_text("broken")


def test_a_failed_request_links_to_its_own_traceback_or_to_none(server, visit, folder, name):
    handler = """
        import ctypes, os, signal

        class Model:
            def predict(self, items, contexts):
                if items == ["kill"]:
                    os.kill(os.getpid(), signal.SIGKILL)
                if items == ["crash"]:
                    ctypes.string_at(0)
                raise ValueError(*items)
    """
    server.client.start("b", server.add(folder({"handler.py": handler}), name))
    page = visit(server.url, "backends/b/try")

    def follow(text):
        page.get_by_role("link", name="Try it").click()
        page.get_by_label("Request").fill(f'{{"input": "{text}"}}')
        press(page, "Send")
        link = page.get_by_role("link", name="Show it in the logs")
        expect(link).to_be_visible()
        with refused("model_error"):
            server.output("b", "another caller's")
        link.click()

    follow("mine")
    expect(page.locator(".sought").last).to_contain_text("ValueError: mine")
    follow("kill")
    expect(page.get_by_text("The log has no traceback for that error.")).to_be_visible()
    follow("crash")
    expect(page.locator(".sought").first).to_contain_text("Fatal Python error")


def test_a_failed_import_is_reported_though_its_card_has_gone(server, visit, puppet, tmp_path):
    (tmp_path / "notes.txt").write_text("no model")
    page, held = visit(server.url), []
    expect(page.locator(".drop")).to_be_visible()
    page.route("**/models?*", lambda route: held.append(route))
    page.get_by_label("Choose files").set_input_files(tmp_path / "notes.txt")
    server.client.start("b", server.add(puppet()))
    expect(page.locator(".drop")).to_be_hidden()
    wait_until(lambda: page.title() and held)  # Routes are handled only during a call to the page.
    held[0].continue_()
    expect(page.get_by_role("status")).to_contain_text("The import failed")


def test_a_failed_start_is_not_shown_once_the_backend_has_come_up(launch, visit, puppet, tmp_path):
    (fuse := tmp_path / "fuse").touch()
    server = launch()
    server.client.start("b", server.add(puppet(fuse=str(fuse))), wait=False)
    wait_until(lambda: server.client.backend("b")["state"] == "Error")
    server.stop()
    fuse.unlink()
    page = visit(launch().url, "backends/b/switch")
    expect(steps(page)).to_have_text(["Loading", "Loaded", "Running"])
    expect(card(page, "Last change")).not_to_contain_text("did not load")


def test_a_backend_that_its_own_retry_has_brought_back_shows_that_load(launch, visit, puppet, tmp_path):
    server = launch()
    server.client.start("b", server.add(puppet(fuse=str(fuse := tmp_path / "fuse"))))
    server.stop()
    fuse.touch()
    page = visit(launch().url, "backends/b/switch")
    expect(steps(page)).to_have_text(["Loading", "Error"])
    fuse.unlink()
    expect(steps(page)).to_have_text(["Loading", "Loaded", "Running"], timeout=90_000)  # Retries back off.
    expect(card(page, "Last change")).to_contain_text("(retry)")


def test_an_earlier_failed_switch_does_not_hide_why_the_backend_is_down(launch, visit, puppet, tmp_path):
    fuse = tmp_path / "fuse"
    server = launch()
    server.client.start("b", server.add(puppet(fuse=str(fuse))))
    with refused("load_failed"):
        server.client.switch("b", server.add(puppet(fail="broken")))
    server.stop()
    fuse.touch()
    page = visit(launch().url, "backends/b/switch")
    expect(page.get_by_role("alert")).to_contain_text(["broken", "SIGSEGV"])


def test_the_page_without_backends_learns_of_an_import(launch, visit, puppet):
    server = launch()
    page = visit(server.url)
    expect(page.get_by_text("No model is here yet.")).to_be_visible()
    server.add(puppet())
    expect(page.get_by_role("link", name="one of the 1 stored version(s)")).to_be_visible()
