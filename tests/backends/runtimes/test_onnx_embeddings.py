"""Embedding models as ONNX graphs of several shapes, against what ONNX Runtime gives for each text alone."""

import json

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

from backends.errors import BundleError
from tests import bundles
from tests.backends.tiny_models import WORDS, save, word_tokenizer

TEXTS = ["a", "b c d e f", "g h"]
TOKENS = ("INT64", ["batch", "length"])
HIDDEN = ("FLOAT", ["batch", "length", 8])
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "words": RANDOM.normal(size=(len(WORDS), 8)).astype("f"),
    "places": RANDOM.normal(size=(16, 8)).astype("f"),
    "dense": RANDOM.normal(size=(8, 4)).astype("f"),
    "axis_1": np.array([1]),
    "axis_2": np.array([2]),
}
MODULES = {
    "modules.json": json.dumps(
        [
            {"path": "", "type": "Transformer"},
            {"path": "1", "type": "Pooling"},
            {"path": "2", "type": "Dense"},
        ]
    ),
    "1/config.json": '{"pooling_mode": "mean"}',
    "2/config.json": '{"out_features": 4}',
}


def graph(vector=None, hidden=True, positions=False, dense=WEIGHTS["dense"]):
    """It looks tokens up in a table. The output called `vector` is their sum, through a dense layer."""
    inputs, outputs = {"input_ids": TOKENS, "attention_mask": TOKENS}, {}
    nodes = [("Gather", ["words", "input_ids"], ["embedded" if positions else "last_hidden_state"])]
    if positions:
        inputs["position_ids"] = TOKENS
        nodes += [
            ("Gather", ["places", "position_ids"], ["placed"]),
            ("Add", ["embedded", "placed"], ["last_hidden_state"]),
        ]
    if hidden:
        outputs["last_hidden_state"] = HIDDEN
    if vector:
        outputs[vector] = ("FLOAT", ["batch", dense.shape[1]])
        nodes += [
            ("Cast", ["attention_mask"], ["mask"], {"to": 1}),
            ("Unsqueeze", ["mask", "axis_2"], ["column"]),
            ("Mul", ["last_hidden_state", "column"], ["masked"]),
            ("ReduceSum", ["masked", "axis_1"], ["sum"], {"keepdims": 0}),
            ("MatMul", ["sum", "dense"], [vector]),
        ]
    weights = [numpy_helper.from_array(value, name) for name, value in (WEIGHTS | {"dense": dense}).items()]
    return bundles.onnx_model(nodes, inputs, outputs, weights).SerializeToString()


def alone(model, output, text):
    session, ids = onnxruntime.InferenceSession(model), np.array([word_tokenizer().encode(text)])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    return session.run([output], {each.name: feed[each.name] for each in session.get_inputs()})[0][0]


@pytest.fixture
def embedder(load, folder):
    def load_embedder(model, files=None, **settings):
        return load(save(folder({"model.onnx": model, **(files or {})}), word_tokenizer()), **settings)

    return load_embedder


@pytest.mark.parametrize(
    ("name", "hidden", "files", "task"),
    [
        ("sentence_embedding", True, {}, None),
        ("sentence_embedding", False, {}, None),
        ("sentence_embedding", True, MODULES, None),
        ("text_embeds", True, {}, None),
        ("embeddings", True, {}, None),
        ("output_0", False, {}, "embedding"),
        ("output_0", False, MODULES, None),
    ],
)
def test_a_graphs_own_sentence_vector_is_used_as_it_is(embedder, name, hidden, files, task):
    model = graph(name, hidden)
    expected = [alone(model, name, text) for text in TEXTS]
    np.testing.assert_allclose(embedder(model, files, task=task).batch(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"), [("pooler_output", {}), ("sentence_embedding", {"pooling": "mean"})]
)
def test_tokens_are_pooled_beside_berts_pooler_and_on_request(embedder, name, options):
    expected = [alone(graph(), "last_hidden_state", text).mean(0) for text in TEXTS]
    np.testing.assert_allclose(embedder(graph(name), **options).batch(TEXTS), expected, atol=1e-5)


def test_a_classifiers_logits_are_not_taken_for_a_vector(embedder):
    assert embedder(graph("logits", hidden=False)).pipeline.runner.task == "tensors"


def test_a_vector_that_has_not_been_through_the_folders_dense_layer_is_refused(embedder):
    with pytest.raises(BundleError, match="has the module Dense"):
        embedder(graph("sentence_embedding"), MODULES | {"2/config.json": '{"out_features": 3}'})


def test_a_dense_layer_that_keeps_the_width_must_show_in_the_vector(embedder):
    files = MODULES | {"2/config.json": '{"in_features": 8, "out_features": 8}'}
    model = graph("sentence_embedding", dense=RANDOM.normal(size=(8, 8)).astype("f"))
    np.testing.assert_allclose(
        embedder(model, files)("a"), alone(model, "sentence_embedding", "a"), atol=1e-5
    )
    for hidden in (True, False):
        with pytest.raises(BundleError, match="has the module Dense"):
            embedder(graph("sentence_embedding", hidden, dense=np.eye(8, dtype="f")), files, task="embedding")


def test_pooling_cannot_be_chosen_without_the_tokens_vectors(embedder):
    with pytest.raises(BundleError, match=r"options\.pooling"):
        embedder(graph("sentence_embedding", hidden=False), task="embedding", pooling="cls")


def test_rows_of_ids_still_go_to_the_model_as_a_tensor(embedder):
    model = embedder(graph("sentence_embedding", hidden=False))
    assert model([[5, 6]]) == model({"input_ids": [[5, 6]]})


def test_positions_follow_from_the_text(embedder):
    model = graph(positions=True)
    expected = [alone(model, "last_hidden_state", text).mean(0) for text in TEXTS]
    served = embedder(model, {"config.json": '{"model_type": "bert", "max_position_embeddings": 16}'})
    np.testing.assert_allclose(served.batch(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("stated", [None, 16, 512])
@pytest.mark.parametrize(("model_type", "usable"), [("xlm-roberta", 14), ("bert", 16)])
def test_texts_are_cut_at_the_last_usable_position(embedder, model_type, usable, stated):
    files = {
        "config.json": json.dumps(
            {"model_type": model_type, "max_position_embeddings": 16, "pad_token_id": 1}
        ),
        "sentence_bert_config.json": json.dumps({"max_seq_length": stated}),
    }
    [outcome] = embedder(graph(), files).outcomes(["a " * 30])
    assert outcome.usage["input_tokens"] == usable
