"""Time Whisper's words, by dynamic time warping over the cross-attention of its alignment heads.

transformers' own `return_token_timestamps` keeps every attention map of the encoder and of each beam, which
takes gigabytes for a large model, and leaves the model on its slowest attention for good.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_WITHOUT_SPACES = ("chinese", "cantonese", "japanese", "thai", "lao", "myanmar")


class Word(NamedTuple):
    text: str
    first: int
    end: int
    """The index of the token after its last, not counting the punctuation that follows it."""


@contextmanager
def outputs_of(modules: Sequence[torch.nn.Module], position: int) -> Iterator[dict[int, torch.Tensor]]:
    """Record one of the outputs of each module's latest call, by the module's index."""
    outputs: dict[int, torch.Tensor] = {}

    def record(module: torch.nn.Module, _: Any, output: Any) -> None:
        outputs[modules.index(module)] = output[position]

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record))
        yield outputs


def token_bounds(
    model: Any, encoded: torch.Tensor, start_tokens: list[int], tokens: list[int], frames: int
) -> list[int]:
    """The encoder's frame at which each text token starts, and then the one at which the last ends."""
    context = [*start_tokens, model.generation_config.no_timestamps_token_id]
    weights = _cross_attention(model, encoded, context + tokens)
    weights = weights[:, len(context) - 1 :, :frames]  # A position attends to the token that it predicts.
    deviation, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
    weights = ((weights - mean) / deviation).nan_to_num()
    width = model.config.median_filter_width
    padded = torch.nn.functional.pad(weights, (width // 2, width // 2), mode="replicate")
    smoothed = padded.unfold(-1, width, 1).median(-1).values
    return _warp(-smoothed.mean(0).double().numpy())


def _cross_attention(model: Any, encoded: torch.Tensor, ids: list[int]) -> torch.Tensor:
    """The alignment heads' weights, as [head, token, frame]."""
    heads = model.generation_config.alignment_heads
    layers = sorted({layer for layer, _ in heads})
    decoder = model.get_decoder()
    implementation = model.config._attn_implementation
    model.set_attn_implementation("eager")  # The others give no weights.
    try:
        with outputs_of([decoder.layers[layer].encoder_attn for layer in layers], 1) as weights:
            inputs = torch.tensor([ids], device=model.device)
            decoder(input_ids=inputs, encoder_hidden_states=encoded, use_cache=False)
    finally:
        model.set_attn_implementation(implementation)
    return torch.stack([weights[layers.index(layer)][0, head].float().cpu() for layer, head in heads])


def _warp(costs: NDArray[Any]) -> list[int]:
    """The column at which the cheapest path from corner to corner enters each row."""
    rows, columns = costs.shape
    totals = np.full((rows + 1, columns + 1), np.inf)
    totals[0, 0] = 0
    for row in range(rows):
        on_entry = np.minimum(totals[row, :-1], totals[row, 1:]) + costs[row]
        along = np.cumsum(costs[row])
        totals[row + 1, 1:] = along + np.minimum.accumulate(on_entry - along)

    entries = [0] * rows
    row, column = rows, columns
    while row:
        entries[row - 1] = column - 1
        moves = ((row - 1, column - 1), (row - 1, column), (row, column - 1))
        row, column = min(moves, key=lambda cell: totals[cell])
    return entries


def words(tokenizer: Any, tokens: list[int], language: str | None) -> list[Word]:
    """Group text tokens into words, each with the punctuation that touches it."""
    found: list[Word] = []
    for piece in _whole_characters(tokenizer, tokens):
        is_mark = all(unicodedata.category(character).startswith("P") for character in piece.text)
        is_apart = piece.text[:1].isspace() or (language in _WITHOUT_SPACES and not is_mark)
        if is_apart or not found:
            found.append(piece)
        else:
            last = found[-1]
            found[-1] = Word(last.text + piece.text, last.first, last.end if is_mark else piece.end)
    return [word._replace(text=word.text.strip()) for word in found]


def _whole_characters(tokenizer: Any, tokens: list[int]) -> Iterator[Word]:
    """The shortest runs of tokens that do not end within a character."""
    first = 0
    for end in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[first:end])
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or end == len(tokens):
            yield Word(text, first, end)
            first = end
