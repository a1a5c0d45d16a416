"""Log probabilities of tokens, as the model gives them: before temperature, penalties and bias."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

_FLOOR = -9999  # JSON has no infinity.


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    logprob: float
    likeliest: list[tuple[int, float]]
    """The likeliest tokens in its place with their log probabilities, best first."""


def score(logits: torch.Tensor, tokens: Sequence[int], alternatives: int) -> list[TokenLogprob]:
    """Score one token for each row of `logits`. Only the results leave the device."""
    logprobs = logits.log_softmax(dim=1).clamp(min=_FLOOR)
    best = logprobs.topk(min(alternatives, logprobs.shape[1]), dim=1).indices
    wanted = torch.cat([torch.tensor(tokens, device=logits.device)[:, None], best], dim=1)
    return [
        TokenLogprob(ids[0], values[0], [*zip(ids[1:], values[1:], strict=True)])
        for ids, values in zip(wanted.tolist(), logprobs.gather(1, wanted).tolist(), strict=True)
    ]
