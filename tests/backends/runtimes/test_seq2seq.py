"""Text-to-text and image-to-text, against each model's own `generate`."""

import io
import json
from types import SimpleNamespace

import pytest
import transformers
from PIL import Image

from backends.errors import BundleError
from backends.messages import Call, Item
from serving.examples import examples_of
from tests.backends.task_models import captioner, encoder_decoder, letters, png, text_to_text
from tests.backends.tiny_models import drop_weights, save, tiny, word_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Unfeasible length")]

TEXTS = [letters(count, count) for count in (1, 2, 9, 30, 62)]
T5 = "T5ForConditionalGeneration"
TASKS = {
    "summarization": {"prefix": "s u m ", "num_beams": 3, "max_length": 9, "no_repeat_ngram_size": 1},
    "translation_en_to_de": {"prefix": "d e ", "max_length": 6},
    "translation_en_to_fr": {"prefix": "f r ", "max_length": 6},
}


def by_generate(path, texts, prefix="", **settings):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    rows = [tokenizer(prefix + text, return_tensors="pt", truncation=True) for text in texts]
    return [tokenizer.decode(model.generate(**row, **settings)[0], skip_special_tokens=True) for row in rows]


def least_lead_of_best_beam(path, texts):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    batch = tokenizer(texts, return_tensors="pt", truncation=True, padding=True)
    found = model.generate(**batch, num_return_sequences=2, return_dict_in_generate=True, output_scores=True)
    return (found.sequences_scores[::2] - found.sequences_scores[1::2]).min()


def texts_of(answers):
    return [answer["text"] for answer in answers]


@pytest.mark.parametrize(
    "architecture",
    [
        *(f"{name}ForConditionalGeneration" for name in ("T5", "MT5", "Bart", "MBart", "Pegasus", "M2M100")),
        "MarianMTModel",
        "BlenderbotSmallForConditionalGeneration",
    ],
)
def test_texts_in_one_batch_equal_generate_alone(load, tmp_path, architecture):
    generation = {"num_beams": 3, "max_length": 8, "min_length": 4, "no_repeat_ngram_size": 2}
    model = load(path := text_to_text(tmp_path / "model", architecture, generation))
    expected = by_generate(path, TEXTS)
    assert len(set(expected)) > 1
    assert least_lead_of_best_beam(path, TEXTS) > 5e-5, "the CPU's rounding would choose between tied beams"
    assert texts_of(model.batch(TEXTS)) == expected
    greedy = by_generate(path, TEXTS, num_beams=1, max_new_tokens=10)
    assert texts_of(model.batch(TEXTS, num_beams=1, max_tokens=10)) == greedy


def test_two_encoders_joined_as_one_model(load, tmp_path):
    model = transformers.EncoderDecoderModel(
        encoder=tiny("BertModel", max_position_embeddings=32),
        decoder=tiny("BertLMHeadModel", is_decoder=True, add_cross_attention=True, max_position_embeddings=8),
    )
    model.generation_config.update(decoder_start_token_id=0, pad_token_id=1)
    served = load(path := save(tmp_path / "model", model, word_tokenizer()))
    assert texts_of(served.batch(TEXTS[:4])) == by_generate(path, TEXTS[:4], max_new_tokens=7)
    assert "this model takes 32" in served.refusal(TEXTS[4])


def test_requests_with_their_own_parameters_share_a_batch(load, tmp_path):
    model = load(path := text_to_text(tmp_path / "model"))
    cases = [
        ({"max_tokens": 3}, {"max_new_tokens": 3}),
        ({"max_tokens": 30, "min_tokens": 25}, {"max_new_tokens": 30, "min_new_tokens": 25}),
        ({"num_beams": 4, "length_penalty": 2}, {"num_beams": 4, "length_penalty": 2.0, "max_length": 64}),
        ({"repetition_penalty": 3}, {"repetition_penalty": 3.0, "max_length": 64}),
        ({}, {"max_length": 64}),
    ]
    item = Item(TEXTS[2].encode(), False)
    calls = [Call(n, "test", item, json.dumps(given).encode()) for n, (given, _) in enumerate(cases)]
    [outcomes] = model.pipeline.run(calls)
    expected = [by_generate(path, TEXTS[2:3], **settings)[0] for _, settings in cases]
    assert [json.loads(outcome.output)["text"] for outcome in outcomes] == expected
    assert outcomes[0].usage == {"input_tokens": 11, "output_tokens": 3}


