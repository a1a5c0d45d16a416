"""Models and backends, from an empty server to a rollback."""

import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests import bundles
from tests.console.pages import drop, press
from tests.proxies import nginx
from tests.servers import failures, traffic, wait_until

pytestmark = pytest.mark.slow


def tab_to(page, name):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent") == name:
            return
    raise AssertionError(f"Tab never reaches {name}")


def test_an_empty_server_leads_to_a_first_backend(server, visit, puppet, name):
    source = bundles.write(puppet(), {f"ünï/{'long' * 40}.txt": "x" * 512, "empty": "", ".git/HEAD": "x"})
    page = visit(server.url)
    expect(page.get_by_label("Command")).to_contain_text(f"--url {server.url}")
    drop(page, source)
    page.get_by_label("Backend id").fill("first")
    press(page, "Start")
    expect(page.get_by_role("row", name=re.compile(rf"\d+ Running {name}:1 cpu"))).to_be_visible()
    assert server.add(source) == f"{name}:1"  # The browser has packed the same content as the client does.

    server.output("first", {"print": "a line of the log"})
    page.get_by_role("link", name="Logs").click()
    expect(page.get_by_role("log")).to_contain_text("a line of the log")
    server.output("first", {"print": "and another"})
    expect(page.get_by_role("log")).to_have_text(re.compile(r"^[^a]*a line of the log[^a]*and another$"))

    press(page, "Stop")
    press(page.get_by_role("dialog"), "Stop")
    expect(page.get_by_role("link", name="one of the 1 stored")).to_be_visible()
    assert server.client.backends() == []


