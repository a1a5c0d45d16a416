"""The Switch view shows what a version will be judged by, and how it was judged."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.console.pages import begin, card, fact, press, settled, steps

pytestmark = pytest.mark.slow

HTML = '<img src=x onerror="alert(1)">'
LABEL = "<b>odd</b>"
NOTHING = "There is nothing to judge a new version by"

# It answers input n with "even" or LABEL, or with n + `offset`. From 100 on, it waits for its `gate`.
PARITY = f"""
import time
from pathlib import Path

class Model:
    def __init__(self, context):
        self.options = context.options

    def predict(self, items, contexts):
        return [self.answer(int(item.split()[0])) for item in items]

    def answer(self, n):
        while n >= 100 and "gate" in self.options and not Path(self.options["gate"]).exists():
            time.sleep(0.01)
        if "offset" in self.options:
            return n + self.options["offset"]
        start, stop = self.options.get("wrong", (0, 0))
        return "wrong" if start <= n < stop else ["even", "{LABEL}"][n % 2]
"""


@pytest.fixture
def parity(server, folder, name):
    """Adds a version of `PARITY` with the given options."""

    def add(**options):
        declared = json.dumps({"name": name, "options": options})
        return server.add(folder({"handler.py": PARITY, "model.yaml": declared}))

    return add


@pytest.fixture
def give_set(server, tmp_path):
    def give(rows, metric="accuracy"):
        expected = range(rows) if metric == "mae" else [["even", LABEL][n % 2] for n in range(rows)]
        lines = [json.dumps({"input": f"{n} {HTML}", "expected": each}) for n, each in enumerate(expected)]
        (tmp_path / "set.jsonl").write_text("\n".join(lines))
        server.client.set_evaluation("b", tmp_path / "set.jsonl", metric=metric)

    return give


def cells(within, title):
    return within.get_by_role("group", name=title).locator("tbody tr").first.locator("th, td")


def test_it_warns_while_there_is_nothing_to_judge_by(server, visit, parity):
    server.client.start("b", parity())
    page = visit(server.url, "backends/b/switch")
    warning = page.locator("form .warning")
    expect(warning).to_contain_text(NOTHING)
    expect(warning).to_contain_text("modelbay evaluation b FILE")
    expect(warning).not_to_contain_text("refused")
    server.client.set_policy("b", require_evidence=True)
    expect(warning).to_contain_text("a switch will be refused")
    for item in ("1", "2"):
        server.output("b", item)
    expect(fact(page, "Recent requests")).to_have_text("2 to replay")
    expect(warning).to_have_count(0)


def test_only_the_limits_in_force_are_listed(server, visit, parity, give_set):
    server.client.start("b", parity())
    page = visit(server.url, "backends/b/switch")
    rules = page.get_by_role("list", name="Policy").get_by_role("listitem")
    expect(rules).to_contain_text(["fails 5 of its last 100"])
    expect(rules).to_have_count(1)
    expect(page.get_by_text("Change the policy under Settings")).to_be_visible()

    give_set(20)
    server.client.set_policy(
        "b", min_score=0.9, min_agreement=0.95, max_latency_ratio=1.5, probation=60, max_failures=3
    )
    expect(rules).to_have_text(
        [
            "Its accuracy must be 0.9 or better.",
            "Its accuracy may be at most 0.02 below the old version's.",
            "At least 95% of its answers must match the old version's, unless the evaluation passes.",
            "It may take at most 1.5 times as long as the old version.",
            "Every switch has at least 60 s of probation.",
            re.compile("fails 3 of its last 100"),
        ]
    )
    expect(fact(page, "Evaluation set")).to_have_text("20 rows with 2 labels, scored by accuracy")
    expect(page.get_by_text(NOTHING)).to_have_count(0)


def test_a_refused_switch_shows_its_scores_and_rows_as_text(server, visit, parity, give_set):
    server.client.start("b", parity(wrong=[198, 200]))
    give_set(200)
    worse = parity(wrong=[1, 62])
    page = visit(server.url, "backends/b/switch", viewport={"width": 360, "height": 800})
    begin(page, "Switch", worse)
    report = card(page, "Evaluation refused")
    expect(fact(report, "Old score")).to_have_text("0.99")
    expect(fact(report, "New score")).to_have_text("0.695")
    expect(fact(report, "Difference")).to_have_text("-0.295, worse")
    expect(fact(report, "Rows changed")).to_have_text("61 worse, 2 better")
    evaluation = settled(server)["rollout"]["evaluation"]
    expect(fact(report, "95% interval")).to_have_text("{:+.3g} to {:+.3g}".format(*evaluation["interval"]))
    expect(page.get_by_role("alert")).to_contain_text(
        "max_score_drop is 0.02. To switch anyway, skip the checks, under More."
    )

    first = evaluation["regressions"][0]
    assert "<img src=x onerror=" in first["input"]
    expect(cells(report, "Rows that got worse")).to_have_text(
        [first["row"], first["input"], first["expected"], first["expected"], "wrong"]
    )
    expect(report.get_by_role("group", name="Rows that got worse").locator("tbody tr")).to_have_count(50)
    expect(report.get_by_text("and 11 more")).to_be_visible()
    expect(cells(report, "Right answers by label")).to_have_text([LABEL, "100", "99%", "69%"])
    report.get_by_text("What improved").click()
    expect(cells(report, "Rows that got better").nth(3)).to_have_text("wrong")
    expect(page.locator("main img, main b")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.get_by_text("More", exact=True).click()
    page.get_by_label("Skip the replay, the evaluation and the policy").check()
    press(page, "Switch")
    expect(card(page, "Evaluation skipped")).to_contain_text("force was given")
    assert settled(server)["model"]["version"] == "2"


def test_a_small_set_is_said_to_be_too_small_to_tell(server, visit, parity, give_set):
    server.client.start("b", parity(wrong=[0, 1]))
    give_set(10)
    server.client.switch("b", parity(wrong=[1, 2]))
    page = visit(server.url, "backends/b/switch")
    report = card(page, "Evaluation passed too small to tell")
    expect(report.locator(".warning")).to_contain_text("with 10 rows")
    expect(fact(report, "Difference")).to_have_text("None")
    replay = card(page, "Replay of recent requests skipped")  # It was timed on the set's rows.
    expect(fact(replay, "Latency")).to_have_text(re.compile(r"^[\d.]+ times the old"))


def test_a_lower_error_is_better(server, visit, parity, give_set):
    server.client.start("b", parity(offset=2))
    give_set(20, "mae")
    server.client.switch("b", parity(offset=0.5))
    page = visit(server.url, "backends/b/switch")
    expect(fact(page, "Metric")).to_have_text("mae, lower is better")
    expect(fact(page, "Difference")).to_have_text("-1.5, better")
    expect(page.get_by_text("Its mae may be at most 2% above the old version's.")).to_be_visible()


def test_compare_reports_and_changes_nothing(server, visit, parity, give_set, name):
    server.client.start("b", parity())
    give_set(20)
    server.output("b", f"3 {HTML}")
    worse, same = parity(wrong=[0, 10]), parity(wrong=[50, 60])
    page = visit(server.url, "backends/b/switch")
    expect(steps(page).last).to_have_text("Running")
    before = steps(page).all_text_contents()
    begin(page, "Compare", worse)
    expect(card(page, "Comparison refused")).to_contain_text(f"{worse} would be refused")
    expect(fact(page, "New score")).to_have_text("0.5")
    expect(cells(page, "Answers that differ")).to_contain_text(["<img src=x", LABEL, "wrong"])
    expect(steps(page)).to_have_text(before)
    begin(page, "Compare", same)
    expect(card(page, "Comparison passed")).to_contain_text(f"{same} would pass")
    expect(fact(page, "New score")).to_have_text("1")
    assert settled(server)["model"]["version"] == "1"

    press(page, "Dismiss")
    expect(fact(page, "New score")).to_have_count(0)
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".timeline .mark")).to_have_text(["compare", "compare"])


@pytest.mark.parametrize("action", ["Switch", "Compare"])
def test_scoring_shows_its_progress_and_cancel_never_steps_back(
    server, visit, parity, give_set, tmp_path, action
):
    server.client.start("b", parity())
    server.client.switch("b", parity(wrong=[0, 1]))
    give_set(200)
    stuck = parity(gate=str(tmp_path / "gate"))
    page = visit(server.url, "backends/b/switch")
    begin(page, action, stuck)
    other = visit(server.url, "backends/b/switch")  # It has not begun it, and must know all the same.
    for each in (page, other):
        label = re.compile(rf"Scoring {stuck}: \d+ of 200 rows")
        expect(each.get_by_role("progressbar", name=label)).to_have_attribute("max", "200")
        expect(each.get_by_role("button", name="Roll back")).to_have_count(1 if action == "Switch" else 0)
    with other.expect_request("**/cancel"):
        press(other, "Cancel")
    expect(page.get_by_role("progressbar")).to_have_count(0)
    (tmp_path / "gate").touch()
    expect(page.get_by_text("cancelled on request")).to_be_visible()
    assert settled(server)["model"]["version"] == "2"
    expect(page.get_by_role("button", name="Roll back")).to_be_visible()


def test_the_policys_probation_ends_early_only_by_force(server, visit, parity):
    server.client.start("b", parity())
    server.client.set_policy("b", probation=600)
    new = parity(wrong=[0, 1])
    page = visit(server.url, "backends/b/switch")
    begin(page, "Switch", new)
    expect(page.get_by_role("heading", name="Last change probation")).to_be_visible()
    press(page, "Keep it now")
    dialog = page.get_by_role("dialog")
    press(dialog, "Keep")
    expect(dialog.get_by_role("alert")).to_have_text(
        "the policy asks for 600 s of probation. To promote it anyway, force it."
    )
    dialog.get_by_label("Force it").check()
    press(dialog, "Keep")
    expect(page.get_by_role("heading", name="Last change succeeded")).to_be_visible()


def test_a_promotion_that_the_set_refuses_is_reported_and_can_be_forced(server, visit, parity, give_set):
    server.client.start("b", parity())
    server.client.switch("b", parity(wrong=[0, 10]), shadow=True)
    give_set(20)
    page = visit(server.url, "backends/b/switch")
    press(page, "Promote")
    press(page.get_by_role("dialog"), "Promote")
    expect(fact(card(page, "Evaluation refused"), "New score")).to_have_text("0.5")
    expect(page.get_by_text("force it, under Promote.")).to_be_visible()
    press(page, "Promote")
    page.get_by_label("Force it").check()
    press(page.get_by_role("dialog"), "Promote")
    expect(page.get_by_role("heading", name="Last change succeeded")).to_be_visible()
    assert settled(server)["model"]["version"] == "2"


def test_a_trial_shows_deaths_overload_timing_and_warnings(server, visit, parity):
    def add_findings(route):
        status = route.fetch().json()
        timing = {"requests": 8, "active_ms": 4, "candidate_ms": 10, "ratio": 2.5}
        status["rollout"]["trial"] |= {"deaths": 2, "overloaded": 7, "timing": timing, "warnings": [LABEL]}
        route.fulfill(json=status)

    server.client.start("b", parity())
    server.client.switch("b", parity(wrong=[0, 1]), shadow=True)
    page = visit(server.url, "backends/b/switch")
    page.route("**/api/v1/backends/b", add_findings)
    trial = card(page, "Side by side")
    expect(fact(trial, "Its workers died")).to_have_text("2")
    expect(fact(trial, "Lost to overload")).to_have_text("7, not held against it")
    expect(fact(trial, "Latency")).to_have_text("2.5 times the old")
    expect(fact(trial, "Median of 8 timed")).to_have_text("4 ms old, 10 ms new")
    expect(trial.locator(".warning")).to_have_text([LABEL])
    page.unroute_all(behavior="ignoreErrors")


@pytest.mark.parametrize("change", ["policy", "settings", "set", "tuned", "deleted"])
def test_a_comparison_goes_with_what_it_was_judged_by(server, visit, parity, give_set, change):
    server.client.start("b", parity())
    version = parity(wrong=[0, 5])
    page = visit(server.url, "backends/b/switch")
    begin(page, "Compare", version)
    verdict = page.get_by_text(f"{version} would pass")
    expect(verdict).to_be_visible()
    if change == "policy":
        server.client.set_policy("b", min_agreement=0.9)
    elif change == "settings":
        server.client.set("b", options={"offset": 1})
    elif change == "set":
        give_set(10)
    elif change == "tuned":
        server.client.set_distro(version, threshold=0.9)
    else:
        server.client.delete_model(version)
    expect(verdict).to_have_count(0)
    expect(page.locator("#trouble")).to_be_hidden()
