"""The mark that says how many of a backend's clients get errors."""

import re

import psutil
import pytest
from playwright.sync_api import expect

from tests.fakes import ticker

pytestmark = pytest.mark.slow


def test_a_backend_whose_requests_fail_is_not_green(server, visit, puppet):
    def send(item, times):
        for _ in range(times):
            server.http.post("/api/v1/backends/failing/predict", json={"input": item})

    server.client.start("failing", server.add(puppet()))
    send("poison", 9)
    send("fine", 1)
    page = visit(server.url)
    mark, green = page.get_by_text("% failing"), page.locator(".badge.good")
    expect(mark).to_have_text("90% failing")
    expect(mark).to_have_attribute("title", "9 of the last 10 requests failed, most often with model_error")
    expect(green).to_have_count(0)
    server.client.switch("failing", server.add(puppet(mark=2)), force=True)
    expect(green).to_have_text("Running")
    send("poison", 3)
    expect(mark).to_have_text("100% failing")
    page.get_by_role("link", name="failing", exact=True).click()
    expect(page.locator(".summary")).to_contain_text("100% failing")
    send("fine", 60)
    expect(mark).to_have_count(0)
    send("refuse", 60)
    expect(page.locator(".summary .badge.busy")).to_contain_text("% invalid")


@pytest.mark.parametrize("trial", [{"canary": 100}, {"probation": 600}], ids=["canary", "probation"])
def test_an_error_that_the_old_version_made_up_for_does_not_count(server, visit, puppet, tmp_path, trial):
    [id] = trial
    server.client.start(id, server.add(puppet()))
    server.client.set_policy(id, max_failures=50)
    server.client.switch(id, server.add(puppet(turns=str(tmp_path))), **trial)
    page = visit(server.url)
    expect(page.locator(".rate")).to_have_text("0/s")  # It has taken two samples.
    for _ in range(5):
        server.output(id, "fine")
    server.http.post(f"/api/v1/backends/{id}/predict", json={"input": "poison"})
    expect(page.get_by_text("% failing")).to_have_attribute("title", re.compile("^1 of the last 6 requests"))


def test_a_canarys_broken_stream_counts(launch, visit, folder, name, tmp_path):
    server = launch(PYTHONPATH=ticker.install(tmp_path / "plugin"))
    server.client.start("b", server.add(folder(ticker.bundle("old")), name))
    canary = server.add(folder(ticker.bundle("new")), name)
    server.client.switch("b", canary, canary=100)
    page = visit(server.url)
    expect(page.locator(".rate")).to_have_text("0/s")
    request = {"model": "b", "prompt": str(tmp_path / "never"), "stream": True}
    with server.http.stream("POST", "/v1/completions", json=request) as answer:
        lines = answer.iter_lines()
        assert "new" in next(lines)
        [pid] = [each["pid"] for each in server.client.backend("b")["workers"] if each["model"] == canary]
        psutil.Process(pid).kill()
        assert "worker_crashed" in "".join(lines)
    expect(page.get_by_text("% failing")).to_have_text("100% failing")