def test_a_seed_gives_the_librarys_sample_in_any_batch(load, tmp_path):
    model = load(path := text_to_text(tmp_path / "model"))
    transformers.set_seed(7)
    [expected] = by_generate(path, ["a b"], do_sample=True, temperature=3.0, top_p=0.9, max_new_tokens=9)
    sampling = {"temperature": 3, "top_p": 0.9, "max_tokens": 9}
    assert texts_of(model.batch(["a b"] * 3, seed=7, **sampling)) == [expected] * 3
    assert len({*texts_of(model.batch(["a b"] * 8, **sampling))}) > 1


def test_the_answer_says_whether_it_was_cut(load, tmp_path):
    forced = load(text_to_text(tmp_path / "bart"))  # BART ends a text that is cut with its end token too.
    assert forced("a b", min_tokens=4, max_tokens=4)["finish_reason"] == "length"
    generation = {"sequence_bias": [[[2], 1000.0]]}
    eager = load(text_to_text(tmp_path / "t5", T5, generation))
    assert eager("a b", min_tokens=4, max_tokens=4)["finish_reason"] == "length"
    assert eager("a b", min_tokens=3, max_tokens=4)["finish_reason"] == "stop"


def test_a_task_of_the_config_brings_its_prefix_and_settings(load, tmp_path):
    path = text_to_text(tmp_path / "t5", T5, task_specific_params=TASKS)
    summaries = by_generate(path, TEXTS[:4], **TASKS["summarization"])
    assert texts_of(load(path).batch(TEXTS[:4], task="summarization")) == summaries
    model = load(path, task="summarization")
    assert texts_of(model.batch(TEXTS[:4])) == summaries
    french = by_generate(path, TEXTS[:4], **TASKS["translation_en_to_fr"])
    assert texts_of(model.batch(TEXTS[:4], task="translation_en_to_fr")) == french != summaries
    assert 'did you mean "summarization"' in model.refusal("a", task="summarisation")
    for task in ("translation", "translation_en_to_es"):
        with pytest.raises(BundleError, match="one of translation_en_to_de, translation_en_to_fr"):
            load(path, task=task)


@pytest.mark.parametrize(("prefix", "added"), [("s u m ", "s u m "), (" ", "")])
def test_the_configs_own_prefix_is_added_unless_it_is_only_a_space(load, tmp_path, prefix, added):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens([" z"])  # As BART's tokenizer does, it tells "z" from " z".
    net = encoder_decoder("BartForConditionalGeneration", prefix=prefix, vocab_size=len(tokenizer))
    path = save(tmp_path / "bart", net, tokenizer)
    by_prefix = {text: by_generate(path, ["z"], text, max_new_tokens=20)[0] for text in ("", prefix)}
    assert by_prefix[""] != by_prefix[prefix]
    assert load(path)("z", max_tokens=20)["text"] == by_prefix[added]


def test_a_multilingual_model_needs_its_target_language(load, tmp_path):
    words = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdef"]
    languages = ["eng_Latn", "fra_Latn", "deu_Latn"]
    tokenizer = transformers.NllbTokenizer(
        vocab={word: n for n, word in enumerate(words)}, merges=[], extra_special_tokens=languages
    )
    net = encoder_decoder("M2M100ForConditionalGeneration", vocab_size=len(tokenizer))
    model = load(save(tmp_path / "nllb", net, tokenizer))
    expected = []
    for source, target in [("deu_Latn", "fra_Latn"), (None, "fra_Latn"), (None, "deu_Latn")]:
        tokenizer.src_lang = source or "eng_Latn"
        settings = {"forced_bos_token_id": tokenizer.convert_tokens_to_ids(target), "max_new_tokens": 20}
        [tokens] = net.generate(**tokenizer("a", return_tensors="pt"), **settings)
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True))
        assert model("a", src_lang=source, tgt_lang=target, max_tokens=20)["text"] == expected[-1]
    assert len(set(expected)) == 3
    runner = model.pipeline.runner
    backend = SimpleNamespace(task=runner.task, facts=runner.facts, inputs=[], outputs=[])
    manifest = SimpleNamespace(declared=SimpleNamespace(examples=[]), files=[])
    [made_up] = examples_of(None, manifest, backend).examples
    assert model(made_up.input, **made_up.parameters) == model(made_up.input, tgt_lang="eng_Latn")
    assert "name one in tgt_lang" in model.refusal("a")
    assert 'did you mean "fra_Latn"' in model.refusal("a", tgt_lang="fra_latn")


