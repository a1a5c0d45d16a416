"""Choose a batch's next tokens on the model's device, each by its own request's settings and seed."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta, Struct

from backends.language.generation.config import Processor
from backends.language.generation.structured.constraints import Constraint
from backends.tensors.grouping import positions_by

Penalty = Annotated[float, Meta(ge=-2, le=2)]

_GREEDY_BELOW = 1e-5
_NAN_TOKEN = -1
_RANDOM = random.SystemRandom()  # A handler may have seeded any shared generator.


class Settings(Struct):
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    ignore_eos: bool = False
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    """0 and -1 both mean no limit."""
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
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
        self,
        settings: Settings,
        prompt: Sequence[int],
        choice: int = 0,
        processors: Callable[[torch.device], Sequence[Processor]] = lambda _: (),
        stop_tokens: Collection[int] = (),
        constraint: Callable[[], Constraint | None] = lambda: None,
    ) -> None:
        """`processors` builds those of the model's `GenerationConfig`, for the device of the logits.

        `constraint` gives the one that the next token is under.
        """
        self.constraint = constraint
        self.stop_tokens = stop_tokens
        self.settings = settings
        self.is_greedy = settings.temperature < _GREEDY_BELOW
        self.processors = cache(processors)
        self.tokens = [*prompt]
        self.seen = set(prompt)
        self.counts: Counter[int] = Counter()
        """Of the generated tokens alone."""
        self.bias = {int(token): bias for token, bias in settings.logit_bias.items()}
        self.seed = None if settings.seed is None else (settings.seed + 0x9E3779B9 * choice) % 2**63
        self._random: torch.Generator | None = None

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.seen.add(token)
        self.counts[token] += 1

    def fill_with_noise(self, row: torch.Tensor) -> None:
        """Draw the seed's next exponentially distributed numbers."""
        if self._random is None:
            assert self.seed is not None
            self._random = torch.Generator(row.device).manual_seed(self.seed)
        row.exponential_(generator=self._random)


def choose(
    logits: torch.Tensor, states: Sequence[SamplingState], warpers: Sequence[Processor] = ()
) -> list[int | None]:
    """Return a token for each row of `logits`, or None for a row that has NaN.

    This overwrites the logits, and reads from the device once. `warpers` are the `GenerationConfig`'s.
    """
    has_nan = logits.amax(dim=1).isnan()
    _adjust(logits, states)
    _constrain(logits, states)
    groups = positions_by((state.is_greedy, state.seed is None) for state in states)
    tokens = torch.empty(len(states), dtype=torch.long, device=logits.device)
    for rows in groups:
        index = torch.tensor(rows, device=logits.device) if len(groups) > 1 else slice(None)
        tokens[index] = _choose_alike(logits[index], [states[row] for row in rows], warpers)
    chosen = tokens.masked_fill(has_nan, _NAN_TOKEN).tolist()
    return [None if token == _NAN_TOKEN else token for token in chosen]


def _choose_alike(
    logits: torch.Tensor, states: Sequence[SamplingState], warpers: Sequence[Processor]
) -> torch.Tensor:
    """For rows that are all greedy, all seeded, or all neither."""
    if states[0].is_greedy:
        return _argmax(logits)
    probs = _probabilities(logits, [state.settings for state in states], warpers)
    if states[0].seed is None:
        cumulative = probs.cumsum(dim=1, dtype=torch.float64)
        targets = cumulative[:, -1:] * _column([_RANDOM.random() for _ in states], cumulative)
        return torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp(max=probs.shape[1] - 1)
    # The Gumbel-max trick is slower, but each token gets its own random number. So rounding that depends on
    # the batch changes a seed's text only in a near tie.
    noise = torch.empty_like(probs)
    for state, row in zip(states, noise, strict=True):
        state.fill_with_noise(row)
    return _argmax(probs.div_(noise))


def _argmax(rows: torch.Tensor) -> torch.Tensor:
    """Return each row's largest entry's place. On a CPU, NumPy is many times as fast as torch."""
    return torch.from_numpy(rows.numpy().argmax(axis=1)) if rows.is_cpu else rows.argmax(dim=1)


