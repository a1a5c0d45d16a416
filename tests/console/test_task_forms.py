"""Each task's form in the console's Try it tab, and its drawn answer, on tiny models."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests import bundles
from tests.backends import table_models, task_models
from tests.console.try_tab import PHONE, answer_of, by_curl, download, send

pytestmark = pytest.mark.slow

CUT = "Cut an input that is too long"


@pytest.fixture
def serving(server, visit, name):
    def start(source, **settings):
        server.client.start("b", server.add(source, name), **settings)
        return visit(server.url, "backends/b/try", viewport=PHONE)

    return start


def answered(page):
    """Send the form, and give the server's reply once it is drawn."""
    with page.expect_response("**/predict") as reply:
        send(page)
    assert reply.value.ok, reply.value.text()
    expect(answer_of(page).get_by_text("As JSON")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    return reply.value.json()


def refusal(page):
    send(page)
    return page.get_by_role("alert")


def bar_labels(page):
    return answer_of(page).locator(".bars li > span")


def test_a_reranker_orders_a_list_of_documents_and_says_which_were_cut(serving, server, tmp_path):
    model = task_models.bert(tmp_path / "m", "BertForSequenceClassification", num_labels=1)
    page = serving(model, options={"task": "rerank", "engine": "torch"})
    answered(page)
    documents = ["a b", "c", "d e f", task_models.letters(100)]
    page.get_by_label("Query").fill("a")
    page.get_by_label("One on each line").fill("\n\n".join(documents))
    answered(page)
    results = server.http.post("/v1/rerank", json={"query": "a", "documents": documents}).json()["results"]
    expect(bar_labels(page)).to_have_text([f"{r['index'] + 1}. {documents[r['index']]}" for r in results])
    expect(answer_of(page)).not_to_contain_text("%")
    expect(answer_of(page).locator(".warning")).to_contain_text("1 of the 4 inputs was cut")
    page.get_by_label(CUT).uncheck()
    expect(refusal(page)).to_have_text(re.compile(f"^document 4: the text has .* or tick “{CUT}”"))
    expect(page.get_by_label("Other parameters")).to_have_count(0)


def test_an_nli_model_takes_labels_or_a_pair(serving, tmp_path):
    page = serving(task_models.nli(tmp_path / "m"), options={"engine": "torch"})
    answered(page)
    page.get_by_label("One on each line").fill("a, b\nc")
    labels = [found["label"] for found in answered(page)["output"]]
    expect(bar_labels(page)).to_have_text(labels)
    assert sorted(bar_labels(page).all_inner_texts()) == ["a, b", "c"]
    page.get_by_label("One on each line").fill("")
    expect(refusal(page)).to_have_text("give the labels to choose from in “Labels”")

    page.get_by_label("Pair").check()
    page.get_by_label("First text").fill("a")
    page.get_by_label("Second text").fill(task_models.letters(100))
    expect(refusal(page)).to_contain_text(f"shorten it, or tick “{CUT}”")
    page.get_by_label(CUT).check()
    page.get_by_label("Most results").fill("0")
    expect(refusal(page)).to_contain_text("“Most results” is not valid")
    page.get_by_label("Most results").fill("2")
    answered(page)
    expect(bar_labels(page)).to_have_count(2)
    expect(answer_of(page).locator(".warning")).to_contain_text("was cut")


def test_a_decision_takes_several_questions(serving, tmp_path):
    page = serving(task_models.nli(tmp_path / "m"), options={"task": "decision"})
    answered(page)
    page.get_by_role("button", name="Add a question").click()
    expect(refusal(page)).to_have_text("Give each question a name of its own.")
    second = page.get_by_role("group", name="Question 2")
    second.get_by_role("textbox", name="Name", exact=True).fill("desk")
    second.get_by_label("Kind").select_option("choice")
    second.get_by_label("Options").fill("a: b c\nd")
    choice = answered(page)["output"]["answers"]["desk"]["choice"]
    expect(bar_labels(page)).to_have_text(["true", "a", "d"])
    expect(answer_of(page).locator("h3").last).to_contain_text(f"desk {choice}, confidence")


def test_an_answer_is_marked_in_its_context(serving, tmp_path):
    page = serving(task_models.bert(tmp_path / "m", "BertForQuestionAnswering"), options={"engine": "torch"})
    answered(page)
    page.get_by_label("Context").fill(context := f"😀 {task_models.letters(20)}")
    page.get_by_label("Most results").fill("3")
    found = [each["answer"] for each in answered(page)["output"]]
    expect(bar_labels(page)).to_have_text(found)
    expect(answer_of(page).locator("mark")).to_have_text(found[0])
    expect(answer_of(page).locator(".said")).to_have_text(context)


def test_each_mask_gets_its_words(serving, tmp_path):
    page = serving(task_models.bert(tmp_path / "m", "BertForMaskedLM"), options={"engine": "torch"})
    expect(bar_labels(page)).to_have_text([word["token_str"] for word in answered(page)["output"]])
    page.get_by_label("Write [MASK] where").fill("a [MASK] b [MASK]")
    expect(bar_labels(page)).to_have_text([w["token_str"] for mask in answered(page)["output"] for w in mask])
    expect(answer_of(page).locator("h3")).to_have_text(["Mask 1", "Mask 2"])


def test_a_text_that_ends_at_the_token_limit_says_so(serving, tmp_path):
    tasks = {"summarization": {"prefix": "a "}}
    model = task_models.text_to_text(tmp_path / "m", task_specific_params=tasks)
    page = serving(model, options={"engine": "torch"})
    page.get_by_label("Task").select_option("summarization")
    page.get_by_label("Token limit").fill("5")
    page.get_by_label("Other parameters").fill('{"min_tokens": 5}')
    assert answered(page)["output"]["finish_reason"] == "length"
    expect(answer_of(page).locator(".warning")).to_have_text("The text was cut off at the token limit.")
    page.get_by_label("Token limit").fill("100000")
    expect(refusal(page)).to_contain_text("“Token limit”")


def test_a_table_model_has_a_field_for_each_column_and_takes_several_records(serving, tmp_path):
    from sklearn.linear_model import LogisticRegression

    frame, labels, _ = table_models.customers()
    model = table_models.encoding_pipeline(LogisticRegression(max_iter=1000)).fit(frame, labels)
    (tmp_path / "m").mkdir()
    page = serving(table_models.dumped(model, tmp_path / "m"))
    answered(page)
    for _ in range(2):
        page.get_by_role("button", name="Add a record").click()
    for number, record in enumerate(table_models.records(frame[:3]), start=1):
        group = page.get_by_role("group", name=f"Record {number}")
        for column in ("age", "spend"):
            group.get_by_label(column).fill(str(record[column]))
        for column in ("city", "zip"):
            group.get_by_label(column).select_option(record[column])
        group.get_by_label("member").select_option(json.dumps(record["member"]))
    page.get_by_role("button", name="Remove record 1").click()
    page.reload()
    table_models.assert_classifies_as(model, answered(page)["output"], frame[1:3])
    expect(answer_of(page).locator("h3")).to_have_text(["Record 1", "Record 2"])
    page.get_by_label("spend").last.fill("much")
    expect(refusal(page)).to_contain_text('record 2: the column "spend" has "much"')

    frame[:60].to_csv(tmp_path / "rows.csv", index=False)
    page.get_by_label("CSV").check()
    page.get_by_label("File to send").set_input_files(tmp_path / "rows.csv")
    answered(page)
    answer_of(page).get_by_role("button", name="Show the other 10").click()
    expect(answer_of(page).locator("h3").last).to_have_text("Row 60")


def picture_model(folder, metadata):
    """Its convolution fails on a picture of under three pixels a side."""
    import numpy as np
    from onnx.numpy_helper import from_array

    nodes = [
        ("Conv", ["pixels", "w"], ["c"]),
        ("GlobalAveragePool", ["c"], ["p"]),
        ("Flatten", ["p"], ["logits"]),
    ]
    model = bundles.onnx_model(
        nodes,
        {"pixels": ("FLOAT", ["batch", 3, "height", "width"])},
        {"logits": ("FLOAT", ["batch", 2])},
        [from_array(np.ones((2, 3, 3, 3), np.float32), "w")],
    )
    return folder({"model.onnx": model.SerializeToString(), "model.yaml": json.dumps(metadata)})


def test_a_tensor_model_shows_its_signature_and_opens_with_a_request_that_works(serving, folder, tmp_path):
    page = serving(picture_model(folder, {}))
    expect(page.locator(".sides tbody tr")).to_have_text(
        ["pixelsfloat32[batch, 3, height, width]", "logitsfloat32[batch, 2]"]
    )
    assert answered(page)["output"] == {"logits": [[27, 27]]}
    expect(answer_of(page).locator("h3")).to_have_text("logits [1, 2]")
    download(page, "Download that file", tmp_path)
    assert json.loads(by_curl(page, tmp_path))["output"] == {"logits": [[27, 27]]}
    expect(page.get_by_label(re.compile("Most results|parameters"))).to_have_count(0)
    page.get_by_label("pixels").fill("[1]")
    expect(refusal(page)).to_contain_text('"pixels" has shape [1]')


@pytest.mark.parametrize("image", [None, {"size": 8, "divide_by": 255}], ids=["tensors", "pictures"])
def test_a_picture_classifier_asks_for_a_file_only_if_it_takes_one(serving, folder, tmp_path, image):
    page = serving(picture_model(folder, {"labels": ["cat", "dog"], "options": {"image": image}}))
    if image:
        expect(refusal(page)).to_have_text("Choose a picture first.")
        (file := tmp_path / "a.png").write_bytes(task_models.png(1))
        page.get_by_label("File to send").set_input_files(file)
    else:
        expect(page.get_by_text("It takes no picture files")).to_be_visible()
    page.get_by_label("Most results").fill("1")
    answered(page)
    expect(bar_labels(page)).to_have_text(["cat"])


def test_each_task_has_a_form_that_offers_just_the_parameters_of_its_runner(server, visit):
    from backends.language.decision.runner import Decider
    from backends.language.embedding.encoders import Reranker
    from backends.language.embedding.runner import Embedder
    from backends.runtimes.transformers import detection, runner, zero_shot

    nli = {"labels": ["contradiction", "entailment"]}
    facts = {"translates": True, "tasks": ["summarization"], "languages": ["de"]}
    plain = [*detection.PIPELINES.values(), runner.QuestionAnswerer, runner.TextToText, runner.ImageToText]
    cases = [(kind, {}) for kind in (*plain, Embedder, Reranker, Decider)] + [(zero_shot.NliClassifier, nli)]
    page = visit(server.url)
    for kind, more in cases:
        model = {"task": kind.task, "impl": "transformers", "inputs": [], "labels": [], "facts": facts} | more
        form = page.evaluate(
            """async (model) => {
                const [{ name, parameters }] = (await import("./console/trying/tasks.js")).formsOf(model);
                return { name, parameters };
            }""",
            model,
        )
        assert form["name"] != "JSON"
        assert set(form["parameters"] or ()) == set(kind.parameters) - {"return_timestamps"}, kind.task
