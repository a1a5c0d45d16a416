"""Reusing the keys and values of a shared prefix, on either engine."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backends.language.generation import engines
from backends.language.generation.decoder import PagedDecoder
from backends.language.generation.kv_cache import BlockPool, KVCache
from tests.backends.language.steps import call, run
from tests.backends.language_models import causal, greedy, llama_like, own_logprobs, prompt_logprobs

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 8}


def document(first, length=128):
    return [first, *(10 + (7 * position) % 200 for position in range(length - 1))]


def cached_tokens(model, ids):
    [outcome] = model.outcomes([ids], max_tokens=1)
    assert outcome.error is None
    return outcome.usage.get("cached_tokens", 0)


def pool_tokens(model):
    pool = model.pipeline.runner._decoder._pool
    return pool.size * pool.block_size


@pytest.fixture(params=["torch", "openvino"])
def start(request, load, tmp_path):
    own, tokenizer = llama_like(tmp_path / "m")
    return lambda **options: (load(tmp_path / "m", engine=request.param, **options), own, tokenizer)


def test_only_what_follows_a_shared_prefix_is_computed_and_the_text_is_the_same(start):
    model, own, tokenizer = start()
    shared = document(20)
    cases = [([*shared, 30], 0), ([*shared, 31, 32], 128), ([*shared[:70], 33], 64), ([21, *shared[1:]], 0)]
    for ids, cached in cases:
        [outcome] = model.outcomes([ids], **GREEDY)
        assert json.loads(outcome.output)["text"] == greedy(own, tokenizer, ids, 8)
        assert (outcome.usage["input_tokens"], outcome.usage.get("cached_tokens", 0)) == (len(ids), cached)
    assert 96 <= cached_tokens(model, shared) < 128  # Its last token has to run.
    assert prompt_logprobs(model, shared) == pytest.approx(own_logprobs(own, shared), abs=1e-4)


def test_a_later_turn_reuses_the_answer_too(start):
    model, _, _ = start()
    answer = model([20] * 30, temperature=0, max_tokens=40, token_ids=True, logit_bias={"0": -100})
    assert cached_tokens(model, [*[20] * 30, *answer["token_ids"], 21]) == 64


def test_requests_that_arrive_together_share_their_prefix(start):
    model, own, tokenizer = start()
    prompts = [[*document(20, 640), ending] for ending in (30, 31, 32)]
    outcomes = model.outcomes(prompts, **GREEDY)
    assert [json.loads(each.output)["text"] for each in outcomes] == [
        greedy(own, tokenizer, ids, 8) for ids in prompts
    ]
    assert sum(each.usage.get("cached_tokens", 0) for each in outcomes) >= 2 * 512


def test_the_least_recently_used_prefix_makes_room_within_cache_tokens(start):
    model, _, _ = start(cache_tokens=320)
    first, second, third = ([*document(number), 9] for number in (20, 21, 22))
    assert [cached_tokens(model, ids) for ids in (first, second, first, third, first)] == [0, 0, 128, 0, 128]
    assert cached_tokens(model, second) < 64
    assert pool_tokens(model) == 320


def test_under_a_memory_limit_the_cache_grows_only_for_running_requests(start):
    model, _, _ = start(worker={"memory_limit": 1 << 40})
    assert [cached_tokens(model, [*document(number, 192), 9]) for number in (20, 21, 22, 22)] == [
        0,
        0,
        0,
        192,
    ]
    assert pool_tokens(model) <= 224


def test_a_cancelled_request_leaves_its_blocks_to_others(start):
    model, _, _ = start(cache_tokens=192)
    for number in range(5):
        model.stepper.step([call(number, document(20 + number), max_tokens=50, logit_bias={"0": -100})], [])
        model.stepper.step([], [number])
    assert (cached_tokens(model, [*document(24), 9]), pool_tokens(model)) == (128, 192)


def test_what_lies_in_a_block_beyond_a_sequences_end_is_never_read(start, monkeypatch):
    with_room = PagedDecoder._ensure_capacity

    def full_of_nan(self, blocks, needed):
        grown = with_room(self, blocks, needed)
        grown[len(blocks) :] = torch.nan
        return grown

    monkeypatch.setattr(PagedDecoder, "_ensure_capacity", full_of_nan)
    model, own, tokenizer = start()
    prompts = [document(20 + number, length) for number, length in enumerate([1, 3, 17, 33, 70, 300])]
    texts = [answer["text"] for answer in model.batch(prompts, **GREEDY)]
    assert texts == [greedy(own, tokenizer, ids, 8) for ids in prompts]


def test_a_request_that_overflows_spoils_neither_its_neighbours_nor_later_users_of_its_blocks(load, tmp_path):
    own, tokenizer = llama_like(tmp_path / "m")
    with torch.no_grad():
        own.model.embed_tokens.weight[255] = torch.inf
    own.save_pretrained(tmp_path / "m")
    model = load(tmp_path / "m")
    healthy = [[*document(20, 40), 9], [30] * 5]
    spoilt, neighbour = model.outcomes([[*document(20, 40), 255], healthy[1]], **GREEDY)
    assert "NaN" in spoilt.error
    texts = [json.loads(neighbour.output)["text"], *(each["text"] for each in model.batch(healthy, **GREEDY))]
    assert texts == [greedy(own, tokenizer, ids, 8) for ids in (healthy[1], *healthy)]


@pytest.mark.parametrize("tokens", [0, 8], ids=["it has ended", "it is running"])
def test_a_prefix_that_another_requests_overflow_has_spoilt_is_computed_again(load, tmp_path, tokens):
    own, tokenizer = llama_like(tmp_path / "m")
    with torch.no_grad():
        own.model.embed_tokens.weight[250] = torch.inf
    own.save_pretrained(tmp_path / "m")
    model, healthy = load(tmp_path / "m"), [*document(20, 64), 9]
    model.stepper.step([call(0, [*document(20, 64), 250, *[9] * 300 * bool(tokens)], max_tokens=tokens)], [])
    outcomes = model.stepper.step([call(1, healthy, **GREEDY)], [])
    while model.stepper.is_busy:
        outcomes += model.stepper.step([], [])
    [answer] = [outcome for outcome in outcomes if outcome.id == 1 and not outcome.partial]
    assert (answer.error, json.loads(answer.output)["text"]) == (None, greedy(own, tokenizer, healthy, 8))


@pytest.fixture
def device_room(monkeypatch):
    """Its "blocks" are all that the cache's tensors can have."""
    room, with_room = {"blocks": 25}, PagedDecoder._ensure_capacity

    def within_room(self, blocks, needed):
        if len(grown := with_room(self, blocks, needed)) > max(room["blocks"], len(blocks)):
            raise torch.OutOfMemoryError("no room for the cache")
        return grown

    monkeypatch.setattr(PagedDecoder, "_ensure_capacity", within_room)
    return room


