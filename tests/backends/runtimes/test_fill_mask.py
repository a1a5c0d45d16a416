"""Fill-mask, against transformers' pipeline."""

import pytest
import sentence_transformers
import transformers

from tests.backends.task_models import bert, close, letters

pytestmark = pytest.mark.slow

TEXTS = ["[MASK]", "a [MASK] c", "[MASK] b c d [MASK] .", f"{letters(9)} [MASK]", f"[MASK] {letters(40)}"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return bert(tmp_path_factory.mktemp("masked"), "BertForMaskedLM")


@pytest.mark.parametrize("parameters", [{}, {"top_k": 2}, {"targets": ["a", "B", "##y"]}])
def test_texts_in_one_batch_equal_the_pipeline(load, path, parameters):
    own = transformers.pipeline("fill-mask", path)
    assert load(path).batch(TEXTS, **parameters) == [close(own(text, **parameters)) for text in TEXTS]


def test_what_cannot_be_filled_is_refused(load, path):
    model = load(path)
    assert "put [MASK] where" in model.refusal("a b")
    assert "33 masks" in model.refusal("[MASK] " * 33)
    assert '"byz" is not one token' in model.refusal("[MASK]", targets=["a", "byz"])
    assert '"?" is not one token' in model.refusal("[MASK]", targets="?")
    assert "73 tokens and this model takes 64" in model.refusal("[MASK]" + " a" * 70)
    assert model("[MASK]" + " a" * 70, truncate=True) == close(model("[MASK]" + " a" * 61))
    assert "lies past the 64 tokens" in model.refusal("[MASK]" + " a" * 70 + " [MASK]", truncate=True)


def test_a_masked_model_that_is_set_up_to_embed_still_embeds(load, path, tmp_path):
    assert load(path, task="embedding").pipeline.runner.task == "embedding"
    sentence_transformers.SentenceTransformer(str(path)).save(str(tmp_path / "embedder"))
    bert(tmp_path / "embedder", "BertForMaskedLM")
    assert load(tmp_path / "embedder").pipeline.runner.task == "embedding"