def _probabilities(
    logits: torch.Tensor, settings: Sequence[Settings], warpers: Sequence[Processor]
) -> torch.Tensor:
    """A row's sum may be less than 1."""
    logits /= _column([row.temperature for row in settings], logits)
    _keep_top_k(logits, [row.top_k for row in settings])
    probs = logits.softmax(dim=1)
    _keep_top_p(probs, [row.top_p for row in settings])
    if any(shares := [row.min_p for row in settings]):
        probs.masked_fill_(probs < probs.amax(dim=1, keepdim=True) * _column(shares, probs), 0)
    if not warpers:
        return probs
    logits = probs.log()
    for warp in warpers:
        logits = warp(torch.empty(len(logits), 0), logits)  # None of them reads the tokens.
    return logits.softmax(dim=1)


def _adjust(logits: torch.Tensor, states: Sequence[SamplingState]) -> None:
    """Apply the model's processors, min_tokens, the penalties and the bias, in place.

    The first two forbid tokens, and could leave none that a constraint allows, so they give way to one.
    """
    repeated: list[tuple[int, int, float]] = []
    penalised: list[tuple[int, int, float]] = []
    biased: list[tuple[int, int, float]] = []
    banned: list[tuple[int, int, float]] = []
    for row, state in enumerate(states):
        settings = state.settings
        is_free = state.constraint() is None
        if is_free and (processors := state.processors(logits.device)):
            tokens = torch.tensor([state.tokens], device=logits.device)
            for process in processors:
                logits[row] = process(tokens, logits[row : row + 1])[0]
        if is_free and settings.min_tokens and state.counts.total() < settings.min_tokens:
            banned += [(row, token, -torch.inf) for token in state.stop_tokens]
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
    for additions in filter(None, (penalised, biased, banned)):
        places, amounts = _entries(additions, logits)
        logits[places] += amounts


def _constrain(logits: torch.Tensor, states: Sequence[SamplingState]) -> None:
    """Rule out the tokens that a row's constraint does not allow, in place."""
    constraints = {row: constraint for row, state in enumerate(states) if (constraint := state.constraint())}
    if not constraints:
        return
    allowed = np.stack([constraint.allowed_tokens(logits.shape[1]) for constraint in constraints.values()])
    forbidden = torch.from_numpy(~allowed).to(logits.device)
    for row, mask in zip(constraints, forbidden, strict=True):
        logits[row].masked_fill_(mask, -torch.inf)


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
    if probs.is_cpu:  # There, sorting the whole vocabulary takes as long as a small model's forward pass.
        for row, share in zip(probs.numpy(), shares, strict=True):
            if share < 1:
                _keep_top_p_of_row(row, share)
        return
    ranked, order = probs.sort(dim=1, descending=True, stable=True)
    # Rounding can take a sum to 1 before the last token.
    wanted = _column([share if share < 1 else torch.inf for share in shares], probs)
    ranked[:, 1:].masked_fill_(ranked.cumsum(dim=1)[:, :-1] >= wanted, 0)
    probs.scatter_(1, order, ranked)


def _keep_top_p_of_row(probs: np.ndarray, share: float) -> None:
    # The tokens below this bound cannot add up to what is cut, so they need no sorting.
    ranked = np.sort(probs[probs >= (1 - share) / (2 * len(probs))])[::-1]
    if not len(ranked):  # They are NaN.
        return
    kept = ranked[: np.searchsorted(ranked.cumsum(dtype=np.float64), share) + 1]
    probs *= probs >= kept[-1]
    tied = np.flatnonzero(probs == kept[-1])
    probs[tied[np.count_nonzero(kept == kept[-1]) :]] = 0


def _column(values: Sequence[float], like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device)[:, None]


def _entries(
    entries: Sequence[tuple[int, int, float]], like: torch.Tensor
) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """Move (row, token, value) entries to the device, as an index into the logits and the values."""
    rows, tokens, values = zip(*entries, strict=True)
    places = torch.tensor([rows, tokens], device=like.device)
    return tuple(places), torch.tensor(values, dtype=like.dtype, device=like.device)
