"""Requests from the console, and how their answers are drawn."""

import json

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.console.try_tab import ECHO, MARKUP, PHONE, answer_of, by_curl, download, send, visit_logs
from tests.servers import wait_until

pytestmark = pytest.mark.slow

DETECTOR = """
    class Model:
        def predict(self, items, contexts):
            sizes = [context.image(item).size for item, context in zip(items, contexts)]
            boxes = [{"xmin": w / 2, "ymin": 0, "xmax": w, "ymax": h / 4} for w, h in sizes]
            return [[{"label": contexts[0].parameters["name"], "score": 0.5, "box": box}] for box in boxes]
"""


@pytest.fixture
def add(server, folder, name):
    return lambda files, **metadata: server.add(folder({"model.yaml": json.dumps(metadata), **files}), name)


@pytest.fixture
def trying(server, visit, add):
    def start(files, lazy=False, **metadata):
        server.client.start("b", add(files, **metadata), lazy=lazy)
        return visit(server.url, "backends/b/try")

    return start


def test_json_starts_from_the_example_and_each_shape_of_answer_is_drawn(trying, tmp_path):
    page = trying({"handler.py": ECHO}, examples=[{"input": [1.0, 2**53 + 1], "parameters": {"a": 1}}])
    request, answer = page.get_by_label("Request"), page.locator("[aria-live]")
    with page.expect_request("**/predict") as sent:
        send(page)
    assert sent.value.post_data == '{ "input": [1.0, 9007199254740993], "parameters": { "a": 1 } }'
    expect(answer).to_contain_text("9007199254740993")

    def ask(value):
        request.fill(json.dumps({"input": value}))
        send(page)

    ask([{"label": MARKUP, "score": 0.75}, {"label": "b", "score": 0.25}])
    expect(answer.get_by_role("listitem")).to_have_text([f"{MARKUP}75%", "b25%"])
    first, second = (each.bounding_box()["width"] for each in answer.locator("rect").all())
    assert first == pytest.approx(3 * second, abs=1)
    assert json.loads(by_curl(page, tmp_path))["output"][0]["label"] == MARKUP
    ask({"id": 2**63 - 1})
    expect(answer.get_by_role("group", name="JSON")).to_contain_text(str(2**63 - 1))
    ask([0.5] * 64)
    expect(answer).to_contain_text("64 numbers, with a norm of 4.000")
    ask({"answers": {"angry": {"noul": 0.2}, "desk": {"probabilities": {"sales": 1}}}})
    expect(answer.get_by_role("listitem")).to_have_text(["true20%", "sales100%"])
    for text, words in (("{", "not valid JSON"), ('{"inptu": 1}', 'did you mean "input"')):
        request.fill(text)
        send(page)
        expect(page.get_by_role("alert")).to_contain_text(words)


def test_entities_are_marked_in_the_text_also_by_a_backend_that_has_to_wake(trying):
    found = '[[{"entity_group": "PER", "score": 1, "start": 2, "end": 5}]]'
    page = trying(
        {"handler.py": f"class Model:\n    def predict(self, items, contexts): return {found}"},
        lazy=True,
        examples=[{"input": "Bo"}],
    )
    page.get_by_label("Text to send").fill("😀 Ada wrote")
    send(page)
    expect(page.locator("mark")).to_have_text("AdaPER")
    for _ in range(2):  # A new status leaves the form as it is.
        page.wait_for_event("response", lambda reply: reply.url.endswith("/backends/b"))
    expect(page.get_by_label("Text to send")).to_have_value("😀 Ada wrote")


def test_boxes_lie_on_the_upright_picture(trying, tmp_path):
    (exif := Image.Exif())[0x0112] = 6  # Taken with the camera on its side.
    Image.new("RGB", (1600, 800)).save(file := tmp_path / "it's a; photo, 1.jpg", exif=exif)
    page = trying({"handler.py": DETECTOR}, task="object-detection")
    page.get_by_label("File to send").set_input_files(file)
    page.get_by_label("Parameters").fill(json.dumps({"name": MARKUP}))
    send(page)
    expect(page.locator(".box")).to_have_text(MARKUP)
    picture, box = (page.locator(each).bounding_box() for each in (".picture img", ".box rect"))
    width, height = picture["width"], picture["height"]
    assert height == 2 * width
    expected = {"x": picture["x"] + width / 2, "y": picture["y"], "width": width / 2, "height": height / 4}
    assert box == pytest.approx(expected, abs=6)  # With its outline.
    assert json.loads(by_curl(page, tmp_path))["output"][0]["box"]["xmax"] == 800


