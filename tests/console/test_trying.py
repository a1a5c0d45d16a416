"""Requests from the console, and how their answers are drawn."""

import json
import subprocess

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.fakes import ticker
from tests.servers import Server, environment, program

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>'\"</pre><b>$(id)&amp;"
ECHO = "class Model:\n    def predict(self, items, contexts):\n        print(*items)\n        return items"
DETECTOR = """
    class Model:
        def predict(self, items, contexts):
            sizes = [context.image(item).size for item, context in zip(items, contexts)]
            boxes = [{"xmin": w / 2, "ymin": 0, "xmax": w, "ymax": h / 4} for w, h in sizes]
            return [[{"label": contexts[0].parameters["name"], "score": 0.5, "box": box}] for box in boxes]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    running = Server(
        tmp_path_factory.mktemp("server"), PYTHONPATH=ticker.install(tmp_path_factory.mktemp("p"))
    )
    yield running
    running.kill()


@pytest.fixture
def trying(server, visit, folder, name):
    def start(files, lazy=False, **metadata):
        server.client.start(
            "b", server.add(folder({"model.yaml": json.dumps(metadata), **files}), name), lazy=lazy
        )
        return visit(server.url, "backends/b/try")

    return start


def send(page):
    page.get_by_role("button", name="Send", exact=True).click()


def by_curl(page, folder):
    program("curl")
    line = page.get_by_label("Command").inner_text()
    return subprocess.check_output(line, shell=True, cwd=folder, env=environment(no_proxy="*"), text=True)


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
    for _ in range(2):  # It has learnt the task by then.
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


def test_a_chat_streams_remembers_and_stops(trying, server, tmp_path):
    page = trying(ticker.bundle("<b>é"))
    turns = page.get_by_role("log").locator("p")
    page.get_by_label("Message").fill(str(gate := tmp_path / "gate"))
    page.keyboard.press("Enter")
    expect(turns).to_have_text([str(gate), "<b>é"])
    gate.touch()
    expect(turns.last).to_have_text("<b>é<b>é")
    expect(page.locator("form[aria-busy]")).to_have_count(0)
    page.get_by_label("Message").fill(str(gate))
    assert by_curl(page, tmp_path).endswith("data: [DONE]\n\n")

    page.get_by_label("Message").fill(str(later := tmp_path / "later"))
    with page.expect_request("**/chat/completions") as sent:
        send(page)
    assert [each["content"] for each in sent.value.post_data_json["messages"]] == [
        str(gate),
        "<b>é<b>é",
        str(later),
    ]
    expect(turns).to_have_count(4)
    expect(turns.last).to_have_text("<b>é")
    page.get_by_role("button", name="Stop writing").click()
    expect(page.locator("form[aria-busy]")).to_have_count(0)
    later.touch()
    page.get_by_label("Message").fill("bad")
    send(page)
    expect(page.get_by_role("alert")).to_contain_text("a bad prompt")
    expect(page.get_by_label("Message")).to_have_value("bad")
    expect(turns.last).to_have_text("<b>é")


def test_a_chat_takes_a_picture_a_schema_and_tools(server, visit, tmp_path):
    from tests.backends.image_text_models import image_text, picture
    from tests.backends.language.schemas import record, tool

    image_text(tmp_path / "m", "llava")
    picture(1).save(tmp_path / "a.png")
    server.client.start("b", server.add(tmp_path / "m"))
    page = visit(server.url, "backends/b/try", viewport={"width": 360, "height": 700})
    log = page.get_by_role("log")
    page.get_by_text("Schema, tools and more").click()
    page.get_by_label("Tools, as JSON").fill("{}")
    page.get_by_label("Message").fill("Look.")
    send(page)
    expect(page.get_by_role("alert")).to_contain_text("must be a JSON list")

    page.get_by_label("Tools, as JSON").fill(json.dumps([tool("show", record(text={"const": MARKUP}))]))
    page.get_by_label("It must call a tool").check()
    page.get_by_label("Other settings").fill('{"parallel_tool_calls": false}')
    page.get_by_label("Pictures").set_input_files(tmp_path / "a.png")
    expect(page.get_by_label("Command")).to_contain_text("data:image/png")
    send(page)
    call = f"show({json.dumps({'text': MARKUP})})"
    expect(log.locator("p.mono")).to_have_text(call)
    assert log.get_by_alt_text("a.png").bounding_box()["width"] == 40

    page.get_by_label(f"Result of {call}").fill("Shown.")
    page.get_by_label("Tools, as JSON").fill("")
    page.get_by_label("JSON schema").fill(json.dumps(record(done={"const": True})))
    with page.expect_request("**/chat/completions") as sent:
        send(page)
    expect(log).to_contain_text('{"done": true}')
    asked, called, result = sent.value.post_data_json["messages"]
    assert [part["type"] for part in asked["content"]] == ["image_url", "text"]
    assert result == {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "Shown."}
    expect(page.get_by_label("Result of")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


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
