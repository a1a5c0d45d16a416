"""Sampling for a batch whose rows each have their own settings."""

from collections import Counter

import pytest
import torch
import transformers

from backends.language.generation.sampling import SamplingState, Settings, choose

MIXED = [
    {"temperature": 0},
    {"seed": 1},
    {"seed": 2, "top_k": 5},
    {"seed": 6, "min_p": 0.3},
    {"seed": 3, "top_p": 0.7, "temperature": 2},
    {"seed": 4, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.5},
    {"temperature": 0, "frequency_penalty": 2, "presence_penalty": 1, "logit_bias": {"7": 3}},
    {"seed": 5, "top_k": 10**6, "top_p": 0},
]


def drawn(logits, settings, steps):
    """Each row's tokens, if the logits stay the same from step to step."""
    states = [SamplingState(Settings(**each), []) for each in settings]
    for _ in range(steps):
        for state, token in zip(states, choose(logits.clone(), states), strict=True):
            state.add(token)
    return [state.tokens for state in states]


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.6}, [0.625, 0.375, 0]),
        ({"top_p": 0}, [1, 0, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0]),
        ({"min_p": 0.5, "temperature": 0.5}, [1, 0, 0]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
    ],
)
@pytest.mark.parametrize("is_seeded", [True, False])
def test_tokens_are_drawn_in_the_right_shares(settings, shares, is_seeded):
    logits = torch.tensor([[0.5, 0.3, 0.2]] * 30).log()
    rows = drawn(logits, [settings | {"seed": seed if is_seeded else None} for seed in range(30)], 300)
    counts = Counter(token for row in rows for token in row)
    assert [counts[token] / 9000 for token in range(3)] == pytest.approx(shares, abs=0.03)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0]),
        ({"repetition_penalty": 2}, [0, 1, 0, 0]),
    ],
)
def test_penalties(settings, tokens):
    assert drawn(torch.tensor([[3.0, 2.0, 0.0]]), [{"temperature": 0, **settings}], 4) == [tokens]


def test_a_row_gets_the_same_tokens_alone_and_beside_any_others():
    logits = 3 * torch.randn(len(MIXED) + 1, 200, generator=torch.Generator().manual_seed(0))
    alone = [drawn(logits[row : row + 1], [settings], 20)[0] for row, settings in enumerate(MIXED)]
    assert drawn(logits, [*MIXED, {}], 20)[:-1] == alone


def test_a_seed_draws_from_what_transformers_warpers_leave_with_its_own_numbers():
    """This also pins a seed's tokens, which the examples in stored bundles may depend on."""
    logits = 3 * torch.randn(1, 500, generator=torch.Generator().manual_seed(0))
    warpers = [
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(60),
        transformers.TopPLogitsWarper(0.8),
    ]
    probs = transformers.LogitsProcessorList(warpers)(None, logits)[0].softmax(0)
    random = torch.Generator().manual_seed(9)
    expected = [int((probs / torch.empty(500).exponential_(generator=random)).argmax()) for _ in range(50)]
    assert drawn(logits, [{"temperature": 1.5, "top_k": 60, "top_p": 0.8, "seed": 9}], 50) == [expected]


def test_rows_without_a_seed_differ_even_if_a_handler_seeds_torch():
    def rows():
        torch.manual_seed(0)
        return drawn(torch.zeros(2, 1000), [{}, {}], 8)

    assert len({tuple(row) for row in rows() + rows()}) == 4


@pytest.mark.parametrize("settings", [*MIXED, {}, {"top_p": 0.5}])
def test_a_row_with_nan_gets_no_token_and_spoils_no_other(settings):
    logits = 200 * torch.eye(50)[[3, 4, 5]]
    logits[1, 20] = torch.nan
    states = [SamplingState(Settings(**settings), []) for _ in logits]
    assert choose(logits, states) == [3, None, 5]


def test_top_p_cuts_between_tied_tokens():
    rows = drawn(torch.tensor([[0.0, 5, 5, 5, 5]] * 2), [{"top_p": 0}, {"top_p": 0.4}], 100)
    assert [set(row) for row in rows] == [{1}, {1, 2}]