def test_an_embedder_of_several_kinds_takes_them_together(trying, tmp_path):
    def with_facts(route):
        facts = {"modalities": ["text", "audio"], "mixed_inputs": True}
        route.fulfill(json=route.fetch().json() | {"facts": facts})

    page = trying({"handler.py": ECHO}, task="embedding")
    page.route("**/backends/b", with_facts)
    page.reload()
    page.get_by_label("Mixed").check()
    page.get_by_label("Text to embed").fill("A bird")
    page.get_by_label("Sound", exact=True).set_input_files(
        {"name": "a", "mimeType": "audio/wav", "buffer": b"abc"}
    )
    expect(page.get_by_label("Command")).to_contain_text("data:audio")
    assert json.loads(by_curl(page, tmp_path))["output"] == {
        "text": "A bird",
        "audio": "data:audio/wav;base64,YWJj",
    }
    send(page)
    expect(page.locator("[aria-live]")).to_contain_text("YWJj")
    expect(page.get_by_label("Video", exact=True)).to_have_count(0)
    page.unroute_all(behavior="ignoreErrors")


def ask(page, value, **more):
    page.get_by_label("Request").fill(json.dumps({"input": value, **more}))
    send(page)


def test_an_answer_goes_with_a_refusal_and_is_marked_once_its_input_is_edited(trying):
    page = trying({"handler.py": ECHO})
    request, answer = page.get_by_label("Request"), answer_of(page)
    for refused, words in (("{", "not valid JSON"), ('{"inptu": 1}', "did you mean")):
        ask(page, "first")
        expect(answer.locator(".said")).to_have_text("first")
        expect(answer.locator(".warning")).to_have_count(0)
        request.fill(refused)
        expect(answer).to_contain_text("This answer is to an earlier input")
        request.fill('{"input": "first"}')
        expect(answer.locator(".warning")).to_have_count(0)
        request.fill(refused)
        send(page)
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(answer).to_have_text("There is no answer, as the request failed.")

    held = []
    page.route("**/predict", lambda route: held.append(route))
    ask(page, "sent")
    expect(answer).to_have_text("Waiting for the answer…")
    request.fill('{"input": "typed meanwhile"}')
    wait_until(lambda: page.title() and held)  # Playwright hands over the route only during a call.
    held[0].continue_()
    expect(answer.locator(".said")).to_have_text("sent")
    expect(answer).to_contain_text("This answer is to an earlier input")


def test_a_switch_marks_the_answer_keeps_what_is_typed_and_brings_the_new_tasks_form(
    trying, server, add, name
):
    page = trying({"handler.py": ECHO}, task="summarization")
    text, answer = page.get_by_label("Text to send"), answer_of(page)
    text.fill("mine")
    send(page)
    expect(answer).to_contain_text(f"{name}:1")
    text.focus()
    old = text.element_handle()
    server.client.switch("b", add({"handler.py": ECHO + " "}, task="summarization"))
    expect(answer).to_contain_text(f"This answer is from {name}:1, and the backend now serves {name}:2.")
    old.wait_for_element_state("hidden")
    expect(text).to_have_value("mine")
    expect(text).to_be_focused()
    send(page)
    expect(answer.locator("small")).to_contain_text(f"{name}:2")
    expect(answer.locator(".warning")).to_have_count(0)

    server.client.switch("b", add({"handler.py": ECHO}, task="question-answering"), force=True)
    expect(page.get_by_text("Its task has changed from summarization to question-answering")).to_be_visible()
    expect(page.get_by_label("Context")).to_be_visible()
    expect(answer).to_have_text("It appears here.")


def test_what_is_typed_or_chosen_outlasts_the_logs_and_text_a_reload(trying, tmp_path):
    (file := tmp_path / "a.txt").write_text("abc")
    page = trying({"handler.py": ECHO}, examples=[{"input": "example"}])
    page.get_by_label("File", exact=True).check()
    page.get_by_label("File to send").set_input_files(file)
    visit_logs(page)
    expect(page.get_by_text("a.txt, 3 B")).to_be_visible()
    page.get_by_label("Text", exact=True).check()
    page.get_by_label("Text to send").fill("mine")
    page.get_by_label("Other parameters").fill('{"a": 1}')
    send(page)
    expect(answer_of(page).locator(".said")).to_have_text("mine")
    visit_logs(page)
    expect(answer_of(page).locator(".said")).to_have_text("mine")
    page.reload()
    expect(page.get_by_label("Text to send")).to_have_value("mine")
    expect(page.get_by_label("Other parameters")).to_have_value('{"a": 1}')
    page.get_by_role("button", name="Reset").click()
    expect(page.get_by_label("Text to send")).to_have_value("example")
    page.get_by_label("Text to send").fill("secret")
    page.evaluate("async () => (await import('./console/trying/state.js')).forgetTyped()")
    page.reload()
    expect(page.get_by_label("Text to send")).to_have_value("example")


