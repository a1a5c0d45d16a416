"""Editing a version's distro and metadata, alone and beside someone else."""

import pytest
from playwright.sync_api import expect

from tests import bundles
from tests.console.pages import confirm, fact, press

pytestmark = pytest.mark.slow

MODEL = {"model.onnx": bundles.onnx_model().SerializeToString()}
LABELS = {"model.yaml": "labels: [cat, dog]"}


@pytest.fixture
def tuning(server, visit, folder, name):
    """Opens the dialog, for a new version of these files."""

    def start(files=MODEL | LABELS, *, is_served=False, action="Tune"):
        version = server.add(folder(files), name)
        if is_served:
            server.client.start("b", version)
        page = visit(server.url, "models")
        press(page, f"{action} {version}")
        expect(page.get_by_role("dialog")).to_be_visible()
        return page

    return start


def saved(page):
    expect(confirm(page, "Save")).to_have_count(0)


@pytest.mark.parametrize(
    ("files", "is_served", "effect"),
    [
        (MODEL | LABELS, True, "On b, this holds from the next request on."),
        (MODEL, True, "On b, this changes no answer, unless the bundle's own code reads"),
        ({"handler.py": bundles.PUPPET} | LABELS, True, "On b, this changes no answer"),
        (MODEL | LABELS, False, "No backend has loaded this version."),
    ],
)
def test_tune_says_whether_the_answers_will_change(tuning, files, is_served, effect):
    page = tuning(files, is_served=is_served)
    expect(page.get_by_role("dialog")).to_contain_text(effect)
    page.get_by_role("spinbutton").last.fill("0.5")
    saved(page)
    expect(page.get_by_role("status")).to_contain_text(f"Saved. {effect}")


def test_tune_does_not_call_a_canary_active(server, visit, folder, name):
    server.client.start("b", server.add(folder(MODEL | LABELS), name))
    server.client.switch("b", canary := server.add(folder(MODEL | LABELS | {"note": "2"}), name), canary=10)
    page = visit(server.url, "models")
    press(page, f"Tune {canary}")
    effect = "This version is a candidate, and active nowhere."
    expect(page.get_by_role("dialog")).to_contain_text(effect)
    page.get_by_label("Threshold of cat").fill("0.5")
    saved(page)
    expect(page.get_by_role("status")).to_contain_text(f"Saved. {effect}")


def test_the_effect_that_is_reported_is_the_one_at_saving(server, tuning, folder, name):
    page = tuning(is_served=True)
    page.get_by_label("Threshold of cat").fill("0.5")
    server.client.switch("b", server.add(folder(MODEL | LABELS | {"note": "2"}), name))
    saved(page)
    expect(page.get_by_role("status")).to_contain_text("Saved. No backend has loaded this version.")


def test_no_effect_is_reported_if_the_backends_cannot_be_read(server, tuning, name):
    page = tuning(is_served=True)
    page.get_by_label("Threshold of cat").fill("0.5")
    page.route("**/api/v1/backends", lambda route: route.abort())
    saved(page)
    expect(page.get_by_role("status")).to_have_text("Saved.")
    assert server.client.model(name)["threshold"] == [0.5, 0]


@pytest.mark.parametrize("threshold", ["50", "-1"])
def test_a_threshold_beyond_0_to_1_is_taken_only_for_raw_scores(server, tuning, name, threshold):
    page = tuning()
    dog = page.get_by_label("Threshold of dog")
    dog.fill(threshold)
    page.get_by_label("Find a label").fill("cat")
    confirm(page, "Save")
    expect(dog).to_be_focused()
    assert server.client.model(name)["threshold"] is None
    page.get_by_label("Its scores are not between 0 and 1").check()
    saved(page)
    assert server.client.model(name)["threshold"] == [0, float(threshold)]
    press(page, f"Tune {name}:1")
    expect(page.get_by_label("Its scores are not between 0 and 1")).to_be_checked()


def test_enter_in_a_field_saves_nothing(server, tuning, name):
    page = tuning()
    page.get_by_label("Threshold of cat").fill("0.1")
    for label in ("Find a label", "Threshold of cat", "Name of cat"):
        page.get_by_label(label).press("Enter")
    page.get_by_label("Threshold of dog").fill("0.2")
    page.get_by_role("button", name="Save").press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert server.client.model(name)["threshold"] == [0.1, 0.2]
    assert [entry["action"] for entry in server.client.audit(name)] == ["edit", "import"]


def test_two_people_who_tune_different_labels_keep_both_edits(server, tuning, name):
    page = tuning()
    server.client.set_distro(name, threshold={"dog": 0.7}, mapping={"cat": "kitten"})
    page.get_by_label("Threshold of cat").fill("0.2")
    page.get_by_label("Name of dog").fill("puppy")
    saved(page)
    version = server.client.model(name)
    assert (version["threshold"], version["mapping"]) == ([0.2, 0.7], ["kitten", "puppy"])


def test_someone_elses_edit_of_the_same_label_is_shown_before_it_is_replaced(server, tuning, name):
    page = tuning()
    server.client.set_distro(name, threshold={"dog": 0.7})
    page.get_by_label("Threshold of dog").fill("0.2")
    expect(confirm(page, "Save").get_by_role("alert")).to_contain_text("set the threshold of dog to 0.7")
    assert server.client.model(name)["threshold"] == [0, 0.7]
    saved(page)
    assert server.client.model(name)["threshold"] == [0, 0.2]


def test_an_edit_that_comes_after_the_dialogs_last_look_is_kept_too(server, tuning, name):
    def edit_first(route):
        if route.request.method == "PATCH":
            server.client.set_distro(name, threshold={"dog": 0.7})
        route.continue_()

    page = tuning()
    page.route(f"**/models/{name}/1", edit_first)
    page.get_by_label("Threshold of cat").fill("0.2")
    expect(confirm(page, "Save").get_by_role("alert")).to_contain_text("has been changed since")
    saved(page)
    assert server.client.model(name)["threshold"] == [0.2, 0.7]


def test_metadata_is_shown_and_only_the_edited_keys_change(server, tuning, name):
    files = MODEL | {"model.yaml": "metadata: {run: a7, f1: 1.0, old: x}"}
    page = tuning(files, is_served=True, action="Annotate")
    text = page.get_by_label("Metadata, as JSON")
    expect(text).to_have_value('{\n  "run": "a7",\n  "f1": 1.0,\n  "old": "x"\n}')
    server.client.set_metadata(name, {"run": "b8"})
    text.fill("[")
    expect(confirm(page, "Save").get_by_role("alert")).to_contain_text("not valid JSON")
    text.fill('{"run": "a7", "f1": 1.0, "loss": 2.0}')
    saved(page)
    assert repr(server.client.model(name)["metadata"]) == "{'run': 'b8', 'f1': 1.0, 'loss': 2.0}"
    expect(page.get_by_role("row").filter(has_text="run: b8")).to_be_visible()
    page.get_by_role("link", name="b", exact=True).click()
    expect(fact(page, "run")).to_have_text("b8")
