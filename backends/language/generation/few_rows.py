"""Speed up linear layers for the few rows that a step of generation has.

A CPU's matrix library may be twice as fast with the weights on the left, where it need not repack them.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_ROWS = range(4, 97)
_TRIAL_ROWS = 16
_TRIAL_WEIGHTS = 16 << 20  # More than a processor's cache holds, as in a real step.


class WeightsFirst(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.numel() // self.in_features not in _ROWS:
            return torch.nn.functional.linear(input, self.weight, self.bias)
        result = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous()
        return (result if self.bias is None else result.add_(self.bias)).view(*input.shape[:-1], -1)


def speed_up(model: Any) -> None:
    """Only if it is measured to be faster here."""
    layers = [
        each
        for each in model.modules()
        if type(each) is torch.nn.Linear and each.weight.is_cpu and each.weight.dtype == torch.float32
    ]
    tried, size = [], 0
    for layer in layers:
        if size < _TRIAL_WEIGHTS:
            tried.append(layer)
            size += layer.weight.numel()
    rounds = [[_seconds(kind.forward, tried) for kind in (torch.nn.Linear, WeightsFirst)] for _ in range(3)]
    usual, turned = map(min, zip(*rounds, strict=True))
    for layer in layers if turned < 0.9 * usual else ():
        layer.__class__ = WeightsFirst


def _seconds(forward: Callable[[Any, torch.Tensor], torch.Tensor], layers: Sequence[Any]) -> float:
    started = time.perf_counter()
    with torch.inference_mode():
        for layer in layers:
            forward(layer, torch.ones(_TRIAL_ROWS, layer.in_features))
    return time.perf_counter() - started