def test_a_long_answer_says_how_much_is_left_and_offers_it(trying, tmp_path):
    page = trying({"handler.py": ECHO})
    answer = answer_of(page)

    def show_rest(said, offered):
        expect(answer).to_contain_text(f"{said} are shown.")
        answer.get_by_role("button", name=f"Show the other {offered}", exact=True).click()
        expect(answer).not_to_contain_text("are shown")

    page.get_by_label("Request").fill(json.dumps({"inputs": [f"text {n}" for n in range(60)]}))
    send(page)
    show_rest("50 of 60 answers", "10")
    expect(answer.locator(".said")).to_have_text([f"text {n}" for n in range(60)])
    ask(page, [{"label": f"l{n}", "score": 0.5} for n in range(70)])
    show_rest("50 of 70 scores", "20")
    expect(answer.get_by_role("listitem")).to_have_count(70)
    ask(page, [1] * 5000)
    show_rest("4,096 of 5,000 numbers", "904")
    assert sum(path.get_attribute("d").count("M") for path in answer.locator("path").all()) == 5000
    value = {"long": "word " * 21_000, "last": True}
    ask(page, value)
    show_rest("100,000 of 105,032 characters", "5,032")
    assert json.loads(answer.get_by_role("group", name="JSON").inner_text()) == value
    answer.get_by_text("As JSON").click()
    assert json.loads(download(page, "Download", tmp_path).read_text())["output"] == value


def test_the_curl_line_runs_for_a_long_request_and_for_a_bundles_file(trying, tmp_path):
    page = trying({"handler.py": ECHO, "a.bin": b"\0\1\2"}, examples=[{"file": "a.bin"}])
    download(page, "Download that file", tmp_path)
    assert json.loads(by_curl(page, tmp_path))["output"] == {"b64": "AAEC"}
    page.get_by_label("Text", exact=True).check()
    names = set()
    for text in (f"{MARKUP}\né " * 200, "other " * 900):
        page.get_by_label("Text to send").fill(text)
        names.add(download(page, "Download that file", tmp_path).name)
        assert json.loads(by_curl(page, tmp_path))["output"] == text
    assert len(names) == 2  # Or the browser would rename the second, and curl send the first.


def test_a_handler_gets_no_hint_and_a_made_up_request_says_that_it_is_one(trying):
    page = trying({"handler.py": ECHO}, task="text-classification")
    expect(page.get_by_text("this form is a guess")).to_be_visible()
    assert "top_k" not in page.locator(".trying").inner_html()
    expect(page.get_by_label("Most results")).to_have_count(0)


def test_speech_is_drawn_with_its_language_and_times_that_play(trying, tmp_path):
    from tests.backends.sounds import sweep, written

    segments = [{"start": 0, "end": 1.5, "text": " One."}, {"start": 1.5, "end": 61.26, "text": MARKUP}]
    heard = {"text": " One. Two.", "language": "en", "duration": 61.26, "segments": segments}
    handler = f"class Model:\n    def predict(self, items, contexts): return [{heard!r}]"
    page = trying({"handler.py": handler}, task="automatic-speech-recognition")
    page.set_viewport_size(PHONE)
    send(page)
    expect(page.get_by_role("alert")).to_have_text("Choose a sound or a video first.")
    (file := tmp_path / "a.wav").write_bytes(written(sweep(3, 8000), 8000))
    page.get_by_label("File to send").set_input_files(file)
    send(page)
    answer = answer_of(page)
    expect(answer.locator(".said")).to_have_text("One. Two.")
    expect(answer.locator("dd")).to_have_text(["en", "1:01.3"])
    expect(answer.get_by_role("listitem")).to_have_text(
        ["0:00.0\N{EN DASH}0:01.5 One.", f"0:01.5\N{EN DASH}1:01.3{MARKUP}"]
    )
    answer.get_by_role("button", name="1:01.3").click()
    assert answer.locator("audio").evaluate("audio => audio.currentTime") >= 1.5
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_new_options_mark_the_answer(trying, server):
    page = trying({"handler.py": ECHO}, task="summarization")
    send(page)
    expect(answer_of(page).locator(".said")).to_be_visible()
    server.client.set("b", options={"style": "short"})
    expect(answer_of(page)).to_contain_text("options have changed since this answer")


def test_options_that_were_set_just_before_a_request_do_not_mark_its_answer(trying, server):
    page = trying({"handler.py": ECHO}, task="summarization")
    status = "**/api/v1/backends/b"
    held = []
    expect(page.get_by_label("Text to send")).to_be_visible()
    page.route(status, lambda route: held.append(route), times=1)  # The page polls no more until it goes on.
    wait_until(lambda: page.title() and held)  # Routes are handled only during a call to the page.
    server.client.set("b", options={"style": "short"})
    send(page)
    expect(answer_of(page).locator(".said")).to_be_visible()
    assert answer_of(page).locator(".warning").count() == 0
    with page.expect_request(status):  # The next poll, so the page has drawn this one.
        held[0].continue_()
    assert answer_of(page).locator(".warning").count() == 0
