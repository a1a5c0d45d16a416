"""A text is cut at the length that a model can really take, and its batch mates do not change its answer."""

import numpy as np
import pytest
import torch

from tests.backends.tiny_models import save, tiny, word_tokenizer

LONG = " ".join("abcdefghij" * 20)
DOCUMENTS = ["a", "b c d e f g h i", "j k l"]
DECISION = {
    "state": "a b",
    "questions": {"q": {"type": "choice", "instructions": "c", "criteria": {"d": None, "e f g h i": None}}},
}
NLI = {"id2label": {0: "contradiction", 1: "neutral", 2: "entailment"}}


def forward(model, *texts, **settings):
    with torch.no_grad():
        return model(word_tokenizer()(*texts, return_tensors="pt", **settings).input_ids)[0][0]


def as_served(model, items):
    """As the server feeds a worker: together, unless the runner says that it takes one at a time."""
    return model.batch(items) if model.pipeline.runner.batchable else [*map(model, items)]


@pytest.mark.parametrize("stated", [None, 64, 512])
@pytest.mark.parametrize(("family", "usable"), [("Roberta", 62), ("MPNet", 62), ("Bert", 64)])
def test_texts_are_cut_at_the_last_usable_position(load, tmp_path, family, usable, stated):
    tokenizer, cut = word_tokenizer(model_max_length=stated), {"truncation": True, "max_length": usable}
    own = tiny(f"{family}ForSequenceClassification", num_labels=3)
    classifier = load(save(tmp_path / "c", own, tokenizer))
    best = forward(own, LONG, **cut).softmax(0).max().item()
    assert classifier(LONG, truncate=True)[0]["score"] == pytest.approx(best, abs=1e-4)
    assert f"this model takes {usable};" in classifier.refusal("a " * (usable - 1))

    own = tiny(f"{family}Model")
    embedder = load(save(tmp_path / "e", own, tokenizer), engine="torch")
    np.testing.assert_allclose(embedder(LONG), forward(own, LONG, **cut).mean(0), atol=1e-4)


def test_rerankers_decisions_and_generation_know_the_last_usable_position_too(load, tmp_path):
    own = tiny("RobertaForSequenceClassification", num_labels=1)
    reranker = load(save(tmp_path / "r", own, word_tokenizer()), activation="none")
    score = forward(own, "a", LONG, truncation=True, max_length=62).item()
    assert reranker({"query": "a", "document": LONG}) == pytest.approx(score, abs=1e-4)
    decider = load(
        save(tmp_path / "d", tiny("RobertaForSequenceClassification", **NLI), word_tokenizer()),
        task="decision",
    )
    assert "this model holds 62" in decider.refusal(DECISION | {"state": LONG})
    generator = load(
        save(
            tmp_path / "g",
            tiny("MptForCausalLM", max_seq_len=20, max_position_embeddings=None),
            word_tokenizer(),
        )
    )
    assert generator.pipeline.runner.facts["max_model_len"] == 20


def test_a_model_without_a_table_of_positions_keeps_its_tokenizers_longer_limit(load, tmp_path):
    own = tiny("LlamaForSequenceClassification", num_labels=3)
    model = load(save(tmp_path / "m", own, word_tokenizer(model_max_length=512)))
    assert model(LONG)[0]["score"] == pytest.approx(forward(own, LONG).softmax(0).max().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "config"), [("GPTJ", {"rotary_dim": 4}), ("CTRL", {"dff": 16}), ("Mpt", {"max_seq_len": 64})]
)
def test_positions_that_are_computed_in_advance_limit_a_text_too(load, tmp_path, family, config):
    own = tiny(f"{family}ForSequenceClassification", num_labels=3, **config)
    model = load(save(tmp_path / "m", own, word_tokenizer(model_max_length=512)))
    assert "this model takes 64;" in model.refusal(LONG)


PADDINGS = {
    "no pad id in the config": ("Llama", {"pad_token_id": None}, {}),
    "no pad token at all": ("Llama", {"pad_token_id": None}, {"pad_token": None}),
    "two different pad ids": ("Llama", {"pad_token_id": 4}, {}),
    "left padding on absolute positions": ("GPT2", {}, {"padding_side": "left"}),
}


@pytest.mark.parametrize(("family", "config", "settings"), PADDINGS.values(), ids=PADDINGS)
def test_a_decoder_that_cannot_be_padded_answers_as_it_does_alone(load, tmp_path, family, config, settings):
    def served(architecture, more, **options):
        own = tiny(family + architecture, **config | more)
        return own, load(
            save(tmp_path / str(len(more)) / architecture, own, word_tokenizer(**settings)), **options
        )

    own, reranker = served("ForSequenceClassification", {"num_labels": 1}, activation="none")
    scores = as_served(reranker, [{"query": "a", "document": each} for each in DOCUMENTS])
    assert scores == pytest.approx([forward(own, "a", each).item() for each in DOCUMENTS], abs=1e-4)

    own, classifier = served("ForSequenceClassification", NLI)
    best = [each[0]["score"] for each in as_served(classifier, DOCUMENTS)]
    assert best == pytest.approx([forward(own, each).softmax(0).max().item() for each in DOCUMENTS], abs=1e-4)

    own, decider = served("ForSequenceClassification", NLI, task="decision")
    entailed = torch.stack([forward(own, "a b", claim)[2] for claim in ("c d.", "c e f g h i.")])
    chances = decider(DECISION)["answers"]["q"]["probabilities"]
    assert [*chances.values()] == pytest.approx(entailed.softmax(0).tolist(), abs=1e-4)

    own, embedder = served("Model", {})
    expected = [forward(own, each).mean(0) for each in DOCUMENTS]
    np.testing.assert_allclose(as_served(embedder, DOCUMENTS), expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ["BertModel", "LlamaModel", "LlamaForSequenceClassification"])
def test_a_model_that_can_be_padded_is_batched(load, tmp_path, architecture):
    model = load(save(tmp_path / "m", tiny(architecture, num_labels=1), word_tokenizer()))
    assert model.pipeline.runner.batchable
