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
    def __init__(
        self,
        settings: Settings,
        prompt: Sequence[int],
        choice: int,
        rules: Sequence[Processor] = (),
        cutoffs: Sequence[Processor] = (),
    ) -> None:
        """`rules` and `cutoffs` come from the model's `GenerationConfig`."""
        self._settings, self._rules, self._cutoffs = settings, rules, cutoffs
        self._tokens = [*prompt]
        self._seen = set(prompt)
        self._counts: Counter[int] = Counter()
        self._bias = {int(token): bias for token, bias in settings.logit_bias.items()}
        seed = secrets.randbits(63) if settings.seed is None else settings.seed + 0x9E3779B9 * choice
        self._random = torch.Generator().manual_seed(seed % 2**63)

    def choose(self, logits: torch.Tensor) -> int:
        if logits.isnan().any():
            raise FloatingPointError("the model's logits are NaN; try another options.dtype")
        adjusted = self._adjusted(logits)
        token = int(adjusted.argmax()) if self._settings.temperature < 1e-5 else self._draw(adjusted)
        self._tokens.append(token)
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        settings, logits = self._settings, self._processed(logits.clone(), self._rules)
        if (penalty := settings.repetition_penalty) != 1:
            seen = logits[[*self._seen]]
            logits[[*self._seen]] = torch.where(seen < 0, seen * penalty, seen / penalty)
        if settings.frequency_penalty or settings.presence_penalty:
            counts = torch.tensor([*self._counts.values()])
            logits[[*self._counts]] -= counts * settings.frequency_penalty + settings.presence_penalty
        if self._bias:
            logits[[*self._bias]] += torch.tensor([*self._bias.values()])
        return logits

    def _draw(self, logits: torch.Tensor) -> int:
        settings = self._settings
        logits = logits / settings.temperature
        if 0 < settings.top_k < len(logits):
            logits[logits < logits.topk(settings.top_k).values[-1]] = -torch.inf
        chances = logits.softmax(0)
        if settings.top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances[order[1:][ranked.cumsum(0)[:-1] >= settings.top_p]] = 0
        if self._cutoffs:
            chances = self._processed(chances.log(), self._cutoffs).softmax(0)
        # Each token races with its own random number, so the rounding that batch mates cause in the logits
        # matters only in a dead heat. With one number against the running total, it would matter far more.
        return int((chances / torch.empty_like(chances).exponential_(generator=self._random)).argmax())

    def _processed(self, logits: torch.Tensor, processors: Sequence[Processor]) -> torch.Tensor:
        if not processors:
            return logits
        tokens, row = torch.tensor([self._tokens]), logits[None]
        for process in processors:
            row = process(tokens, row)
        return row[0]
