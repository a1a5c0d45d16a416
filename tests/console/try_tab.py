"""Steps in the console's Try it tab."""

import subprocess

from playwright.sync_api import expect

from tests.servers import environment, program

MARKUP = "<img src=x onerror=alert(1)>'\"</pre><b>$(id)&amp;"
ECHO = "class Model:\n    def predict(self, items, contexts):\n        print(*items)\n        return items"
PHONE = {"width": 360, "height": 700}


def send(page):
    page.get_by_role("button", name="Send", exact=True).click()


def answer_of(page):
    return page.locator(".trying [aria-live]")


def visit_logs(page):
    """Go to the Logs tab, and come back."""
    page.locator(".tabs").get_by_role("link", name="Logs").click()
    expect(page.locator(".trying")).to_have_count(0)
    page.locator(".tabs").get_by_role("link", name="Try it").click()


def by_curl(page, folder):
    program("curl")
    line = page.get_by_label("Command").inner_text()
    return subprocess.check_output(line, shell=True, cwd=folder, env=environment(no_proxy="*"), text=True)


def download(page, label, folder):
    """Save a file under the name that the browser gives it."""
    with page.expect_download() as started:
        page.get_by_role("button", name=label, exact=True).click()
    started.value.save_as(file := folder / started.value.suggested_filename)
    return file
