"""What a model's generation_config.json and its tokenizer say about its text is followed, or reported."""

import json

import pytest
import torch

from tests.backends.tiny_models import WORDS, save, tiny, word_tokenizer

PROMPT = [5, 6]
GREEDY = {"temperature": 0, "max_tokens": 12, "token_ids": True}
END, END_OF_TURN = WORDS.index("</s>"), WORDS.index("<eot>")


def generated(model, prompt=PROMPT):
    made = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    return made[0, len(prompt) :].tolist()


def with_config(path, **keys):
    file = path / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    return path


def make_it_say(model, token, prompt=PROMPT):
    """Swaps two rows of the head, so that `token` comes early. Gives the tokens before it."""
    free = generated(model, prompt)
    place = next(n for n in range(1, 12) if free[n] not in free[:n])
    with torch.no_grad():
        model.lm_head.weight[[token, free[place]]] = model.lm_head.weight[[free[place], token]]
    made = generated(model, prompt)
    return made[: made.index(token)]


@pytest.fixture
def own():
    return tiny("LlamaForCausalLM")


RULES = {
    "suppress_tokens": lambda free: [free[1]],
    "begin_suppress_tokens": lambda free: [free[0]],
    "bad_words_ids": lambda free: [free[:2]],
    "sequence_bias": lambda free: [[free[:2], -50.0]],
    "no_repeat_ngram_size": lambda free: 1,
    "forced_eos_token_id": lambda free: END,
}


@pytest.mark.parametrize("key", RULES)
def test_a_rule_for_the_next_token_gives_what_generate_gives(load, tmp_path, own, key):
    free = generated(own)
    setattr(own.generation_config, key, RULES[key](free))
    expected = generated(own)
    assert expected != free
    model = load(save(tmp_path / "m", own, word_tokenizer()))
    assert model(PROMPT, **GREEDY)["token_ids"] == [token for token in expected if token != END]
    assert "warnings" not in model.pipeline.runner.facts


@pytest.mark.parametrize("key", ["min_length", "min_new_tokens"])
def test_a_least_length_holds_the_end_back(load, tmp_path, own, key):
    short = make_it_say(own, END)
    setattr(own.generation_config, key, 10)
    expected = [token for token in generated(own) if token != END]
    assert len(expected) > len(short)
    assert load(save(tmp_path / "m", own, word_tokenizer()))(PROMPT, **GREEDY)["token_ids"] == expected


def test_stop_strings_end_the_text_beside_the_requests_own(load, tmp_path, own):
    before = make_it_say(own, WORDS.index("word"))
    model = load(with_config(save(tmp_path / "m", own, word_tokenizer()), stop_strings=["word"]))
    output = model(PROMPT, stop="never", **GREEDY)
    assert output["finish_reason"] == "stop"
    assert output["text"].split() == word_tokenizer().decode(before, skip_special_tokens=True).split()


def test_a_cut_off_for_unlikely_tokens_holds_when_the_model_samples(load, tmp_path, own):
    model = load(with_config(save(tmp_path / "m", own, word_tokenizer()), do_sample=True, min_p=1.0))
    assert model(PROMPT, **GREEDY | {"temperature": 5})["token_ids"] == generated(own)


def test_each_key_that_is_not_followed_is_named_at_load(load, tmp_path, own):
    harmless = {"use_cache": True, "num_return_sequences": 1, "length_penalty": 2.0, "max_length": 4096}
    ignored = {"num_beams": 4, "guidance_scale": 1.5, "max_new_tokens": 7, "bad_words_ids": [[999]]}
    model = load(with_config(save(tmp_path / "m", own, word_tokenizer()), **harmless, **ignored))
    [warning] = model.pipeline.runner.facts["warnings"]
    assert warning.endswith(f"not followed: {', '.join(sorted(ignored))}")
    assert model(PROMPT, **GREEDY)["token_ids"] == generated(own)


TEMPLATE = "{% for m in messages %}{{ m.content }} <eot> {% endfor %}{{ 'z' if add_generation_prompt }}"


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token": "<eot>", "chat_template": TEMPLATE.replace("<eot>", "{{ eos_token }}")},
        {"chat_template": TEMPLATE},
    ],
    ids=["as its end token", "only in its template"],
)
def test_an_end_of_turn_that_only_the_tokenizer_names_ends_the_answer(load, tmp_path, own, settings):
    before = make_it_say(own, END_OF_TURN, prompt=[5, END_OF_TURN, WORDS.index("z")])
    model = load(save(tmp_path / "m", own, word_tokenizer(**settings)))
    output = model([{"role": "user", "content": "a"}], **GREEDY)
    assert (output["token_ids"], output["finish_reason"]) == (before, "stop")


def test_a_token_that_closes_only_earlier_turns_does_not_end_the_answer(load, tmp_path, own):
    """As in gpt-oss, where that token also stands between the reasoning and the answer."""
    template = TEMPLATE.replace("<eot>", "{{ '</s>' if loop.last and m.role == 'assistant' else '<eot>' }}")
    prompt = [5, END_OF_TURN, WORDS.index("z")]
    make_it_say(own, END_OF_TURN, prompt)
    model = load(save(tmp_path / "m", own, word_tokenizer(chat_template=template)))
    assert model([{"role": "user", "content": "a"}], **GREEDY)["token_ids"] == generated(own, prompt)
