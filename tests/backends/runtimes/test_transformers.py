"""Tasks and mistakes, on tiny models with random weights. test_real_models.py has the trained ones."""

import io

import pytest
import torch
import transformers
from PIL import Image

from backends.errors import BundleError
from backends.media import pictures

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d"]
TEXTS = ["a", "b c d a b c", "", "d " * 20]


@pytest.fixture
def bert(tmp_path):
    def save(kind, tokenizer=True, names=("O", "B-PER", "I-PER")):
        torch.manual_seed(0)
        labels = dict(enumerate(names))
        config = transformers.BertConfig(
            vocab_size=len(WORDS), max_position_embeddings=32, initializer_range=1.0, id2label=labels, **TINY
        )
        getattr(transformers, kind)(config).save_pretrained(tmp_path / "bert")
        if tokenizer:
            transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained(
                tmp_path / "bert"
            )
        return tmp_path / "bert"

    return save


def close(results):
    return [{**each, "score": pytest.approx(float(each["score"]), abs=1e-4)} for each in results]


def test_texts_of_mixed_lengths_in_one_batch_equal_each_alone(load, bert):
    path = bert("BertForSequenceClassification")
    own, model = transformers.pipeline("text-classification", path), load(path, task="sentiment-analysis")
    assert model.batch(TEXTS) == [close(own(text, top_k=None)) for text in TEXTS]
    pair = {"text": "a", "text_pair": "b c"}
    assert model(pair) == close(own(pair, top_k=None))
    assert '"inputs"' in model.refusal([])


def test_a_long_text_is_cut_only_on_request(load, bert):
    model = load(bert("BertForSequenceClassification"))
    assert "42 tokens and this model takes 32" in model.refusal("a " * 40)
    assert model("a " * 40, truncate=True) == model("a " * 30)
    outcomes = model.outcomes(["a " * 40, "a " * 30], truncate=True)
    assert [outcome.usage for outcome in outcomes] == [{"truncated_inputs": 1}, {"truncated_inputs": 0}]


@pytest.mark.parametrize("strategy", ["none", "simple"])
def test_token_classification(load, bert, strategy):
    path = bert("BertForTokenClassification")
    own = transformers.pipeline("token-classification", path, aggregation_strategy=strategy)
    model = load(path, aggregation_strategy=strategy)
    assert model.batch(TEXTS) == [close(own(text)) for text in TEXTS]
    assert model(TEXTS[1]) != []
    model.tune([0, 1.1, 1.1])
    assert model(TEXTS[1]) == []


@pytest.mark.parametrize("names", [("O", "S-PER", "U-LOC"), ("O", "date-of-birth", "-LRB-")])
def test_a_group_follows_its_label_under_any_tagging_scheme(load, bert, names):
    path = bert("BertForTokenClassification", names=names)
    own = transformers.pipeline("token-classification", path, aggregation_strategy="simple")
    model = load(path, aggregation_strategy="simple")
    assert model(TEXTS[1]) == close(own(TEXTS[1])) != []
    model.tune([0, 1.1, 1.1])
    assert model(TEXTS[1]) == []


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def yolos(tmp_path):
    torch.manual_seed(0)
    config = transformers.YolosConfig(
        image_size=[32, 32],
        num_detection_tokens=6,
        initializer_range=0.5,
        id2label={0: "cat", 1: "dog"},
        **TINY,
    )
    net = transformers.YolosForObjectDetection(config)
    net.class_labels_classifier.layers[-1].weight.data[-1] = 0  # Or "no object" would always win.
    net.class_labels_classifier.layers[-1].bias.data[-1] = -100
    net.save_pretrained(tmp_path / "yolos")
    size = {"shortest_edge": 32, "longest_edge": 64}
    transformers.YolosImageProcessor(size=size).save_pretrained(tmp_path / "yolos")
    return tmp_path / "yolos"


def test_object_detection_gives_boxes_in_the_pictures_pixels(load, yolos):
    picture = Image.linear_gradient("L").resize((300, 200)).convert("RGB")
    expected = transformers.pipeline("object-detection", yolos)(picture, threshold=0.01)
    assert expected
    model = load(yolos)
    assert model(png(picture), threshold=0.01) == close(sorted(expected, key=lambda each: -each["score"]))
    model.tune([1.1, 1.1])
    assert model(png(picture), threshold=0.01) == []


def test_a_huge_picture_is_reduced_before_transformers_copies_it(load, yolos, monkeypatch):
    content, model = png(Image.linear_gradient("L").resize((1200, 800))), load(yolos)
    [whole] = model(content, threshold=0.01, top_k=1)
    monkeypatch.setattr(pictures, "_REDUCED_PIXELS", 300 * 200)
    assert model.pipeline.runner.prepare(content, model.pipeline.context).size == (300, 200)
    [reduced] = model(content, threshold=0.01, top_k=1)
    assert reduced["score"] == pytest.approx(whole["score"], abs=0.01)
    assert reduced["box"] == pytest.approx(whole["box"], abs=8)


@pytest.mark.parametrize(
    ("kind", "tokenizer", "task", "cause"),
    [
        ("BertForMultipleChoice", True, None, "has no task"),
        ("BertModel", True, "video-classification", 'does not serve the task "video-classification"; wrap'),
        ("BertModel", True, "summarization", "BertModel cannot be served for text2text-generation; leave"),
        ("BertModel", True, "fill-mask", "answers would be random"),
        ("BertForMaskedLM", True, "question-answering", "no weights for qa_outputs"),
        ("BertForQuestionAnswering", False, None, "no tokenizer"),
        ("BertModel", True, "text-classification", "answers would be random"),
        ("BertForSequenceClassification", False, None, "no tokenizer"),
        ("BertForSequenceClassification", True, "text-clasification", 'did you mean "text-classification"'),
    ],
)
def test_a_folder_that_would_answer_nonsense_is_refused(load, bert, kind, tokenizer, task, cause):
    with pytest.raises(BundleError, match=cause):
        load(bert(kind, tokenizer), task=task)
