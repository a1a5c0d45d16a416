"""The generation loop, on tiny models with random weights."""

import json

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

from backends.errors import BundleError
from backends.language.generation.text_stream import TextStream
from tests.backends.language.steps import call, run
from tests.backends.language_models import FAMILIES, causal, greedy
from tests.backends.tiny_models import save, tiny, word_tokenizer

PROMPTS = ["a", "Once upon a time", "long " * 70, "é😀"]
ENDLESS = {"logit_bias": {"0": -100}}


@pytest.fixture
def llama(tmp_path):
    return tmp_path / "m", *causal(tmp_path / "m")


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_that_join_at_any_step_equal_generate(load, tmp_path, family):
    own, tokenizer = causal(tmp_path / "m", family)
    model = load(tmp_path / "m")
    assert model.pipeline.runner.facts["packed"] == (family not in ("gpt_neo", "mamba", "phimoe"))
    results = run(
        model, {2 * n: [call(n, text, temperature=0, max_tokens=12)] for n, text in enumerate(PROMPTS)}
    )
    for number, text in enumerate(PROMPTS):
        streamed, output, _ = results[number]
        assert streamed == output["text"] == greedy(own, tokenizer, tokenizer.encode(text), 12)


MIXERS = {
    "Mamba": {},
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", [*MIXERS, "Llama", "Mixtral"])
def test_a_model_is_packed_only_if_no_state_passes_between_sequences(load, tmp_path, family, dtype):
    """With small weights, what passes is within rounding. A mixture of experts rounds by its batch."""
    own = tiny(f"{family}ForCausalLM", num_hidden_layers=2, initializer_range=0.02, **MIXERS.get(family, {}))
    model = load(save(tmp_path / "m", own, word_tokenizer()), dtype=dtype)
    assert model.pipeline.runner.facts["packed"] == (family not in MIXERS)


def test_generation_does_without_cudnns_attention(load, llama):
    torch.backends.cuda.enable_cudnn_sdp(True)
    load(llama[0])
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_seed_repeats_whatever_else_runs(load, llama):
    model, settings = load(llama[0]), {"seed": 7, "top_p": 0.9, "top_k": 50, "max_tokens": 20, **ENDLESS}
    alone = model("a", **settings)
    others = [call(1, "bb", max_tokens=9), call(2, {"prompt": "a", "choice": 1}, **settings)]
    results = run(model, {0: others, 3: [call(0, "a", **settings)]})
    assert alone == results[0][1] != results[2][1]
    assert model("a", **settings | {"seed": None}) != model("a", **settings | {"seed": None})


def test_requests_wait_in_order_for_room_in_the_cache(load, llama):
    model = load(llama[0], cache_tokens=25)
    calls = [call(n, "a", max_tokens=count, **ENDLESS) for n, count in enumerate([10, 10, 10, 1])]
    assert [step for _, (*_, step) in sorted(run(model, {0: calls}).items())] == [9, 9, 19, 10]
    assert "has 2 tokens and max_tokens is 24, but this model's context holds 25" in model.refusal(
        "aa", max_tokens=24
    )


def test_a_cancelled_request_gives_its_room_up(load, llama):
    stepper = load(llama[0], cache_tokens=25).stepper
    stepper.step([call(0, "a", max_tokens=24, **ENDLESS), call(1, "a", max_tokens=1)], [])
    assert [each.id for each in stepper.step([], [0]) if not each.partial] == [1]
    assert stepper.step([], []) == []


def test_logprobs_are_the_models_own_whatever_the_sampling(load, llama):
    path, own, tokenizer = llama
    prompt, special = "é" + "x" * 300, {str(id): -100 for id in range(6)}
    entries = load(path)(prompt, echo=True, logprobs=2, max_tokens=4, temperature=3, logit_bias=special)[
        "logprobs"
    ]
    by_byte = dict(zip(prompt.encode(), tokenizer.encode(prompt), strict=True))
    assert bytes(each["bytes"][0] for each in entries[:-4]) == prompt.encode()
    with torch.no_grad():
        expected = own(torch.tensor([tokenizer.encode(prompt)])).logits[0].log_softmax(1)
    assert entries[0]["logprob"] is None
    for entry, row in zip(entries[1:-4], expected, strict=False):
        assert entry["logprob"] == pytest.approx(row[by_byte[entry["bytes"][0]]].item(), abs=1e-4)
    assert [each["logprob"] for each in entries[-4]["top_logprobs"]] == pytest.approx(
        expected[-1].topk(2).values.tolist(), abs=1e-4
    )


def test_chat_and_suffix_use_the_tokenizers_own_tokens(load, llama):
    path, own, tokenizer = llama
    model, settings = load(path), {"temperature": 0, "max_tokens": 8}
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert model(messages, **settings)["text"] == greedy(
        own, tokenizer, tokenizer.encode("<user>hi<end><assistant>"), 8
    )
    around = tokenizer.encode("<fim_prefix>a<fim_suffix>b<fim_middle>")
    assert model({"prompt": "a", "suffix": "b"}, **settings)["text"] == greedy(own, tokenizer, around, 8)


def test_bad_requests_are_the_callers_fault(load, tmp_path):
    causal(tmp_path / "m", template=None)
    model = load(tmp_path / "m")
    cases = [
        ("no chat template", [{"role": "user", "content": "hi"}], {}),
        ("not 'image_url'", [{"role": "user", "content": [{"type": "image_url"}]}], {}),
        ('needs "content"', [{"role": "user", "contents": "hi"}], {}),
        ('needs "text"', [{"role": "user", "content": [{"type": "text", "content": "hi"}]}], {}),
        ("prompt is empty", "", {}),
        ("takes text", [], {}),
        ("outside this model's vocabulary", [1, 999], {}),
        ("outside this model's vocabulary", "a", {"logit_bias": {"999": 1}}),
        ('"temperature" is not valid', "a", {"temperature": -1}),
        ('did you mean "max_tokens"', "a", {"max_new_tokens": 1}),
    ]
    for cause, item, parameters in cases:
        assert cause in model.refusal(item, **parameters)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{"int8": True}, {"dtype": "bfloat16"}, {"dtype": "float16"}])
