import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import program

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        # No name but this machine's own resolves, so the browser itself contacts nobody.
        only_local = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[only_local, "--disable-quic"])


def is_harmless(said):
    return said.type not in ("error", "warning") or said.text.startswith("Failed to load resource")


@pytest.fixture
def visit(browser):
    """Opens a console. A script's error, a breach of the policy or a request for elsewhere fails the test."""
    contexts, faults = [], []

    def open_page(url, place="", **options):
        contexts.append(browser.new_context(**options))
        page, own = contexts[-1].new_page(), (url, "blob:")
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.on(
            "console",
            lambda said: is_harmless(said) or faults.append(said.text),
        )
        page.goto(f"{url}/#/{place}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def gate(tmp_path):
    """A version with this gate loads only while the file exists, as it does at first."""
    (tmp_path / "gate").touch()
    return tmp_path / "gate"
