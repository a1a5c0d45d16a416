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
    """A linear layer that computes (W @ x.T).T when the input has few rows."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.numel() // self.in_features not in _ROWS:
            return torch.nn.functional.linear(input, self.weight, self.bias)
        result = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous()
        if self.bias is not None:
            result.add_(self.bias)
        return result.view(*input.shape[:-1], -1)


def speed_up(model: Any) -> None:
    """Switch the model's float32 CPU linear layers to `WeightsFirst`, if that measures faster here."""
    layers = [
        module
        for module in model.modules()
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32
    ]
    trial_layers = []
    trial_weights = 0
    for layer in layers:
        if trial_weights < _TRIAL_WEIGHTS:
            trial_layers.append(layer)
            trial_weights += layer.weight.numel()
    rounds = [
        [_seconds(kind.forward, trial_layers) for kind in (torch.nn.Linear, WeightsFirst)] for _ in range(3)
    ]
    linear_seconds, weights_first_seconds = map(min, zip(*rounds, strict=True))
    if weights_first_seconds < 0.9 * linear_seconds:
        for layer in layers:
            layer.__class__ = WeightsFirst


def _seconds(forward: Callable[[Any, torch.Tensor], torch.Tensor], layers: Sequence[Any]) -> float:
    started = time.perf_counter()
    with torch.inference_mode():
        for layer in layers:
            forward(layer, torch.ones(_TRIAL_ROWS, layer.in_features))
    return time.perf_counter() - started