def test_a_version_is_imported_tuned_exported_and_deleted(server, visit, tmp_path, name):
    files = {"model.onnx": bundles.onnx_model().SerializeToString(), "model.yaml": "labels: [crane, crane]"}
    (archive := tmp_path / f"{name}.zip").write_bytes(
        bundles.zipped(files | {"more": bytes(range(256)) * 99})
    )
    (tmp_path / "notes.txt").write_text("no model")
    page = visit(server.url, "models")
    page.get_by_label("Choose files").set_input_files(tmp_path / "notes.txt")
    expect(page.get_by_role("alert")).to_contain_text("no runtime recognises the files")

    session = page.context.new_cdp_session(page)
    slowly = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 700}
    session.send("Network.enable")
    session.send("Network.emulateNetworkConditions", slowly)
    drop(page, archive)
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text(f"Imported {name}:1.")
    session.send("Network.emulateNetworkConditions", slowly | {"uploadThroughput": -1})
    version = server.client.model(name)
    expect(page.get_by_role("row", name=version["digest"][7:19])).to_contain_text("25 kB")

    page.get_by_label(f"Delete {name}:1").focus()
    server.upload(bundles.tar(files), name=name)
    expect(page.get_by_label(f"Delete {name}:2")).to_be_visible()
    expect(page.get_by_label(f"Delete {name}:1")).to_be_focused()
    server.client.delete_model(f"{name}:2")

    press(page, f"Tune {name}:1")
    page.get_by_label("Threshold of crane").last.fill("0.25")
    page.get_by_label("Name of crane").first.fill("bird")
    press(page, "Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    tuned = server.client.model(name)
    assert (tuned["threshold"], tuned["mapping"]) == ([0, 0.25], ["bird", "crane"])

    with page.expect_download() as download:
        press(page, f"Export {name}:1")
    exported = download.value.path().read_bytes()

    server.client.start("b", name, lazy=True)
    press(page, f"Delete {name}:1")
    press(page, "Delete")
    expect(page.get_by_role("dialog")).to_contain_text('active on the backend "b"')
    server.client.stop("b")
    press(page, "Delete")
    expect(page.get_by_role("heading", name=name)).to_have_count(0)
    assert server.upload(exported) | {"created": ""} == tuned | {"created": ""}


def test_switches_are_followed_compared_and_decided(server, visit, puppet, name, tmp_path):
    server.client.start("b", server.add(puppet()))
    server.add(puppet(turns=str(tmp_path)))  # It loads, and fails every request.
    server.add(puppet(gate=str(tmp_path / "gate")))
    page = visit(server.url, "backends/b/switch")
    steps = page.get_by_role("list", name="States").locator(".badge")
    expect(page.get_by_role("option")).to_contain_text(["Choose", ":3", ":2", ":1 (active)"])
    expect(page.get_by_role("combobox")).to_have_value("")
    with traffic(server, "b", 2) as results:
        page.get_by_role("combobox").select_option(f"{name}:2")
        press(page, "Switch")
        expect(page.get_by_role("heading", name="Replay of recent requests refused")).to_be_visible()
        expect(page.get_by_role("alert")).to_contain_text("poisoned")

        page.get_by_role("combobox").select_option(f"{name}:3")
        page.get_by_label("as a canary").check()
        page.get_by_label("Canary's share").fill("")
        assert not page.locator("form").evaluate("form => form.checkValidity()")
        page.get_by_label("Canary's share").fill("50")
        press(page, "Switch")
        expect(steps).to_have_text(["Loading"])
        (tmp_path / "gate").touch()
        expect(steps).to_have_text(["Loading", "Loaded", "Running"])
        expect(page.get_by_role("heading", name="Replay of recent requests passed")).to_be_visible()
        expect(page.get_by_role("row", name=f"Version {name}:1 {name}:3")).to_be_visible()
        expect(page.get_by_role("row", name=re.compile(r"Requests [1-9]\S* [1-9]"))).to_be_visible()
        expect(page.get_by_text(re.compile(r"^100% of \d"))).to_be_visible()
        assert server.client.backend("b")["rollout"]["trial"]["percent"] == 50

        press(page, "Promote")
        press(page.get_by_role("dialog"), "Promote")
        expect(steps).to_have_text(["Cleaning", "Cleaned", "Running"])
        assert server.client.backend("b")["model"]["version"] == "3"
        press(page, "Roll back")
        press(page.get_by_role("dialog"), "Roll back")
        expect(page.get_by_role("heading", name="Last change rolled back")).to_be_visible()
        assert server.client.backend("b")["model"]["version"] == "1"

        page.get_by_label("as a shadow").check()
        press(page, "Switch")
        expect(page.get_by_role("heading", name="Last change shadow")).to_be_visible()
        press(page, "Roll back")
        press(page.get_by_role("dialog"), "Roll back")
        expect(page.get_by_role("heading", name="Side by side")).to_have_count(0)
        page.get_by_role("link", name="Overview").click()
        press(page, f"Show all {wait_until(lambda: len(server.pids('b')) == 1 and len(server.states('b')))}")
    marks = ["rollback", "shadow", "rollback", "promote", "canary", "refused"]
    expect(page.locator(".timeline .mark")).to_have_text(marks)
    assert failures(results) == []


def test_the_charts_follow_the_traffic(server, visit, puppet):
    server.client.start("b", server.add(puppet(delay=0.1)))
    page = visit(server.url, "backends/b")
    expect(page.locator(".reading")).to_have_text(["0/s", "mean \N{EN DASH}", "p95 ≈ \N{EN DASH}", "0/s"])
    with traffic(server, "b", 1):
        expect(page.locator(".reading.requests")).to_have_text(re.compile(r"^[4-9](\.\d+)?/s"))
        expect(page.locator(".reading.mean")).to_have_text(re.compile(r"mean 1\d\d ms"))
        expect(page.locator(".reading.p95")).to_have_text(re.compile(r" 24\d ms"))  # In the bucket to 250.
        expect(page.locator(".reading.errors")).to_have_text("0/s")
        server.client.switch("b", server.add(puppet()), force=True)
        expect(page.locator("line.switched")).to_have_count(3)
    with traffic(server, "b", 1, lambda _: "refuse"):
        expect(page.locator(".reading.errors")).to_have_text(re.compile(r"^[1-9]"))


def test_it_works_by_keyboard_with_a_token_behind_a_proxy(launch, visit, puppet, name, tmp_path):
    server = launch("--path-prefix", "/models", MODELBAY_TOKEN="admin", MODELBAY_PREDICT_TOKEN="user")
    server.add(puppet())
    with nginx(tmp_path, server) as url:
        page = visit(url)
        expect(page.get_by_label("Token")).to_be_focused()
        for token, answer in (("wrong", "is wrong"), ("user", "can only predict")):
            page.keyboard.type(f"{token}\n")
            expect(page.get_by_role("alert")).to_contain_text(answer)
            page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type(" admin \n")
        expect(page.get_by_role("heading", name="Backends")).to_be_visible()
        tab_to(page, "Models")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name=name)).to_be_visible()
        tab_to(page, f"Export {name}:1")
        with page.expect_download() as download:
            page.keyboard.press("Enter")
        with tarfile.open(download.value.path()) as archive:
            assert archive.getnames() == ["model.yaml", "handler.py"]
        tab_to(page, f"Serve {name}:1")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Backend id")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator(".summary")).to_contain_text("Running")
        tab_to(page, "Try it")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Request")).to_be_visible()
        tab_to(page, "Send")
        page.keyboard.press("Enter")
        expect(page.get_by_role("group", name="JSON")).to_contain_text('"echo": "I love')
        expect(page.get_by_label("Command")).to_contain_text(f"curl {url}/api/v1/backends/{name}/predict")
        assert "admin" not in page.content()
        page.reload()
        expect(page.get_by_label("Request")).to_be_visible()
        server.stop()
        expect(page.get_by_role("alert")).to_contain_text("out of date")
        press(page, "Forget token")
        assert page.evaluate("sessionStorage.length") == 0