def test_kept_prefixes_never_cost_a_stream_its_room(load, tmp_path, device_room):
    causal(tmp_path / "m")
    model = load(tmp_path / "m")
    for number in range(10):
        stream = call(number, document(20 + number, 10), max_tokens=90, logit_bias={"0": -100})
        assert run(model, {0: [stream]})[number][1]["finish_reason"] == "length"


def test_a_stream_that_could_not_finish_waits_and_does_not_start(load, tmp_path, device_room):
    causal(tmp_path / "m")
    calls = [call(number, [20 + number], max_tokens=200, logit_bias={"0": -100}) for number in range(2)]
    ends = [step for _, _, step in run(load(tmp_path / "m"), {0: calls[:1], 5: calls[1:]}).values()]
    assert ends[1] >= ends[0] + 200


def test_prefixes_are_kept_again_once_memory_is_back(load, tmp_path, device_room):
    causal(tmp_path / "m")
    model = load(tmp_path / "m")
    assert model.outcomes([document(20, 600)], max_tokens=1)[0].out_of_memory
    device_room["blocks"] = 1000
    assert [cached_tokens(model, [*document(number), 9]) for number in (21, 22, 21, 22)] == [0, 0, 128, 128]


def test_kept_prefixes_take_no_more_memory_than_the_weights(start, monkeypatch):
    monkeypatch.setattr(engines, "_MIN_KEPT_BYTES", 0)
    model, own, _ = start()
    for number in range(20):
        cached_tokens(model, document(20 + number))
    held = sum(tensor.nbytes for tensor in model.pipeline.runner._decoder._tensors())
    assert 0.9 < held / (4 * own.num_parameters()) <= 1


def test_a_sliding_window_holds_over_a_reused_prefix(load, tmp_path):
    own, tokenizer = causal(tmp_path / "m", "mistral")
    model, ids = load(tmp_path / "m"), [*document(20, 32), 9]
    assert [model(ids, **GREEDY)["text"] for _ in range(2)] == [greedy(own, tokenizer, ids, 8)] * 2


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.lists(st.integers(0, 1), max_size=7), st.booleans()), max_size=30
    ),
    st.integers(0, 16),
)
def test_a_sequences_blocks_always_hold_its_own_tokens(actions, max_tokens):
    """Three sequences grow and end in any order. A slot's content stands for a key: all tokens up to it."""
    pool, slots, caches = BlockPool(2, max_tokens // 2), {}, [KVCache() for _ in range(3)]
    most_in_use = 0
    for index, added, ends in actions:
        cache = caches[index]
        wanted = [*cache.tokens, *added]
        pool.reuse(cache, wanted)
        pool.reserve(cache, len(wanted) - cache.length)
        for position in range(cache.length, len(wanted)):
            slots[cache.blocks[position // 2], position % 2] = wanted[: position + 1]
        pool.commit(cache, wanted[cache.length :])
        assert cache.tokens == wanted
        for each in caches:
            held = [slots[each.blocks[position // 2], position % 2] for position in range(each.length)]
            assert held == [each.tokens[: position + 1] for position in range(each.length)]
        most_in_use = max(most_in_use, len({block for each in caches for block in each.blocks}))
        assert pool.size <= max(most_in_use, max_tokens // 2)
        if ends:
            pool.release(cache, reusable=bool(added))
    for cache in caches:
        pool.release(cache)
    assert pool.is_idle
