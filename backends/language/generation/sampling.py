"""Choose one sequence's next token, under its own settings and with its own random numbers."""

import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import torch
from msgspec import Meta, Struct

from backends.language.generation.config import Processor

Penalty = Annotated[float, Meta(ge=-2, le=2)]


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


class Sampler:
    """One sequence's sampling state: its token history and random generator. Its `Generation` owns it."""

    def __init__(
        self,
        settings: Settings,
        prompt: Sequence[int],
        choice: int,
        processors: Sequence[Processor] = (),
        warpers: Sequence[Processor] = (),
    ) -> None:
        """`processors` and `warpers` come from the model's `GenerationConfig`."""
        self._settings = settings
        self._processors = processors
        self._warpers = warpers
        self._tokens = [*prompt]
        self._seen = set(prompt)
        self._counts: Counter[int] = Counter()
        self._bias = {int(token): bias for token, bias in settings.logit_bias.items()}
        seed = secrets.randbits(63) if settings.seed is None else settings.seed + 0x9E3779B9 * choice
        self._random = torch.Generator().manual_seed(seed % 2**63)

    def choose(self, logits: torch.Tensor) -> int:
        if logits.isnan().any():
            raise FloatingPointError("the model's logits are NaN; try another options.dtype")
        adjusted = self._apply_penalties(logits)
        token = int(adjusted.argmax()) if self._settings.temperature < 1e-5 else self._sample(adjusted)
        self._tokens.append(token)
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _apply_penalties(self, logits: torch.Tensor) -> torch.Tensor:
        """Return a copy of the logits with the model's processors, the penalties and the bias applied."""
        settings = self._settings
        logits = self._apply(logits.clone(), self._processors)
        if (penalty := settings.repetition_penalty) != 1:
            seen = logits[[*self._seen]]
            logits[[*self._seen]] = torch.where(seen < 0, seen * penalty, seen / penalty)
        if settings.frequency_penalty or settings.presence_penalty:
            counts = torch.tensor([*self._counts.values()])
            logits[[*self._counts]] -= counts * settings.frequency_penalty + settings.presence_penalty
        if self._bias:
            logits[[*self._bias]] += torch.tensor([*self._bias.values()])
        return logits

    def _sample(self, logits: torch.Tensor) -> int:
        settings = self._settings
        logits = logits / settings.temperature
        if 0 < settings.top_k < len(logits):
            logits[logits < logits.topk(settings.top_k).values[-1]] = -torch.inf
        probs = logits.softmax(0)
        if settings.top_p < 1:
            ranked, order = probs.sort(descending=True)
            probs[order[1:][ranked.cumsum(0)[:-1] >= settings.top_p]] = 0
        if self._warpers:
            probs = self._apply(probs.log(), self._warpers).softmax(0)
        # The Gumbel-max trick: each token gets its own random number, so rounding that depends on the batch
        # matters only in a near tie. Sampling from the cumulative distribution would be far more sensitive.
        return int((probs / torch.empty_like(probs).exponential_(generator=self._random)).argmax())

    def _apply(self, logits: torch.Tensor, processors: Sequence[Processor]) -> torch.Tensor:
        if not processors:
            return logits
        tokens = torch.tensor([self._tokens])
        row = logits[None]
        for process in processors:
            row = process(tokens, row)
        return row[0]
