"""Choose a batch's next tokens on the model's device, each by its own request's settings and seed."""

import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta, Struct

from backends.language.generation.config import Processor

Penalty = Annotated[float, Meta(ge=-2, le=2)]

_GREEDY_BELOW = 1e-5
_NAN_TOKEN = -1


class Settings(Struct):
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    """0 and -1 both mean no limit."""
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=64)] = []
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = {}
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    """How many alternatives to report beside each token's own log probability."""
    echo: bool = False
    token_ids: bool = False
    """Also give the new tokens' ids."""


class SamplingState:
    """One sequence's settings, token history and random generator. Its `Generation` owns it."""

    def __init__(
        self, settings: Settings, prompt: Sequence[int], choice: int = 0, processors: Sequence[Processor] = ()
    ) -> None:
        """`processors` come from the model's `GenerationConfig`."""
        self.settings = settings
        self.processors = processors
        self.tokens = [*prompt]
        self.seen = set(prompt)
        self.counts: Counter[int] = Counter()
        """Of the generated tokens alone."""
        self.bias = {int(token): bias for token, bias in settings.logit_bias.items()}
        self._seed = None if settings.seed is None else (settings.seed + 0x9E3779B9 * choice) % 2**63
        self._random: torch.Generator | None = None

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.seen.add(token)
        self.counts[token] += 1

    def seeded_generator(self, device: torch.device) -> torch.Generator | None:
        """None if the request has no seed."""
        if self._random is None and self._seed is not None:
            self._random = torch.Generator(device).manual_seed(self._seed)
        return self._random


class Sampler:
    """Samples for all of a step's sequences together, and waits for the device once. A `Generator` owns it."""

    def __init__(self, warpers: Sequence[Processor] = ()) -> None:
        """`warpers` come from the model's `GenerationConfig`."""
        self._warpers = warpers
        # Not torch's default generator, which a handler may have seeded.
        self._random: torch.Generator | None = None

    def choose(self, logits: torch.Tensor, states: Sequence[SamplingState]) -> list[int | None]:
        """Return a token for each row of `logits`, or None for a row that has NaN."""
        has_nan = logits.amax(dim=1).isnan()
        adjusted = _adjusted(logits, states)
        tokens = adjusted.argmax(dim=1)
        if rows := [row for row, state in enumerate(states) if state.settings.temperature >= _GREEDY_BELOW]:
            index = torch.tensor(rows, device=logits.device)
            tokens[index] = self._draw(adjusted.index_select(0, index), [states[row] for row in rows])
        return [
            None if token == _NAN_TOKEN else token
            for token in tokens.masked_fill(has_nan, _NAN_TOKEN).tolist()
        ]

    def _draw(self, logits: torch.Tensor, states: Sequence[SamplingState]) -> torch.Tensor:
        settings = [state.settings for state in states]
        logits /= _column([each.temperature for each in settings], logits)
        _keep_top_k(logits, [each.top_k for each in settings])
        probs = logits.softmax(dim=1)
        _keep_top_p(probs, [each.top_p for each in settings])
        if self._warpers:
            logits = probs.log()
            for warp in self._warpers:
                logits = warp(torch.empty(len(logits), 0), logits)  # None of them reads the tokens.
            probs = logits.softmax(dim=1)
        # The Gumbel-max trick: each token gets its own random number, so rounding that depends on the batch
        # matters only in a near tie. Sampling from the cumulative distribution would be far more sensitive.
        return probs.div_(self._noise(probs, states)).argmax(dim=1)

    def _noise(self, like: torch.Tensor, states: Sequence[SamplingState]) -> torch.Tensor:
        noise = torch.empty_like(like)
        generators = [state.seeded_generator(like.device) for state in states]
        if any(generator is None for generator in generators):
            if self._random is None:
                self._random = torch.Generator(like.device).manual_seed(secrets.randbits(63))
            noise.exponential_(generator=self._random)
        for row, generator in enumerate(generators):
            if generator is not None:
                noise[row].exponential_(generator=generator)
        return noise


def _adjusted(logits: torch.Tensor, states: Sequence[SamplingState]) -> torch.Tensor:
    """Return a copy of the logits with the model's processors, the penalties and the bias applied."""
    logits = logits.clone()
    repeated: list[tuple[int, int, float]] = []
    penalised: list[tuple[int, int, float]] = []
    biased: list[tuple[int, int, float]] = []
    for row, state in enumerate(states):
        settings = state.settings
        if state.processors:
            tokens = torch.tensor([state.tokens], device=logits.device)
            for process in state.processors:
                logits[row] = process(tokens, logits[row : row + 1])[0]
        if settings.repetition_penalty != 1:
            repeated += [(row, token, settings.repetition_penalty) for token in state.seen]
        if settings.frequency_penalty or settings.presence_penalty:
            penalised += [
                (row, token, -(count * settings.frequency_penalty + settings.presence_penalty))
                for token, count in state.counts.items()
            ]
        biased += [(row, token, bias) for token, bias in state.bias.items()]

    if repeated:
        places, penalties = _entries(repeated, logits)
        seen = logits[places]
        logits[places] = torch.where(seen < 0, seen * penalties, seen / penalties)
    for additions in filter(None, (penalised, biased)):
        places, amounts = _entries(additions, logits)
        logits[places] += amounts
    return logits


def _keep_top_k(logits: torch.Tensor, limits: Sequence[int]) -> None:
    limits = [limit if 0 < limit < logits.shape[1] else 0 for limit in limits]
    if not any(limits):
        return
    ranks = torch.tensor(limits, device=logits.device)[:, None]
    lowest = logits.topk(max(limits), dim=1).values.gather(1, (ranks - 1).clamp(min=0))
    logits.masked_fill_((logits < lowest) & (ranks > 0), -torch.inf)


def _keep_top_p(probs: torch.Tensor, shares: Sequence[float]) -> None:
    """Keep each row's likeliest tokens, up to the one with which they reach the row's share."""
    if min(shares) >= 1:
        return
    if probs.is_cpu:  # NumPy sorts with vector instructions, and needs no indices: 20 times as fast.
        ranked = torch.from_numpy(np.sort(probs.numpy())).flip(1)
    else:
        ranked = probs.sort(dim=1, descending=True).values
    # Rounding can take a sum to 1 before the last token.
    wanted = _column([share if share < 1 else torch.inf for share in shares], probs)
    last = torch.searchsorted(ranked.cumsum(dim=1), wanted).clamp(max=probs.shape[1] - 1)
    probs.masked_fill_(probs < ranked.gather(1, last), 0)


def _column(values: Sequence[float], like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device)[:, None]


def _entries(
    entries: Sequence[tuple[int, int, float]], like: torch.Tensor
) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """Move (row, token, value) entries to the device, as an index into the logits and the values."""
    rows, tokens, values = zip(*entries, strict=True)
    places = torch.tensor([rows, tokens], device=like.device)
    return tuple(places), torch.tensor(values, dtype=like.dtype, device=like.device)