def test_what_is_past_a_limit_is_refused(load, tmp_path):
    model = load(path := text_to_text(tmp_path / "bart"))
    assert "72 tokens and this model takes 64" in model.refusal(letters(70))
    assert [model(letters(70), truncate=True)["text"]] == by_generate(path, [letters(70)], max_length=64)
    assert model.outcomes([letters(70)], truncate=True)[0].usage["truncated_inputs"] == 1
    assert "max_tokens may be up to 63" in model.refusal("a", max_tokens=64)
    assert model("a", min_tokens=63)["finish_reason"] == "length"
    assert "num_beams may be up to 8" in model.refusal("a", num_beams=9)
    assert "min_tokens is above" in model.refusal("a", min_tokens=5, max_tokens=4)
    assert "is empty" in model.refusal(" ")
    assert "leave it out" in model.refusal("a", tgt_lang="de")
    t5 = load(text_to_text(tmp_path / "t5", T5), max_tokens=5, max_length=100)
    assert "max_tokens may be up to 5" in t5.refusal("a", max_tokens=6)
    assert t5.outcomes([letters(98)], min_tokens=5)[0].usage == {"input_tokens": 100, "output_tokens": 5}


def test_progress_is_reported_while_generating_also_for_those_that_wait(load, tmp_path, monkeypatch):
    monkeypatch.setattr("backends.plugins.progress._INTERVAL", 0)
    model, reported = load(text_to_text(tmp_path / "bart")), []
    model.pipeline.send_progress_to(reported.append)
    given = [b'{"min_tokens": 40}', b'{"max_tokens": 2}']
    calls = [Call(n, "test", Item(b"a", False), parameters) for n, parameters in enumerate(given)]
    assert [outcome.id for outcome in model.stepper.step(calls, [])] == [0]
    assert min(reported.count(0), reported.count(1)) >= 40


@pytest.mark.parametrize(("family", "task"), [("trocr", None), ("blip", None), ("git", "image-to-text")])
@pytest.mark.parametrize(("beams", "limit"), [(1, None), (3, 6)])
def test_pictures_in_one_batch_equal_generate_alone(load, tmp_path, family, task, beams, limit):
    path, files = captioner(tmp_path / family, family), [*map(png, range(4))]
    own = transformers.AutoModelForImageTextToText.from_pretrained(path)
    processor = transformers.ViTImageProcessor.from_pretrained(path)
    pictures = [processor(Image.open(io.BytesIO(file)), return_tensors="pt") for file in files]
    tokens = [own.generate(**picture, num_beams=beams, max_new_tokens=limit or 31)[0] for picture in pictures]
    expected = word_tokenizer().batch_decode(tokens, skip_special_tokens=True)
    assert len(set(expected)) > 1
    assert texts_of(load(path, task=task).batch(files, num_beams=beams, max_tokens=limit)) == expected


def test_a_captioner_may_lack_only_weights_that_it_does_not_use(load, tmp_path):
    expected = load(path := captioner(tmp_path / "trocr"))(png(0))
    drop_weights(path / "model.safetensors", "pooler")
    assert load(path)(png(0)) == expected
    drop_weights(path / "model.safetensors", "encoder_attn.k_proj")
    with pytest.raises(BundleError, match="answers would be random"):
        load(path)