def test_smaller_number_types_are_used_and_stay_close(load, tmp_path, family, options):
    def size_and_logprobs(**options):
        model = load(tmp_path / "m", **options)
        size = sum(each.nbytes for each in model.pipeline.runner.model.state_dict().values())
        return size, [
            each["logprob"] for each in model("Hello", echo=True, logprobs=0, max_tokens=0)["logprobs"][1:]
        ]

    causal(tmp_path / "m", family)
    (full, exact), (small, near) = size_and_logprobs(), size_and_logprobs(**options)
    assert small < full
    assert exact != near == pytest.approx(exact, abs=0.3)


def test_a_device_map_that_the_cpu_cannot_honour_is_an_error(load, llama):
    with pytest.raises(BundleError, match="device_map asks for cuda:0"):
        load(llama[0], device_map={"": "cuda:0"})


@given(
    st.text("ab é😀", max_size=20),
    st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=1),
    st.integers(1, 5),
)
def test_a_stream_has_whole_characters_and_no_part_of_a_stop_string(text, stops, width):
    raw = text.encode()
    tokens = [raw[at : at + width] for at in range(0, len(raw), width)]
    stream = TextStream(lambda ids: b"".join(tokens[id] for id in ids).decode(errors="replace"), [], stops)
    pieces = [stream.add(id) for id in range(len(tokens)) if not stream.stopped]
    assert "".join(pieces) + stream.end() == (text.split(stops[0])[0] if stops else text)


def test_a_special_token_works_as_a_stop_string(load, llama):
    [outcome] = load(llama[0]).outcomes(["a"], stop="<user>", logit_bias={"1": 100}, max_tokens=4)
    assert (json.loads(outcome.output)["finish_reason"], outcome.usage["output_tokens"]) == ("stop", 1)


def test_ignore_eos_goes_on_past_the_end_token(load, llama):
    model, ending = load(llama[0]), {"logit_bias": {"0": 100}, "max_tokens": 3, "token_ids": True}
    assert model([{"role": "user", "content": "a"}], **ending)["token_ids"] == []
    output = model([{"role": "user", "content": "a"}], ignore_eos=True, **ending)
    assert (output["token_ids"], output["finish_reason"]) == ([0, 0, 0], "length")


def test_min_tokens_holds_back_the_end_token_and_stop_strings(load, llama):
    model, letter = load(llama[0]), str(llama[2].encode("x")[0])
    output = model("a", logit_bias={"0": 100, letter: 50}, min_tokens=3)
    assert output == {"text": "xxx", "finish_reason": "stop"}
    assert model("a", logit_bias={letter: 100}, min_tokens=2, stop="x") == {
        "text": "xx",
        "finish_reason": "stop",
    }
    assert "may have only 2 tokens" in model.refusal("a", min_tokens=3, max_tokens=2)


def test_chat_template_kwargs_are_the_templates_variables_and_nothing_else(load, tmp_path):
    causal(tmp_path / "m", template="{{ messages[0].content }}{{ '!' + mood if mood else '?' }}")
    model, messages = load(tmp_path / "m"), [{"role": "user", "content": "hi"}]
    assert model(messages, echo=True, max_tokens=0)["text"] == "hi?"
    assert (
        model(messages, echo=True, max_tokens=0, chat_template_kwargs={"mood": "glad"})["text"] == "hi!glad"
    )
    assert "template refuses" in model.refusal(messages, chat_template_kwargs={"mood": 5})
    for name in ("chat_template", "tokenize", "messages", "conversations"):
        assert f"cannot set {name}" in model.refusal(messages, chat_template_kwargs={name: "x"})


def test_a_prompt_that_ends_in_byte_tokens_does_not_spoil_the_text():
    def decode(ids):
        return tokenizers.decoders.ByteFallback().decode([f"<0x{id:02X}>" for id in ids])

    stream = TextStream(decode, ("鑫" * 9).encode(), [])
    assert "".join(map(stream.add, "\n淼a".encode())) + stream.end() == "\n淼a"
