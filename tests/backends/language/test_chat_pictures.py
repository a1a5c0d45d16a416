"""Pictures in chat messages, on tiny image-and-text models."""

import json

import pytest

from backends.errors import BundleError
from tests.backends.image_text_models import MESSAGE_PARTS, as_openai, generated, image_text, picture
from tests.backends.language.schemas import record, response_format
from tests.backends.language.steps import call, run

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 8, "token_ids": True}


def assert_equals_generate(model, own, processor):
    results = run(
        model, {2 * n: [call(n, as_openai(parts), **GREEDY)] for n, parts in enumerate(MESSAGE_PARTS)}
    )
    expected = [
        [token for token in generated(own, processor, parts, 8)[1] if token] for parts in MESSAGE_PARTS
    ]
    assert [results[number][1]["token_ids"] for number in range(len(expected))] == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize(("family", "packed"), [("idefics3", True), ("llava", True), ("gemma3", False)])
def test_requests_that_join_at_any_step_equal_generate(load, tmp_path, family, packed):
    own, processor = image_text(tmp_path / "m", family)
    model = load(tmp_path / "m")
    facts = model.pipeline.runner.facts
    assert (facts["modalities"], facts["packed"]) == (["text", "image"], packed)
    assert_equals_generate(model, own, processor)
    for token in (processor.image_token, processor.tokenizer.image_token):
        assert f"cannot have the token {token}" in model.refusal(as_openai([picture(1), token]))


def test_a_step_embeds_only_the_tiles_that_it_reaches(load, tmp_path, monkeypatch):
    monkeypatch.setattr("backends.language.generation.runner.PROMPT_TOKENS_PER_STEP", 3)
    own, processor = image_text(tmp_path / "m", "idefics3")
    model, parts = load(tmp_path / "m"), [picture(1), "?"]
    tiles_by_step = []
    tower = model.pipeline.runner.model.model.vision_model
    tower.register_forward_hook(lambda *_: tiles_by_step.append(tiles_by_step.pop() + 1))
    calls = [call(0, as_openai(parts), **GREEDY)]
    while calls or model.stepper.is_busy:
        tiles_by_step.append(0)
        outcomes, calls = model.stepper.step(calls, []), []
    assert (sum(tiles_by_step), max(tiles_by_step)) == (5, 1)
    assert json.loads(outcomes[-1].output)["token_ids"] == generated(own, processor, parts, 8)[1]


def test_reading_a_prompt_with_pictures_reports_progress(load, tmp_path):
    image_text(tmp_path / "m", "gemma3")
    model, reports = load(tmp_path / "m"), []
    model.pipeline.send_progress_to(reports.append)
    run(model, {0: [call(1, as_openai(["text"]), **GREEDY), call(2, as_openai([picture(1)]), **GREEDY)]})
    assert set(reports) == {2}


def test_a_prefix_is_reused_only_for_the_same_picture(load, tmp_path):
    own, processor = image_text(tmp_path / "m", "llava")
    model = load(tmp_path / "m")
    usages = [
        model.outcomes([as_openai([picture(seed), "What is this picture of?"])], **GREEDY)[0].usage
        for seed in (1, 2, 1)
    ]
    assert [usage.get("cached_tokens", 0) for usage in usages] == [0, 0, 32]
    assert (
        usages[0]["input_tokens"] == generated(own, processor, [picture(1), "What is this picture of?"], 1)[0]
    )


def test_pictures_go_with_other_settings_and_bad_ones_are_refused(load, tmp_path):
    image_text(tmp_path / "m", "llava")
    model = load(tmp_path / "m", max_length=100)
    settings = {"response_format": response_format(record(a={"const": 1})), "repetition_penalty": 1.2}
    assert model(as_openai([picture(1)]), echo=True, logprobs=0, **settings)["text"].endswith('{"a": 1}')

    def with_url(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]

    cases = {
        "picture 1: this model takes a picture, and never opens a URL": with_url(
            {"url": "https://a.example/b.png"}
        ),
        "never opens a URL or a path": with_url(str(tmp_path / "m/config.json")),
        "picture 1: ": with_url("data:image/png;base64,AAAA"),
        'needs "image_url"': with_url(None),
        "takes text and image_url, not 'input_audio'": [
            {"role": "user", "content": [{"type": "input_audio"}]}
        ],
        "17 pictures, and the limit is 16": as_openai([picture(1)] * 17),
        "context of 100 tokens before picture 7": as_openai([picture(1)] * 16),
    }
    for cause, messages in cases.items():
        assert cause in model.refusal(messages)


def test_a_model_that_is_also_causal_stays_text_only_if_its_task_says_so(load, tmp_path):
    image_text(tmp_path / "m", "gemma3")
    for task, modalities in {"text-generation": ["text"], "image-text-to-text": ["text", "image"]}.items():
        assert load(tmp_path / "m", task).pipeline.runner.facts["modalities"] == modalities


def test_what_cannot_be_served_is_refused_at_load(load, tmp_path):
    image_text(tmp_path / "m", "llava")
    with pytest.raises(BundleError, match="this one is llava"):
        load(tmp_path / "m", engine="openvino")
    (tmp_path / "m/chat_template.jinja").unlink()
    with pytest.raises(BundleError, match="has no chat template"):
        load(tmp_path / "m")
