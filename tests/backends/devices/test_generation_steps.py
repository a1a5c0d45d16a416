"""What a step of generation asks of a GPU, counted on the pretend one."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from backends.language.generation import engines
from backends.language.generation.runner import Generator
from backends.plugins.context import Context
from tests.backends.language_models import causal, greedy
from tests.fakes import pretend_gpu

READS = ("tolist", "item", "cpu", "numpy", "nonzero", "__int__", "__float__", "__bool__", "__index__")
OPTIONS = {"engine": "auto", "precision": "full", "batchable": None, "max_length": None, "max_tokens": 9}
SETTINGS = {"top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1, "logit_bias": {"0": -100}, "max_tokens": 9}


class Counting(pretend_gpu.PretendGpu):
    """Counts the operations on a card, and as "sync" those that read a result back."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if (
            name != "__get__"
            and args
            and torch.is_tensor(args[0])
            and pretend_gpu.card_of(args[0]) is not None
        ):
            self.counts["sync" if name in READS else name] += 1
        return super().__torch_function__(function, types, args, kwargs)


@pytest.fixture
def on_gpu(tmp_path, monkeypatch):
    """Gives a function that starts requests on a model of so many layers, and counts their third step."""
    monkeypatch.setattr(torch, "Generator", pretend_gpu.Generator)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def start(sequences, layers=2, rules=None, **parameters):
        model, tokenizer = causal(tmp_path / "m", num_hidden_layers=layers)
        model.generation_config.update(**rules or {})
        prompts = [[10 + number] * (1 + 3 * number) for number in range(sequences)]
        expected = [greedy(model, tokenizer, ids, 9) for ids in prompts] if rules else None
        options = OPTIONS | {"cache_tokens": 4096}
        context = Context(
            path=tmp_path, scratch=tmp_path, device="cuda:0", options=options, parameters=parameters
        )
        with Counting() as mode:
            runner = Generator(engines.on_torch(model.to("cuda"), tokenizer, context), context)
            items, contexts = [runner.prepare(ids, context) for ids in prompts], [context] * sequences
            for _ in range(3):
                mode.counts.clear()
                assert not [step for step in runner.step(items, contexts) if isinstance(step, Exception)]
            counts = mode.counts.copy()
            texts = [output["text"] for output in runner.predict(items, contexts)]
        return SimpleNamespace(counts=counts, texts=texts, expected=expected)

    return start


@pytest.mark.parametrize("sequences", [1, 16])
def test_a_step_makes_one_attention_call_for_each_layer_and_reads_back_once(on_gpu, sequences):
    counts = on_gpu(sequences, layers=3, seed=1, **SETTINGS).counts
    assert (counts["scaled_dot_product_attention"], counts["sync"]) == (3, 1)


def test_log_probabilities_add_two_reads_for_the_whole_batch(on_gpu):
    assert on_gpu(16, logprobs=5, **SETTINGS).counts["sync"] == 3


def test_another_sequence_adds_no_operation_to_a_layer_and_two_to_the_step(on_gpu):
    totals = {(n, layers): on_gpu(n, layers, **SETTINGS).counts.total() for n in (2, 16) for layers in (1, 3)}
    assert totals[16, 3] - totals[16, 1] == totals[2, 3] - totals[2, 1]
    assert totals[16, 1] - totals[2, 1] <= 2 * 14


def test_the_cut_of_top_p_is_the_cpus(on_gpu, load, tmp_path):
    texts = on_gpu(4, seed=5, **SETTINGS).texts
    prompts = [[10 + number] * (1 + 3 * number) for number in range(4)]
    assert texts == [each["text"] for each in load(tmp_path / "m").batch(prompts, seed=5, **SETTINGS)]


def test_the_models_own_rules_run_on_the_card(on_gpu):
    rules = {
        "suppress_tokens": [7, 8],
        "begin_suppress_tokens": [9],
        "bad_words_ids": [[20], [21, 22]],
        "sequence_bias": [[[30], 2.0]],
        "no_repeat_ngram_size": 2,
        "min_new_tokens": 8,
        "forced_eos_token_id": 0,
    }
    result = on_gpu(3, rules=rules, temperature=0, max_tokens=9)
    assert result.texts == result.expected
